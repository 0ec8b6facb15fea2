// How long to wait between attempts at something that failed. Every retry loop in the project uses this.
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

/** Sleeps, and wakes early if `signal` aborts. It never rejects, so check the signal afterwards. */
export function pause(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const timer = setTimeout(() => {
      stopWatching();
      resolve();
    }, ms);
    const stopWatching = onAbort(signal, () => {
      clearTimeout(timer);
      resolve();
    });
  });
}
