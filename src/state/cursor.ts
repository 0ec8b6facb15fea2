import type { Bounds, RowIterator } from '../shard/engine.js';
import type { Shard } from '../shard/shard.js';
import { successorOf } from '../key-groups/key-encoding.js';

const ROWS_AFTER_SEEK = 4;
const MAX_ROWS = 1024;

/**
 * Walks a run of one shard's keys as they were when the cursor was made. It reads in batches that
 * grow, and holds a native iterator only if the first batch was not everything.
 */
export class Cursor {
  readonly #end: Uint8Array;
  #iterator: RowIterator | undefined;
  #rows: Buffer[];
  #at = 0;
  #batchRows: number;

  constructor(shard: Shard, bounds: Bounds, firstRows: number) {
    const { rows, finished } = shard.query(bounds, firstRows);
    this.#rows = rows;
    this.#end = bounds.lt;
    this.#batchRows = firstRows;
    if (finished) return;
    const last = rows.at(-2)!;
    this.#iterator = shard.iterator(
      bounds.reverse ? { ...bounds, lt: last } : { ...bounds, gte: successorOf(last) },
    );
  }

  get holdsIterator(): boolean {
    return this.#iterator !== undefined;
  }

  /** Whether there is a row here. Call it before reading `key` or `value`. */
  load(): boolean {
    if (this.#at < this.#rows.length) return true;
    if (!this.#iterator) return false;
    const { rows, finished } = this.#iterator.next(this.#batchRows);
    if (finished) this.close();
    this.#batchRows = Math.min(MAX_ROWS, 2 * this.#batchRows);
    this.#rows = rows;
    this.#at = 0;
    return rows.length > 0;
  }

  get key(): Buffer {
    return this.#rows[this.#at]!;
  }

  get value(): Buffer {
    return this.#rows[this.#at + 1]!;
  }

  next(): void {
    this.#at += 2;
  }

  /** Moves forward to the first key at or above `target`. */
  seek(target: Uint8Array): void {
    while (this.#at < this.#rows.length && this.key.compare(target) < 0) this.next();
    if (this.#at < this.#rows.length) return;
    if (Buffer.compare(target, this.#end) >= 0) return this.close();
    this.#iterator?.seek(target);
    this.#batchRows = ROWS_AFTER_SEEK;
  }

  close(): void {
    this.#iterator?.close();
    this.#iterator = undefined;
    this.#rows = [];
  }
}
