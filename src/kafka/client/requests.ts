// Every request that keygroups sends to a broker: how it is written, and how its reply is read. Each has a fixed
// version that brokers from Kafka 2.3 to 4 know, unless its comment says otherwise.
// https://kafka.apache.org/protocol has the layouts.
import { BrokerError, CODES } from './failures.js';
import type { KafkaConnection, KafkaPartition } from './types.js';
import type { WireReader, WireWriter } from './wire.js';

export interface Request<T> {
  readonly api: readonly [name: string, key: number, version: number];
  readonly flexible?: boolean;
  /** What to send instead to a broker that lacks this version. */
  readonly orElse?: Request<T> | undefined;
  /** Which sockets it uses. Default 'other'. */
  readonly traffic?: Traffic;
  /** How long the broker may hold it on purpose. */
  readonly heldMs?: number;
  /** Whether the throttle time ends the reply. In most, it comes first. */
  readonly throttleLast?: boolean;
  write(body: WireWriter): unknown;
  /** It starts after the throttle time. An error code throws a `BrokerError`, unless the result has a place for it. */
  read(reply: WireReader): T;
}

export type Traffic = 'fetch' | 'produce' | 'group' | 'other';

export interface Address {
  readonly host: string;
  readonly port: number;
}

const NONE = -1;

function check(errorCode: number): void {
  if (errorCode !== 0) throw new BrokerError(errorCode);
}

const readError = (reply: WireReader): void => check(reply.int16());

// Lists of partitions, which the protocol nests by topic

function byTopic<T extends { topic: string }>(items: readonly T[]): [topic: string, items: T[]][] {
  const topics = new Map<string, T[]>();
  for (const item of items) {
    if (!topics.get(item.topic)?.push(item)) topics.set(item.topic, [item]);
  }
  return [...topics];
}

/** `write` adds what follows a partition's number, with its tags if it has any. */
function writePartitions<T extends KafkaPartition>(
  body: WireWriter,
  items: readonly T[],
  write: (item: T) => unknown,
): WireWriter {
  return body.structs(byTopic(items), ([topic, own]) =>
    body.string(topic).array(own, (item) => {
      body.int32(item.partition);
      write(item);
    }),
  );
}

function readPartitions<T>(reply: WireReader, read: (topic: string) => T): T[] {
  const topics = reply.structs(() => {
    const topic = reply.string();
    return reply.structs(() => read(topic));
  });
  return topics.flat();
}

/** Each partition starts with its number and an error code, and `read` takes the rest. */
function readChecked<T>(reply: WireReader, read: () => T): T[] {
  return readPartitions(reply, () => {
    reply.skip(4);
    const errorCode = reply.int16();
    // This one only says that another partition has the real error.
    if (errorCode !== CODES.OPERATION_NOT_ATTEMPTED) check(errorCode);
    return read();
  });
}

const readErrors = (reply: WireReader): void => void readChecked(reply, () => {});

// The cluster

/** By API key, the newest version that the broker knows. */
export const apiVersions: Request<Map<number, number>> = {
  api: ['ApiVersions', 18, 1],
  throttleLast: true,
  write() {},
  read(reply) {
    readError(reply);
    const apis = reply.structs(() => ({ key: reply.int16(), oldest: reply.int16(), newest: reply.int16() }));
    return new Map(apis.map(({ key, newest }) => [key, newest]));
  },
};

export interface TopicMetadata {
  readonly errorCode: number;
  readonly name: string;
  readonly id: string | undefined;
  /** By partition. */
  readonly partitions: readonly { leader: Address | undefined; leaderEpoch: number }[];
}

