// A Kafka in this thread's memory, for `testConsumer`. A group has one member, which gets every partition.
import { randomUUID } from 'node:crypto';
import { invalid, KeyGroupsError } from '../../base/errors.js';
import { commonCount, javaPartition } from '../partitioners.js';
import { Notifier, within } from '../../base/waiting.js';
import type {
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
  KafkaTopic,
} from './types.js';

/** How long a read waits for a message. */
const READ_WAIT_MS = 100;

/** `maxMessages` is the size of one read. */
export function memoryClient(cluster: MemoryCluster, maxMessages = 1000): KafkaClient {
  return { connect: async () => connect(cluster, maxMessages) };
}

function connect(cluster: MemoryCluster, maxMessages: number): KafkaConnection {
  /** One for each read that waits. */
  const reads = new Set<Notifier>();
  let closed = false;

  const whileOpen =
    <Request, Reply>(call: (request: Request) => Reply | Promise<Reply>) =>
    async (request: Request): Promise<Reply> => {
      if (closed) throw new KeyGroupsError('CLOSED', 'The connection is closed; make a new one');
      return call(request);
    };

  async function read(request: KafkaRead): Promise<KafkaBatch | undefined> {
    const log = cluster.log(request);
    const readNow = (): KafkaBatch | undefined => log.read(request, maxMessages);
    const batch = readNow();
    if (batch?.nextOffset !== request.offset || batch.truncatedAt !== undefined) return batch;
    const wake = new Notifier();
    reads.add(wake);
    log.readers.add(wake);
    await within(READ_WAIT_MS, wake.next());
    reads.delete(wake);
    log.readers.delete(wake);
    return readNow();
  }

  return {
    join: whileOpen((request) => assignAll(cluster, request)),
    read: whileOpen(read),
    bounds: whileOpen((at) => cluster.log(at).bounds),
    offsetAt: whileOpen((at) => cluster.log(at).offsetAt(at.timestamp)),
    append: whileOpen(({ records, ...at }) => records.map((record) => cluster.log(at).append(record))[0]!),
    describe: whileOpen(({ topic }) => cluster.describe(topic)),
    partitionCount: whileOpen(({ topic }) => cluster.describe(topic).partitionCount),
    topicId: whileOpen(({ topic }) => cluster.topicId(topic)),
    createTopic: whileOpen(({ topic, partitionCount, config }) =>
      cluster.setTopic(topic, partitionCount, config),
    ),
    memberCount: whileOpen(() => 0),
    producer: whileOpen(({ id, partition }) => cluster.producer(id, partition)),
    async close() {
      closed = true;
      for (const wake of reads) wake.notify();
    },
  };
}

function assignAll(
  cluster: MemoryCluster,
  { topic, topics = [topic], advertise }: KafkaJoin,
): KafkaAssignment {
  const partitionCount = cluster.commonCount(topics);
  const partitions = Array.from({ length: partitionCount }, (_, partition) => partition);
  const { signal: never } = new AbortController();
  return {
    partitions,
    outgoing: [],
    incoming: [],
    partitionCount,
    memberCount: 1,
    owners: partitions.map(() => advertise),
    revoked: never,
    lost: never,
    async heartbeat() {},
    async commit() {},
  };
}

const DEFAULT_CONFIG = {
  'cleanup.policy': 'delete',
  'max.message.bytes': '1048588',
  'delete.retention.ms': '86400000',
};

interface Topic {
  readonly id: string;
  readonly logs: PartitionLog[];
  readonly config: KafkaTopic['config'];
}

/** Kafka's topics and producers. */
export class MemoryCluster {
  /** If it is set, a topic that is missing is created on first use, with this many partitions. */
  defaultPartitionCount: number | undefined;
  /** Hears of each transaction that a producer commits. */
  onSent: ((records: readonly KafkaOutput[]) => void) | undefined;
  protected readonly topics = new Map<string, Topic>();
  readonly #producers = new Map<string, { generation: number; progress?: string }>();

