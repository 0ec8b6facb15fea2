// RocksDB keeps a tombstone for each deleted row for a while, and a range read steps over all in its way. That would
// make a queue or a window slower with use, so a run that has had many deletes gets an index of its live rows.
import { createRequire } from 'node:module';
import { readKeyGroup } from '../format/key-encoding.js';
import {
  isList,
  itemAt,
  keyPrefixLength,
  overlap,
  positionIn,
  type Run,
  startingWith,
  statePrefixLength,
  textOf,
} from '../format/rows.js';
import { type Bounds, READ_BYTES, type Rows } from '../shards/engine.js';
import { hashBytes } from './row-cache.js';

let sortedBtree: typeof import('sorted-btree') | undefined;

/** Node and test runners disagree on what importing this CommonJS package's default export gives. */
function newTree(): import('sorted-btree').default<RowId, undefined> {
  sortedBtree ??= createRequire(import.meta.url)('sorted-btree') as typeof import('sorted-btree');
  return new sortedBtree.default<RowId, undefined>(undefined, sortedBtree.simpleComparator);
}

/** The shards' rows, without the writes that still wait. */
export interface RowSource {
  get(storedKey: Buffer): Buffer | undefined;
  query(bounds: Bounds, limit: number, values: boolean): Rows;
}

type Index = RunIndex | ListFloor;

/** Stepping over this many tombstones costs about as much as starting a read. */
const DELETES_FOR_INDEX = 32;
/** Runs share these by hash. Sharing only makes an index come sooner or later than it would have. */
const DELETE_COUNTERS = 2 ** 14;

/**
 * The indexes of a backend's runs, within a budget. A run gets one when it is read after many deletes, so
 * state that is never deleted from, or never scanned, pays almost nothing. Losing one costs only time.
 *
 * They describe the databases and not the writes that still wait, so they must hear of every row as it is
 * handed to RocksDB. A row that they missed would be left out of scans.
 */
export class RunIndexes {
  readonly #maxBytes: number;
  readonly #deletes = new Uint8Array(DELETE_COUNTERS);
  /** By the hash of their prefixes, least recently read first. */
  readonly #indexes = new Map<number, Index>();
  #bytes = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  /** An estimate of the memory that they take. */
  get bytes(): number {
    return this.#bytes;
  }

  get isEmpty(): boolean {
    return this.#indexes.size === 0;
  }

