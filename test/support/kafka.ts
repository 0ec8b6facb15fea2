import { randomUUID } from 'node:crypto';
import kafkajs, {
  type Admin,
  type CompressionTypes,
  type KafkaConfig,
  type Message,
  type Producer,
} from 'kafkajs';
import { onTestFinished, vi } from 'vitest';
import type { KafkaClient, KafkaConnection, KafkaMessage } from '../../src/kafka/client/types.js';
import { kafkajsClient } from '../../src/kafka/client/kafkajs.js';
import { platformaticClient } from '../../src/kafka/client/platformatic.js';
import type { ClientOptions } from '../../src/kafka/client/connection.js';

/** For the broker that `scripts/with-kafka` started. */
export function testKafka(config: Partial<KafkaConfig> = {}): kafkajs.Kafka {
  const broker = process.env.KEYGROUPS_TEST_KAFKA;
  if (!broker) throw new Error('There is no broker; run `npm run test:broker`');
  return new kafkajs.Kafka({
    brokers: [broker],
    logLevel: kafkajs.logLevel.NOTHING,
    connectionTimeout: 30_000,
    retry: { initialRetryTime: 50, retries: 10 },
    ...config,
  });
}

/** It hears of a rebalance quickly, and a busy machine does not end its session. */
export function testClient(options: ClientOptions = {}, config?: Partial<KafkaConfig>): KafkaClient {
  return kafkajsClient(testKafka(config), { sessionTimeoutMs: 60_000, heartbeatIntervalMs: 50, ...options });
}

export const CLIENT_NAMES = ['platformatic', 'kafkajs'] as const;
export type ClientName = (typeof CLIENT_NAMES)[number];

interface Reach {
  brokers?: string[];
  clientId?: string;
  /** Of the SASL PLAIN user `ada`. */
  password?: string;
  requestTimeout?: number;
  retries?: number;
}

/** Like `testClient`, on either library. */
export function namedClient(name: ClientName, options: ClientOptions = {}, reach: Reach = {}): KafkaClient {
  const {
    brokers = [process.env.KEYGROUPS_TEST_KAFKA!],
    clientId = 'test',
    password,
    requestTimeout = 30_000,
    retries = 10,
  } = reach;
  const login = password === undefined ? undefined : { username: 'ada', password };
  if (name === 'kafkajs') {
    const retry = { initialRetryTime: 50, retries };
    return testClient(options, {
      brokers,
      clientId,
      requestTimeout,
      retry,
      reauthenticationThreshold: 500,
      ...(login && { sasl: { mechanism: 'plain', ...login } }),
    });
  }
  const sasl = login && { mechanism: 'PLAIN', ...login };
  return platformaticClient(
    {
      bootstrapBrokers: brokers,
      clientId,
      connectTimeout: 30_000,
      requestTimeout,
      retries,
      retryDelay: 50,
      sasl,
    },
    { sessionTimeoutMs: 60_000, heartbeatIntervalMs: 50, ...options },
  );
}

/** Closed when the running test ends. */
export async function testConnection(client: KafkaClient = testClient()): Promise<KafkaConnection> {
  const connection = await client.connect();
  onTestFinished(() => connection.close());
  return connection;
}

/** Retries `check` until it stops throwing, with the patience that a loaded machine needs. */
export function eventually<T>(check: () => T | Promise<T>): Promise<T> {
  return vi.waitFor(check, { timeout: 60_000, interval: 25 });
}

export interface TestTopic {
  readonly topic: string;
  /** A group that nobody has used. */
  readonly group: string;
  readonly admin: Admin;
  readonly send: (messages: Message[], compression?: CompressionTypes) => Promise<void>;
  /** A producer whose `transaction()` works. */
  readonly transactionalProducer: () => Promise<Producer>;
  /** Moves the log's start, as retention does. */
  readonly deleteBefore: (partition: number, offset: number) => Promise<void>;
  /** By partition; -1 where the group has committed nothing. */
  readonly committedOffsets: () => Promise<number[]>;
}

/** A new topic, which lasts as long as the broker. Its clients are closed when the running test ends. */
export async function freshTopic(
  partitions: number,
  config: Record<string, string> = {},
): Promise<TestTopic> {
  const kafka = testKafka();
  const topic = `topic-${randomUUID()}`;
  const group = `group-${randomUUID()}`;
  const createPartitioner = kafkajs.Partitioners.DefaultPartitioner;
  const admin = await connected(kafka.admin());
  const producer = await connected(kafka.producer({ createPartitioner }));
  const configEntries = Object.entries(config).map(([name, value]) => ({ name, value }));
  await admin.createTopics({
    topics: [{ topic, numPartitions: partitions, configEntries }],
    waitForLeaders: false,
  });
  await eventually(() => admin.fetchTopicOffsets(topic));
  await eventually(() => admin.fetchOffsets({ groupId: group, topics: [topic] })); // The coordinator is up.
  return {
    topic,
    group,
    admin,
    async send(messages, compression = kafkajs.CompressionTypes.None) {
      await producer.send({ topic, messages, compression });
    },
    transactionalProducer: () =>
      connected(kafka.producer({ createPartitioner, transactionalId: randomUUID(), idempotent: true })),
    deleteBefore: (partition, offset) =>
      admin.deleteTopicRecords({ topic, partitions: [{ partition, offset: String(offset) }] }),
    async committedOffsets() {
      const [found] = await admin.fetchOffsets({ groupId: group, topics: [topic] });
      return found!.partitions.sort((a, b) => a.partition - b.partition).map(({ offset }) => Number(offset));
    },
  };
}

/** Everything from `offset` to the log's present end. */
export async function readToEnd(
  connection: KafkaConnection,
  topic: string,
  { partition = 0, offset = 0n } = {},
): Promise<KafkaMessage[]> {
  const { end } = await connection.bounds({ topic, partition });
  const messages: KafkaMessage[] = [];
  while (offset < end) {
    const batch = (await connection.read({ topic, partition, offset }))!;
    messages.push(...batch.messages);
    offset = batch.nextOffset;
  }
  return messages;
}

async function connected<T extends Admin | Producer>(client: T): Promise<T> {
  await client.connect();
  onTestFinished(() => client.disconnect());
  return client;
}
