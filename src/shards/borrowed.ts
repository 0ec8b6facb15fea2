// A shard as a worker thread sees it.
import { type WorkerFailure, workerFailure } from '../base/worker-pool.js';
import { boundsOf } from '../format/key-encoding.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import { Database, type DatabaseLoan } from '../rocksdb/database.js';
import type { Engine } from './engine.js';

/** Small enough that a cut which waits for one batch is not held up. */
const BATCH_ROWS = 512;

/** One thread's share of a loop over rows. */
export interface RowLoop {
  readonly source: DatabaseLoan;
  readonly target: DatabaseLoan;
  readonly range: KeyGroupRange;
  /** Not zero once the loop should stop. */
  readonly stop: Int32Array;
}

export type LoopResult = number | WorkerFailure;

/**
 * Visits the source's rows within the range, and adds up what the visits return. `rows` holds a key, its
 * value, the next key, and so on.
 */
export function forEachBatch(
  loop: RowLoop,
  read: 'keys' | 'keys and values',
  visit: (rows: readonly Buffer[], target: Pick<Engine, 'add' | 'write'>) => number,
): LoopResult {
  let sum = 0;
  try {
    const target = Database.borrow(loop.target);
    // The key group leads every key, so comparing with the upper bound's two bytes is the only check per key.
    const iterator = Database.borrow(loop.source).iterator(boundsOf(loop.range), read !== 'keys');
    try {
      for (let finished = false; !finished && Atomics.load(loop.stop, 0) === 0;) {
        const batch = iterator.next(BATCH_ROWS);
        if (batch.rows.length > 0) sum += visit(batch.rows, target);
        finished = batch.finished;
      }
    } finally {
      iterator.close();
    }
    return sum;
  } catch (error) {
    return workerFailure(error, `go through the rows in ${loop.source.path}`);
  }
}
