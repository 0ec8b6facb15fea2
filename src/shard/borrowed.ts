// A shard as a worker thread sees it.
import { type WorkerFailure, workerFailure } from '../base/worker-pool.js';
import { boundsOf } from '../key-groups/key-encoding.js';
import type { KeyGroupRange } from '../key-groups/range.js';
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

/** The number of rows visited. */
export type LoopResult = number | WorkerFailure;

/** Visits each row of the source within the range, and writes what the visits add to the target. */
export function forEachRow(
  loop: RowLoop,
  read: 'keys' | 'keys and values',
  visit: (target: Pick<Engine, 'add'>, key: Buffer, value: Buffer) => void,
): LoopResult {
  let count = 0;
  try {
    const target = Database.borrow(loop.target);
    // The key group leads every key, so comparing with the upper bound's two bytes is the only check per key.
    const iterator = Database.borrow(loop.source).iterator(boundsOf(loop.range), read !== 'keys');
    try {
      for (let finished = false; !finished && Atomics.load(loop.stop, 0) === 0;) {
        const batch = iterator.next(BATCH_ROWS);
        for (let at = 0; at < batch.rows.length; at += 2) visit(target, batch.rows[at]!, batch.rows[at + 1]!);
        if (batch.rows.length > 0) target.write();
        count += batch.rows.length / 2;
        finished = batch.finished;
      }
    } finally {
      iterator.close();
    }
    return count;
  } catch (error) {
    return workerFailure(error, `write to ${loop.target.path}`);
  }
}
