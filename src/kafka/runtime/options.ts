import { checkInteger, checkObject, checkOneOf, checkOptional, MAX_INT32 } from '../../base/arguments.js';
import { MAX_WRITE_BACK_ROWS } from '../../backend/memory.js';
import { describe, invalid } from '../../base/errors.js';
import type { Backend } from '../../index.js';
import { MAX_RETAIN } from '../../job/open-job.js';
import { DEFAULT_KEY_GROUPS } from '../../key-groups/range.js';
import { resolveStore } from '../../store/location.js';
import type { ObjectStore, StoreLocation } from '../../store/object-store.js';
import type { KafkaClient, KafkaMessage } from '../client.js';
import { foreignClient } from '../foreign-client.js';
import {
  checkConsumerChangelog,
  type ConsumerChangelog,
  type ConsumerChangelogOptions,
} from './consumer-changelog.js';

export interface ConsumerOptions {
  client: KafkaClient;
  group: string;
  topic: string;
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
  handler: (message: KafkaMessage, backend: Backend) => unknown;
  /** Awaited before a batch's messages go to `handler`, to `prefetch` their keys. It must not write state. */
  prefetch?: ((messages: readonly KafkaMessage[], backend: Backend) => unknown) | undefined;
  /** Aborting it stops the consumer cleanly. */
  signal?: AbortSignal | undefined;
  /** Default 10,000. */
  checkpointIntervalMs?: number | undefined;
  /** Commits between snapshots, through a second topic. */
  changelog?: ConsumerChangelogOptions | undefined;
  /** Divided among the assigned partitions. At least 1 MiB for each of the topic's. Default 256 MiB. */
  memoryBytes?: number | undefined;
  /** Divided likewise. See `openBackend`. Default 131,072. */
  writeBackRows?: number | undefined;
  /** RocksDB databases for each partition. Default: the checkpoint's, else 1. */
  shards?: number | undefined;
  /** Checkpoints kept for each partition. Default: the stored setting, else 3. */
  retain?: number | undefined;
  /** The clock for `ttlMs`. Default `Date.now`. */
  now?: (() => number) | undefined;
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
  /** For state written by another consumer group. Default `'fail'`. */
  onGroupChange?: 'fail' | 'continue' | undefined;
}

type WithoutDefault = 'prefetch' | 'signal' | 'shards' | 'retain' | 'now';
type Given<T> = { [Name in keyof T]-?: NonNullable<T[Name]> };

/** The options, checked and with their defaults. */
export interface Settings
  extends
    Given<Omit<ConsumerOptions, WithoutDefault | 'store' | 'changelog'>>,
    Pick<ConsumerOptions, WithoutDefault> {
  changelog: ConsumerChangelog | undefined;
  storeOf(partition: number): ObjectStore;
}

export const MIN_PARTITION_MEMORY_BYTES = 2 ** 20;

