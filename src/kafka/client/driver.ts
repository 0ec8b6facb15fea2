// What a Kafka library has to supply: sockets, logins, and the encoding of single requests. Which broker to
// ask, the group loop and transactions are written once, in this folder, on top of it.
import type { KafkaOutput, KafkaPartition } from './types.js';
import type { FetchedPartition } from './requests.js';

export interface Driver {
  /** The brokers to start from. */
  seeds(): Promise<Address[]>;
  /** Connects and logs in. If `signal` aborts first, it leaves nothing open. */
  dial(address: Address, signal: AbortSignal): Promise<Link>;
  /** Repeats the first contact with the brokers as often as the user's settings say, while it is UNAVAILABLE. */
  retryFirstContact(attempt: () => Promise<unknown>): Promise<unknown>;
  /** `codec` is the number in a record batch's attributes, from 1 to 4. */
  decompress(codec: number, bytes: Buffer): Buffer | Promise<Buffer>;
  readonly consumerProtocol: ConsumerProtocol;
}

export interface Address {
  readonly host: string;
  readonly port: number;
}

/**
 * One socket to one broker, which gets one request at a time. An error code in a reply rejects with a
 * `BrokerError`, except where the result has an `errorCode` of its own. Reads are read-committed.
 */
export interface Link {
  isOpen(): boolean;
  /** At once, whatever is in progress. */
  close(): void;

  metadata(topics: readonly string[]): Promise<Metadata>;
  topicConfig(topic: string): Promise<Record<string, string>>;
  findCoordinator(coordinated: Coordinated): Promise<Address>;

  fetch(reads: readonly FetchRequest[], maxWaitMs: number): Promise<FetchedPartition[]>;
  /** `timestamp` is `LOG_START` or `LOG_END`. */
  listOffset(at: KafkaPartition, timestamp: number, isolation: number): Promise<bigint>;
  /** The latest epoch up to `leaderEpoch` that the log knows, and where it ends. Both are -1 if there is none. */
  endOfEpoch(at: KafkaPartition, leaderEpoch: number): Promise<{ leaderEpoch: number; endOffset: bigint }>;

  /** A member without an id gets only that, and has to ask again with it. */
  joinGroup(request: JoinRequest): Promise<Joined | { memberId: string }>;
  syncGroup(generation: Generation, assignments: readonly MemberBytes[]): Promise<Buffer>;
  heartbeat(generation: Generation): Promise<unknown>;
  commitOffset(generation: Generation, at: KafkaPartition, offset: bigint): Promise<unknown>;
  leaveGroup(group: string, memberId: string): Promise<unknown>;
  /** The assignment of each member, which is empty during a rebalance. */
  describeGroup(group: string): Promise<Buffer[]>;

  /** Waits for all in-sync replicas. At most one batch for each partition. Resolves to the first one's offset. */
  produce(batches: readonly OutgoingBatch[], producer?: ProducerId): Promise<bigint>;
  initProducer(id: string, timeoutMs: number): Promise<Omit<ProducerId, 'transactionalId'>>;
  addPartitions(producer: ProducerId, partitions: readonly KafkaPartition[]): Promise<unknown>;
  addGroup(producer: ProducerId, group: string): Promise<unknown>;
  /** Commits offset 0 with this metadata, as part of the transaction. */
  commitMetadata(producer: ProducerId, group: string, at: KafkaPartition, metadata: string): Promise<unknown>;
  endTransaction(producer: ProducerId, commit: boolean): Promise<unknown>;
  /** Fails with UNSTABLE_OFFSET_COMMIT while a transaction that changes it is still being applied. */
  stableMetadata(group: string, at: KafkaPartition): Promise<string | null>;
}

export interface Metadata {
  readonly brokers: readonly (Address & { nodeId: number })[];
  readonly topics: readonly {
    readonly errorCode: number;
    readonly id: string;
    /** In any order. `leader` is a node id, or -1. */
    readonly partitions: readonly { partition: number; leader: number }[];
  }[];
}

/** A consumer group (type 0) or a transactional id (type 1). */
export interface Coordinated {
  readonly type: 0 | 1;
  readonly key: string;
}

export interface FetchRequest extends KafkaPartition {
  readonly offset: bigint;
  readonly maxBytes: number;
}

export interface JoinRequest {
  readonly group: string;
  readonly memberId: string;
  readonly sessionTimeoutMs: number;
  readonly rebalanceTimeoutMs: number;
  /** In order of preference. */
  readonly protocols: readonly { name: string; metadata: Buffer }[];
}

export interface Joined {
  readonly memberId: string;
  readonly generationId: number;
  readonly protocol: string;
  /** Their subscriptions. Only the group's leader gets any. */
  readonly members: readonly MemberBytes[];
}

export interface MemberBytes {
  readonly memberId: string;
  readonly bytes: Buffer;
}

export interface Generation {
  readonly group: string;
  readonly generationId: number;
  readonly memberId: string;
}

export interface ProducerId {
  readonly transactionalId: string;
  readonly producerId: bigint;
  readonly producerEpoch: number;
}

export interface OutgoingBatch extends KafkaPartition {
  readonly records: readonly Omit<KafkaOutput, 'topic'>[];
  readonly firstSequence: number;
}

/** Version 0 of what the members of a consumer group tell each other. */
export interface ConsumerProtocol {
  encodeSubscription(topics: readonly string[], userData: Buffer): Buffer;
  decodeSubscription(bytes: Buffer): { topics: string[]; userData: Buffer | null };
  encodeAssignment(partitions: Record<string, number[]>, userData: Buffer): Buffer;
  /** No bytes at all are an assignment of nothing. */
  decodeAssignment(bytes: Buffer): { partitions: Record<string, number[]>; userData: Buffer | null };
}

export const LOG_START = -2;
export const LOG_END = -1;
export const READ_UNCOMMITTED = 0;
export const READ_COMMITTED = 1;
export const ALL_IN_SYNC_REPLICAS = -1;
export const TOPIC_RESOURCE = 2;

/** Groups a request's items as the protocol nests them. */
export function byTopic<T extends { topic: string }>(items: readonly T[]): [topic: string, items: T[]][] {
  const topics = new Map<string, T[]>();
  for (const item of items) {
    if (!topics.get(item.topic)?.push(item)) topics.set(item.topic, [item]);
  }
  return [...topics];
}
