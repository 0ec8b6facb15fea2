// No exported type here mentions kafkajs, so the declarations check for a user who has not installed it.
import type { Kafka, PartitionAssigner } from 'kafkajs';
import { checkObject } from '../../base/arguments.js';
import { describe, invalid, KeyGroupsError } from '../../base/errors.js';
import type { KafkaClient } from '../client.js';
import { connectThrough } from '../protocol/connection.js';
import { checkClientOptions, type ClientOptions } from '../protocol/options.js';
import { usersAssignor } from './assigners.js';
import { kafkajsDriver } from './driver.js';
import { internalsOf } from './internals.js';

export interface KafkajsOptions extends ClientOptions {
  /**
   * kafkajs `PartitionAssigner`s, in order of preference, instead of the sticky assignment. With them a
   * member reads one topic, advertises nothing, and closes all its partitions in a rebalance.
   */
  partitionAssigners?: readonly ((context: never) => unknown)[] | undefined;
}

/** Adapts a kafkajs `Kafka`, which holds the brokers, TLS, SASL and logging settings. */
export function kafkajsClient(
  kafka: { consumer(config: never): unknown },
  options: KafkajsOptions = {},
): KafkaClient {
  if (typeof kafka?.consumer !== 'function') {
    throw invalid(`kafkajsClient takes a kafkajs Kafka, not ${describe(kafka)}; pass new Kafka({ brokers })`);
  }
  const { partitionAssigners, ...common } = checkObject('The options of kafkajsClient', options);
  const settings = checkClientOptions('kafkajsClient', common);
  const assigners = partitionAssigners as readonly PartitionAssigner[] | undefined;
  if (assigners !== undefined && !isListOfFunctions(assigners)) {
    throw invalid('partitionAssigners must be an array of one or more kafkajs partition assigners');
  }
  return {
    async connect() {
      const kafkajs = await loadKafkajs();
      const internals = internalsOf(kafka as Kafka);
      const assignor = assigners && usersAssignor(assigners, internals);
      return connectThrough(kafkajsDriver(kafkajs, internals), settings, assignor);
    },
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