export function checkOptions(options: ConsumerOptions): Settings {
  const { client, group, topic, store, dir, handler, prefetch, signal, shards, retain, now } = checkObject(
    'The options of runConsumer',
    options,
  );
  const { checkpointIntervalMs = 10_000, keepLocalMs = 600_000, outageTimeoutMs = 300_000 } = options;
  const { onOffsetOutOfRange = 'fail', onPartitionCountChange = 'fail', onGroupChange = 'fail' } = options;
  const { memoryBytes = 256 * 2 ** 20, writeBackRows = 2 ** 17, standby = [], changelog } = options;

  must(
    typeof client?.connect === 'function',
    'client',
    client,
    'a KafkaClient, such as kafkajsClient(kafka)',
  );
  must(typeof group === 'string' && group !== '', 'group', group, 'the name of a consumer group');
  must(isTopic(topic), 'topic', topic, '1 to 249 letters, digits, ".", "-" and "_"');
  must(isPath(dir), 'dir', dir, 'the path of a local directory');
  must(typeof handler === 'function', 'handler', handler, 'a function');
  must(signal === undefined || signal instanceof AbortSignal, 'signal', signal, 'an AbortSignal');
  must(standby === 'all' || Array.isArray(standby), 'standby', standby, `an array of partitions or 'all'`);
  checkOptional('prefetch', prefetch, 'function');
  checkOptional('now', now, 'function');
  if (shards !== undefined) checkInteger('shards', shards, 1, DEFAULT_KEY_GROUPS);
  if (retain !== undefined) checkInteger('retain', retain, 1, MAX_RETAIN);

  return {
    client: foreignClient(client),
    group,
    topic,
    dir,
    handler,
    prefetch,
    signal,
    shards,
    retain,
    now,
    changelog: changelog === undefined ? undefined : checkConsumerChangelog(changelog, client, topic),
    storeOf: partitionStores(store, topic),
    standby:
      standby === 'all'
        ? standby
        : standby.map((one) => checkInteger('A standby partition', one, 0, MAX_INT32)),
    memoryBytes: checkInteger(
      'memoryBytes',
      memoryBytes,
      MIN_PARTITION_MEMORY_BYTES,
      Number.MAX_SAFE_INTEGER,
    ),
    writeBackRows: checkInteger('writeBackRows', writeBackRows, 0, MAX_WRITE_BACK_ROWS),
    checkpointIntervalMs: checkInteger('checkpointIntervalMs', checkpointIntervalMs, 1, MAX_INT32),
    keepLocalMs: checkInteger('keepLocalMs', keepLocalMs, 0, MAX_INT32),
    outageTimeoutMs: checkInteger('outageTimeoutMs', outageTimeoutMs, 0, Number.MAX_SAFE_INTEGER),
    onOffsetOutOfRange: checkOneOf('onOffsetOutOfRange', onOffsetOutOfRange, ['fail', 'earliest', 'latest']),
    onPartitionCountChange: checkOneOf('onPartitionCountChange', onPartitionCountChange, [
      'fail',
      'continue',
    ]),
    onGroupChange: checkOneOf('onGroupChange', onGroupChange, ['fail', 'continue']),
  };
}

/** The checks that need the topic's partition count. */
export function checkAgainstTopic({ topic, memoryBytes, standby }: Settings, partitionCount: number): void {
  // Any member may be left with every partition, and a failover is a bad time to find the budget short.
  const neededBytes = partitionCount * MIN_PARTITION_MEMORY_BYTES;
  const budget = `at least ${neededBytes}, 1 MiB for each partition of ${topic}`;
  must(memoryBytes >= neededBytes, 'memoryBytes', memoryBytes, budget);
  if (standby === 'all') return;
  for (const one of standby) checkInteger(`A standby partition of ${topic}`, one, 0, partitionCount - 1);
}

function must(holds: boolean, name: string, value: unknown, expected: string): void {
  if (!holds) throw invalid(`${name} must be ${expected}, not ${describe(value)}`);
}

function isPath(dir: unknown): boolean {
  return typeof dir === 'string' && dir !== '' && !dir.includes('\0') && !/^[a-z\d]+:\/\//i.test(dir);
}

function isTopic(topic: unknown): boolean {
  return typeof topic === 'string' && /^(?!\.\.?$)[\w.-]{1,249}$/.test(topic);
}

function partitionStores(store: ConsumerOptions['store'], topic: string): Settings['storeOf'] {
  // An ObjectStore has no way to name a prefix within itself.
  const expected =
    'a path or URL, or a function from a name to a store, such as (name) => s3Store({ bucket, prefix: name })';
  must(typeof store === 'string' || typeof store === 'function', 'store', store, expected);
  if (typeof store === 'string') resolveStore(store);
  const locate = typeof store === 'string' ? (name: string) => `${store.replace(/\/$/, '')}/${name}` : store;
  const stores = new Map<number, ObjectStore>();
  return (partition) => {
    const found = stores.get(partition) ?? resolveStore(locate(`${topic}-${partition}`));
    stores.set(partition, found);
    return found;
  };
}
