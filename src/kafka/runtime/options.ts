// What a consumer takes and gives its user's code, and the checks on it. Each check throws INVALID.
import { isDate } from 'node:util/types';
import * as v from 'valibot';
import { MAX_WRITE_BACK_ROWS } from '../../backend/target.js';
import {
  callback,
  CheckedLater,
  checkFields,
  checkInteger,
  checkOneOf,
  choice,
  type Fields,
  Flag,
  integer,
  LocalDirectory,
  MAX_INT32,
  must,
  parseOptions,
  type Schemas,
  Signal,
} from '../../base/options.js';
import { asBuffer } from '../../base/bytes.js';
import { describe, invalid } from '../../base/errors.js';
import { DEFAULT_KEY_GROUPS } from '../../format/key-groups.js';
import type { Backend, BackendOptions } from '../../index.js';
import { MAX_RETAIN } from '../../job/job.js';
import type { StoreLocation } from '../../store/object-store.js';
import { checkClient, type KafkaClient, type KafkaMessage } from '../client/types.js';
import { type Partitioner, checkPartitioner, type PartitionOf } from '../partitioners.js';
import { MIN_PARTITION_MEMORY_BYTES } from './memory-shares.js';
import { PartitionStores } from './partition-stores.js';
import type { ConsumerStatus } from './query.js';

export interface ConsumerOptions {
  client: KafkaClient;
  group: string;
  /** Give this or `topics`. */
  topic?: string | undefined;
  /**
   * Topics with equal partition counts, written with one partitioner. Partition n of each goes to one backend,
   * with one checkpoint. Backlogs are interleaved by timestamp, and ties go to the topic that is listed first.
   */
  topics?: readonly string[] | undefined;
  /**
   * A path, `file://` or `s3://` prefix, under which each partition has a store named
   * `<topic>-<partition>`. Or a function from that name to the store.
   */
  store: string | ((name: string) => StoreLocation);
  /** The local cache. One consumer of a topic uses it at a time, else `BUSY`. */
  dir: string;
  /**
   * Called for one message of a partition at a time, in order. A promise that it returns is awaited, and it
   * must not use the backend after that.
   */
  handler: (message: KafkaMessage, backend: Backend, context: PartitionContext) => unknown;
  /** Topics that `emit` will write to. The start then checks that they exist. */
  outputTopics?: readonly string[] | undefined;
  /**
   * When `handler` throws. A message that is passed over leaves none of its writes or output. A dead letter has its
   * key, value and headers, and its source and the error in headers named `keygroups.*`. Default `'fail'`.
   */
  onError?: 'fail' | 'skip' | { deadLetterTopic: string } | undefined;
  /** A call of `handler`, `onTick`, `onOpen` or `prefetch` that takes longer stops the consumer. Default 300,000. */
  handlerTimeoutMs?: number | undefined;
  /** Where an input's partition begins if no checkpoint has an offset for it. Default `'earliest'`. */
  startFrom?: 'earliest' | 'latest' | Date | undefined;
  /** After each restore, before any message, tick or query. What it writes and emits is checkpointed. */
  onOpen?: ((backend: Backend, context: PartitionContext) => unknown) | undefined;
  /** Called between messages, on idle partitions too. What it writes and emits is checkpointed. */
  onTick?: ((backend: Backend, context: PartitionContext) => unknown) | undefined;
  /** Default 1,000. */
  tickIntervalMs?: number | undefined;
  /** Awaited before a batch's messages go to `handler`, to `prefetch` their keys. It cannot change state. */
  prefetch?: ((messages: readonly KafkaMessage[], backend: Backend) => unknown) | undefined;
  /** Aborting it stops the consumer cleanly. */
  signal?: AbortSignal | undefined;
  /**
   * How long a partition that closes waits for a handler. One that overruns is not checkpointed. Before that, a stop
   * gives the other members two thirds of this time to warm its partitions. Default 30,000.
   */
  stopTimeoutMs?: number | undefined;
  /** How long this member warms a partition that is coming to it, before it takes it as it is. Default 600,000. */
  warmTimeoutMs?: number | undefined;
  /** How others reach this member, such as a URL. Their `query` names it. */
  advertise?: string | undefined;
  /** Places what is emitted, by default as `'java'`. `query` tries it first, and follows what the keys show. */
  partitioner?: Partitioner | undefined;
  /** Start on a partition before its files are here. See `openBackend`. Default false. */
  lazy?: boolean | undefined;
  /** @internal For tests, which hold the files back. */
  lazyTuning?: BackendOptions['lazyTuning'];
  /** Under a backlog, slow checkpoints stretch a shorter one up to the default. Default 10,000. */
  checkpointIntervalMs?: number | undefined;
  /** Commits state and output several times a second, in Kafka transactions. The store then gets only snapshots. */
  changelog?: boolean | ConsumerChangelogOptions | undefined;
  /** Divided among the assigned partitions. At least 1 MiB for each of the topic's. Default 256 MiB. */
  memoryBytes?: number | undefined;
  /** Divided likewise. See `openBackend`. Default 131,072. */
  writeBackRows?: number | undefined;
  /** RocksDB databases for each partition. Default: the checkpoint's, else 1. */
  shards?: number | undefined;
  /** Checkpoints kept for each partition. Default: the stored setting, else 3. */
  retain?: number | undefined;
  /** A partition's clock for `ttlMs`. To expire by event time, return `streamTime`. Default `Date.now`. */
  now?: ((at: { partition: number; streamTime: number }) => number) | undefined;
  /** Partitions whose latest checkpoint is kept in `dir` while other members own them. */
  standby?: readonly number[] | 'all' | undefined;
  /** How long the local files of any other partition stay after it has moved away. Default 600,000. */
  keepLocalMs?: number | undefined;
  /** How long Kafka or the store may keep failing before the consumer stops. Default 300,000. */
  outageTimeoutMs?: number | undefined;
  /** Where to go on, with the state kept, when the next offset is not in the log. Default `'fail'`. */
  onOffsetOutOfRange?: 'fail' | 'earliest' | 'latest' | undefined;
  /** For state written when the topic had another number of partitions. Default `'fail'`. */
  onPartitionCountChange?: 'fail' | 'continue' | undefined;
  /** For inputs whose keys are placed differently, or not as `partitioner` would. Default `'fail'`. */
  onPartitionerMismatch?: 'fail' | 'continue' | undefined;
  /** For state written by another consumer group. Default `'fail'`. */
  onGroupChange?: 'fail' | 'continue' | undefined;
}

