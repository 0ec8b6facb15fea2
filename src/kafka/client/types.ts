// The interface between keygroups and a Kafka client, and the check that a client has all of it.
import { describe, invalid, KeyGroupsError } from '../../base/errors.js';
import { callUser } from '../../base/user-code.js';

/**
 * What keygroups needs of a Kafka client. `platformaticClient` and `kafkajsClient` make one; implement it to
 * use another library.
 *
 * Every member is required. A client that lacks one is `UNSUPPORTED` at the start.
 *
 * A call that rejects with `UNAVAILABLE`, or with anything but a `KeyGroupsError`, is tried again. Any
 * other code stops the consumer.
 */
export interface KafkaClient {
  /** Each call makes a connection of its own, which the caller closes. */
  connect(): Promise<KafkaConnection>;
}

export interface KafkaConnection {
  /**
   * Ends this connection's previous assignment, if it had one, and resolves to its next. The connection
   * sends heartbeats from then on, and never rejoins by itself: the group waits for this call, which
   * tells it what the member holds. Other calls go on working meanwhile.
   */
  join(request: KafkaJoin): Promise<KafkaAssignment>;

  /**
   * The next committed messages at or after `offset`, from any partition, assigned or not. When there are
   * none yet, it waits a moment and resolves to an empty batch. It resolves to undefined if `offset` is
   * outside the log. Reads of different partitions run at the same time.
   */
  read(request: KafkaRead): Promise<KafkaBatch | undefined>;

  /** Asks the partition's leader now. */
  bounds(request: KafkaPartition): Promise<KafkaBounds>;

  /** The first offset below `end` whose timestamp is this or later. Undefined if there is none. */
  offsetAt(request: KafkaPartition & { timestamp: number }): Promise<bigint | undefined>;

  /**
   * Sends the records as one record batch, outside any transaction, and resolves to the offset of the first
   * once all in-sync replicas have them.
   */
  append(request: KafkaPartition & { records: readonly KafkaRecord[] }): Promise<bigint>;

  /** Asks a broker now. It and the next two reject with NOT_FOUND if there is no such topic. */
  describe(request: { topic: string }): Promise<KafkaTopic>;

  /** Asks a broker now. It is called often, so calls that are made together should share a request. */
  partitionCount(request: { topic: string }): Promise<number>;

  /**
   * Likewise. A topic that is deleted and created again gets another id. Undefined if the brokers are older
   * than Kafka 2.8, and have no ids.
   */
  topicId(request: { topic: string }): Promise<string | undefined>;

  /**
   * Resolves once the topic exists, whoever created it, and the brokers know of it. It has three replicas, or as many
   * as there are brokers. INVALID if the broker does not allow it.
   */
  createTopic(request: {
    topic: string;
    partitionCount: number;
    config: Readonly<Record<string, string>>;
  }): Promise<void>;

  /** How many members a consumer group has now. One that does not exist has none. */
  memberCount(request: { group: string }): Promise<number>;

  /**
   * Fences every earlier producer with this `id`, waits until its last transaction is
   * committed or aborted, and then reads `progress`.
   *
   * `id` is the transactional id. It also names a consumer group without members, which keeps the progress
   * as the metadata of its offset for the given partition. Any partition that exists will do, as long as
   * it is always the same one.
   */
  producer(request: KafkaPartition & { id: string }): Promise<KafkaProducer>;

  /** Ends the calls in progress, leaves the group and releases every socket and timer. */
  close(): Promise<void>;
}

/** What a member says of its partitions when it joins. By default it stays, and each list is empty. */
export interface KafkaClaim {
  /**
   * The partitions that it has open during the call. No other member gets them in this rebalance. When it is time for
   * one to move, it is left out of every assignment: the caller then closes it and joins again without it.
   */
  readonly holding: readonly number[];
  /** Those of its last assignment. It is time for one to move when it is `warm` too. */
  readonly incoming: readonly number[];
  /** Partitions that it could take over with little to download. */
  readonly warm: readonly number[];
  /** Partitions of which it has files, however old. */
  readonly local: readonly number[];
  /** It is about to stop, so its partitions should move, and it should get no others. */
  readonly leaving: boolean;
}

