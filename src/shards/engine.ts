import type { Cut } from '../files/cut.js';
import type { Bounds, DatabaseIterator, Found, Rows } from '../rocksdb/database.js';
import type { PackedRows } from './packed-rows.js';

export { READ_BYTES } from '../rocksdb/database.js';
export type { Bounds, Found, Rows, DatabaseIterator as RowIterator };

export interface EngineStats {
  readonly tableBytes: number;
  readonly memtableBytes: number;
  readonly indexBytes: number;
  readonly openIterators: number;
}

export interface Reads {
  readonly keys: readonly Uint8Array[];
  /** Each is read to its end, or for `rows` rows. */
  readonly runs: readonly (Bounds & { readonly rows?: number })[];
}

/** What an engine offers while its files are in the store, and a read may block on the network. */
export interface Remote {
  /** Fetches what these reads need, off the event loop. */
  load(reads: Reads): Promise<void>;
  /** Like `load`, for a caller who is about to make the reads and would wait for each in turn. */
  loadBlocking(reads: Reads): void;
  /** Resolves once a local engine has replaced this one. */
  arrived(): Promise<void>;
  /** Throws if a download has failed for good, or since this time on the clock of `performance.now()`. */
  assertDraining(since: number): void;
}

/** Holds a shard's rows until another engine replaces it. Its files may also hold strays. */
export interface Engine {
  /** What `cut` last returned, and at first what the engine was opened from. */
  readonly lastCut: Cut;
  /** Whether it has found damage in a local file. */
  readonly damaged: boolean;
  /** Whether more writes would soon block. It is cheap to read, and throws if waiting cannot help. */
  readonly needsDrain: boolean;
  readonly remote?: Remote | undefined;

  get(key: Uint8Array): Buffer | undefined;
  /** The first rows within bounds, and little more than `READ_BYTES` of them. */
  query(bounds: Bounds, limit: number, values?: boolean): Rows;
  /** Sees the rows as they are now, until it is closed. */
  iterator(bounds: Bounds, values?: boolean): DatabaseIterator;

  /** Adds a row to the batch, or without a value a delete. Call `write` before the event loop turns. */
  add(key: Uint8Array, value: Uint8Array | undefined): void;
  /** Applies the batch. */
  write(): void;
  /** Has another thread write the rows, or returns false. All later use of the engine sees them. */
  writeBehind?(rows: PackedRows): boolean;
  /** Waits for that thread, and throws if it lost a write. */
  settle?(): void;
  deleteRange(bounds: Bounds): void;

  /** Covers every write made before this call, and none after it. */
  cut(): Cut;
  stats(): EngineStats;
  /** Closes its iterators too. */
  close(): Promise<void>;
}
