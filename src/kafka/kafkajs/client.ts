// No exported type here mentions kafkajs, so the declarations check for a user who has not installed it.
import type { Kafka } from 'kafkajs';
import { describe, invalid, KeyGroupsError } from '../../base/errors.js';
import type { KafkaClient } from '../client.js';
import { connectThrough } from '../protocol/connection.js';
import { checkClientOptions, type ClientOptions } from '../protocol/options.js';
import { kafkajsDriver } from './driver.js';
import { internalsOf } from './internals.js';

/** Adapts a kafkajs `Kafka`, which holds the brokers, TLS, SASL and logging settings. */
export function kafkajsClient(
  kafka: { consumer(config: never): unknown },
  options: ClientOptions = {},
): KafkaClient {
  if (typeof kafka?.consumer !== 'function') {
    throw invalid(`kafkajsClient takes a kafkajs Kafka, not ${describe(kafka)}; pass new Kafka({ brokers })`);
  }
  const settings = checkClientOptions('kafkajsClient', options);
  return {
    async connect() {
      const kafkajs = await loadKafkajs();
      const internals = internalsOf(kafka as Kafka);
      return connectThrough(kafkajsDriver(kafkajs, internals), settings);
    },
  };
}

async function loadKafkajs() {
  try {
    return (await import('kafkajs')).default;
  } catch (cause) {
    throw new KeyGroupsError('UNSUPPORTED', 'Could not load kafkajs; run npm install kafkajs', { cause });
  }
}
