// Point reads off the event loop. The binding's asynchronous read cannot report damage, so worker threads
// make the synchronous one on borrowed databases.
import { availableParallelism } from 'node:os';
import { type WorkerFailure, workerFailure, WorkerPool } from '../base/worker-pool.js';
import { Database, NO_GATE, type DatabaseLoan, type Found } from './database.js';

const THREADS = Math.min(4, availableParallelism());
const TASKS_PER_THREAD = 8;
/** Fewer keys than this do not repay the message to another thread. */
const KEYS_PER_THREAD = 128;

/** Many buffers in one, which crosses between threads far faster. */
interface Packed {
  readonly bytes: Uint8Array;
  /** Or one of the two below. */
  readonly lengths: Int32Array;
}
const MISSING = -1;
const LEFT_OUT = -2;

/** One thread's share. Each buffer in a message costs as much as many keys, so all keys are in one. */
interface Reads {
  /** Without their write gates, which a reader never takes. Each has the next `count` keys. */
  readonly databases: readonly (Omit<DatabaseLoan, 'gate'> & { readonly count: number })[];
  readonly keys: Packed;
  /** For each database. */
  readonly maxBytes: number;
}

/** A failure names its database by index. */
type ReadResult = Packed | (WorkerFailure & { readonly database: number });

const pool = new WorkerPool<Reads, ReadResult>('read', THREADS, TASKS_PER_THREAD);

/** The keys to read, of any databases. */
export class BackgroundReads {
  readonly #all: (readonly [Database, readonly Buffer[]])[] = [];

  add(db: Database, keys: readonly Buffer[]): void {
    this.#all.push([db, keys]);
  }

  /** Calls `use` as results arrive. Values past about `maxBytes` in all are left out, as nulls. */
  async run(
    maxBytes: number,
    use: (keys: readonly Buffer[], found: readonly Found[]) => void,
  ): Promise<void> {
    const all = this.#all;
    const keyCount = all.reduce((sum, [, keys]) => sum + keys.length, 0);
    const threads = Math.min(THREADS, all.length, Math.ceil(keyCount / KEYS_PER_THREAD));
    const bytesEach = Math.ceil(maxBytes / all.length);

    async function readShare(thread: number): Promise<void> {
      const share = all.filter((_, at) => at % threads === thread);
      const databases = share.map(([db, { length: count }]) => {
        const { path, handle } = db.lend();
        return { path, handle, count };
      });
      const keys = ([] as Buffer[]).concat(...share.map(([, keys]) => keys));
      const work = pool.run({ databases, keys: pack(keys), maxBytes: bytesEach });
      for (const [db] of share) db.keepOpenFor(work);
      const result = await work;
      if (!('code' in result)) return use(keys, unpack(result));
      throw share[result.database]![0].failedInBorrower(result);
    }
    await Promise.all(Array.from({ length: threads }, (_, thread) => readShare(thread)));
  }
}

/** Runs on a worker thread. */
export function runReads({ databases, keys, maxBytes }: Reads): ReadResult {
  const allKeys = unpack(keys) as Uint8Array[];
  const found: Found[] = [];
  for (const [database, { path, handle, count }] of databases.entries()) {
    try {
      const db = Database.borrow({ path, handle, gate: NO_GATE });
      for (const value of db.getMany(allKeys.slice(found.length, found.length + count), maxBytes))
        found.push(value);
    } catch (error) {
      return { ...workerFailure(error, `read from ${path}`), database };
    }
  }
  return pack(found);
}

function pack(items: readonly Found[]): Packed {
  const bytes = new Uint8Array(items.reduce((sum, item) => sum + (item?.length ?? 0), 0));
  const lengths = new Int32Array(items.length);
  for (let at = 0, end = 0; at < items.length; at++) {
    const item = items[at];
    lengths[at] = item ? item.length : item === null ? LEFT_OUT : MISSING;
    if (!item) continue;
    bytes.set(item, end);
    end += item.length;
  }
  return { bytes, lengths };
}

function unpack({ bytes, lengths }: Packed): Found[] {
  const items: Found[] = [];
  const { buffer } = bytes;
  let start = bytes.byteOffset;
  for (const length of lengths) {
    items.push(length >= 0 ? new Uint8Array(buffer, start, length) : length === LEFT_OUT ? null : undefined);
    start += Math.max(0, length);
  }
  return items;
}
