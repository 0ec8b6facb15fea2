// A Kafka in this thread's memory, for `testConsumer`. A group has one member, which gets every partition.
import { randomUUID } from 'node:crypto';
import { invalid, KeyGroupsError } from '../../base/errors.js';
import { commonCount, javaPartition } from '../partitioners.js';
import { Notifier, within } from '../waiting.js';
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

export interface MemoryTransaction {
  append(at: KafkaPartition, record: MemoryRecord): void;
  end(outcome: 'committed' | 'aborted'): void;
}

/** Kafka's topics and transactions. */
export class MemoryCluster {
  /** If it is set, a topic that is missing is created on first use, with this many partitions. */
  defaultPartitionCount: number | undefined;
  /** Hears of each transaction that a producer commits. */
  onSent: ((records: readonly KafkaOutput[]) => void) | undefined;
  readonly #topics = new Map<string, Topic>();
  readonly #producers = new Map<string, { generation: number; progress?: string }>();

  /** Creates the topic, or adds partitions to it. */
  setTopic(topic: string, partitionCount: number, config: KafkaTopic['config'] = {}): void {
    const known = this.#topics.get(topic) ?? {
      id: randomUUID(),
      logs: [],
      config: { ...DEFAULT_CONFIG, ...config },
    };
    this.#topics.set(topic, known);
    for (let partition = known.logs.length; partition < partitionCount; partition++)
      known.logs.push(new PartitionLog({ topic, partition }));
  }

  deleteTopic(topic: string): void {
    this.#topics.delete(topic);
  }

  describe(topic: string): KafkaTopic {
    const { logs, config } = this.#topic(topic);
    return { partitionCount: logs.length, config };
  }

  topicId(topic: string): string {
    return this.#topic(topic).id;
  }

  log({ topic, partition }: KafkaPartition): PartitionLog {
    const log = this.#topics.get(topic)?.logs[partition];
    if (log) return log;
    throw new KeyGroupsError('NOT_FOUND', `There is no partition ${partition} of ${topic}; create it`);
  }

  commonCount(topics: readonly string[]): number {
    const counts = topics.map((topic) => this.describe(topic).partitionCount);
    return commonCount(topics, counts);
  }

  transaction(): MemoryTransaction {
    const state: TransactionState = { outcome: 'open' };
    const touched = new Set<PartitionLog>();
    return {
      append: (at, record) => {
        touched.add(this.log(at));
        this.log(at).append(record, state);
      },
      end(outcome) {
        state.outcome = outcome;
        for (const log of touched) log.append(undefined);
      },
    };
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
          return { topic, partition, record };
        });
        this.onSent?.(records);
        const transaction = this.transaction();
        for (const { record, ...at } of placed) transaction.append(at, record);
        transaction.end('committed');
        if (progress !== undefined) state.progress = progress;
      },
    };
  }

  #topic(name: string): Topic {
    if (this.defaultPartitionCount) this.setTopic(name, this.defaultPartitionCount);
    const known = this.#topics.get(name);
    if (known) return known;
    throw new KeyGroupsError('NOT_FOUND', `There is no topic ${name}; create it`);
  }
}

type MemoryRecord = Omit<KafkaOutput, 'topic' | 'partition'>;

interface TransactionState {
  outcome: 'open' | 'committed' | 'aborted';
}

interface Entry {
  readonly leaderEpoch: number;
  /** Undefined for the marker that ends a transaction. */
  readonly message: KafkaMessage | undefined;
  readonly transaction: TransactionState | undefined;
}

/** One partition's log. An entry's offset is its index. */
export class PartitionLog {
  /** Notified when it grows. */
  readonly readers = new Set<Notifier>();
  readonly #at: KafkaPartition;
  readonly #entries: Entry[] = [];
  #start = 0;
  #stableEnd = 0;
  #leaderEpoch = 0;

  constructor(at: KafkaPartition) {
    this.#at = at;
  }

  get bounds(): KafkaBounds {
    while (this.#entries[this.#stableEnd] && this.#entries[this.#stableEnd]!.transaction?.outcome !== 'open')
      this.#stableEnd++;
    return {
      start: BigInt(this.#start),
      end: BigInt(this.#stableEnd),
      highWatermark: BigInt(this.#entries.length),
    };
  }

  offsetAt(timestamp: number): bigint | undefined {
    const readable = this.#entries.slice(this.#start, Number(this.bounds.end));
    return readable.find(({ message }) => message && message.timestamp >= timestamp)?.message?.offset;
  }

  /** Returns the offset. Without a record, it appends a transaction's marker. */
  append(record: MemoryRecord | undefined, transaction?: TransactionState): bigint {
    const offset = BigInt(this.#entries.length);
    const message = record && {
      ...this.#at,
      offset,
      key: record.key && Buffer.from(record.key),
      value: record.value && Buffer.from(record.value),
      timestamp: record.timestamp ?? Date.now(),
      headers: { ...record.headers },
    };
    this.#entries.push({ leaderEpoch: this.#leaderEpoch, message, transaction });
    for (const reader of this.readers) reader.notify();
    return offset;
  }

  read({ offset, leaderEpoch = -1 }: KafkaRead, maxEntries: number): KafkaBatch | undefined {
    const entries = this.#entries;
    const { start, ...ends } = this.bounds;
    const from = Number(offset);
    if (leaderEpoch >= 0) {
      const epochEnd = entries.findLastIndex((entry) => entry.leaderEpoch <= leaderEpoch) + 1;
      if (leaderEpoch > this.#leaderEpoch || (leaderEpoch < this.#leaderEpoch && epochEnd < from))
        return { messages: [], nextOffset: offset, ...ends, leaderEpoch, truncatedAt: BigInt(epochEnd) };
    }
    if (offset < start || from > entries.length) return undefined;
    const found = entries
      .slice(from, Math.min(from + maxEntries, Number(ends.end)))
      .filter((entry) => entry.leaderEpoch === entries[from]!.leaderEpoch);
    const messages = found.flatMap(({ message, transaction }) =>
      message && transaction?.outcome !== 'aborted' ? [message] : [],
    );
    const nextOffset = offset + BigInt(found.length);
    return { messages, nextOffset, ...ends, leaderEpoch: found[0]?.leaderEpoch ?? leaderEpoch };
  }

  /** Moves the start, as retention does. */
  deleteBefore(offset: number): void {
    this.#start = offset;
  }

  /** Elects a leader that has only the entries before `offset`. */
  electLeader(offset: number = this.#entries.length): void {
    this.#entries.length = offset;
    this.#stableEnd = Math.min(this.#stableEnd, offset);
    this.#leaderEpoch++;
  }
}
