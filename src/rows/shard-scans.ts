import type { KeyGroupRange } from '../format/key-groups.js';
import type { Bounds, RowIterator, Rows } from '../shards/engine.js';
import type { Layout } from '../shards/layout.js';
import type { RowSource } from './read-run.js';
import type { RowCache } from './row-cache.js';
import type { RunIndexes } from './run-indexes.js';
import { isEmpty, type Run } from './runs.js';

/** A scan that relies on its unread rows staying as they are. */
export interface OpenScan {
  willRead(storedKey: Uint8Array): boolean;
  mayRead(bounds: Bounds): boolean;
  /** Makes it safe from all later writes, and calls `unwatch`. It never throws. */
  pin(): void;
}

/** Every write is compared with every watched scan, so past this many the oldest is pinned. */
const MAX_WATCHED = 16;

/** The range reads of one shard. They see what has been handed to RocksDB, and no write that still waits. */
export class ShardScans {
  /** The shard's key groups at the opening. It may be merged with a neighbour later, but never split. */
  readonly range: KeyGroupRange;
  readonly #shards: Layout;
  readonly #indexes: RunIndexes;
  readonly #source: RowSource;
  readonly #failed: (error: unknown) => never;
  readonly #watched = new Set<OpenScan>();

  constructor(
    shards: Layout,
    range: KeyGroupRange,
    cache: RowCache,
    indexes: RunIndexes,
    failed: (error: unknown) => never,
  ) {
    this.#failed = failed;
    this.range = range;
    this.#shards = shards;
    this.#indexes = indexes;
    const read = (storedKey: Buffer): Buffer | undefined => shards.of(range.start).get(storedKey);
    this.#source = {
      get: (storedKey) => cache.getWritten(storedKey, read),
      query: (bounds, limit, values) => shards.of(range.start).query(bounds, limit, values),
    };
  }

  get watched(): number {
    return this.#watched.size;
  }

  /** The first rows of `run`. There may be fewer than `limit`, but at least one unless it is `finished`. */
  read(run: Run, limit: number, values: boolean): Rows {
    if (isEmpty(run)) return { rows: [], finished: true };
    try {
      return this.#indexes.read(this.#source, run, limit, values);
    } catch (error) {
      return this.#failed(error);
    }
  }

  iterator(bounds: Bounds): RowIterator {
    return this.#shards.of(this.range.start).iterator(bounds);
  }

  watch(scan: OpenScan): void {
    const [oldest] = this.#watched;
    if (this.#watched.size === MAX_WATCHED) oldest!.pin();
    this.#watched.add(scan);
  }

  unwatch(scan: OpenScan): void {
    this.#watched.delete(scan);
  }

  /** Whether `beforeWrite` needs to hear of puts. It always needs the deletes. */
  get heedsPuts(): boolean {
    return this.#watched.size > 0 || !this.#indexes.isEmpty;
  }

  /** Call for every row, before the batch that holds it is written. */
  beforeWrite(storedKey: Uint8Array, deleted: boolean): void {
    if (this.#watched.size > 0) for (const scan of this.#watched) if (scan.willRead(storedKey)) scan.pin();
    this.#indexes.wrote(storedKey, deleted);
  }

  beforeDeletingRange(bounds: Bounds): void {
    for (const scan of this.#watched) if (scan.mayRead(bounds)) scan.pin();
  }
}
