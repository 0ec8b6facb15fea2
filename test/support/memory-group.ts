// The Kafka in memory, with groups of many members and transactions that stay open.
import { invalid, KeyGroupsError } from '../../src/base/errors.js';
import { assignPartitions, NO_CLAIM } from '../../src/kafka/client/assignment.js';
import { memoryClient, MemoryCluster, type MemoryRecord } from '../../src/kafka/client/memory.js';
import type {
  KafkaAssignment,
  KafkaClient,
  KafkaJoin,
  KafkaPartition,
} from '../../src/kafka/client/types.js';
import { ReplicatedLog, type Transaction } from './memory-log.js';

export class GroupCluster extends MemoryCluster {
  readonly #groups = new Map<string, Group>();

  override setTopic(...args: Parameters<MemoryCluster['setTopic']>): void {
    super.setTopic(...args);
    for (const group of this.#groups.values()) group.notify();
  }

  deleteTopic(topic: string): void {
    this.topics.delete(topic);
  }

  override log(at: KafkaPartition): ReplicatedLog {
    return super.log(at) as ReplicatedLog;
  }

  transaction() {
    const state: Transaction = { outcome: 'open' };
    const touched = new Set<ReplicatedLog>();
    return {
      append: (at: KafkaPartition, record: MemoryRecord) => {
        touched.add(this.log(at));
        this.log(at).append(record, state);
      },
      end(outcome: 'committed' | 'aborted') {
        state.outcome = outcome;
        for (const log of touched) log.appendMarker();
      },
    };
  }

  protected override newLog(at: KafkaPartition): ReplicatedLog {
    return new ReplicatedLog(at);
  }

  protected override commit(records: readonly (KafkaPartition & MemoryRecord)[]): void {
    const transaction = this.transaction();
    for (const record of records) transaction.append(record, record);
    transaction.end('committed');
  }

  group(name: string): Group {
    const group = this.#groups.get(name) ?? new Group((topics) => this.commonCount(topics));
    this.#groups.set(name, group);
    return group;
  }
}

export function groupClient(cluster: GroupCluster, options: MemberOptions = {}): KafkaClient {
  return {
    async connect() {
      const connection = await memoryClient(cluster, options.maxMessages).connect();
      const member = new GroupMember(options);
      let group: Group | undefined;
      let closed = false;
      return {
        ...connection,
        join: (request) =>
          closed ? connection.join(request) : (group = cluster.group(request.group)).join(member, request),
        memberCount: async (request) => cluster.group(request.group).members.size,
        close() {
          closed = true;
          group?.leave(member);
          return connection.close();
        },
      };
    },
  };
}

export interface MemberOptions {
  /** Of one read. */
  readonly maxMessages?: number | undefined;
  /** Partitions are dealt out in the order of these. */
  readonly clientId?: string | undefined;
  /** How long the member takes to hear of a change. Default 0. */
  readonly heartbeatIntervalMs?: number | undefined;
  /** How long a rebalance waits for members to join again. Default 300,000. */
  readonly rebalanceTimeoutMs?: number | undefined;
}

/** A connection's place in a group. */
class GroupMember {
  readonly options: MemberOptions;
  request!: KafkaJoin;
  /** Set while it waits for a rebalance to end. */
  joining: { resolve(assignment: KafkaAssignment): void; reject(error: unknown): void } | undefined;
  current:
    | {
        partitionCount: number;
        generationId: number;
        owned: number[];
        revoked: AbortController;
        lost: AbortController;
      }
    | undefined;
  heartbeat: NodeJS.Timeout | undefined;

  constructor(options: MemberOptions) {
    this.options = options;
  }
}

/** A consumer group's coordinator. */
class Group {
  readonly members = new Set<GroupMember>();
  /** By `<topic>/<partition>`. */
  readonly offsets = new Map<string, bigint>();
  readonly #countOf: (topics: readonly string[]) => number;
  #generationId = 0;
  /** Runs while the group rebalances. */
  #deadline: NodeJS.Timeout | undefined;

  constructor(countOf: (topics: readonly string[]) => number) {
    this.#countOf = countOf;
  }

  async join(member: GroupMember, request: KafkaJoin): Promise<KafkaAssignment> {
    const topics = topicsOf(request);
    this.#countOf(topics);
    const differs = (one: KafkaJoin) =>
      topicsOf(one).join() !== topics.join() || one.storeId !== request.storeId;
    if ([...this.members].some((one) => one !== member && differs(one.request)))
      throw invalid(
        `The members of ${request.group} have another store or other topics; stop them all first`,
      );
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
    const claims = members.map(({ options, request, current }, at) => {
      const { generationId = -1, owned = [] } = current ?? {};
      return { ...NO_CLAIM, ...request, memberId: `${options.clientId ?? ''} ${at}`, generationId, owned };
    });
    const shares = assignPartitions(claims, partitionCount);
    const owners = Array.from({ length: partitionCount }, (_, partition) => {
      return claims.find(({ holding }, at) => [...holding, ...shares[at]!.partitions].includes(partition))
        ?.advertise;
    });
    const generationId = ++this.#generationId;
    for (const [at, member] of members.entries()) {
      const { request, joining } = member;
      const signals = { revoked: new AbortController(), lost: new AbortController() };
      const current = { partitionCount, generationId, owned: shares[at]!.partitions, ...signals };
      Object.assign(member, { current, joining: undefined });
      joining!.resolve({
        ...shares[at]!,
        partitionCount,
        memberCount: members.length,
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
