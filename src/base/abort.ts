// Following an AbortSignal, which may be a user's and live as long as the process.
import { setMaxListeners } from 'node:events';
import type { LimitFunction } from 'p-limit';

const callbacksOf = new WeakMap<AbortSignal, Set<() => void>>();

function runCallbacks(this: AbortSignal): void {
  for (const callback of callbacksOf.get(this) ?? []) callback();
}

/**
 * Calls back when the signal aborts, at once if it has, and returns the function that cancels this.
 * All callbacks share one listener, because Node prints a warning at the eleventh on a signal.
 */
export function onAbort(signal: AbortSignal | undefined, callback: () => void): () => void {
  if (signal?.aborted) callback();
  if (!signal || signal.aborted) return () => {};
  const callbacks = callbacksOf.get(signal) ?? new Set();
  callbacksOf.set(signal, callbacks);
  if (callbacks.size === 0) signal.addEventListener('abort', runCallbacks);
  callbacks.add(callback);
  return () => {
    if (callbacks.delete(callback) && callbacks.size === 0) signal.removeEventListener('abort', runCallbacks);
  };
}

/** Settles as `work` does, or with the signal's reason if that comes first. The work itself goes on. */
export function untilAborted<T>(work: T | PromiseLike<T>, signal: AbortSignal | undefined): Promise<T> {
  if (!signal) return Promise.resolve(work);
  return new Promise<T>((resolve, reject) => {
    const cancel = onAbort(signal, () => reject(signal.reason));
    void Promise.resolve(work).then(resolve, reject).then(cancel);
  });
}

/** The signal ends the wait for a turn at once. Once `work` has begun, it is up to `work` to stop. */
export function inTurnOf<T>(
  limit: LimitFunction,
  signal: AbortSignal | undefined,
  work: () => Promise<T>,
): Promise<T> {
  return new Promise((resolve, reject) => {
    const stopWaiting = onAbort(signal, () => reject(signal?.reason));
    limit(async () => {
      stopWaiting();
      if (!signal?.aborted) resolve(await work());
    }).catch(reject);
  });
}

/**
 * Runs `work` with a controller that also aborts when any of `sources` does, or when `work` ends. Unlike
 * `AbortSignal.any`, it leaves nothing behind on a source that lives long.
 */
export async function withLinkedAbort<T>(
  sources: readonly (AbortSignal | undefined)[],
  work: (controller: AbortController) => Promise<T>,
): Promise<T> {
  const controller = new AbortController();
  setMaxListeners(0, controller.signal);
  const unlinks = sources.map((source) => onAbort(source, () => controller.abort()));
  try {
    return await work(controller);
  } finally {
    for (const unlink of unlinks) unlink();
    controller.abort();
  }
}