export interface KafkaJoin extends Partial<KafkaClaim> {
  readonly group: string;
  /** With `topics`, the first of them. */
  readonly topic: string;
  /**
   * Topics whose partition n goes to one member together, in any order. Unequal partition counts are
   * INVALID. Members that read other topics in the same group either have those shared out among
   * themselves, or are refused with INVALID.
   */
  readonly topics?: readonly string[] | undefined;
  /** Stands for the member's store. One whose `storeId` or topics are not those of the group's members is INVALID. */
  readonly storeId?: string | undefined;
  /** How others reach this member. They find it in `owners`. */
  readonly advertise?: string | undefined;
}

/** What one member owns from one rebalance to the next. */
export interface KafkaAssignment {
  readonly partitions: readonly number[];
  /** Those of `partitions` that another member is warming. */
  readonly outgoing: readonly number[];
  /** Partitions that others hold, and that this member should warm. It then joins again, to say so. */
  readonly incoming: readonly number[];
  /** Of the whole topic. */
  readonly partitionCount: number;
  /** Of the group, this member included. */
  readonly memberCount: number;
  /** Aborts when the group rebalances or drops this member, or the topic's partition count changes. */
  readonly revoked: AbortSignal;
  /** Asks the broker now, also during the next `join`. `revoked` and `lost` abort, if they must, before this resolves. */
  heartbeat(): Promise<void>;
  /** Commits the offset of the next message to read. It works after `revoked`, until the next `join`. */
  commit(partition: number, offset: bigint, topic?: string): Promise<void>;
  /** By partition, the `advertise` of its owner, or of the member that is closing it. Undefined if that has none. */
  readonly owners: readonly (string | undefined)[];
  /**
   * Aborts when the partitions cannot be held any longer: the group has dropped this member, or may have, or
   * the partition count has changed. `revoked` aborts with it. It can still abort during the next `join`, and
   * never does once that has resolved.
   */
  readonly lost: AbortSignal;
}

/** Sends transactions, one at a time. It needs no closing. */
export interface KafkaProducer {
  /** What the last committed `send` with this id recorded, by whichever producer. Undefined if none did. */
  readonly progress: string | undefined;
  /**
   * Commits the records, in order, together with any `progress`, which has 1 to 1,000 characters.
   *
   * If it rejects, the transaction may have been committed or not, and this producer is spent: open
   * another and look at its `progress`. FENCED means that a newer producer has this id, or that the broker
   * timed the transaction out.
   */
  send(records: readonly KafkaOutput[], progress?: string): Promise<void>;
}

export interface KafkaOutput {
  readonly topic: string;
  /**
   * One that the topic lacks is INVALID. Default: where Java's producer would put the key, or for a record
   * without a key the producer's own partition, modulo the topic's count.
   */
  readonly partition?: number | undefined;
  readonly key: Buffer | null;
  /** Null is a tombstone. */
  readonly value: Buffer | null;
  readonly headers?: KafkaMessage['headers'] | undefined;
  /** Milliseconds since 1970. Default: now. */
  readonly timestamp?: number | undefined;
}

export interface KafkaPartition {
  readonly topic: string;
  readonly partition: number;
}

export interface KafkaBounds {
  /** The first offset that the log still has. */
  readonly start: bigint;
  /** The last stable offset, which is as far as a read can get now. An open transaction holds it back. */
  readonly end: bigint;
  /** The end of the log. What lies between `end` and here is written, and waits for a transaction to end. */
  readonly highWatermark: bigint;
}

export interface KafkaTopic {
  readonly partitionCount: number;
  /** By name, such as `cleanup.policy`, defaults included. Undefined without the DescribeConfigs permission. */
  readonly config: Readonly<Record<string, string>> | undefined;
}

export interface KafkaRecord {
  readonly key: Buffer;
  /** Null is a tombstone. */
  readonly value: Buffer | null;
  readonly headers: Readonly<Record<string, Buffer>>;
}

