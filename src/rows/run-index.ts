import { createRequire } from 'node:module';

// Node and test runners disagree on what importing this CommonJS package's default export gives.
const { default: BTree, simpleComparator } = createRequire(import.meta.url)(
  'sorted-btree',
) as typeof import('sorted-btree');

/** The part of a stored key after its run's prefix, a character per byte. Ids sort as their keys do. */
export type RowId = string;

/** Above every id, since no byte is this large. */
export const END: RowId = '\u0100';

/** Ids in `[from, to)`. */
export interface Span {
  readonly from: RowId;
  readonly to: RowId;
}

export const GAP_ROWS = 32;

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
export class RunIndex {
  readonly prefix: Buffer;
  /** An estimate of the memory that it takes. */
  bytes: number;
  readonly #listed = new BTree<RowId, undefined>(undefined, simpleComparator);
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

  /** The three parts of `span` in rising order: listed, unknown and listed. Any of them may be empty. */
  split({ from, to }: Span): [Span, Span, Span] {
    const clamp = (id: RowId): RowId => (id < from ? from : id > to ? to : id);
    const [low, high] = [clamp(this.#from), clamp(this.#to)];
    return [
      { from, to: low },
      { from: low, to: high },
      { from: high, to },
    ];
  }

  /** The first or last `limit` listed rows in `span`. */
  listedIn({ from, to }: Span, limit: number, reverse: boolean): RowId[] {
    const ids: RowId[] = [];
    const listed = this.#listed;
    for (const [id] of reverse ? listed.entriesReversed(to, undefined, true) : listed.entries(from)) {
      if (id < from || id >= to || ids.push(id) === limit) break;
    }
    return ids;
  }

  /**
   * A read that starts inside the unknown span teaches nothing, so a queue that is always read from field 0
   * would never lose its tombstones. Now and then this returns the gap between such a read and the span's
   * edge, for the caller to read first, up to `GAP_ROWS` rows.
   */
  gapBefore(span: Span, reverse: boolean): Span | undefined {
    const start = reverse ? span.to : span.from;
    if (start <= this.#from || start >= this.#to) return undefined;
    if (this.#deletes < this.#nextGapAt || !this.#mayList(this.#listed.size + GAP_ROWS)) return undefined;
    this.#nextGapAt = this.#deletes + GAP_ROWS;
    return reverse ? { from: start, to: this.#to } : { from: this.#from, to: start };
  }

  /** Whether reading `span`, which is unknown, can teach anything: only the unknown span's ends can move. */
  learnsFrom(span: Span): boolean {
    return span.from === this.#from || span.to === this.#to;
  }

  /** Takes note that `ids` are all the live rows in `span`, for which `learnsFrom` holds. */
  learn(span: Span, ids: readonly RowId[]): void {
    if (span.from === this.#from) this.#from = span.to;
    else this.#to = span.from;
    if (this.#from >= this.#to) this.#from = this.#to = END;
    for (const id of ids) this.#list(id);
    // A read that found nothing goes on to the listed rows, so they must stay as they are.
    if (ids.length > 0) this.#limit();
  }

  put(id: RowId): void {
    if (id >= this.#from && id < this.#to) return;
    this.#list(id);
    this.#limit();
  }

  delete(id: RowId): void {
    this.#deletes++;
    this.#unlist(id);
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
    for (const id of [...ids.slice(0, KEPT_AT_EACH_END), ...ids.slice(-KEPT_AT_EACH_END)]) this.put(id);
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

  #unlist(id: RowId): void {
    if (this.#listed.delete(id)) this.bytes -= ROW_BYTES + id.length;
  }
}
