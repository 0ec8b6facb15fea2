// Loops over the rows of databases on worker threads, which borrow the open databases.
import { onAbort } from '../base/abort.js';
import { type WorkerFailure, workerFailure, WorkerPool } from '../base/worker-pool.js';
import { boundsOf } from '../format/key-encoding.js';
import { type KeyGroupRange, split } from '../format/key-groups.js';
import { type Borrowed, Database, type DatabaseLoan } from '../rocksdb/database.js';

/** Small enough that a cut which waits for one batch is not held up. */
const BATCH_ROWS = 512;
/** A table counts each key with the sequence number that follows it. */
const SEQUENCE_BYTES = 8;

/** What each kind of loop does with a batch, and what it counts. `rows` holds a key, its value, the next key, and so on. */
const VISITS = {
  /** Removes strays, with one point delete each. Counts them. */
  clip(rows: readonly Buffer[], target: Borrowed): number {
    for (let at = 0; at < rows.length; at += 2) target.add(rows[at]!, undefined);
    target.write();
    return rows.length / 2;
  },
  /** Copies rows from one shard into another. Counts them. */
  merge(rows: readonly Buffer[], target: Borrowed): number {
    for (let at = 0; at < rows.length; at += 2) target.add(rows[at]!, rows[at + 1]);
    target.write();
    return rows.length / 2;
  },
  /** Counts the bytes of live rows. The rest of what a shard's files hold is garbage. */
  measure(rows: readonly Buffer[]): number {
    return rows.reduce((bytes, keyOrValue) => bytes + keyOrValue.length, (rows.length / 2) * SEQUENCE_BYTES);
  },
};

/** The threads that run loops, and how many of them share each one. */
export interface Workers {
  readonly pool: WorkerPool<LoopTask, LoopResult>;
  readonly perLoop: number;
}

export function workersOf(threads: number, perLoop: number = threads): Workers {
  return { pool: new WorkerPool('loop', threads), perLoop };
}

/** However many backends a thread has, two do background work at once, each with one worker. */
export const BACKGROUND_THREADS = 2;
export const backgroundWorkers: Workers = workersOf(BACKGROUND_THREADS, 1);

/** How a loop runs. It is stopped by a flag, and never by ending its thread. */
export interface Loop {
  readonly workers: Workers;
  readonly signal: AbortSignal;
}

/** One thread's share of a loop. */
interface LoopTask {
  readonly kind: keyof typeof VISITS;
  readonly source: DatabaseLoan;
  readonly target: DatabaseLoan;
  readonly range: KeyGroupRange;
  /** Not zero once the loop should stop. */
  readonly stop: Int32Array;
}

type LoopResult = number | WorkerFailure;

/** Resolves to the sum of what the threads count. It settles only when no thread uses the databases any more. */
export async function loopOverRows(
  kind: LoopTask['kind'],
  source: Database,
  target: Database,
  whole: KeyGroupRange,
  { workers, signal }: Loop,
): Promise<number> {
  signal.throwIfAborted();
  const stop = new Int32Array(new SharedArrayBuffer(4));
  const task = { kind, source: source.lend(), target: target.lend(), stop };
  const unlink = onAbort(signal, () => Atomics.store(stop, 0, 1));
  const shares = split(whole, workers.perLoop).map((range) => workers.pool.run({ ...task, range }));
  const settled = Promise.allSettled(shares);
  for (const db of [source, target]) db.keepOpenFor(settled);
  await settled;
  unlink();
  signal.throwIfAborted();
  let sum = 0;
  for (const result of await Promise.all(shares)) {
    if (typeof result !== 'number') throw source.failedInBorrower(result);
    sum += result;
  }
  return sum;
}

/** Runs on a worker thread. Visits the source's rows within the range, and adds up what the visits count. */
export function runLoop(task: LoopTask): LoopResult {
  let sum = 0;
  try {
    const target = Database.borrow(task.target);
    // The key group leads every key, so comparing with the upper bound's two bytes is the only check per key.
    const iterator = Database.borrow(task.source).iterator(boundsOf(task.range), task.kind !== 'clip');
    try {
      for (let finished = false; !finished && Atomics.load(task.stop, 0) === 0;) {
        const batch = iterator.next(BATCH_ROWS);
        if (batch.rows.length > 0) sum += VISITS[task.kind](batch.rows, target);
        finished = batch.finished;
      }
    } finally {
      iterator.close();
    }
    return sum;
  } catch (error) {
    return workerFailure(error, `go through the rows in ${task.source.path}`);
  }
}
