// The public surface of `keygroups/kafka`, and nothing else.
export { kafkaChangelog, type KafkaChangelogOptions } from './changelog.js';
export type {
  KafkaAssignment,
  KafkaBatch,
  KafkaClient,
  KafkaConnection,
  KafkaJoin,
  KafkaMessage,
  KafkaOutput,
  KafkaPartition,
  KafkaProducer,
  KafkaRead,
  KafkaRecord,
  KafkaTopic,
} from './client.js';
export type { ConsumerChangelogOptions } from './runtime/consumer-changelog.js';
export { platformaticClient, type PlatformaticConnection } from './platformatic/client.js';
export type { ClientOptions } from './protocol/options.js';
export { kafkajsClient, type KafkajsOptions } from './kafkajs/client.js';
export type { ConsumerOptions } from './runtime/options.js';
export { runConsumer } from './runtime/run-consumer.js';