/** Topics have ids from Kafka 2.8. */
export const metadata = (
  names: readonly string[],
  withIds = true,
): Request<{ brokers: Address[]; topics: TopicMetadata[] }> => ({
  api: ['Metadata', 3, withIds ? 10 : 8],
  flexible: withIds,
  orElse: withIds ? metadata(names, false) : undefined,
  write(body) {
    body.structs(names, (name) => body.raw(Buffer.alloc(withIds ? 16 : 0)).string(name));
    body.int8(0).int8(0).int8(0); // Create no topic, and list no permissions.
  },
  read(reply) {
    const brokers = reply.structs(() => ({
      nodeId: reply.int32(),
      host: reply.string(),
      port: reply.int32(),
      rack: reply.string(),
    }));
    reply.string(); // The cluster's id.
    reply.skip(4); // The controller.
    const topics = reply.structs(() => {
      const [errorCode, name, id] = [reply.int16(), reply.string(), reply.take(withIds ? 16 : 0)];
      reply.skip(1); // Whether it is internal.
      const partitions = reply.structs(() => {
        reply.skip(2); // An error code, which says no more than a missing leader does.
        const [partition, leaderId, leaderEpoch] = [reply.int32(), reply.int32(), reply.int32()];
        for (let lists = 0; lists < 3; lists++) reply.int32s(); // Of replicas.
        return { partition, leader: brokers.find(({ nodeId }) => nodeId === leaderId), leaderEpoch };
      });
      reply.skip(4); // The permissions.
      partitions.sort((a, b) => a.partition - b.partition);
      return { errorCode, name, id: id.some(Boolean) ? id.toString('base64url') : undefined, partitions };
    });
    return { brokers, topics };
  },
});

const TOPIC_RESOURCE = 2;

export const topicConfig = (topic: string): Request<Record<string, string>> => ({
  api: ['DescribeConfigs', 32, 2],
  // One resource, all of its keys, and no synonyms.
  write: (body) => body.int32(1).int8(TOPIC_RESOURCE).string(topic).int32(NONE).int8(0),
  read(reply) {
    reply.skip(4); // The count of resources.
    readError(reply);
    reply.string(); // The error's message.
    reply.skip(3 + Buffer.byteLength(topic)); // The resource.
    const entries = reply.structs(() => {
      const entry = [reply.string(), reply.string()] as const;
      reply.skip(3); // Whether it is read-only, its source, and whether it is secret.
      reply.structs(() => [reply.string(), reply.string(), reply.int8()]); // Its synonyms.
      return entry;
    });
    return Object.fromEntries(entries);
  },
});

const CREATE_WAIT_MS = 15_000;

export const createTopic = (
  { topic, partitionCount, config }: Parameters<KafkaConnection['createTopic']>[0],
  replicas: number,
): Request<void> => ({
  api: ['CreateTopics', 19, 3],
  heldMs: CREATE_WAIT_MS,
  write(body) {
    body.int32(1).string(topic).int32(partitionCount).int16(replicas).int32(0); // The broker places the replicas.
    body.structs(Object.entries(config), ([name, value]) => body.string(name).string(value));
    body.int32(CREATE_WAIT_MS).int8(0); // It is no dry run.
  },
  read(reply) {
    reply.skip(6 + Buffer.byteLength(topic)); // The count of topics, and the name.
    const [errorCode, message] = [reply.int16(), reply.string()];
    if (errorCode !== 0 && errorCode !== CODES.TOPIC_ALREADY_EXISTS)
      throw new BrokerError(errorCode, message && new Error(message));
  },
});

export interface Coordinated {
  readonly type: 'group' | 'transaction';
  readonly key: string;
}

export const findCoordinator = ({ type, key }: Coordinated): Request<Address> => ({
  api: ['FindCoordinator', 10, 2],
  write: (body) => body.string(key).int8(type === 'group' ? 0 : 1),
  read(reply) {
    readError(reply);
    reply.string(); // The error's message.
    reply.skip(4); // The node's id.
    return { host: reply.string(), port: reply.int32() };
  },
});

// Reading

export const LOG_START = -2;
export const LOG_END = -1;
export const READ_UNCOMMITTED = 0;
export const READ_COMMITTED = 1;
const MAX_FETCH_BYTES = 10 * 2 ** 20;

export interface FetchedPartition extends KafkaPartition {
  readonly errorCode: number;
  readonly highWatermark: bigint;
  readonly lastStableOffset: bigint;
  readonly abortedTransactions: readonly { producerId: bigint; firstOffset: bigint }[];
  /** Record batches. The broker may cut the last one short. */
  readonly batches: Buffer;
}

