// No exported type here mentions kafkajs, so the declarations check for a user who has not installed it.
import type { Kafka, PartitionAssigner } from 'kafkajs';
import { checkInteger, checkObject } from '../../base/arguments.js';
import { describe, invalid, KeyGroupsError } from '../../base/errors.js';
import type { KafkaClient } from '../client.js';
import { Cluster } from './cluster.js';
import { Fetcher } from './fetcher.js';
import { Membership } from './membership.js';
import { append, describeTopic } from './producer.js';

export interface KafkajsOptions {
  /** How long a silent member keeps its partitions. Default 30,000. */
  sessionTimeoutMs?: number | undefined;
  /** Also how soon a member hears of a rebalance. Default: a tenth of `sessionTimeoutMs`. */
  heartbeatIntervalMs?: number | undefined;
  /** How long the group waits for this member's last checkpoints in a rebalance. Default 300,000. */
  rebalanceTimeoutMs?: number | undefined;
  /** Of one read. A record batch that is larger still arrives. Default 256 KiB. */
  maxBytesPerPartition?: number | undefined;
  /** kafkajs `PartitionAssigner`s, in order of preference. Default: its round robin. */
  partitionAssigners?: readonly ((context: never) => unknown)[] | undefined;
}

const MAX_INT32 = 2 ** 31 - 1;

/** Adapts a kafkajs `Kafka`, which holds the brokers, TLS, SASL and logging settings. */
export function kafkajsClient(
  kafka: { consumer(config: never): unknown },
  options: KafkajsOptions = {},
): KafkaClient {
  if (typeof kafka?.consumer !== 'function') {
    throw invalid(`kafkajsClient takes a kafkajs Kafka, not ${describe(kafka)}; pass new Kafka({ brokers })`);
  }
  const { maxBytesPerPartition, assigners, ...timing } = checkOptions(options);
  return {
    async connect() {
      const { AssignerProtocol, CompressionCodecs, PartitionAssigners } = await loadKafkajs();
      const cluster = new Cluster(kafka as Kafka);
      const fetcher = new Fetcher(cluster, maxBytesPerPartition, CompressionCodecs);
      const membership = new Membership(cluster, {
        ...timing,
        assigners: assigners ?? [PartitionAssigners.roundRobin],
        decodeAssignment: (bytes) => AssignerProtocol.MemberAssignment.decode(bytes)?.assignment ?? {},
      });
      await cluster.connect();
      return {
        join: ({ group, topic }) => membership.join(group, topic),
        read: (request) => fetcher.read(request),
        bounds: (request) => cluster.bounds(request),
        append: (request) => append(cluster, request),
        describe: ({ topic }) => describeTopic(cluster, topic),
        close: () => cluster.close(() => membership.leave()),
      };
    },
  };
}

function checkOptions(options: KafkajsOptions) {
  const {
    sessionTimeoutMs = 30_000,
    rebalanceTimeoutMs = 300_000,
    maxBytesPerPartition = 256 * 1024,
    heartbeatIntervalMs,
    partitionAssigners,
  } = checkObject('The options of kafkajsClient', options);
  if (partitionAssigners !== undefined && !isListOfFunctions(partitionAssigners)) {
    throw invalid('partitionAssigners must be an array of one or more kafkajs partition assigners');
  }
  return {
    sessionTimeoutMs: checkInteger('sessionTimeoutMs', sessionTimeoutMs, 2, MAX_INT32),
    heartbeatIntervalMs: checkInteger(
      'heartbeatIntervalMs',
      heartbeatIntervalMs ?? Math.ceil(sessionTimeoutMs / 10),
      1,
      sessionTimeoutMs - 1,
    ),
    rebalanceTimeoutMs: checkInteger('rebalanceTimeoutMs', rebalanceTimeoutMs, 1, MAX_INT32),
    maxBytesPerPartition: checkInteger('maxBytesPerPartition', maxBytesPerPartition, 1, MAX_INT32),
    assigners: partitionAssigners as readonly PartitionAssigner[] | undefined,
  };
}

function isListOfFunctions(value: unknown): boolean {
  return Array.isArray(value) && value.length > 0 && value.every((item) => typeof item === 'function');
}

async function loadKafkajs() {
  try {
    return (await import('kafkajs')).default;
  } catch (cause) {
    throw new KeyGroupsError('UNSUPPORTED', 'Could not load kafkajs; run npm install kafkajs', { cause });
  }
}
