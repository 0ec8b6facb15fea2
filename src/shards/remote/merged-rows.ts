// Scans of a remote shard: the overlay's rows laid over the base's.
import { successorOf } from '../../format/key-encoding.js';
import { type Bounds, READ_BYTES, type Rows } from '../../rocksdb/database.js';

const MAX_PAGE_ROWS = 1024;

/** Gives the next rows each time. They may be none only when it has finished. */
export type Pages = (rows: number) => Rows;

/** Pages through runs of keys by one query after another. The runs are in ascending order. */
export function pagesOf(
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

/** `unmark` gives the value of an overlay's row, or null if the row stands for a delete. */
export function mergePages(
  overlayPages: Pages,
  basePages: Pages,
  reverse: boolean,
  unmark: (stored: Buffer) => Buffer | null,
): Pages {
  const [overlay, base] = [new Side(overlayPages), new Side(basePages)];
  let rows: Buffer[] = []; // Those that were gathered before a failure are kept for the next call.
  return (limit) => {
    let finished = false;
    for (let bytes = 0; rows.length < 2 * limit && bytes <= READ_BYTES;) {
      const [above, below] = [overlay.peek(limit), base.peek(limit)];
      if ((finished = !above && !below)) break;
      const order = above && below ? above.compare(below) * (reverse ? -1 : 1) : above ? -1 : 1;
      if (order === 0) base.takeValue();
      const value = order > 0 ? base.takeValue() : unmark(overlay.takeValue());
      if (value === null) continue;
      const key = order > 0 ? below! : above!;
      rows.push(key, value);
      bytes += key.length + (value?.length ?? 0); // The base gives no values if none were asked for.
    }
    const page = { rows, finished };
    rows = [];
    return page;
  };
}
