// What was written to a remote shard since its restore. It lies in a scratch database, which all the remote
// shards of a backend share. A delete has to hide the base's row, so each value is led by a marker byte.
import type { Bounds, Database, DatabaseIterator, Rows } from '../../rocksdb/database.js';
import { ClearedRuns } from './cleared-runs.js';
import { mergePages, type Pages, pagesOf } from './merged-rows.js';

const PRESENT = Buffer.of(1);
const DELETED = Buffer.of(0);
const NO_ROWS: Rows = { rows: [], finished: true };

/** What the overlay lies over. It never changes, so a scan needs no snapshot of it. */
export interface Underlay {
  get(key: Uint8Array): Buffer | undefined;
  query(bounds: Bounds, limit: number, values: boolean): Rows;
}

function unmark(stored: Buffer): Buffer | null {
  return stored[0] === PRESENT[0] ? stored.subarray(1) : null;
}

/** Reads and writes like a database that holds the base's rows and every write since. */
export class Overlay {
  readonly #openScratch: () => Database;
  readonly #base: Underlay;
  /** Undefined until the first write. */
  #scratch: Database | undefined;
  #cleared = new ClearedRuns();

  constructor(openScratch: () => Database, base: Underlay) {
    this.#openScratch = openScratch;
    this.#base = base;
  }

  get(key: Uint8Array): Buffer | undefined {
    const stored = this.#scratch?.get(key);
    if (stored) return unmark(stored) ?? undefined;
    return this.#cleared.has(key) ? undefined : this.#base.get(key);
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    (this.#scratch ??= this.#openScratch()).add(key, value ? Buffer.concat([PRESENT, value]) : DELETED);
  }

  write(): void {
    this.#scratch?.write();
  }

  deleteRange(bounds: Bounds): void {
    (this.#scratch ??= this.#openScratch()).deleteRange(bounds);
    this.#cleared = this.#cleared.with(bounds);
  }

  query(bounds: Bounds, limit: number, values: boolean): Rows {
    const query = (run: Bounds, rows: number): Rows => this.#scratch?.query(run, rows) ?? NO_ROWS;
    return this.#over(
      pagesOf(query, [bounds], bounds.reverse === true),
      this.#cleared,
      bounds,
      values,
    )(limit);
  }

  /** How many of the base's rows may be hidden among the first `limit` that a forward read of `bounds` gives. */
  deletesAmong(bounds: Bounds, limit: number): number {
    const scratch = this.#scratch;
    if (!scratch) return 0;
    const pages = pagesOf((run, rows) => scratch.query(run, rows), [bounds], false);
    let deletes = 0;
    for (let present = 0, finished = false; !finished && present < limit;) {
      const page = pages(limit + deletes);
      for (let at = 1; at < page.rows.length; at += 2) {
        if (unmark(page.rows[at]!)) present++;
        else deletes++;
      }
      ({ finished } = page);
    }
    return deletes;
  }

  /** Only a forward iterator can seek. */
  iterator(bounds: Bounds, values: boolean): DatabaseIterator {
    const cleared = this.#cleared;
    const written = this.#scratch?.iterator(bounds);
    const writtenPages: Pages = (rows) => written?.next(rows) ?? NO_ROWS;
    const [lt, reverse] = [Buffer.from(bounds.lt), bounds.reverse];
    const from = (gte: Uint8Array): Pages =>
      this.#over(writtenPages, cleared, { gte: Buffer.from(gte), lt, reverse }, values);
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

  #over(written: Pages, cleared: ClearedRuns, bounds: Bounds, values: boolean): Pages {
    const reverse = bounds.reverse === true;
    const below = pagesOf(
      (run, rows) => this.#base.query(run, rows, values),
      cleared.outside(bounds),
      reverse,
    );
    return mergePages(written, below, reverse, unmark);
  }
}
