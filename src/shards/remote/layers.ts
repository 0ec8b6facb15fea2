// A remote shard's rows lie in three layers, and a read looks from the top down:
//
//   `Overlay`      what was written since the restore
//   `LoggedRows`   what the restored logs hold
//   a database     the restored tables, which have holes
import { successorOf } from '../../format/key-encoding.js';
import {
  type Bounds,
  type Database,
  type DatabaseIterator,
  READ_BYTES,
  type Rows,
} from '../../rocksdb/database.js';
import { WriteCursor } from '../../rocksdb/write-log.js';

const MAX_PAGE_ROWS = 1024;
const NO_ROWS: Rows = { rows: [], finished: true };
/** A layer's own row has this very buffer as its value if it stands for a delete. */
const DELETED = Buffer.alloc(0);

export interface Readable {
  get(key: Uint8Array): Buffer | undefined;
  query(bounds: Bounds, limit: number, values: boolean): Rows;
}

/** Gives the next rows each time. They may be none only when it has finished. */
type Pages = (rows: number) => Rows;

/** Puts, deletes and cleared runs over rows that never change. It reads like a database that has had them all. */
abstract class Layer implements Readable {
  protected cleared: ClearedRuns;
  readonly #below: Readable;

  constructor(below: Readable, cleared: ClearedRuns) {
    this.#below = below;
    this.cleared = cleared;
  }

  protected abstract ownValue(key: Uint8Array): Buffer | undefined;
  protected abstract ownRows(bounds: Bounds, limit: number): Rows;

  get(key: Uint8Array): Buffer | undefined {
    const value = this.ownValue(key);
    if (value) return value === DELETED ? undefined : value;
    return this.cleared.has(key) ? undefined : this.#below.get(key);
  }

  query(bounds: Bounds, limit: number, values: boolean): Rows {
    return this.merged(this.ownPages(bounds), this.cleared, bounds, values)(limit);
  }

  protected ownPages(bounds: Bounds): Pages {
    return pagesOf((run, rows) => this.ownRows(run, rows), [bounds], bounds.reverse === true);
  }

  protected merged(own: Pages, cleared: ClearedRuns, bounds: Bounds, values: boolean): Pages {
    const reverse = bounds.reverse === true;
    const query = (run: Bounds, rows: number): Rows => this.#below.query(run, rows, values);
    return mergePages(own, pagesOf(query, cleared.outside(bounds), reverse), reverse);
  }
}

/** In the scratch database, a byte leads each value, so that a delete can be stored too. */
const PUT_MARK = Buffer.of(1);
const DELETE_MARK = Buffer.of(0);

function unmark(stored: Buffer): Buffer {
  return stored[0] === PUT_MARK[0] ? stored.subarray(1) : DELETED;
}

function unmarkRows({ rows, finished }: Rows = NO_ROWS): Rows {
  for (let at = 1; at < rows.length; at += 2) rows[at] = unmark(rows[at]!);
  return { rows, finished };
}

/** Its rows lie in a scratch database, which all the remote shards of a restore share. */
export class Overlay extends Layer {
  readonly #openScratch: () => Database;
  /** Undefined until the first write. */
  #scratch: Database | undefined;