export const fetch = (
  reads: readonly (KafkaPartition & { offset: bigint })[],
  maxBytesPerPartition: number,
  maxWaitMs: number,
): Request<FetchedPartition[]> => ({
  api: ['Fetch', 1, 11],
  traffic: 'fetch',
  heldMs: maxWaitMs,
  write(body) {
    body.int32(NONE).int32(maxWaitMs).int32(1).int32(MAX_FETCH_BYTES).int8(READ_COMMITTED);
    body.int32(0).int32(NONE); // No fetch session.
    writePartitions(body, reads, ({ offset }) =>
      body.int32(NONE).int64(offset).int64(NONE).int32(maxBytesPerPartition),
    );
    body.int32(0).string(''); // No topics to forget, and no rack.
  },
  read(reply) {
    readError(reply);
    reply.skip(4); // The fetch session.
    return readPartitions(reply, (topic) => ({
      topic,
      partition: reply.int32(),
      errorCode: reply.int16(),
      highWatermark: reply.int64(),
      lastStableOffset: reply.int64(),
      logStart: reply.int64(),
      abortedTransactions: reply.structs(() => ({ producerId: reply.int64(), firstOffset: reply.int64() })),
      preferredReplica: reply.int32(),
      batches: reply.bytes(),
    }));
  },
});

/** `which` is `LOG_START` or `LOG_END`. */
export const listOffset = (at: KafkaPartition, which: number, isolation: number): Request<bigint> => ({
  api: ['ListOffsets', 2, 5],
  write: (body) =>
    writePartitions(body.int32(NONE).int8(isolation), [at], () => body.int32(NONE).int64(which)),
  read: (reply) => readChecked(reply, () => ({ timestamp: reply.int64(), offset: reply.int64() }))[0]!.offset,
});

/** The offset at which the first epoch after `leaderEpoch` starts, or -1 if the log has not reached that one. */
export const endOfEpoch = (at: KafkaPartition, leaderEpoch: number): Request<bigint> => ({
  api: ['OffsetForLeaderEpoch', 23, 3],
  write: (body) => writePartitions(body.int32(NONE), [at], () => body.int32(NONE).int32(leaderEpoch)),
  read: (reply) =>
    readPartitions(reply, () => {
      readError(reply);
      reply.skip(8); // The partition, and the nearest epoch that the log knows.
      return reply.int64();
    })[0]!,
});

// Groups

export interface Generation {
  readonly group: string;
  readonly generationId: number;
  readonly memberId: string;
}

export interface MemberBytes {
  readonly memberId: string;
  readonly bytes: Buffer;
}

const writeGeneration = (body: WireWriter, { group, generationId, memberId }: Generation): WireWriter =>
  body.string(group).int32(generationId).string(memberId);

/** A member without an id gets only that, and has to ask again. Only the leader gets the members' subscriptions. */
export const joinGroup = (
  { group, memberId }: Omit<Generation, 'generationId'>,
  timing: { sessionTimeoutMs: number; rebalanceTimeoutMs: number },
  protocol: { name: string; subscription: Buffer },
): Request<{ memberId: string; generationId: number | undefined; members: MemberBytes[] }> => ({
  api: ['JoinGroup', 11, 4],
  traffic: 'group',
  heldMs: timing.rebalanceTimeoutMs,
  write(body) {
    body.string(group).int32(timing.sessionTimeoutMs).int32(timing.rebalanceTimeoutMs).string(memberId);
    body.string('consumer').int32(1).string(protocol.name).bytes(protocol.subscription);
  },
  read(reply) {
    const [errorCode, generationId] = [reply.int16(), reply.int32()];
    if (errorCode !== CODES.MEMBER_ID_REQUIRED) check(errorCode);
    reply.string(); // The protocol.
    reply.string(); // The leader.
    return {
      generationId: errorCode === 0 ? generationId : undefined,
      memberId: reply.string(),
      members: reply.structs(() => ({ memberId: reply.string(), bytes: reply.bytes() })),
    };
  },
});

export const syncGroup = (generation: Generation, assignments: readonly MemberBytes[]): Request<Buffer> => ({
  api: ['SyncGroup', 14, 2],
  traffic: 'group',
  write: (body) =>
    writeGeneration(body, generation).structs(assignments, (one) =>
      body.string(one.memberId).bytes(one.bytes),
    ),
  read(reply) {
    readError(reply);
    return reply.bytes();
  },
});

export const heartbeat = (generation: Generation): Request<void> => ({
  api: ['Heartbeat', 12, 2],
  traffic: 'group',
  write: (body) => writeGeneration(body, generation),
  read: readError,
});

export const leaveGroup = (group: string, memberId: string): Request<void> => ({
  api: ['LeaveGroup', 13, 2],
  traffic: 'group',
  write: (body) => body.string(group).string(memberId),
  read: readError,
});

