// The public surface of `keygroups/kafka`, and nothing else.
export { kafkaChangelog, type KafkaChangelogOptions } from './changelog.js';
export type {
  KafkaAssignment,
  KafkaBatch,
  KafkaBounds,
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
} from './client/types.js';
export type { ConsumerChangelogOptions } from './runtime/options.js';
export { platformaticClient, type PlatformaticConnection } from './client/platformatic.js';
export type { ClientOptions } from './client/connection.js';
export { kafkajsClient } from './client/kafkajs.js';
export {
  type TestConsumer,
  testConsumer,
  type TestConsumerOptions,
  type TestMessage,
} from './test-consumer.js';
export type { Partitioner } from './partitioners.js';
export type { MovedPartition, RepartitionOptions } from './repartition.js';
export { repartition } from './repartition.js';
export { runConsumer, startConsumer } from './runtime/member.js';
export type { Consumer, ConsumerOptions, EmittedRecord, PartitionContext } from './runtime/options.js';
export type { ConsumerStatus, PartitionStatus } from './runtime/query.js';
