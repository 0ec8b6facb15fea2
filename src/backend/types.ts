import type { ChangelogOptions } from '../changelog/types.js';
import type { Key, KeyGroupRange, Ranges } from '../format/key-groups.js';
import type { Checkpoint, Handle, Json, Offsets, StateKind } from '../format/types.js';
import type { LazyTuning } from '../shards/remote/lazy-restore.js';
import type { PlanOptions, Progress, RestoreReport } from '../shards/report.js';
import type { MaintenanceLimits } from '../shards/policy.js';
import type { Supervisor } from '../rows/keyspace.js';
import type { RowSink } from '../shards/write-behind.js';
import type { StateCatalog } from '../state/catalog.js';
import type { StoredRows } from '../state/stored-rows.js';
import type { ListState, MapState, StateOptions, Timers, ValueState } from '../state/types.js';
import type { StoreLocation } from '../store/object-store.js';

export interface BackendOptions extends PlanOptions, ChangelogOptions {
  store: StoreLocation;
  /** A local directory. While another backend uses it, the open is BUSY. Other files in it are left alone. */
  dir: string;
  /** Default: the store's latest, if it has one. `null` starts empty. */
  from?: Checkpoint | null | undefined;
  /**
   * The store that holds `from`, if that is not `store`. The first snapshot then uploads all the state. It only seeds
   * an empty store: once that has a checkpoint, the backend goes on from its own.
   */
  fromStore?: StoreLocation | undefined;
  /** One range or several. With `[]` the backend owns nothing until it is rescaled. Default: all key groups. */
  range?: Ranges | undefined;
  /** Default: the checkpoint's or job's, else 128. A mismatch is an error. */
  keyGroups?: number | undefined;
  /** Caches and write buffers of all shards together. Default 256 MiB. */
  memoryBytes?: number | undefined;
  /**
   * How many rows that are written again and again may stay in memory until the next barrier, instead of
   * reaching RocksDB every time. Each adds a few microseconds to the barrier's pause. Default 0.
   */
  writeBackRows?: number | undefined;
  /** Download everything, whatever `dir` has cached. A changelog that holds all the state is replayed instead. */
  cleanStart?: boolean | undefined;
  /** Threads that clip and merge during the restore. Default: one per core, up to 4. */
  workers?: number | undefined;
  /** The clock for `ttlMs`; it may be event time. Default `Date.now`. */
  now?: (() => number) | undefined;
  /** Aborts the restore, which if it is lazy lasts until all files have arrived. It has no effect afterwards. */
  signal?: AbortSignal | undefined;
  onProgress?: ((progress: Progress) => void) | undefined;
  /** @internal For tests, which need rebuilds sooner. */
  upkeep?: Partial<MaintenanceLimits> | undefined;
  /** @internal With `lazy`, fetch only what is read. For tools that look at a few keys. */
  onDemand?: boolean | undefined;
  /** @internal */
  lazyTuning?: LazyTuning | undefined;
}

export interface CheckpointOptions {
  /** Positions of the sources at the barrier. A source that is left out keeps its last one. */
  offsets?: Offsets | undefined;
  /** For watermarks and the like, up to 1 MiB. It stays with its handle. */
  meta?: Json | undefined;
  /**
   * Commit only how far the changelog has come, and upload no snapshot. A light checkpoint builds on an
   * earlier snapshot of the same backends, so `job.checkpoint` takes a snapshot instead until there is one.
   */
  light?: boolean | undefined;
  signal?: AbortSignal | undefined;
}

export interface SnapshotOptions extends CheckpointOptions {
  /** From `job.nextCheckpointId()`. */
  checkpointId: number;
}

export interface PrepareOptions {
  /** All that the backend is to own. */
  range: Ranges;
  /** Default: the store's latest. */
  from?: Checkpoint | undefined;
  signal?: AbortSignal | undefined;
  onProgress?: ((progress: Progress) => void) | undefined;
}

export interface RescaleOptions extends Omit<PrepareOptions, 'from'> {
  /** The checkpoint of the barrier at which key groups change hands. */
  from: Checkpoint | PromiseLike<Checkpoint>;
}