  /** Reads through the run's index, if it has or deserves one, and accounts for what that learns. */
  read(source: RowSource, run: Run, limit: number, values: boolean): Rows {
    const { prefix } = run;
    const hash = this.#hash(prefix, prefix.length);
    let index = this.#find(hash, prefix, prefix.length);
    if (!index) {
      if (this.#deletes[hash % DELETE_COUNTERS]! < DELETES_FOR_INDEX) return source.query(run, limit, values);
      this.#deletes[hash % DELETE_COUNTERS] = 0;
      index = newIndex(prefix);
    }
    this.#remove(hash);
    try {
      return index.read(source, run, limit, values);
    } finally {
      this.#indexes.set(hash, index);
      this.#grow(index.bytes);
    }
  }

  wrote(storedKey: Uint8Array, deleted: boolean): void {
    if (!deleted && this.isEmpty) return;
    this.#wroteIn(storedKey, statePrefixLength(storedKey), deleted);
    const length = keyPrefixLength(storedKey);
    if (length !== undefined) this.#wroteIn(storedKey, length, deleted);
  }

  /** Call after range deletes, given by key group. Their runs get a new index when they are next read. */
  cleared(runs: ReadonlyMap<number, Run>): void {
    for (const [hash, { prefix }] of this.#indexes) {
      const run = runs.get(readKeyGroup(prefix));
      if (run && overlap(run, startingWith(prefix))) this.#remove(hash);
    }
    for (const { prefix } of runs.values())
      this.#deletes[this.#hash(prefix, prefix.length) % DELETE_COUNTERS] = DELETES_FOR_INDEX;
  }

  clear(): void {
    this.#indexes.clear();
    this.#bytes = 0;
  }

  #wroteIn(storedKey: Uint8Array, prefixLength: number, deleted: boolean): void {
    const hash = this.#hash(storedKey, prefixLength);
    const index = this.#find(hash, storedKey, prefixLength);
    if (!index) {
      const counter = hash % DELETE_COUNTERS;
      if (deleted && this.#deletes[counter]! < DELETES_FOR_INDEX) this.#deletes[counter]!++;
      return;
    }
    const before = index.bytes;
    index.wrote(storedKey, deleted);
    this.#grow(index.bytes - before);
  }

  /** Over the budget, it frees a quarter at once: first from long lists, then by dropping idle indexes. */
  #grow(bytes: number): void {
    this.#bytes += bytes;
    if (this.#bytes <= this.#maxBytes) return;
    const target = 0.75 * this.#maxBytes;
    const share = target / this.#indexes.size;
    for (const index of this.#indexes.values()) {
      if (this.#bytes <= target) return;
      if (index.bytes <= share || index instanceof ListFloor) continue;
      this.#bytes -= index.bytes;
      index.shorten();
      this.#bytes += index.bytes;
    }
    for (const hash of this.#indexes.keys()) {
      if (this.#bytes <= target) return;
      this.#remove(hash);
    }
  }

  #remove(hash: number): void {
    this.#bytes -= this.#indexes.get(hash)?.bytes ?? 0;
    this.#indexes.delete(hash);
  }

  #find(hash: number, storedKey: Uint8Array, prefixLength: number): Index | undefined {
    const index = this.#indexes.get(hash);
    if (index?.prefix.length !== prefixLength) return undefined;
    for (let at = 0; at < prefixLength; at++) if (index.prefix[at] !== storedKey[at]) return undefined;
    return index;
  }

  #hash(storedKey: Uint8Array, prefixLength: number): number {
    return hashBytes(storedKey, prefixLength) >>> 2;
  }
}

function newIndex(prefix: Buffer): Index {
  const own = Buffer.allocUnsafeSlow(prefix.length); // A pooled buffer would keep its whole pool alive.
  prefix.copy(own);
  return isList(own) ? new ListFloor(own) : new RunIndex(own);
}

/** An estimate of heap use, without the prefix. */
const FLOOR_BYTES = 300;

/**
 * The index of a list. Items are pushed at the end and expire or are cleared from the front, so all that a
 * read needs is the position at which the live ones start.
 */
class ListFloor {
  readonly prefix: Buffer;
  readonly bytes: number;
  /** No live item has a lower position. */
  #floor = Number.MIN_SAFE_INTEGER;

  constructor(prefix: Buffer) {
    this.prefix = prefix;
    this.bytes = FLOOR_BYTES + prefix.length;
  }

  wrote(storedKey: Uint8Array, deleted: boolean): void {
    if (!deleted) this.#floor = Math.min(this.#floor, positionIn(storedKey));
  }

