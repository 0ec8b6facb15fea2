// RocksDB would replay a shard's logs into a table before it answered, which takes longer than all the rest of a
// first read. So a base's database holds the tables alone, and the logs are read where they lie.
import { type Bounds, READ_BYTES, type Rows } from '../../rocksdb/database.js';
import { WriteCursor } from '../../rocksdb/write-log.js';
import { ClearedRuns } from './cleared-runs.js';
import { mergePages, pagesOf } from './merged-rows.js';
import type { Underlay } from './overlay.js';

/** Every base keeps its logs in memory. A shard with more than this is restored eagerly. */
export const MAX_LOGGED_BYTES = 32 * 2 ** 20;

const DELETED = Buffer.alloc(0);

/** What the logs add to the tables. It is plain data, so that it can be sent to another thread. */
export interface LogIndex {
  /** The logs' records, in shared memory. */
  readonly bytes: Uint8Array;
  /** In key order, the offset of each key's last put or delete, unless a range was deleted over it. */
  readonly rows: Uint32Array;
  readonly cleared: readonly Bounds[];
}

/** Reads like a database that has replayed the logs. It keeps nothing between reads, so one that fails can be repeated. */
export class LoggedRows implements Underlay {
  readonly index: LogIndex;
  readonly #bytes: Buffer;
  readonly #cursor: WriteCursor;
  readonly #cleared: ClearedRuns;
  readonly #tables: Underlay;

  constructor(index: LogIndex, tables: Underlay) {
    this.index = index;
    this.#bytes = Buffer.from(index.bytes.buffer);
    this.#cursor = new WriteCursor(this.#bytes);
    this.#cleared = new ClearedRuns(index.cleared);
    this.#tables = tables;
  }

  get(key: Uint8Array): Buffer | undefined {
    const row = this.#firstFrom(key);
    if (row < this.index.rows.length && this.#compare(row, key) === 0)
      return unmark(this.#rowAt(row)[1]) ?? undefined;
    return this.#cleared.has(key) ? undefined : this.#tables.get(key);
  }

  query(bounds: Bounds, limit: number, values: boolean): Rows {
    const reverse = bounds.reverse === true;
    const logged = pagesOf((run, rows) => this.#query(run, rows), [bounds], reverse);
    const below = pagesOf(
      (run, rows) => this.#tables.query(run, rows, values),
      this.#cleared.outside(bounds),
      reverse,
    );
    return mergePages(logged, below, reverse, unmark)(limit);
  }

  #query({ gte, lt, reverse }: Bounds, limit: number): Rows {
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
    let low = 0;
    for (let high = this.index.rows.length; low < high;) {
      const middle = (low + high) >> 1;
      if (this.#compare(middle, key) < 0) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  #compare(row: number, key: Uint8Array): number {
    const { keyAt, keyEnd } = this.#cursor.moveTo(this.index.rows[row]!);
    return this.#bytes.compare(key, 0, key.length, keyAt, keyEnd);
  }
}

function unmark(value: Buffer): Buffer | null {
  return value === DELETED ? null : value;
}
