// Point reads off the event loop. The binding's asynchronous read cannot report damage, so worker threads
// make the synchronous one on borrowed databases.
import { availableParallelism } from 'node:os';
import { KeyGroupsError } from '../base/errors.js';
import { type WorkerFailure, workerFailure, WorkerPool } from '../base/worker-pool.js';
import { Database, type DatabaseLoan, type Found } from './database.js';

const THREADS = Math.min(4, availableParallelism());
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

interface Read {
  readonly loan: DatabaseLoan;
  readonly keys: Packed;
  readonly maxBytes: number;
}

const pool = new WorkerPool<Read[], (Packed | WorkerFailure)[]>('read', THREADS);

/** Calls `use` once for each database. Values past about `maxBytes` in all are left out, as nulls. */
export async function readInBackground(
  keysOf: ReadonlyMap<Database, readonly Buffer[]>,
  maxBytes: number,
  use: (keys: readonly Buffer[], found: readonly Found[]) => void,
): Promise<void> {
  const all = [...keysOf];
  const keyCount = all.reduce((sum, [, keys]) => sum + keys.length, 0);
  const threads = Math.min(THREADS, all.length, Math.ceil(keyCount / KEYS_PER_THREAD));
  const bytesEach = Math.ceil(maxBytes / all.length);

  async function readShare(thread: number): Promise<void> {
    const share = all.filter((_, at) => at % threads === thread);
    const work = pool.run(
      share.map(([db, keys]) => ({ loan: db.lend(), keys: pack(keys), maxBytes: bytesEach })),
    );
    for (const [db] of share) db.keepOpenFor(work);
    for (const [at, result] of (await work).entries()) {
      const [db, keys] = share[at]!;
      if ('code' in result) {
        db.damaged ||= result.code === 'CORRUPT';
        throw new KeyGroupsError(result.code, result.message);
      }
      use(keys, unpack(result));
    }
  }
  await Promise.all(Array.from({ length: threads }, (_, thread) => readShare(thread)));
}

/** Runs on a worker thread. */
export function runReads(reads: readonly Read[]): (Packed | WorkerFailure)[] {
  return reads.map(({ loan, keys, maxBytes }) => {
    try {
      return pack(Database.borrow(loan).getMany(unpack(keys) as Uint8Array[], maxBytes));
    } catch (error) {
      return workerFailure(error, `read from ${loan.path}`);
    }
  });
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
    items.push(length >= 0 ? Buffer.from(buffer, start, length) : length === LEFT_OUT ? null : undefined);
    start += Math.max(0, length);
  }
  return items;
}
