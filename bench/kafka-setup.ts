// What the Kafka benchmarks share: the broker of `scripts/with-kafka`, topics and members.
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import kafkajs, { type Message } from 'kafkajs';
import {
  type ClientOptions,
  type ConsumerOptions,
  type KafkaClient,
  kafkajsClient,
  platformaticClient,
  runConsumer,
} from 'keygroups/kafka';

const SEND_BATCH = 2000;

export interface KafkaBench {
  readonly client: 'platformatic' | 'kafkajs';
  readonly messages: number;
  readonly keys: number;
  readonly stateMb: number;
  readonly runs: number;
  readonly store: string;
  readonly dir: string;
}

function brokerAddress(): string {
  const broker = process.env.KEYGROUPS_TEST_KAFKA;
  if (!broker) throw new Error('There is no broker; run `npm run bench:kafka`');
  return broker;
}

export function clientOf(
  { client }: KafkaBench,
  options: ClientOptions = {},
  clientId = 'bench',
): KafkaClient {
  return client === 'kafkajs'
    ? kafkajsClient(kafka(clientId), options)
    : platformaticClient({ bootstrapBrokers: [brokerAddress()], clientId }, options);
}

export function kafka(clientId = 'bench'): kafkajs.Kafka {
  const logLevel = kafkajs.logLevel.NOTHING;
  return new kafkajs.Kafka({ clientId, brokers: [brokerAddress()], logLevel, connectionTimeout: 30_000 });
}

export async function createTopic(numPartitions: number): Promise<string> {
  const topic = `bench-${randomUUID()}`;
  const admin = kafka().admin();
  await admin.connect();
  await admin.createTopics({ topics: [{ topic, numPartitions }], waitForLeaders: false });
  // A topic is listed before its partitions take records. Each has to answer for its offsets first.
  while (!(await admin.fetchTopicOffsets(topic).catch(() => undefined))) await sleep(50);
  await admin.disconnect();
  return topic;
}

export async function send(topic: string, count: number, message: (index: number) => Message): Promise<void> {
  // A retry would send a whole request again, with the partitions that had taken their share.
  const retry = { retries: 0 };
  const producer = kafka().producer({ createPartitioner: kafkajs.Partitioners.DefaultPartitioner, retry });
  await producer.connect();
  for (let sent = 0; sent < count; sent += SEND_BATCH) {
    const length = Math.min(SEND_BATCH, count - sent);
    await producer.send({ topic, messages: Array.from({ length }, (_, i) => message(sent + i)) });
  }
  await producer.disconnect();
}

export interface Member {
  /** Fails if the consumer does. */
  until(condition: () => boolean): Promise<void>;
  stop(): Promise<void>;
}

export function startMember(options: ConsumerOptions): Member {
  const stopping = new AbortController();
  const done = runConsumer({ ...options, signal: stopping.signal });
  return {
    async until(condition) {
      while (!condition()) await Promise.race([sleep(5), done]);
    },
    stop() {
      stopping.abort();
      return done;
    },
  };
}
