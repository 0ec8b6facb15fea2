import * as v from 'valibot';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';
import { KeyGroupsError } from '../../base/errors.js';
import { CheckedLater, integer, parseOptions, type Schemas } from '../../base/options.js';
import { InFlight } from '../../base/task-group.js';
import { Brokers, Cluster } from './cluster.js';
import { type Call, Membership } from './group.js';
import { within } from '../waiting.js';
import type { Driver } from './driver.js';
import { answered, typedFailure } from './failure.js';
import { Fetcher } from './reader.js';
import { BatchLimit, Transactions } from './transactions.js';
import type { KafkaConnection } from './types.js';

export interface ClientOptions {
  /** How long a silent member keeps its partitions. Default 30,000. */
  sessionTimeoutMs?: number | undefined;
  /** Also how soon a member hears of a rebalance. Default: a tenth of `sessionTimeoutMs`. */
  heartbeatIntervalMs?: number | undefined;
  /** How long the group waits for this member's last checkpoints in a rebalance. Default 300,000. */
  rebalanceTimeoutMs?: number | undefined;
  /** Of one read. A record batch that is larger still arrives. Default 256 KiB. */
  maxBytesPerPartition?: number | undefined;
}

export interface Timing {
  readonly sessionTimeoutMs: number;
  readonly heartbeatIntervalMs: number;
  readonly rebalanceTimeoutMs: number;
}

export interface ClientSettings {
  readonly timing: Timing;
  readonly maxBytesPerPartition: number;
}

const CLIENT_OPTIONS = {
  sessionTimeoutMs: v.optional(integer(2, MAX_INT32), 30_000),
  heartbeatIntervalMs: CheckedLater,
  rebalanceTimeoutMs: v.optional(integer(1, MAX_INT32), 300_000),
  maxBytesPerPartition: v.optional(integer(1, MAX_INT32), 256 * 1024),
} satisfies Schemas<ClientOptions>;

/** `client` is the name of the function that takes the options. */
export function checkClientOptions(client: string, options: ClientOptions): ClientSettings {
  const { maxBytesPerPartition, ...timing } = parseOptions(
    `The options of ${client}`,
    options,
    CLIENT_OPTIONS,
  );
  const { sessionTimeoutMs, heartbeatIntervalMs: asked = Math.ceil(sessionTimeoutMs / 10) } = timing;
  const heartbeatIntervalMs = checkInteger('heartbeatIntervalMs', asked, 1, sessionTimeoutMs - 1);
  return { timing: { ...timing, heartbeatIntervalMs }, maxBytesPerPartition };
}

/** How long `close` waits for the broker to take the member's leave, and then for other calls. */
const LEAVE_TIMEOUT_MS = 5000;
const DRAIN_TIMEOUT_MS = 1000;

/** A whole `KafkaConnection` on top of one library. */
export async function connectThrough(
  driver: Driver,
  { timing, maxBytesPerPartition }: ClientSettings,
): Promise<KafkaConnection> {
  const brokers = new Brokers(driver);
  const cluster = new Cluster(brokers);
  const calls = new InFlight();
  let closed: Promise<void> | undefined;
  const call: Call = async (doing, work) => {
    if (closed) throw new KeyGroupsError('CLOSED', `Could not ${doing}: the connection is closed`);
    try {
      return await calls.track(work());
    } catch (error) {
      throw typedFailure(error, doing);
    }
  };
  const fetcher = new Fetcher(cluster, maxBytesPerPartition, (codec, bytes) =>
    driver.decompress(codec, bytes),
  );
  const membership = new Membership({ cluster, codec: driver.consumerProtocol, timing, call });
  const batchLimit = new BatchLimit();

  const close = async (): Promise<void> => {
    await within(LEAVE_TIMEOUT_MS, membership.leave());
    await within(DRAIN_TIMEOUT_MS, calls.settled());
    brokers.close();
    await calls.settled();
  };

  try {
    await driver.retryFirstContact(() => call('connect to Kafka', () => brokers.metadata([])));
  } catch (error) {
    await close();
    throw error;
  }
  return {
    join: (request) =>
      call(`join the group ${request.group} on ${(request.topics ?? [request.topic]).join(', ')}`, () =>
        membership.join(request),
      ),
    read: (request) => call(`read ${request.topic}-${request.partition}`, () => fetcher.read(request)),
    bounds: (at) => call(`find the offsets of ${at.topic}-${at.partition}`, () => cluster.bounds(at)),
    // One request holds one record batch, which the broker appends whole. Nothing is sent twice from here.
    append: (batch) =>
      call(`append to ${batch.topic}-${batch.partition}`, () =>
        cluster.askLeader(batch, (link) => link.produce([{ ...batch, firstSequence: 0 }]), 'records'),
      ),
    describe: ({ topic }) =>
      call(`describe ${topic}`, async () => ({
        partitionCount: await cluster.partitionCount(topic),
        config: await brokers
          .askAny((link) => link.topicConfig(topic))
          .catch((error: unknown) => {
            if (!answered(error, 'TOPIC_AUTHORIZATION_FAILED')) throw error;
            return undefined;
          }),
      })),
    partitionCount: ({ topic }) => call(`describe ${topic}`, () => cluster.partitionCount(topic)),
    topicId: ({ topic }) => call(`describe ${topic}`, () => cluster.topicId(topic)),
    memberCount: ({ group }) =>
      call(`describe the group ${group}`, async () => {
        return (await cluster.askCoordinator({ type: 0, key: group }, (link) => link.describeGroup(group)))
          .length;
      }),
    producer: (request) =>
      call(`open the producer ${request.id}`, async () => {
        const { transactions, progress } = await Transactions.open(cluster, request, batchLimit);
        return {
          progress,
          send: (records, next) => call(`send as ${request.id}`, () => transactions.send(records, next)),
        };
      }),
    close: () => (closed ??= close()),
  };
}