export interface KafkaRead extends KafkaPartition {
  readonly offset: bigint;
  /** The `leaderEpoch` of the batch that led to `offset`. Default -1, for one that is not known. */
  readonly leaderEpoch?: number | undefined;
}

/** Its `end` and `highWatermark` are as of this read. The reader has caught up at `highWatermark`. */
export interface KafkaBatch extends Omit<KafkaBounds, 'start'> {
  /** In offset order, without transaction markers and aborted messages. Offsets may have gaps. */
  readonly messages: readonly KafkaMessage[];
  /** Where to read next: past these messages, and past any gap that is known to follow them. */
  readonly nextOffset: bigint;
  /**
   * The leader epoch in which all these messages were written. Keep it with any offset that this batch
   * leads to. A batch that does not move the offset repeats the request's.
   */
  readonly leaderEpoch: number;
  /**
   * Set if the log no longer holds what was read before the request's offset, because an unclean leader
   * election cut it off here and other messages took those offsets (KIP-320). The batch is then empty.
   */
  readonly truncatedAt?: bigint | undefined;
}

export interface KafkaMessage extends KafkaPartition {
  readonly offset: bigint;
  readonly key: Buffer | null;
  /** Null is a tombstone. */
  readonly value: Buffer | null;
  /** Milliseconds since 1970. */
  readonly timestamp: number;
  /** A header that occurs more than once has an array. */
  readonly headers: Readonly<Record<string, Buffer | null | readonly (Buffer | null)[]>>;
}

type Names<T> = readonly (keyof T)[];

/** By call, the members that its result must have. */
const REQUIRED: Readonly<Record<PropertyKey, readonly string[]>> = {
  connect: [
    'join',
    'read',
    'bounds',
    'offsetAt',
    'append',
    'describe',
    'partitionCount',
    'topicId',
    'createTopic',
    'memberCount',
    'producer',
    'close',
  ] satisfies Names<KafkaConnection>,
  join: [
    'partitions',
    'outgoing',
    'incoming',
    'partitionCount',
    'memberCount',
    'owners',
    'revoked',
    'lost',
    'heartbeat',
    'commit',
  ] satisfies Names<KafkaAssignment>,
  read: ['messages', 'nextOffset', 'end', 'highWatermark', 'leaderEpoch'] satisfies Names<KafkaBatch>,
  bounds: ['start', 'end', 'highWatermark'] satisfies Names<KafkaBounds>,
  producer: ['send'],
};

/** The calls whose results have methods of their own: a connection, an assignment and a producer. */
const OPENERS: readonly PropertyKey[] = ['connect', 'join', 'producer'];

/**
 * The same client, which is refused if it lacks a member, and whose failures are never taken for bugs of
 * keygroups, whatever their class.
 */
export function checkClient(client: KafkaClient): KafkaClient {
  if (typeof client?.connect === 'function') return withForeignCalls(client);
  throw invalid(`client must be a KafkaClient, such as kafkajsClient(kafka), not ${describe(client)}`);
}

function withForeignCalls<T extends object>(object: T): T {
  // The target is a stand-in, because a Proxy may not replace the methods of a frozen object.
  return new Proxy({} as T, {
    get(_, name) {
      const member: unknown = Reflect.get(object, name);
      if (typeof member !== 'function') return member;
      return (...args: unknown[]): Promise<unknown> =>
        callUser(`call the KafkaClient's ${String(name)}`, undefined, async () => {
          const result = (await Reflect.apply(member, object, args)) as Record<string, unknown> | undefined;
          if (name === 'read' && !result) return undefined;
          const lacking = REQUIRED[name]?.filter((one) => result?.[one] === undefined) ?? [];
          if (lacking.length === 0) return OPENERS.includes(name) ? withForeignCalls(result!) : result;
          if (name === 'connect') await (result as Partial<KafkaConnection> | undefined)?.close?.();
          throw new KeyGroupsError(
            'UNSUPPORTED',
            `The result of this KafkaClient's ${String(name)} lacks ${lacking.join(', ')}; implement all that its type declares, or use platformaticClient or kafkajsClient`,
          );
        });
    },
  });
}