/** The state of one subtask of one operator. */
export interface Backend extends AsyncDisposable {
  readonly operator: string;
  readonly keyGroups: number;
  /** What it owns now, sorted and joined, and their span. */
  readonly ranges: readonly KeyGroupRange[];
  readonly range: KeyGroupRange;
  /** Of `openBackend`. */
  readonly restored: RestoreReport;
  /** Whether it was opened with `changelog`, so that its checkpoints can be `light`. */
  readonly hasChangelog: boolean;
  value<V, K extends Key = Key>(name: string, options?: StateOptions<V>): ValueState<V, K>;
  map<F extends Key, V, K extends Key = Key>(name: string, options?: StateOptions<V>): MapState<F, V, K>;
  list<V, K extends Key = Key>(name: string, options?: StateOptions<V>): ListState<V, K>;
  timers<K extends Key = Key>(name: string): Timers<K>;
  /** Every state that was opened here or restored, by name. */
  states(): { name: string; kind: StateKind }[];
  /** Deletes a state's contents and frees its name. */
  drop(name: string): void;
  /**
   * After a lazy restore, fetches what these keys hold in every state, off the event loop, so that using them
   * does not wait for the store. Without keys, resolves when all files are local.
   */
  ready(keys?: Iterable<Key>): Promise<void>;
  /** The cut is made before this returns its promise: later writes are not in the snapshot. */
  snapshot(options: SnapshotOptions): Promise<Handle>;
  /** Says a checkpoint was committed, so older local copies can go sooner. Optional. */
  confirm(checkpointId: number): void;
  /** Downloads and opens what it will need to own `range`, while it goes on working. Repeat it to catch up. */
  prepare(options: PrepareOptions): Promise<void>;
  /**
   * Owns `range` from now on. Key groups that it keeps never pause, those that it loses stop at the call, and those
   * that it gains come from `from` and work once this resolves. Until then `snapshot` and `drop` are BUSY.
   *
   * It refuses to lose a group that was written after the barrier of `from`. If it fails, the backend owns what it did
   * before, and the call can be made again.
   */
  rescale(options: RescaleOptions): Promise<RestoreReport>;
  /** Reads and writes so far, indexed by key group, for all of the job's groups. */
  load(): number[];
  /** True when more writes would soon block the event loop. It is cheap enough to read after each write. */
  readonly needsDrain: boolean;
  /** Resolves when `needsDrain` is false. Rejects if the backend closes, or the work that is behind keeps failing. */
  drain(): Promise<void>;
  /** Gives back now the space of all that was deleted, dropped, expired or clipped. The backend stays usable. */
  compact(options?: { signal?: AbortSignal | undefined }): Promise<void>;
  /** Does the background work that is due, such as clipping and rebuilding, and resolves when there is none. */
  idle(): Promise<void>;
  stats(): BackendStats;
  /** Waits for snapshots in progress. Never checkpoints. Keeps the local cache. */
  close(): Promise<void>;
  /** @internal For tools and runtimes that move a state's rows as they are stored. */
  storedRows(name: string, kind: StateKind): StoredRows;
  /** @internal It differs after any change to the state. */
  readonly version: number;
  /** @internal */
  supervise(supervisor: Supervisor): void;
  /** @internal For a backend without a changelog. `log` hears of every row; the result hands it those that wait. */
  logTo(log: RowSink): () => StateCatalog;
}

/** Counters run from when the backend was opened. Later releases may add fields. */
export interface BackendStats {
  readonly shards: number;
  /** The size of RocksDB's live table files, strays included. */
  readonly tableBytes: number;
  readonly memtableBytes: number;
  /** Indexes and filters of table files. They are in memory, on top of `memoryBytes`. */
  readonly indexBytes: number;
  /** Unfinished iterations, once for each shard that they have yet to read. They can keep files on disk. */
  readonly openIterators: number;
  /** Shards of a lazy restore whose files have yet to arrive, and the bytes that are still to come. */
  readonly shardsRemote: number;
  readonly bytesRemote: number;
  /** Reads that held the event loop while they waited for the store, and their total time. */
  readonly blockingReads: number;
  readonly blockingReadMs: number;
  readonly reads: number;
  /** Reads that did not reach RocksDB. */
  readonly cacheHits: number;
  /** Rows put or deleted. */
  readonly writes: number;
  /** Writes that held the event loop for 50 ms or more, and their total time. */
  readonly stalls: number;
  readonly stallMs: number;
  readonly snapshots: number;
  readonly snapshotsFailed: number;
  /** Counts only the snapshots that succeeded. */
  readonly bytesUploaded: number;
  /** How long the latest barrier held the event loop. */
  readonly lastPauseMs: number;
  /** Expired rows that were deleted. */
  readonly keysExpired: number;
  /** Whether background clipping has work left. */
  readonly clipping: boolean;
  /** Overwritten, deleted and stray rows in the shards' files when they were last measured, before compression. */
  readonly garbageBytes: number;
  /** Whether a shard is being rewritten without its garbage. */
  readonly rebuilding: boolean;
  readonly rebuilds: number;
  /** The garbage that rebuilds have removed, before compression. */
  readonly bytesReclaimed: number;
  /** The size of the changes that the changelog has yet to acknowledge, in memory or spilled to `dir`. */
  readonly changelogPendingBytes: number;
  /** The size of the changes since the last snapshot's barrier: what a restore would replay. */
  readonly changelogBytesSinceSnapshot: number;
}
