import type { Backend } from '../../index.js';
import type { StoreLocation } from '../../store/object-store.js';
import type { KafkaClient, KafkaMessage } from '../client.js';
import type { Partitioner } from '../partitioners.js';
import type { ConsumerChangelogOptions } from './consumer-changelog.js';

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
  /** Topics that `emit` will write to. The start then checks that they exist, and that the client can send. */
  outputTopics?: readonly string[] | undefined;
  /** Called between messages, on idle partitions too. What it writes and emits is checkpointed. */
  onTick?: ((backend: Backend, context: PartitionContext) => unknown) | undefined;
  /** Default 1,000. */
  tickIntervalMs?: number | undefined;
  /** Awaited before a batch's messages go to `handler`, to `prefetch` their keys. It must not write state. */
  prefetch?: ((messages: readonly KafkaMessage[], backend: Backend) => unknown) | undefined;
  /** Aborting it stops the consumer cleanly. */
  signal?: AbortSignal | undefined;
  /** How long a stop or a revocation waits for a handler. One that overruns is not checkpointed. Default 30,000. */
  stopTimeoutMs?: number | undefined;
  /** How others reach this member, such as a URL. Their `query` names it. */
  advertise?: string | undefined;
  /** The one that the input's producers use, which is how `query` finds a key. Default `'java'`. */
  partitioner?: Partitioner | undefined;
  /** Start on a partition before its files are here. See `openBackend`. Default false. */
  lazy?: boolean | undefined;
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

export interface PartitionContext {
  readonly partition: number;
  /** Whether every input of the partition has been read to its end. */
  readonly caughtUp: boolean;
  /** The highest timestamp handled, this message's included, or 0 before the first. It is checkpointed. */
  readonly streamTime: number;
  /** Aborts when the partition is revoked or the consumer stops. */
  readonly signal: AbortSignal;
  /**
   * Sends a record once the checkpoint that holds it is committed. A read-committed reader sees it exactly
   * once, and in order. It works detached from the context, but only while `handler` or `onTick` runs.
   */
  readonly emit: (record: EmittedRecord) => void;
}

export interface EmittedRecord {
  readonly topic: string;
  /** It chooses the partition, as it would with Java's producer. */
  readonly key?: string | Uint8Array | null | undefined;
  /** Null is a tombstone. */
  readonly value: string | Uint8Array | null;
  /** Each value is a string or bytes. */
  readonly headers?: object | undefined;
}

export interface Consumer {
  /** Settles as `runConsumer` does. */
  readonly finished: Promise<void>;
  /**
   * Calls `read` with the backend of the key's partition, between two messages. `read` must be synchronous
   * and must not write. If another member owns the key: NOT_OWNER, with that member's `advertise`.
   */
  readonly query: <T>(key: string | Uint8Array, read: (backend: Backend) => T) => Promise<T>;
}
