// The per-key loops of a restore. They run on worker threads, on databases borrowed from the backend.
import { type WorkerFailure, workerFailure } from '../base/worker-pool.js';
import { keyGroupPrefix } from '../key-groups/key-encoding.js';
import type { KeyGroupRange } from '../key-groups/range.js';
import { type Bounds, Database, type DatabaseLoan } from '../rocksdb/database.js';

/** Small enough that a capture which waits for one batch is not held up. */
const BATCH_ROWS = 512;

/** Copies a range of `source` into `target`. Without a source, deletes the range from `target`, key by key. */
export interface KeyLoop {
  readonly target: DatabaseLoan;
  readonly source: DatabaseLoan | undefined;
  readonly range: KeyGroupRange;
  /** Not zero once the loop should stop. */
  readonly stop: Int32Array;
}

export type KeyLoopResult = { keys: number } | WorkerFailure;

export function boundsOf(range: KeyGroupRange): Bounds {
  return { gte: keyGroupPrefix(range.start), lt: keyGroupPrefix(range.end) };
}

export function runKeyLoop(loop: KeyLoop): KeyLoopResult {
  try {
    return { keys: copyOrDelete(loop) };
  } catch (error) {
    return workerFailure(error, `write to ${loop.target.path}`);
  }
}

function copyOrDelete({ source, range, stop, ...loop }: KeyLoop): number {
  const target = Database.borrow(loop.target);
  // The key group leads every key, so comparing with the upper bound's two bytes is the only check per key.
  const iterator = (source ? Database.borrow(source) : target).iterator(
    boundsOf(range),
    source !== undefined,
  );
  let keys = 0;
  try {
    for (let finished = false; !finished && Atomics.load(stop, 0) === 0;) {
      const batch = iterator.next(BATCH_ROWS);
      const { rows } = batch;
      finished = batch.finished;
      for (let at = 0; at < rows.length; at += 2) {
        if (source) target.put(rows[at]!, rows[at + 1]!);
        else target.delete(rows[at]!);
      }
      if (rows.length > 0) target.gate.hold(() => target.write());
      keys += rows.length / 2;
    }
  } finally {
    iterator.close();
  }
  return keys;
}
