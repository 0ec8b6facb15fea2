import { keyGroupPrefix, readKeyGroup } from '../format/key-encoding.js';
import type { Bounds, RowIterator, Rows } from '../shards/engine.js';
import { contains, isEmpty, overlap, restAfter, type Run, startingWith } from './runs.js';
import type { OpenScan, ShardScans } from './shard-scans.js';

const FIRST_ROWS = 32;
const ROWS_AFTER_SEEK = 4;
const MAX_ROWS = 1024;
/** Each new read loads a block from every table file again, which is too slow when values are this large. */
const LARGE_VALUE_BYTES = 64 * 1024;
const LARGE_BATCHES_BEFORE_PINNING = 4;

/**
 * Walks a run as it was when the cursor was made, in batches that grow. Given a `lastGroup`, it goes on
 * through the same state's runs in the shard's key groups up to that one.
 *
 * Each batch is a read of its own that starts after the last row, so the cursor holds nothing in RocksDB.
 * That shows the past only while the unread rows do not change, so `pin` is called before one does. From
 * then on the cursor reads from a native iterator, which keeps the old rows.
 */
export class Cursor implements OpenScan {
  readonly #scans: ShardScans;
  readonly #lastGroup: number;
  /** Where the last run ends. */
  readonly #end: Buffer;
  /** The unread part of the current run. Undefined when all has been read. */
  #rest: Run | undefined;
  #iterator: RowIterator | undefined;
  /** Why pinning failed. The reader hears of it, and the write that set it off goes ahead. */
  #failure: Error | undefined;
  #rows: Buffer[] = [];
  #at = 0;
  #batchRows = FIRST_ROWS;
  #largeBatches = 0;

  constructor(scans: ShardScans, run: Run, lastGroup?: number) {
    this.#scans = scans;
    this.#rest = run;
    this.#lastGroup = lastGroup ?? readKeyGroup(run.prefix);
    this.#end = lastGroup === undefined ? run.lt : runIn(lastGroup, run).lt;
    // Most maps and lists end within one batch, and then nothing needs to watch over the cursor.
    if (lastGroup === undefined) this.#read(run);
    if (this.#rest) scans.watch(this);
  }

  /** Whether it has more to read, and so has to be closed if it is left. */
  get isOpen(): boolean {
    return this.#rest !== undefined;
  }

  /** Whether there is a row here. Call it before reading `key` or `value`. */
  load(): boolean {
    while (this.#at >= this.#rows.length) {
      if (this.#failure) throw this.#failure;
      if (!this.#rest) return false;
      this.#read(this.#rest);
    }
    return true;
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

  /** Moves forward to the first key at or above `target`, which is in the current row's run. */
  seek(target: Buffer): void {
    const start = this.#at;
    while (this.#at < this.#rows.length && this.key.compare(target) < 0) this.next();
    const rest = this.#rest;
    if (this.#at < this.#rows.length || !rest || target.compare(rest.gte) <= 0) return;
    this.#rest = { ...rest, gte: target };
    // Where seeks skip many rows, most of a large batch would be read for nothing.
    if (this.#at - start >= 2 * ROWS_AFTER_SEEK) this.#batchRows = ROWS_AFTER_SEEK;
  }

  willRead(storedKey: Uint8Array): boolean {
    const { prefix, gte } = this.#rest!;
    return isOfState(prefix, storedKey) && contains({ gte, lt: this.#unreadEnd() }, storedKey);
  }

  mayRead(bounds: Bounds): boolean {
    return overlap({ gte: this.#rest!.gte, lt: this.#unreadEnd() }, bounds);
  }

  pin(): void {
    if (this.#iterator || !this.#rest) return;
    this.#scans.unwatch(this);
    const { gte, reverse } = this.#rest;
    const unread = { gte, lt: this.#unreadEnd(), reverse };
    try {
      if (isEmpty(unread)) this.#rest = undefined;
      else this.#iterator = this.#scans.iterator(unread);
    } catch (error) {
      this.#failure = error as Error;
    }
  }

  close(): void {
    this.#release();
    this.#rows = [];
  }

  #read(rest: Run): void {
    const { rows, finished, nextGroup }: Batch =
      this.#iterator && !isEmpty(rest)
        ? readPinned(this.#iterator, rest, this.#batchRows)
        : this.#scans.read(rest, this.#batchRows, true);
    this.#rows = rows;
    this.#at = 0;
    if (rows.length === 2 * this.#batchRows) this.#batchRows = Math.min(MAX_ROWS, 2 * this.#batchRows);
    const group = Math.max(readKeyGroup(rest.prefix) + 1, nextGroup ?? 0);
    if (!finished) this.#rest = restAfter(rest, rows.at(-2)!);
    else if (group <= this.#lastGroup) this.#rest = runIn(group, rest);
    else this.#release();
    const isLarge = rows.length > 0 && rows.at(-1)!.length > LARGE_VALUE_BYTES;
    if (isLarge && ++this.#largeBatches === LARGE_BATCHES_BEFORE_PINNING) this.pin();
  }

  #unreadEnd(): Buffer {
    return this.#rest!.reverse ? this.#rest!.lt : this.#end;
  }

  #release(): void {
    this.#scans.unwatch(this);
    this.#iterator?.close();
    this.#iterator = this.#rest = undefined;
  }
}

interface Batch extends Rows {
  /** The key groups between this batch's and this one are known to be empty. */
  nextGroup?: number;
}

/** The iterator may span several key groups, so it can return other rows from beyond the end of `run`. */
function readPinned(iterator: RowIterator, run: Run, limit: number): Batch {
  if (!run.reverse) iterator.seek(run.gte);
  const { rows, finished } = iterator.next(limit);
  const beyond = rows.findIndex((key, at) => at % 2 === 0 && key.compare(run.lt) >= 0);
  if (beyond < 0) return { rows, finished, nextGroup: Infinity };
  return { rows: rows.slice(0, beyond), finished: true, nextGroup: readKeyGroup(rows[beyond]!) };
}

/** The same state's run in another key group. */
function runIn(keyGroup: number, { prefix }: Run): Run {
  return startingWith(Buffer.concat([keyGroupPrefix(keyGroup), prefix.subarray(2)]));
}

/** Whether the key starts with the prefix, apart from its key group. */
function isOfState(prefix: Buffer, storedKey: Uint8Array): boolean {
  for (let at = 2; at < prefix.length; at++) if (prefix[at] !== storedKey[at]) return false;
  return true;
}