export interface PartitionContext {
  readonly partition: number;
  /** Whether every input of the partition has been read to its end, with nothing behind an open transaction. */
  readonly caughtUp: boolean;
  /**
   * The highest timestamp handled, this message's included, or 0 before the first. One that is ahead of the clock
   * does not count. It is checkpointed.
   */
  readonly streamTime: number;
  /** Aborts when the partition closes, which after a stop may be once the others have warmed it. */
  readonly signal: AbortSignal;
  /**
   * Sends a record once the checkpoint that holds it is committed. A read-committed reader sees it exactly
   * once, and in order. It works detached from the context, but only while `handler`, `onTick` or `onOpen` runs.
   */
  readonly emit: (record: EmittedRecord) => void;
}

export interface EmittedRecord {
  readonly topic: string;
  /** It chooses the partition, by the job's `partitioner`. */
  readonly key?: string | Uint8Array | null | undefined;
  /** Null is a tombstone. */
  readonly value: string | Uint8Array | null;
  /** Each value is a string, bytes or null. An array of them repeats the header. */
  readonly headers?: object | undefined;
  /** Milliseconds since 1970. Default: the message's, or in `onTick` the stream time. */
  readonly timestamp?: number | undefined;
  /** Overrides the key's. That of a whole message, as in `{ ...message, topic }`, does not. */
  readonly partition?: number | undefined;
}

export interface Consumer {
  /** Settles as `runConsumer` does. */
  readonly finished: Promise<void>;
  /**
   * Calls `read` with the backend of the key's partition, between two messages. `read` must be synchronous
   * and cannot write. If another member owns the key: NOT_OWNER, with that member's `advertise`.
   */
  readonly query: <T>(key: string | Uint8Array, read: (backend: Backend) => T) => Promise<T>;
  /** Synchronous, with no I/O. */
  readonly status: () => ConsumerStatus;
}

type WithoutDefault =
  'partitioner' | 'onOpen' | 'onTick' | 'prefetch' | 'signal' | 'shards' | 'retain' | 'now' | 'advertise';
type Given<T> = { [Name in keyof T]-?: NonNullable<T[Name]> };