  /** `run` is the whole list, or what is left of it after an earlier read. */
  read(source: RowSource, run: Run, limit: number, values: boolean): Rows {
    if (run.gte.length > this.prefix.length) return source.query(run, limit, values);
    const found = source.query({ gte: itemAt(this.prefix, this.#floor), lt: run.lt }, limit, values);
    const [first] = found.rows;
    this.#floor = first ? positionIn(first) : Number.MAX_SAFE_INTEGER;
    return found;
  }
}

/** The part of a stored key after its run's prefix, a character per byte. Ids sort as their keys do. */
type RowId = string;

/** Above every id, since no byte is this large. */
const END: RowId = '\u0100';

/** Ids in `[from, to)`, and the direction in which they are read. */
interface Span {
  readonly from: RowId;
  readonly to: RowId;
  readonly reverse: boolean;
}

const GAP_ROWS = 32;

/** How many rows an index may always list, and how many it keeps at each end when it has too many. */
const SHORT_LIST = 64;
const KEPT_AT_EACH_END = 16;
/** Estimates of heap use, for an index with no rows and for a listed row without its id. */
const INDEX_BYTES = 500;
const ROW_BYTES = 48;

/**
 * Where the live rows of one run are, so that a read can avoid its tombstones.
 *
 *   listed rows      the unknown span      listed rows
 *   x    x x     x  [................)   x        x
 *
 * The rule: every live row is either listed or inside the unknown span. At first the whole run is unknown.
 * Reads shrink the span from its ends, and writes keep the list up to date. A small run ends up wholly
 * listed. A large one keeps a few rows at each end, which is where a queue or a stack is read.
 */
class RunIndex {
  readonly prefix: Buffer;
  /** An estimate of the memory that it takes. */
  bytes: number;
  readonly #listed = newTree();
  /** If nothing is unknown, both are `END`. */
  #from: RowId = '';
  #to: RowId = END;
  #deletes = 0;
  /** After a long list was cut short, another is not tried until there have been this many deletes. */
  #longListAt = 0;
  #nextGapAt = 0;

  constructor(prefix: Buffer) {
    this.prefix = prefix;
    this.bytes = INDEX_BYTES + prefix.length;
  }

  /**
   * The first rows of `run`: listed ones by their keys, and only the unknown span by a range read. There may be fewer
   * than `limit`, but at least one unless it is `finished`.
   */
  read(source: RowSource, { prefix, gte, lt, reverse = false }: Run, limit: number, values: boolean): Rows {
    const from = textOf(gte, prefix.length);
    // The end of a whole run is the only bound that does not start with the prefix.
    const to = lt[prefix.length - 1] === prefix.at(-1) ? textOf(lt, prefix.length) : END;
    this.#readGap(source, reverse ? to : from, reverse);
    const clamp = (id: RowId): RowId => (id < from ? from : id > to ? to : id);
    const unknown = { from: clamp(this.#from), to: clamp(this.#to), reverse };
    const spans = [{ from, to: unknown.from, reverse }, unknown, { from: unknown.to, to, reverse }];
    const unread = spans.filter((span) => span.from !== span.to);
    for (let span; (span = reverse ? unread.pop() : unread.shift());) {
      const { rows, finished } =
        span === unknown
          ? this.#readUnknown(source, span, limit, values)
          : this.#readListed(source, span, limit, values);
      if (rows.length > 0) return { rows, finished: finished && unread.length === 0 };
    }
    return { rows: [], finished: true };
  }

  wrote(storedKey: Uint8Array, deleted: boolean): void {
    const id = textOf(storedKey, this.prefix.length);
    if (deleted) this.#delete(id);
    else this.#put(id);
  }

  /** Gives up all but a few listed rows at each end, and widens the unknown span to cover them. */
  shorten(): void {
    const listed = this.#listed;
    if (listed.size <= 2 * KEPT_AT_EACH_END) return;
    // Waiting in proportion keeps the work of failed tries to a fraction of that of the deletes.
    if (this.#deletes >= this.#longListAt) this.#longListAt = this.#deletes + 4 * listed.size;
    const ids = listed.keysArray();
    const first = ids[KEPT_AT_EACH_END]!;
    const afterLast = `${ids.at(-1 - KEPT_AT_EACH_END)}\0`;
    if (this.#from === END || afterLast > this.#to) this.#to = afterLast;
    if (first < this.#from) this.#from = first;
    listed.clear();
    this.bytes = INDEX_BYTES + this.prefix.length;
    for (const id of [...ids.slice(0, KEPT_AT_EACH_END), ...ids.slice(-KEPT_AT_EACH_END)]) this.#put(id);
  }

  /**
   * A read that starts inside the unknown span teaches nothing, so a queue that is always read from field 0
   * would never lose its tombstones. Now and then this reads the gap between such a start and the span's edge.
   */
  #readGap(source: RowSource, start: RowId, reverse: boolean): void {
    if (start <= this.#from || start >= this.#to) return;
    if (this.#deletes < this.#nextGapAt || !this.#mayList(this.#listed.size + GAP_ROWS)) return;
    this.#nextGapAt = this.#deletes + GAP_ROWS;
    const gap = reverse ? { from: start, to: this.#to, reverse } : { from: this.#from, to: start, reverse };
    this.#readUnknown(source, gap, GAP_ROWS, false);
  }

  #readListed(source: RowSource, span: Span, limit: number, values: boolean): Rows {
    const rows: Buffer[] = [];
    for (let bytes = 0; ;) {
      const ids = this.#listedIn(span, limit);
      for (const id of ids) {
        const storedKey = this.#keyOf(id);
        const value = values ? source.get(storedKey) : storedKey;
        // The index misses no live row, but it is allowed to list one that has gone.
        if (!value) this.#delete(id);
        else rows.push(storedKey, value);
        bytes += storedKey.length + (value?.length ?? 0);
        if (bytes > READ_BYTES && rows.length > 0) return { rows, finished: false };
      }
      if (rows.length > 0 || ids.length < limit) return { rows, finished: ids.length < limit };
    }
  }

  #listedIn({ from, to, reverse }: Span, limit: number): RowId[] {
    const ids: RowId[] = [];
    const listed = this.#listed;
    for (const [id] of reverse ? listed.entriesReversed(to, undefined, true) : listed.entries(from)) {
      if (id < from || id >= to || ids.push(id) === limit) break;
    }
    return ids;
  }

  #readUnknown(source: RowSource, { from, to, reverse }: Span, limit: number, values: boolean): Rows {
    const lt = to === END ? startingWith(this.prefix).lt : this.#keyOf(to);
    const found = source.query({ gte: this.#keyOf(from), lt, reverse }, limit, values);
    const last = found.finished ? undefined : textOf(found.rows.at(-2)!, this.prefix.length);
    if (last === undefined) this.#learn(from, to, found.rows);
    else if (reverse) this.#learn(last, to, found.rows);
    else this.#learn(from, `${last}\0`, found.rows);
    return found;
  }

  /** Takes note that these are all the live rows in `[from, to)`. Only the ends of the unknown span can move. */
  #learn(from: RowId, to: RowId, rows: readonly Buffer[]): void {
    if (from === this.#from) this.#from = to;
    else if (to === this.#to) this.#to = from;
    else return;
    if (this.#from >= this.#to) this.#from = this.#to = END;
    for (let at = 0; at < rows.length; at += 2) this.#list(textOf(rows[at]!, this.prefix.length));
    // A read that found nothing goes on to the listed rows, so they must stay as they are.
    if (rows.length > 0) this.#limit();
  }

  #put(id: RowId): void {
    if (id >= this.#from && id < this.#to) return;
    this.#list(id);
    this.#limit();
  }

  #delete(id: RowId): void {
    this.#deletes++;
    if (this.#listed.delete(id)) this.bytes -= ROW_BYTES + id.length;
  }

  #limit(): void {
    if (!this.#mayList(this.#listed.size)) this.shorten();
  }

  /** A long list only pays for itself where the tombstones outnumber the live rows. */
  #mayList(rows: number): boolean {
    return rows <= SHORT_LIST || (this.#deletes >= this.#longListAt && this.#deletes >= 2 * rows);
  }

  #list(id: RowId): void {
    if (this.#listed.set(id, undefined)) this.bytes += ROW_BYTES + id.length;
  }

  #keyOf(id: RowId): Buffer {
    const { prefix } = this;
    const storedKey = Buffer.allocUnsafe(prefix.length + id.length);
    storedKey.set(prefix);
    for (let at = 0; at < id.length; at++) storedKey[prefix.length + at] = id.charCodeAt(at);
    return storedKey;
  }
}
