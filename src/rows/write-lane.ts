import { type KeyGroupRange, widthOf } from '../format/key-groups.js';
import type { Shard, Layout } from '../shards/layout.js';
import { type RowSink, unpackRows } from '../shards/write-behind.js';
import type { RowCache } from './row-cache.js';
import { RowQueue } from './row-queue.js';
import { ABSENT } from './row-table.js';
import type { ShardScans } from './shard-scans.js';

/** How many rows may wait in the whole job. A checkpoint's barrier has to write them, so this bounds its pause. */
const PENDING_ROWS = 2048;
const MIN_BATCH_ROWS = 64;
/** How many bytes may wait in one backend. */
const PENDING_BYTES = 2 ** 20;
/** A write ends at this many rows, or with the row that takes it past this size. A barrier may wait for several. */
const BATCH_ROWS = 128;
export const BATCH_BYTES = 32 * 1024;

/** What a lane needs of its keyspace. */
export interface LaneHost {
  readonly keyGroups: number;
  readonly shards: Layout;
  readonly cache: RowCache;
  /** Room for one batch. */
  readonly packed: Int32Array;
  readonly onWrite: ((storedKey: Uint8Array, storedValue: Uint8Array | undefined) => void) | undefined;
  /** Runs a write to a shard, and deals with its failing or stalling. */
  write(write: () => void): void;
}

/** The writes that wait for one shard. The rows themselves stay in the cache, marked as pending. */
export class WriteLane {
  readonly scans: ShardScans;
  readonly #host: LaneHost;
  readonly #range: KeyGroupRange;
  readonly #maxBytes: number;
  /** Rows that are written as soon as there are enough for a batch. */
  readonly #batch: RowQueue;
  /** Rows that are written again and again. They wait for a barrier or a scan, absorbing writes meanwhile. */
  readonly #held: RowQueue;
  /** Tells those who must know of a row before it is written. */
  readonly #listeners: RowSink = {
    add: (key, value) => {
      this.scans.beforeWrite(key, !value);
      this.#host.onWrite?.(key, value);
    },
  };

  /** `writeBackRows` is for the whole backend. */
  constructor(host: LaneHost, scans: ShardScans, writeBackRows: number) {
    const width = widthOf(scans.range);
    this.scans = scans;
    this.#host = host;
    this.#range = scans.range;
    this.#maxBytes = PENDING_BYTES / host.shards.all.length;
    this.#batch = new RowQueue(Math.max(MIN_BATCH_ROWS, Math.floor((PENDING_ROWS * width) / host.keyGroups)));
    this.#held = new RowQueue(Math.floor((writeBackRows * width) / widthOf(host.shards.range)));
  }

  /** Takes a row of the cache's young table that has just been changed. */
  enqueue(keyGroup: number, row: number, bytes: number): void {
    const table = this.#host.cache.young;
    if (table.isPending(row)) return;
    const batch = this.#batch;
    const queue = table.wasWritten(row) && !this.#held.isFull ? this.#held : batch;
    table.markPending(row);
    queue.push(keyGroup, row, bytes);
    if (batch.isFull || batch.bytes > this.#maxBytes) this.#drain(batch, true);
  }

  /** Hands every waiting row to the shard. */
  flush(): void {
    if (!this.#batch.isEmpty) this.#drain(this.#batch, false);
    if (!this.#held.isEmpty) this.#drain(this.#held, false);
  }

  /** Writes a row that is not in the cache. Call `flush` first, or an older write could land after it. */
  writeNow(key: Uint8Array, value: Uint8Array): void {
    const shard = this.#shard();
    this.#host.write(() => {
      this.#listeners.add(key, value);
      shard.add(key, value);
      shard.write();
    });
  }

  /**
   * A key has at most one pending row, so the order in which the queues are drained does not matter.
   * `behind` says that nobody is waiting to read the rows.
   */
  #drain(queue: RowQueue, behind: boolean): void {
    const shard = this.#shard();
    const { cache, packed } = this.#host;
    const table = cache.young;
    const entries = queue.take();
    let at = 0;
    // The rows have left the queue, so failing to pack one loses writes just as failing to write them does.
    const writeBatch = (): void => {
      let [words, deletes] = [0, false];
      for (const end = Math.min(entries.length, at + BATCH_ROWS); at < end && 4 * words < BATCH_BYTES; at++) {
        const row = entries[at]! >>> 0;
        if (!table.isPending(row)) continue; // A later row replaced it.
        table.clearPending(row);
        words = table.pack(row, packed, words);
        deletes ||= table.valueLength(row) === ABSENT;
      }
      const rows = packed.subarray(0, words);
      if (deletes || this.scans.heedsPuts || this.#host.onWrite) unpackRows(rows, this.#listeners);
      shard.writePacked(rows, behind);
    };
    while (at < entries.length) this.#host.write(writeBatch);
  }

  /** Looked up each time, because the shard may have been merged into its neighbour. */
  #shard(): Shard {
    return this.#host.shards.of(this.#range.start);
  }
}