export const commitOffset = (generation: Generation, at: KafkaPartition, offset: bigint): Request<void> => ({
  api: ['OffsetCommit', 8, 5],
  write: (body) =>
    writePartitions(writeGeneration(body, generation), [at], () => body.int64(offset).string('')),
  read: readErrors,
});

/** The group's members. During a rebalance, their bytes are empty. */
export const describeGroup = (group: string): Request<{ subscription: Buffer; assignment: Buffer }[]> => ({
  api: ['DescribeGroups', 15, 2],
  write: (body) => body.int32(1).string(group),
  read(reply) {
    reply.skip(4); // The count of groups.
    readError(reply);
    for (let fields = 0; fields < 4; fields++) reply.string(); // Its name, state, type and protocol.
    return reply.structs(() => {
      for (let fields = 0; fields < 3; fields++) reply.string(); // The member's id, client id and host.
      return { subscription: reply.bytes(), assignment: reply.bytes() };
    });
  },
});

// Writing

const ALL_IN_SYNC_REPLICAS = -1;
const REPLICATION_TIMEOUT_MS = 30_000;

export interface ProducerId {
  readonly transactionalId: string;
  readonly producerId: bigint;
  readonly producerEpoch: number;
}

const writeProducer = (body: WireWriter, producer: ProducerId): WireWriter =>
  body.string(producer.transactionalId).int64(producer.producerId).int16(producer.producerEpoch);

/** At most one record batch for each partition. `offset` is that of the first. */
export const produce = (
  batches: readonly (KafkaPartition & { bytes: Buffer })[],
  transactionalId: string | null,
): Request<{ offset: bigint; throttleMs: number }> => ({
  api: ['Produce', 0, 7],
  traffic: 'produce',
  throttleLast: true,
  write(body) {
    body.string(transactionalId).int16(ALL_IN_SYNC_REPLICAS).int32(REPLICATION_TIMEOUT_MS);
    writePartitions(body, batches, ({ bytes }) => body.bytes(bytes));
  },
  read(reply) {
    const appended = readChecked(reply, () => ({
      offset: reply.int64(),
      time: reply.int64(),
      logStart: reply.int64(),
    }));
    return { offset: appended[0]!.offset, throttleMs: reply.int32() };
  },
});

export const initProducer = (transactionalId: string, timeoutMs: number): Request<ProducerId> => ({
  api: ['InitProducerId', 22, 1],
  write: (body) => body.string(transactionalId).int32(timeoutMs),
  read(reply) {
    readError(reply);
    return { transactionalId, producerId: reply.int64(), producerEpoch: reply.int16() };
  },
});

export const addPartitions = (
  producer: ProducerId,
  partitions: readonly KafkaPartition[],
): Request<void> => ({
  api: ['AddPartitionsToTxn', 24, 1],
  write: (body) => writePartitions(writeProducer(body, producer), partitions, () => {}),
  read: readErrors,
});

export const addGroup = (producer: ProducerId, group: string): Request<void> => ({
  api: ['AddOffsetsToTxn', 25, 1],
  write: (body) => writeProducer(body, producer).string(group),
  read: readError,
});

/** Commits offset 0 with `note` as its metadata, as part of the transaction. */
export const commitNote = (
  producer: ProducerId,
  group: string,
  at: KafkaPartition,
  note: string,
): Request<void> => ({
  api: ['TxnOffsetCommit', 28, 1],
  write(body) {
    body
      .string(producer.transactionalId)
      .string(group)
      .int64(producer.producerId)
      .int16(producer.producerEpoch);
    writePartitions(body, [at], () => body.int64(0).string(note));
  },
  read: readErrors,
});

export const endTransaction = (producer: ProducerId, outcome: 'commit' | 'abort'): Request<void> => ({
  api: ['EndTxn', 26, 1],
  write: (body) => writeProducer(body, producer).int8(Number(outcome === 'commit')),
  read: readError,
});

/** Fails with UNSTABLE_OFFSET_COMMIT while a transaction that changes the note is being applied. Needs Kafka 2.5. */
export const readNote = (group: string, at: KafkaPartition): Request<string> => ({
  api: ['OffsetFetch', 9, 7],
  flexible: true,
  write: (body) => writePartitions(body.string(group), [at], () => {}).int8(1), // Require a stable offset.
  read(reply) {
    const [note] = readPartitions(reply, () => {
      reply.skip(16); // The partition, its offset and its leader epoch.
      const text = reply.string();
      readError(reply);
      return text;
    });
    readError(reply);
    return note!;
  },
});
