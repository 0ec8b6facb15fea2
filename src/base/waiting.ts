// Waiting: for a change, for room, for a time, and before another try.
import pLimit from 'p-limit';
import { inTurnOf, onAbort, untilAborted } from './abort.js';

/** Wakes whoever waits for something to change. A waiter looks at the thing itself, and waits again. */
export class Notifier {
  #next: Promise<void> | undefined;
  #resolve: (() => void) | undefined;

  next(): Promise<void> {
    return (this.#next ??= new Promise((resolve) => (this.#resolve = resolve)));
  }

  readonly notify = (): void => {
    this.#resolve?.();
    this.#next = this.#resolve = undefined;
  };
}

/** Bounds the bytes that are held at once. Requests are served in the order they came. */
export class ByteBudget {
  readonly #limitBytes: () => number;
  readonly #queue = pLimit(1);
  readonly #returned = new Notifier();
  #usedBytes = 0;

  constructor(limitBytes: () => number) {
    this.#limitBytes = limitBytes;
  }

  /** Resolves to the function that gives the bytes back. A request above the limit is served alone. */
  async take(bytes: number, signal?: AbortSignal): Promise<() => void> {
    await inTurnOf(this.#queue, signal, async () => {
      while (this.#usedBytes > 0 && this.#usedBytes + bytes > this.#limitBytes())
        await untilAborted(this.#returned.next(), signal);
      this.#usedBytes += bytes;
    });
    return () => {
      this.#usedBytes -= bytes;
      this.#returned.notify();
    };
  }
}

/** Whether `work` resolves in time. It goes on either way. */
export async function within(ms: number, work: Promise<unknown>): Promise<boolean> {
  let timer: NodeJS.Timeout | undefined;
  const late = new Promise<boolean>((resolve) => (timer = setTimeout(resolve, Math.max(0, ms), false)));
  try {
    return await Promise.race([work.then(() => true), late]);
  } finally {
    clearTimeout(timer);
  }
}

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