  /** Creates the topic, or adds partitions to it. */
  setTopic(topic: string, partitionCount: number, config: KafkaTopic['config'] = {}): void {
    const known = this.topics.get(topic) ?? {
      id: randomUUID(),
      logs: [],
      config: { ...DEFAULT_CONFIG, ...config },
    };
    this.topics.set(topic, known);
    for (let partition = known.logs.length; partition < partitionCount; partition++)
      known.logs.push(this.newLog({ topic, partition }));
  }

  describe(topic: string): KafkaTopic {
    const { logs, config } = this.#topic(topic);
    return { partitionCount: logs.length, config };
  }

  topicId(topic: string): string {
    return this.#topic(topic).id;
  }

  log({ topic, partition }: KafkaPartition): PartitionLog {
    const log = this.topics.get(topic)?.logs[partition];
    if (log) return log;
    throw new KeyGroupsError('NOT_FOUND', `There is no partition ${partition} of ${topic}; create it`);
  }

  commonCount(topics: readonly string[]): number {
    const counts = topics.map((topic) => this.describe(topic).partitionCount);
    return commonCount(topics, counts);
  }

  /** Fences every earlier producer with this id. */
  producer(id: string, home: number): KafkaProducer {
    const state = this.#producers.get(id) ?? { generation: 0 };
    this.#producers.set(id, state);
    const generation = ++state.generation;
    return {
      progress: state.progress,
      send: async (records, progress) => {
        if (state.generation !== generation)
          throw new KeyGroupsError('FENCED', `A newer producer has the id ${id}; open another`);
        const placed = records.map((record) => {
          const { topic, key } = record;
          const { partitionCount } = this.describe(topic);
          const partition =
            record.partition ?? (key ? javaPartition(key, partitionCount) : home % partitionCount);
          if (partition >= partitionCount)
            throw invalid(`${topic} has no partition ${partition}; give it more partitions`);
          return { ...record, partition };
        });
        this.onSent?.(records);
        this.commit(placed);
        if (progress !== undefined) state.progress = progress;
      },
    };
  }

  protected newLog(at: KafkaPartition): PartitionLog {
    return new PartitionLog(at);
  }

  protected commit(records: readonly (KafkaPartition & MemoryRecord)[]): void {
    for (const record of records) this.log(record).append(record);
  }

  #topic(name: string): Topic {
    if (this.defaultPartitionCount) this.setTopic(name, this.defaultPartitionCount);
    const known = this.topics.get(name);
    if (known) return known;
    throw new KeyGroupsError('NOT_FOUND', `There is no topic ${name}; create it`);
  }
}

export type MemoryRecord = Omit<KafkaOutput, 'topic' | 'partition'>;

/** One partition's log. A message's offset is its index. */
export class PartitionLog {
  /** Notified when it grows. */
  readonly readers = new Set<Notifier>();
  protected readonly messages: KafkaMessage[] = [];
  readonly #at: KafkaPartition;

  constructor(at: KafkaPartition) {
    this.#at = at;
  }

  get bounds(): KafkaBounds {
    const end = BigInt(this.messages.length);
    return { start: 0n, end, highWatermark: end };
  }

  offsetAt(timestamp: number): bigint | undefined {
    return this.read({ ...this.#at, offset: this.bounds.start }, Infinity)?.messages.find(
      (one) => one.timestamp >= timestamp,
    )?.offset;
  }

  /** Returns the offset. */
  append({ key, value, headers, timestamp = Date.now() }: MemoryRecord): bigint {
    const offset = BigInt(this.messages.length);
    const bytes = { key: key && Buffer.from(key), value: value && Buffer.from(value) };
    this.messages.push({ ...this.#at, offset, ...bytes, timestamp, headers: { ...headers } });
    for (const reader of this.readers) reader.notify();
    return offset;
  }

  read({ offset }: KafkaRead, maxMessages: number): KafkaBatch | undefined {
    const { start, end, highWatermark } = this.bounds;
    if (offset < start || offset > highWatermark) return undefined;
    const messages = this.messages.slice(Number(offset), Math.min(Number(offset) + maxMessages, Number(end)));
    return { messages, nextOffset: offset + BigInt(messages.length), end, highWatermark, leaderEpoch: 0 };
  }
}