/** The options, checked and with their defaults. `topic` is the first of `topics` in alphabetical order. */
export interface Settings
  extends
    Given<Omit<ConsumerOptions, WithoutDefault | 'store' | 'changelog'>>,
    Pick<ConsumerOptions, WithoutDefault> {
  changelog: ConsumerChangelog | undefined;
  stores: PartitionStores;
  partitionOf: PartitionOf;
}

const MAX_ADVERTISE_BYTES = 1000;

const DelayMs = integer(0, MAX_INT32);
const IntervalMs = integer(1, MAX_INT32);

export const CONSUMER_OPTIONS = {
  client: CheckedLater,
  group: CheckedLater,
  topic: CheckedLater,
  topics: CheckedLater,
  store: CheckedLater,
  dir: LocalDirectory,
  handler: callback<ConsumerOptions['handler']>(),
  outputTopics: v.optional(v.array(CheckedLater, 'an array of topics'), []),
  onError: CheckedLater,
  handlerTimeoutMs: v.optional(IntervalMs, 300_000),
  startFrom: v.optional(
    v.custom<Settings['startFrom']>(isStart, `'earliest', 'latest' or a Date from 1970 on`),
    'earliest',
  ),
  onOpen: v.optional(callback<ConsumerOptions['onOpen']>()),
  onTick: v.optional(callback<ConsumerOptions['onTick']>()),
  tickIntervalMs: v.optional(IntervalMs, 1000),
  prefetch: v.optional(callback<ConsumerOptions['prefetch']>()),
  signal: Signal,
  stopTimeoutMs: v.optional(DelayMs, 30_000),
  warmTimeoutMs: v.optional(DelayMs, 600_000),
  advertise: v.optional(v.custom<string>(isAddress, `a string of 1 to ${MAX_ADVERTISE_BYTES} bytes`)),
  partitioner: CheckedLater,
  lazy: Flag,
  lazyTuning: v.optional(v.any(), {}),
  checkpointIntervalMs: v.optional(IntervalMs, 10_000),
  changelog: CheckedLater,
  memoryBytes: v.optional(integer(MIN_PARTITION_MEMORY_BYTES), 256 * 2 ** 20),
  writeBackRows: v.optional(integer(0, MAX_WRITE_BACK_ROWS), 2 ** 17),
  shards: v.optional(integer(1, DEFAULT_KEY_GROUPS)),
  retain: v.optional(integer(1, MAX_RETAIN)),
  now: v.optional(callback<ConsumerOptions['now']>()),
  standby: v.optional(
    v.union([v.literal('all'), v.array(integer(0, MAX_INT32))], `an array of partitions or 'all'`),
    [],
  ),
  keepLocalMs: v.optional(DelayMs, 600_000),
  outageTimeoutMs: v.optional(integer(0), 300_000),
  onOffsetOutOfRange: choice('fail', 'earliest', 'latest'),
  onPartitionCountChange: choice('fail', 'continue'),
  onPartitionerMismatch: choice('fail', 'continue'),
  onGroupChange: choice('fail', 'continue'),
} satisfies Schemas<ConsumerOptions>;

/** A member that joins and then fails disturbs its whole group, so all that can be checked here is. */
export function checkOptions(options: ConsumerOptions): Settings {
  const given = parseOptions('The options of a consumer', options, CONSUMER_OPTIONS);
  const { client, group, store, changelog = false, partitioner, onError = 'fail' } = options;
  checkGroup(group);
  const topics = checkTopics(options);
  const deadLetterTopics =
    onError === 'fail' || onError === 'skip' ? [] : [checkDeadLetters(onError, topics)];
  return {
    ...given,
    client: checkClient(client),
    group,
    topic: topics.toSorted()[0]!,
    topics,
    outputTopics: [
      ...given.outputTopics.map((one) => checkTopic('Each of outputTopics', one)),
      ...deadLetterTopics,
    ],
    onError,
    changelog: changelog === false ? undefined : checkChangelog(changelog, group, topics),
    stores: new PartitionStores(store, topics),
    partitioner,
    partitionOf: checkPartitioner(partitioner),
  };
}

