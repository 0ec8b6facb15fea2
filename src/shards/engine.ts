import type { Cut } from '../files/cut.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import type { BackgroundReads } from '../rocksdb/background-reads.js';
import type { Bounds, DatabaseIterator, Found, Rows } from '../rocksdb/database.js';
import type { DatabaseBudget } from '../rocksdb/tuning.js';
import type { Loop } from './workers.js';
import type { PackedRows } from './write-behind.js';

export { READ_BYTES } from '../rocksdb/database.js';
export type { Bounds, Found, Rows, DatabaseIterator as RowIterator };

export interface EngineStats {
  readonly tableBytes: number;
  readonly memtableBytes: number;
  readonly indexBytes: number;
  readonly openIterators: number;
  /** Of its files that are yet to be downloaded. */
  readonly bytesRemote: number;
}

export interface Reads {
  readonly keys: readonly Uint8Array[];
  /** Each is read to its end, or for `rows` rows. */
  readonly runs: readonly (Bounds & { readonly rows?: number })[];
}

/**
 * Holds a shard's rows until another engine replaces it: a RocksDB database on the local disk, or a remote one
 * whose files are still in the store. Its files may also hold strays.
 */
export interface Engine {
  /** If it is not, a read may block on the network. */
  readonly isLocal: boolean;
  readonly budget: DatabaseBudget;
  /** What `cut` last returned, and at first what the engine was opened from. */
  readonly lastCut: Cut;
  /** Whether it has found damage in a local file. */
  readonly damaged: boolean;
  /** Whether more writes would soon block. It is cheap to read, and throws if waiting cannot help. */
  readonly needsDrain: boolean;
  /** Since it was opened. */
  readonly bytesWritten: number;

  get(key: Uint8Array): Buffer | undefined;
  /** The first rows within bounds, and little more than `READ_BYTES` of them. */
  query(bounds: Bounds, limit: number, values?: boolean): Rows;
  /** Sees the rows as they are now, until it is closed. */
  iterator(bounds: Bounds, values?: boolean): DatabaseIterator;
  /** Adds the keys to `reads` if other threads can read them. Otherwise it loads them. */
  readAhead(keys: readonly Buffer[], reads: BackgroundReads): Promise<void>;

  /** Adds a row to the batch, or without a value a delete. Call `write` before the event loop turns. */
  add(key: Uint8Array, value: Uint8Array | undefined): void;
  /** Applies the batch. */
  write(): void;
  /** Has another thread write the rows, after fewer than `slots` batches, or returns false. All later use sees them. */
  writeBehind(rows: PackedRows, slots: number): boolean;
  /** Waits for that thread, and throws if it lost a write. */
  settle(): void;
  deleteRange(bounds: Bounds): void;
  /** Covers every write made before this call, and none after it. */
  cut(): Cut;

  /** Fetches, off the event loop, what these reads need of the store. */
  load(reads: Reads): Promise<void>;
  /** Like `load`, for a caller who is about to make the reads and would wait for each in turn. */
  loadBlocking(reads: Reads): void;
  /** Resolves once no shard depends on the store through this engine. */
  arrived(): Promise<void>;
  /** Throws if a download has failed for good, or since this time on the clock of `performance.now()`. */
  assertDraining(since: number): void;

  /** Deletes every key in the range. Resolves to the number that it deleted one by one. */
  clip(range: KeyGroupRange, loop: Loop): Promise<number>;
  /** The bytes of rows, live or not and before compression, in its files or in those of its last cut. */
  storedBytes(): number;
  /** Resolves to how many of them are live rows in the range, as far as it can tell. */
  liveBytes(range: KeyGroupRange, loop: Loop): Promise<number>;
  /** Gives back the disk that is reserved for coming writes, which a quiet shard can do without. */
  trim(): void;
  stats(): EngineStats;
  /** Closes its iterators too. */
  close(): Promise<void>;
}
