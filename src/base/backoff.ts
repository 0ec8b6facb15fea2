// Trying again after a failure: the loop, how long it waits, and the sleep.
import { onAbort } from './abort.js';

const FIRST_DELAY_MS = 100;
const MAX_DELAY_MS = 5000;

/**
 * The wait after `failures` failures in a row, counted from 1. It doubles each time, and is cut by up to
 * half at random, so that clients that failed together do not all come back together.
 */
export function backoffMs(failures: number): number {
  const ceilingMs = Math.min(FIRST_DELAY_MS * 2 ** (failures - 1), MAX_DELAY_MS);
  return Math.round((ceilingMs * (1 + Math.random())) / 2);
}

/**
 * Sleeps, and wakes early if `signal` aborts. It never rejects, so check the signal afterwards. Node's own sleep
 * would add a listener for each sleeper. With `ref: false` it keeps no process alive.
 */
export function pause(ms: number, signal?: AbortSignal, { ref = true } = {}): Promise<void> {
  return new Promise((resolve) => {
    const timer = setTimeout(() => {
      stopWatching();
      resolve();
    }, ms);
    if (!ref) timer.unref();
    const stopWatching = onAbort(signal, () => {
      clearTimeout(timer);
      resolve();
    });
  });
}

/**
 * Calls `attempt`, which is told its number from 1, until it succeeds. After a failure, `waitMsAfter` says how long
 * to wait, or throws to give up. Once `signal` aborts, this rejects with its reason.
 */
export async function retry<T>(
  attempt: (number: number) => Promise<T>,
  waitMsAfter: (error: unknown, failures: number) => number,
  { signal, ref = true }: { signal?: AbortSignal | undefined; ref?: boolean } = {},
): Promise<T> {
  for (let number = 1; ; number++) {
    signal?.throwIfAborted();
    try {
      return await attempt(number);
    } catch (error) {
      signal?.throwIfAborted();
      await pause(waitMsAfter(error, number), signal, { ref });
    }
  }
}