  constructor(openScratch: () => Database, below: Readable) {
    super(below, new ClearedRuns());
    this.#openScratch = openScratch;
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    (this.#scratch ??= this.#openScratch()).add(key, value ? Buffer.concat([PUT_MARK, value]) : DELETE_MARK);
  }

  write(): void {
    this.#scratch?.write();
  }

  deleteRange(bounds: Bounds): void {
    (this.#scratch ??= this.#openScratch()).deleteRange(bounds);
    this.cleared = this.cleared.with(bounds);
  }

  /** How many of the rows below may be hidden among the first `limit` that a forward read of `bounds` gives. */
  deletesAmong(bounds: Bounds, limit: number): number {
    const pages = this.ownPages(bounds);
    let deletes = 0;
    for (let present = 0, finished = false; !finished && present < limit;) {
      const page = pages(limit + deletes);
      for (let at = 1; at < page.rows.length; at += 2) {
        if (page.rows[at] === DELETED) deletes++;
        else present++;
      }
      ({ finished } = page);
    }
    return deletes;
  }

  /** Only a forward iterator can seek. */
  iterator(bounds: Bounds, values: boolean): DatabaseIterator {
    const { cleared } = this;
    const written = this.#scratch?.iterator(bounds);
    const own: Pages = (rows) => unmarkRows(written?.next(rows));
    const [lt, reverse] = [Buffer.from(bounds.lt), bounds.reverse];
    const from = (gte: Uint8Array): Pages =>
      this.merged(own, cleared, { gte: Buffer.from(gte), lt, reverse }, values);
    let pages = from(bounds.gte);
    return {
      next: (count) => pages(count),
      seek: (target) => {
        written?.seek(target);
        pages = from(target);
      },
      close: () => written?.close(),
    };
  }

  protected ownValue(key: Uint8Array): Buffer | undefined {
    const stored = this.#scratch?.get(key);
    return stored && unmark(stored);
  }

  protected ownRows(bounds: Bounds, limit: number): Rows {
    return unmarkRows(this.#scratch?.query(bounds, limit));
  }
}

/** What the logs add to the tables. It is plain data, so that it can be sent to another thread. */
export interface LogIndex {
  /** The logs' records, in shared memory. */
  readonly bytes: Uint8Array;
  /** In key order, the offset of each key's last put or delete, unless a range was deleted over it. */
  readonly rows: Uint32Array;
  readonly cleared: readonly Bounds[];
}

/**
 * RocksDB would replay a shard's logs into a table before it answered, which takes longer than all the rest of a
 * first read. So the logs are read where they lie. Nothing is kept between reads, so one that fails can be repeated.
 */
export class LoggedRows extends Layer {
  readonly index: LogIndex;
  readonly #bytes: Buffer;
  readonly #cursor: WriteCursor;

  constructor(index: LogIndex, tables: Readable) {
    super(tables, new ClearedRuns(index.cleared));
    this.index = index;
    this.#bytes = Buffer.from(index.bytes.buffer);
    this.#cursor = new WriteCursor(this.#bytes);
  }

  protected ownValue(key: Uint8Array): Buffer | undefined {
    const row = this.#firstFrom(key);
    return row < this.index.rows.length && this.#compare(row, key) === 0 ? this.#rowAt(row)[1] : undefined;
  }

  protected ownRows({ gte, lt, reverse }: Bounds, limit: number): Rows {
    let [low, high] = [this.#firstFrom(gte), this.#firstFrom(lt)];
    const rows: Buffer[] = [];
    for (let bytes = 0; low < high && rows.length < 2 * limit && bytes <= READ_BYTES;) {
      const [key, value] = this.#rowAt(reverse ? --high : low++);
      rows.push(key, value);
      bytes += key.length + value.length;
    }
    return { rows, finished: low >= high };
  }

  /** Copies, since callers keep and change what they get. */
  #rowAt(row: number): [key: Buffer, value: Buffer] {
    const { kind, keyAt, keyEnd, valueAt, end } = this.#cursor.moveTo(this.index.rows[row]!);
    const copy = (start: number, end: number): Buffer => Buffer.from(this.#bytes.subarray(start, end));
    return [copy(keyAt, keyEnd), kind === 'put' ? copy(valueAt, end) : DELETED];
  }

  /** The first row whose key is not below this one. */
  #firstFrom(key: Uint8Array): number {
    return firstWhere(this.index.rows.length, (row) => this.#compare(row, key) >= 0);
  }

  #compare(row: number, key: Uint8Array): number {
    const { keyAt, keyEnd } = this.#cursor.moveTo(this.index.rows[row]!);
    return this.#bytes.compare(key, 0, key.length, keyAt, keyEnd);
  }
}

/** Pages through runs of keys by one query after another. The runs are in ascending order. */
function pagesOf(
  query: (bounds: Bounds, limit: number) => Rows,
  runs: readonly Bounds[],
  reverse: boolean,
): Pages {
  const left = reverse ? [...runs] : runs.toReversed();
  return (limit) => {
    for (let run; (run = left.at(-1));) {
      const { rows, finished } = query({ ...run, reverse }, limit);
      left.pop();
      const last = rows.at(-2);
      if (!finished)
        left.push(reverse ? { gte: run.gte, lt: last! } : { gte: successorOf(last!), lt: run.lt });
      if (last) return { rows, finished: left.length === 0 };
    }
    return { rows: [], finished: true };
  };
}

/** One of the two sides of a merge. */
class Side {
  readonly #pages: Pages;
  #page: Rows = { rows: [], finished: false };
  #at = 0;
  #pageRows = 0;

  constructor(pages: Pages) {
    this.#pages = pages;
  }

  /** The next key. Pages start at the size that is asked for, since each row more may be a block to fetch. */
  peek(wanted: number): Buffer | undefined {
    if (this.#at === this.#page.rows.length && !this.#page.finished) {
      this.#pageRows = Math.min(MAX_PAGE_ROWS, Math.max(wanted, 2 * this.#pageRows));
      this.#page = this.#pages(this.#pageRows);
      this.#at = 0;
    }
    return this.#page.rows[this.#at];
  }

  takeValue(): Buffer {
    return this.#page.rows[(this.#at += 2) - 1]!;
  }
}

function mergePages(upperPages: Pages, lowerPages: Pages, reverse: boolean): Pages {
  const [upper, lower] = [new Side(upperPages), new Side(lowerPages)];
  let rows: Buffer[] = []; // Those that were gathered before a failure are kept for the next call.
  return (limit) => {
    let finished = false;
    for (let bytes = 0; rows.length < 2 * limit && bytes <= READ_BYTES;) {
      const [above, below] = [upper.peek(limit), lower.peek(limit)];
      if ((finished = !above && !below)) break;
      const order = above && below ? above.compare(below) * (reverse ? -1 : 1) : above ? -1 : 1;
      if (order === 0) lower.takeValue();
      const value = order > 0 ? lower.takeValue() : upper.takeValue();
      if (value === DELETED) continue;
      const key = order > 0 ? below! : above!;
      rows.push(key, value);
      bytes += key.length + (value?.length ?? 0); // A database gives no values if none were asked for.
    }
    const page = { rows, finished };
    rows = [];
    return page;
  };
}

const isBelow = (a: Uint8Array, b: Uint8Array): boolean => Buffer.compare(a, b) < 0;

/** The runs of keys that were deleted as a whole, which hide the rows below. A scan keeps the one it began with. */
export class ClearedRuns {
  /** In order, and apart from each other. */
  readonly runs: readonly Bounds[];

  constructor(runs: readonly Bounds[] = []) {
    this.runs = runs;
  }

  with(bounds: Bounds): ClearedRuns {
    let gte: Uint8Array = Buffer.from(bounds.gte);
    let lt: Uint8Array = Buffer.from(bounds.lt);
    const runs = this.runs;
    const first = this.#firstEndingAbove(gte);
    let end = first;
    for (let run; (run = runs[end]) && isBelow(run.gte, lt); end++) {
      if (isBelow(run.gte, gte)) gte = run.gte;
      if (isBelow(lt, run.lt)) lt = run.lt;
    }
    return new ClearedRuns(runs.toSpliced(first, end - first, { gte, lt }));
  }

  has(key: Uint8Array): boolean {
    const run = this.runs[this.#firstEndingAbove(key)];
    return run !== undefined && !isBelow(key, run.gte);
  }

  /** What is left of `bounds`, in order. */
  outside({ gte, lt }: Bounds): Bounds[] {
    const left: Bounds[] = [];
    for (let at = this.#firstEndingAbove(gte), run; (run = this.runs[at]) && isBelow(run.gte, lt); at++) {
      if (isBelow(gte, run.gte)) left.push({ gte, lt: run.gte });
      gte = run.lt;
    }
    return isBelow(gte, lt) ? [...left, { gte, lt }] : left;
  }

  #firstEndingAbove(key: Uint8Array): number {
    return firstWhere(this.runs.length, (at) => isBelow(key, this.runs[at]!.lt));
  }
}

/** Binary search, for a test that holds of every index from some index on. Gives `length` if it holds of none. */
function firstWhere(length: number, holds: (index: number) => boolean): number {
  let low = 0;
  for (let high = length; low < high;) {
    const middle = (low + high) >> 1;
    if (holds(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
