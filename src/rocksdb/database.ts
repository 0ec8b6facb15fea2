// One open RocksDB database. Every native call is guarded here, and every failure gets a code.
import { readdirSync, readFileSync, statSync, truncateSync } from 'node:fs';
import { truncate } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, internal, isBug, KeyGroupsError, messageOf, shortageRemedy } from '../base/errors.js';
import type { WorkerFailure } from '../base/worker-pool.js';
import {
  type Binding,
  type Found,
  loadBinding,
  type NativeBatch,
  type NativeDatabase,
  type NativeIterator,
  type Rows,
} from './binding.js';
import { type DatabaseBudget, makeCompactionsYield, openOptions } from './tuning.js';

export type { Found, Rows };

/** Keys in `[gte, lt)`. Both are always given: the binding invents a 1 MB key for a missing `lt`. */
export interface Bounds {
  readonly gte: Uint8Array;
  readonly lt: Uint8Array;
  /** Reads go from the last key down. */
  readonly reverse?: boolean | undefined;
}

/** Lets a worker thread use an open database. The owner must outwait the worker before closing it. */
export interface DatabaseLoan {
  readonly path: string;
  readonly handle: bigint;
  readonly gate: Int32Array;
}

/** A borrowed database is never closed: that would close the owner's. */
export type Borrowed = Omit<Database, 'close'>;

/** Sees the database as it was when the iterator was made. */
export interface DatabaseIterator {
  next(count: number): Rows;
  seek(target: Uint8Array): void;
  close(): void;
}

/** One read returns little more than this, however many rows were asked for. */
export const READ_BYTES = 2 ** 20;

export class Database {
  readonly path: string;
  /** Set once RocksDB has found damage in a local file. */
  damaged = false;
  readonly #binding: Binding = loadBinding();
  /** Shared with its borrowers. It is 1 while a thread is in `holdingWrites`. */
  readonly #gate: Int32Array;
  readonly #iterators = new Set<NativeIterator>();
  readonly #borrowers = new Set<Promise<unknown>>();
  #native: NativeDatabase | undefined;
  /** Made on first use: it is only freed when the event loop turns, and a reader thread's never does. */
  #batch: NativeBatch | undefined;

  private constructor(path: string, handle: bigint | undefined, gate: Int32Array) {
    this.path = path;
    this.#gate = gate;
    this.#native = this.#binding.db_init(handle ?? path);
  }

  static async open(path: string, budget: DatabaseBudget, create: boolean): Promise<Database> {
    const db = Database.unopened(path);
    await db.#start(budget, create);
    await db.trimManifest();
    return db;
  }

  /**
   * For a thread that cannot wait for its own event loop: it lends this to another, which calls `openLent`.
   * Until that has resolved, any call but `lend` and `close` is a segmentation fault.
   */
  static unopened(path: string): Database {
    return new Database(path, undefined, new Int32Array(new SharedArrayBuffer(4)));
  }

  static async openLent(loan: DatabaseLoan, budget: DatabaseBudget): Promise<Borrowed> {
    const db = new Database(loan.path, loan.handle, loan.gate);
    await db.#start(budget, false);
    return db;
  }

  static borrow(loan: DatabaseLoan): Borrowed {
    return new Database(loan.path, loan.handle, loan.gate);
  }

