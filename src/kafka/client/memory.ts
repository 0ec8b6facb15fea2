import { randomUUID } from 'node:crypto';
import { KeyGroupsError, invalid } from '../../base/errors.js';
import { commonCount, javaPartition } from '../partitioners.js';
import { Bell, within } from '../waiting.js';
import { assignPartitions } from './assignment.js';
import type {
  KafkaBatch,
  KafkaClient,
  KafkaConnection,
  KafkaRead,
  KafkaPartition,
  KafkaProducer,
  KafkaTopic,
  KafkaBounds,
  KafkaMessage,
  KafkaAssignment,
  KafkaJoin,
} from './types.js';

export interface MemoryClientOptions extends MemberOptions {
  /** Of one read. Default 1,000. */
  readonly maxMessages?: number | undefined;
}

/** How long a read waits for a message. */
const READ_WAIT_MS = 100;

/** A client of a cluster in memory. */
export function memoryClient(cluster: MemoryCluster, options: MemoryClientOptions = {}): KafkaClient {
  return { connect: async () => connect(cluster, options) };
}

function connect(cluster: MemoryCluster, options: MemoryClientOptions): KafkaConnection {
  const member = new GroupMember(options);
  /** One for each read that waits. */
  const reads = new Set<Bell>();
  let group: Group | undefined;
  let closed = false;

  const whileOpen =
    <Request, Reply>(call: (request: Request) => Reply | Promise<Reply>) =>
    async (request: Request): Promise<Reply> => {
      if (closed) throw new KeyGroupsError('CLOSED', 'The connection is closed; make a new one');
      return call(request);
    };

  async function read(request: KafkaRead): Promise<KafkaBatch | undefined> {
    const log = cluster.log(request);
    const readNow = (): KafkaBatch | undefined => log.read(request, options.maxMessages ?? 1000);
    const batch = readNow();
    if (batch?.nextOffset !== request.offset || batch.truncatedAt !== undefined) return batch;
    const wake = new Bell();
    reads.add(wake);
    log.readers.add(wake);
    await within(READ_WAIT_MS, wake.next());
    reads.delete(wake);
    log.readers.delete(wake);
    return readNow();
  }

  return {
    join: whileOpen((request) => (group = cluster.group(request.group)).join(member, request)),
    read: whileOpen(read),
    bounds: whileOpen((at) => cluster.log(at).bounds),
    append: whileOpen(({ records, ...at }) => records.map((record) => cluster.log(at).append(record))[0]!),
    describe: whileOpen(({ topic }) => cluster.describe(topic)),
    partitionCount: whileOpen(({ topic }) => cluster.describe(topic).partitionCount),
    topicId: whileOpen(({ topic }) => cluster.topicId(topic)),
    memberCount: whileOpen((request) => cluster.group(request.group).members.size),
    producer: whileOpen(({ id, partition }) => cluster.producer(id, partition)),
    async close() {
      closed = true;
      for (const wake of reads) wake.ring();
      group?.leave(member);
    },
  };
}

const DEFAULT_CONFIG = { 'cleanup.policy': 'delete', 'max.message.bytes': '1048588' };

interface Topic {
  readonly id: string;
  readonly logs: PartitionLog[];
  readonly config: KafkaTopic['config'];
}

export interface MemoryTransaction {
  append(at: KafkaPartition, record: MemoryRecord): void;
  end(outcome: 'committed' | 'aborted'): void;
}

/** Kafka's topics, groups and transactions, in this thread's memory. `memoryClient` connects to it. */
export class MemoryCluster {
  readonly #topics = new Map<string, Topic>();
  readonly #groups = new Map<string, Group>();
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
    for (const group of this.#groups.values()) group.notify();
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

  group(name: string): Group {
    const group = this.#groups.get(name) ?? new Group((topics) => this.#commonCount(topics));
    this.#groups.set(name, group);
    return group;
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
        const transaction = this.transaction();
        for (const { record, ...at } of placed) transaction.append(at, record);
        transaction.end('committed');
        state.progress = progress;
      },
    };
  }

  #topic(name: string): Topic {
    const known = this.#topics.get(name);
    if (known) return known;
    throw new KeyGroupsError('NOT_FOUND', `There is no topic ${name}; create it`);
  }

  #commonCount(topics: readonly string[]): number {
    const counts = topics.map((topic) => this.describe(topic).partitionCount);
    return commonCount(topics, counts);
  }
}

export type MemoryRecord = Pick<KafkaMessage, 'key' | 'value'> & {
  readonly headers?: KafkaMessage['headers'] | undefined;
  readonly timestamp?: number | undefined;
};

