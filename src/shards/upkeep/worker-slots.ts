import pLimit from 'p-limit';
import { onAbort } from '../../base/abort.js';
import { ShardWorkers } from '../workers.js';

/** However many backends a thread has, this many do background work at once, each with one worker. */
const SLOTS = 2;

const limit = pLimit(SLOTS);
const spare: ShardWorkers[] = [];

/** The signal ends the wait for a slot at once. Once `work` has begun, it is up to `work` to stop. */
export function inWorkerSlot(
  signal: AbortSignal,
  work: (workers: ShardWorkers) => Promise<void>,
): Promise<void> {
  return new Promise((resolve, reject) => {
    const stopWaiting = onAbort(signal, () => reject(signal.reason));
    void limit(async () => {
      stopWaiting();
      if (signal.aborted) return;
      const workers = spare.pop() ?? new ShardWorkers(1);
      await work(workers).then(resolve, reject);
      spare.push(workers);
    });
  });
}