  lend(): DatabaseLoan {
    return { path: this.path, handle: this.#binding.db_get_handle(this.#open()), gate: this.#gate };
  }

  /** The error for a failure that a borrower met. */
  failedInBorrower({ code, message }: WorkerFailure): KeyGroupsError {
    this.damaged ||= code === 'CORRUPT';
    return new KeyGroupsError(code, message);
  }

  /** Holds `close` back until a borrower's work has settled. */
  keepOpenFor(work: Promise<unknown>): void {
    const forget = (): boolean => this.#borrowers.delete(work);
    this.#borrowers.add(work);
    work.then(forget, forget);
  }

  /** The sequence number of the last write. */
  get sequence(): number {
    return this.#binding.db_get_latest_sequence(this.#open());
  }

  property(name: string): number {
    return Number(this.#binding.db_get_property(this.#open(), `rocksdb.${name}`));
  }

  /** The bytes of the keys and values in the live tables before compression, tombstones included. */
  tableRowBytes(): number {
    const properties = this.#binding.db_get_property(this.#open(), 'rocksdb.aggregated-table-properties');
    const sizes = [...properties.matchAll(/raw (?:key|value) size=(\d+)/g)];
    return sizes.reduce((sum, [, bytes]) => sum + Number(bytes), 0);
  }

  get(key: Uint8Array): Buffer | undefined {
    return this.#call((native) => this.#binding.db_get_many_sync(native, [key]))[0] ?? undefined;
  }

  /** Stops early, with nulls, past `maxBytes`. Its caller caches the rows, so their blocks are not cached. */
  getMany(keys: Uint8Array[], maxBytes: number): Found[] {
    return this.#call((native) =>
      this.#binding.db_get_many_sync(native, keys, { highWaterMarkBytes: maxBytes, fillCache: false }),
    );
  }

  /** Adds a row, or without a value a delete, to the batch that `write` applies. */
  add(key: Uint8Array, value: Uint8Array | undefined): void {
    const batch = (this.#batch ??= this.#binding.batch_init());
    if (value) this.#binding.batch_put(batch, key, value);
    else this.#binding.batch_del(batch, key);
  }

  write(): void {
    const batch = (this.#batch ??= this.#binding.batch_init());
    try {
      this.holdingWrites(() => this.#call((native) => this.#binding.batch_write(native, batch)));
    } finally {
      this.#binding.batch_clear(batch);
    }
  }

  /**
   * A lock between threads on the log. A worker that clips or merges holds it for each batch and a cut
   * holds it throughout, so that a cut never falls inside a log record that is being written.
   */
  holdingWrites<T>(work: () => T): T {
    while (Atomics.compareExchange(this.#gate, 0, 0, 1) !== 0)
      if (Atomics.wait(this.#gate, 0, 1, WAIT_LIMIT_MS) === 'timed-out') throw stuckWrite();
    try {
      return work();
    } finally {
      Atomics.store(this.#gate, 0, 0);
      Atomics.notify(this.#gate, 0);
    }
  }

  /** A batch keeps the memory of the most that it ever held. */
  releaseBatch(): void {
    this.#batch = undefined;
  }

  /** Writes one range tombstone, at once. */
  deleteRange({ gte, lt }: Bounds): void {
    this.#call((native) => this.#binding.db_clear(native, { gte, lt }));
  }

  /**
   * The first rows within bounds, `finished` if there are no more. Prefer this for short scans: the
   * memory of a closed iterator is only freed when the event loop turns.
   */
  query(bounds: Bounds, limit: number, values = true): Rows {
    const options = readOptions(bounds, values, limit);
    const { rows, finished } = this.#call((native) => this.#binding.db_query(native, options));
    return { rows, finished: finished && rows.length < 2 * limit };
  }

  iterator(bounds: Bounds, values = true): DatabaseIterator {
    const options = readOptions(bounds, values, -1);
    const iterator = this.#call((native) => this.#binding.iterator_init(native, options));
    this.#iterators.add(iterator);
    const use = <T>(call: () => T): T => {
      if (!this.#iterators.has(iterator)) throw this.#closed();
      return this.#call(call);
    };
    return {
      next: (count) => use(() => this.#binding.iterator_nextv_sync(iterator, count)),
      seek: (target) => use(() => this.#binding.iterator_seek(iterator, target)),
      close: () => {
        if (this.#iterators.delete(iterator)) this.#binding.iterator_close(iterator);
      },
    };
  }

  /** Call only before the first write. */
  trimManifest(): Promise<void> {
    return trimManifest(this.path, (name) => this.property(name));
  }

  /** Gives back the write buffer's worth of disk that each log reserves. */
  trimLogs(): void {
    this.holdingWrites(() => {
      try {
        for (const name of readdirSync(this.path).filter((name) => name.endsWith('.log'))) {
          const { size, blocks, blksize } = statSync(join(this.path, name));
          if (blocks * 512 > size + 16 * blksize) truncateSync(join(this.path, name), size);
        }
      } catch {
        // A flush has removed the log. Only disk space depends on this.
      }
    });
  }

  get openIterators(): number {
    return this.#iterators.size;
  }

  async close(): Promise<void> {
    const native = this.#native;
    if (!native) return;
    this.#native = undefined;
    for (const iterator of this.#iterators) this.#binding.iterator_close(iterator);
    this.#iterators.clear();
    await Promise.allSettled(this.#borrowers);
    // A failure to close loses nothing: local files are only a cache.
    await new Promise((resolve) => this.#binding.db_close(native, resolve));
  }

  async #start(budget: DatabaseBudget, create: boolean): Promise<void> {
    await new Promise<void>((resolve, reject) => {
      this.#binding.db_open(this.#open(), openOptions(budget, create), (error) =>
        error ? reject(this.#failure(error)) : resolve(),
      );
    });
    makeCompactionsYield();
  }

  #open(): NativeDatabase {
    if (!this.#native) throw this.#closed();
    return this.#native;
  }

  #call<T>(call: (native: NativeDatabase) => T): T {
    const native = this.#open();
    try {
      return call(native);
    } catch (error) {
      throw this.#failure(error);
    }
  }

  #closed(): KeyGroupsError {
    return new KeyGroupsError('CLOSED', `The database in ${this.path} is closed; open a new backend`);
  }

  #failure(cause: unknown): KeyGroupsError {
    const said = `RocksDB failed in ${this.path}: ${messageOf(cause)}`;
    if (hasCode(cause, 'LEVEL_LOCKED')) return new KeyGroupsError('BUSY', said, { cause });
    if (isBug(cause)) return internal(said);
    const damaged = hasCode(cause, 'LEVEL_CORRUPTION');
    this.damaged ||= damaged;
    return new KeyGroupsError(
      damaged ? 'CORRUPT' : 'UNAVAILABLE',
      `${said}; ${shortageRemedy(cause) ?? 'check the local disk'}, then reopen the backend from its last checkpoint`,
      { cause },
    );
  }
}

function readOptions({ gte, lt, reverse = false }: Bounds, values: boolean, limit: number): object {
  // The binding leaves both encodings uninitialised unless they are given.
  return {
    gte,
    lt,
    reverse,
    limit,
    values,
    keyEncoding: 'buffer',
    valueEncoding: 'buffer',
    highWaterMarkBytes: READ_BYTES,
    // A long scan reads in large batches, and would push everything else out of the block cache.
    fillCache: limit > 0 && limit < 1024,
    asyncIO: false,
  };
}

export const WAIT_LIMIT_MS = 120_000;

export function stuckWrite(): KeyGroupsError {
  return new KeyGroupsError('UNAVAILABLE', 'A background write is stuck; check the local disk');
}

/** For a borrower whose work never overlaps a cut, or that only reads. */
export const NO_GATE = new Int32Array(1);

// RocksDB reserves disk past the end of the files that it appends to. The binding has no option for that, but
// truncating a file to its own length frees the space.

/**
 * Gives back the MANIFEST's 4 MiB, which is 1 GiB for 256 empty shards.
 *
 * An append between measuring and truncating would be cut off. So call this only before the database's first
 * write, when nothing but a compaction can append. If one is due, the space stays reserved.
 */
export async function trimManifest(dir: string, property: (name: string) => number): Promise<void> {
  try {
    const path = join(dir, readFileSync(join(dir, 'CURRENT'), 'latin1').trim());
    const { size } = statSync(path);
    // A running compaction hides that another will be due after it, so none may run before or after the
    // middle question. One that starts and ends in between changes the size.
    const busy = ['num-running-compactions', 'compaction-pending', 'num-running-compactions'];
    if (busy.every((name) => property(name) === 0) && statSync(path).size === size)
      await truncate(path, size);
  } catch {
    // Only disk space depends on this.
  }
}