export interface TransactionState {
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
  /** Rung when it grows. */
  readonly readers = new Set<Bell>();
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
    for (const reader of this.readers) reader.ring();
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

export interface MemberOptions {
  /** Partitions are dealt out in the order of these. */
  readonly clientId?: string | undefined;
  /** How long the member takes to hear of a change. Default 0. */
  readonly heartbeatIntervalMs?: number | undefined;
  /** How long a rebalance waits for members to join again. Default 300,000. */
  readonly rebalanceTimeoutMs?: number | undefined;
}

/** A connection's place in a group. */
export class GroupMember {
  readonly options: MemberOptions;
  request!: KafkaJoin;
  /** Set while it waits for a rebalance to end. */
  joining: { resolve(assignment: KafkaAssignment): void; reject(error: unknown): void } | undefined;
  current: { partitionCount: number; revoked: AbortController; lost: AbortController } | undefined;
  heartbeat: NodeJS.Timeout | undefined;

  constructor(options: MemberOptions) {
    this.options = options;
  }
}

/** A consumer group's coordinator. */
export class Group {
  readonly members = new Set<GroupMember>();
  /** By `<topic>/<partition>`. */
  readonly offsets = new Map<string, bigint>();
  readonly #countOf: (topics: readonly string[]) => number;
  /** Runs while the group rebalances. */
  #deadline: NodeJS.Timeout | undefined;

  constructor(countOf: (topics: readonly string[]) => number) {
    this.#countOf = countOf;
  }

  async join(member: GroupMember, request: KafkaJoin): Promise<KafkaAssignment> {
    const topics = topicsOf(request);
    this.#countOf(topics);
    const other = [...this.members].find(
      (one) => one !== member && topicsOf(one.request).join() !== topics.join(),
    );
    if (other)
      throw invalid(`The group ${request.group} reads ${topicsOf(other.request).join()}; use another`);
    const wasDropped = !this.members.has(member);
    if (wasDropped) member.current?.lost.abort();
    member.current?.revoked.abort();
    member.request = wasDropped ? { ...request, holding: [] } : request;
    this.members.add(member);
    return new Promise((resolve, reject) => {
      member.joining = { resolve, reject };
      this.#rebalance();
    });
  }

  leave(member: GroupMember): void {
    clearTimeout(member.heartbeat);
    member.joining?.reject(new KeyGroupsError('CLOSED', 'The connection is closed; make a new one'));
    member.joining = undefined;
    if (this.members.delete(member)) this.#rebalance();
  }

  /** Has each member ask for news after its heartbeat interval. */
  notify(): void {
    for (const member of this.members)
      member.heartbeat ??= setTimeout(() => {
        member.heartbeat = undefined;
        this.#heartbeat(member);
      }, member.options.heartbeatIntervalMs ?? 0);
  }

  #heartbeat(member: GroupMember): void {
    const { current, request } = member;
    if (!current) return;
    if (!this.members.has(member) || this.#partitionCount(request) !== current.partitionCount)
      current.lost.abort();
    if (current.lost.signal.aborted || this.#deadline) current.revoked.abort();
  }

  #rebalance(): void {
    const members = [...this.members];
    if (members.every((member) => member.joining)) return this.#assign();
    const timeoutMs = Math.max(...members.map(({ options }) => options.rebalanceTimeoutMs ?? 300_000));
    this.#deadline ??= setTimeout(() => {
      for (const member of this.members) if (!member.joining) this.members.delete(member);
      this.#assign();
    }, timeoutMs);
    this.notify();
  }

  #assign(): void {
    clearTimeout(this.#deadline);
    this.#deadline = undefined;
    const members = [...this.members];
    if (members.length === 0) return;
    const partitionCount = this.#partitionCount(members[0]!.request);
    const claims = members.map(({ options, request: { holding = [] } }, at) => {
      return { memberId: `${options.clientId ?? ''} ${at}`, generationId: 0, owned: holding, holding };
    });
    const ownerAt = assignPartitions(claims, partitionCount).map((owner) =>
      claims.findIndex(({ memberId }) => memberId === owner),
    );
    const owners = ownerAt.map((at) => members[at]?.request.advertise);
    for (const [at, member] of members.entries()) {
      const { request, joining } = member;
      const current = { partitionCount, revoked: new AbortController(), lost: new AbortController() };
      Object.assign(member, { current, joining: undefined });
      joining!.resolve({
        partitions: [...ownerAt.keys()].filter((partition) => ownerAt[partition] === at),
        partitionCount,
        owners,
        revoked: current.revoked.signal,
        lost: current.lost.signal,
        heartbeat: async () => this.#heartbeat(member),
        commit: async (partition, offset, topic = request.topic) => {
          if (!this.members.has(member))
            throw new KeyGroupsError('UNAVAILABLE', 'The group dropped this member');
          this.offsets.set(`${topic}/${partition}`, offset);
        },
      });
    }
  }

  #partitionCount({ topic }: KafkaJoin): number {
    return this.#countOf([topic]);
  }
}

function topicsOf({ topic, topics }: KafkaJoin): string[] {
  return topics?.toSorted() ?? [topic];
}