/** The checks that need the topic's partition count. */
export function checkAgainstTopic({ topic, memoryBytes, standby }: Settings, partitionCount: number): void {
  // Any member may be left with every partition, and a failover is a bad time to find the budget short.
  const neededBytes = partitionCount * MIN_PARTITION_MEMORY_BYTES;
  if (memoryBytes < neededBytes) {
    throw invalid(
      `memoryBytes must be at least ${neededBytes}, 1 MiB for each partition of ${topic}, not ${describe(memoryBytes)}`,
    );
  }
  if (standby === 'all') return;
  for (const one of standby) checkInteger(`A standby partition of ${topic}`, one, 0, partitionCount - 1);
}

function checkDeadLetters(onError: { deadLetterTopic: string }, inputs: readonly string[]): string {
  const isObject = typeof onError === 'object' && onError !== null;
  must(isObject, 'onError', onError, `'fail', 'skip' or { deadLetterTopic }`);
  const { deadLetterTopic } = checkFields('onError', onError, { deadLetterTopic: true });
  return checkOtherTopic('onError.deadLetterTopic', deadLetterTopic, inputs);
}

function checkOtherTopic(name: string, topic: string, inputs: readonly string[]): string {
  must(!inputs.includes(checkTopic(name, topic)), name, topic, 'the name of a topic other than the input');
  return topic;
}

function isStart(start: unknown): boolean {
  return start === 'earliest' || start === 'latest' || (isDate(start) && start.getTime() >= 0);
}

function isAddress(advertise: unknown): boolean {
  return (
    typeof advertise === 'string' && advertise !== '' && Buffer.byteLength(advertise) <= MAX_ADVERTISE_BYTES
  );
}

/** Each input partition logs to the partition with its number. */
export interface ConsumerChangelogOptions {
  /** It must exist, with at least as many partitions as the input. Default `<group>-changelog`, which is created. */
  topic?: string | undefined;
  /** Between commits, or up to 3,000 under a backlog. `checkpointIntervalMs` is then between snapshots. Default 100. */
  commitIntervalMs?: number | undefined;
  /**
   * For a partition that cannot be restored exactly. `'snapshot'` goes back to its last snapshot, and handles
   * the messages since then again. Default `'fail'`.
   */
  onInexact?: 'fail' | 'snapshot' | 'best-effort' | undefined;
}

type ConsumerChangelog = Given<ConsumerChangelogOptions> & { readonly mayCreate: boolean };

const FIELDS: Fields<ConsumerChangelogOptions> = { topic: true, commitIntervalMs: true, onInexact: true };

function checkChangelog(
  options: true | ConsumerChangelogOptions,
  group: string,
  inputs: readonly string[],
): ConsumerChangelog {
  const given = options === true ? {} : checkFields('changelog', options, FIELDS);
  const { topic = `${group}-changelog`, commitIntervalMs = 100, onInexact = 'fail' } = given;
  const mayCreate = given.topic === undefined;
  const name = mayCreate ? 'changelog.topic, which by default is named after the group,' : 'changelog.topic';
  return {
    topic: checkOtherTopic(name, topic, inputs),
    mayCreate,
    commitIntervalMs: checkInteger('changelog.commitIntervalMs', commitIntervalMs, 1, MAX_INT32),
    onInexact: checkOneOf('changelog.onInexact', onInexact, ['fail', 'snapshot', 'best-effort']),
  };
}

export function checkGroup(group: string): void {
  must(typeof group === 'string' && group !== '', 'group', group, 'the name of a consumer group');
}

export function checkTopic(name: string, topic: unknown): string {
  const isTopic = typeof topic === 'string' && /^(?!\.\.?$)[\w.-]{1,249}$/.test(topic);
  must(isTopic, name, topic, '1 to 249 letters, digits, ".", "-" and "_"');
  return topic as string;
}

export function checkTopics({ topic, topics }: { topic?: unknown; topics?: unknown }): string[] {
  if (topics === undefined) return [checkTopic('topic', topic)];
  if (topic !== undefined) throw invalid('Give topic or topics, not both');
  const isList = Array.isArray(topics) && topics.length > 0 && new Set(topics).size === topics.length;
  must(isList, 'topics', topics, 'an array of one or more different topics');
  return Array.from(topics as unknown[], (one) => checkTopic('Each of topics', one));
}

/** A message's key or value as bytes. */
export function bytesOf(name: string, value: unknown): Buffer {
  if (typeof value === 'string') return Buffer.from(value);
  if (value instanceof Uint8Array) return asBuffer(value);
  throw invalid(`${name} must be a string or a Uint8Array, not ${describe(value)}`);
}
