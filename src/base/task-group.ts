import { setMaxListeners } from 'node:events';
import { onAbort } from './abort.js';

/**
 * Runs `work` with a group of tasks that fail together. The first failure, or the outer signal, aborts
 * the group's signal. This settles only when every task has, so nothing runs on behind a rejection.
 */
export async function inTaskGroup<T>(
  outer: AbortSignal | undefined,
  work: (group: TaskGroup) => Promise<T>,
): Promise<T> {
  outer?.throwIfAborted();
  const controller = new AbortController();
  setMaxListeners(0, controller.signal);
  const unlink = onAbort(outer, () => controller.abort(outer?.reason));
  const running: Promise<unknown>[] = [];
  const group: TaskGroup = {
    signal: controller.signal,
    run(task) {
      const result = (async () => {
        controller.signal.throwIfAborted();
        return task();
      })();
      running.push(result.catch((error: unknown) => controller.abort(error)));
      return result;
    },
  };
  const result = group.run(() => work(group));
  for (const task of running) await task; // Tasks may add tasks while this waits.
  unlink();
  controller.signal.throwIfAborted();
  return result;
}

export interface TaskGroup {
  readonly signal: AbortSignal;
  run<T>(task: () => Promise<T>): Promise<T>;
}

/** Work in progress that `close` has to wait for. */
export class InFlight {
  readonly #running = new Set<Promise<unknown>>();

  get size(): number {
    return this.#running.size;
  }

  /** Returns a promise of its own, so that a rejection nobody handles is still reported. */
  async track<T>(work: Promise<T>): Promise<T> {
    this.#running.add(work);
    try {
      return await work;
    } finally {
      this.#running.delete(work);
    }
  }

  async settled(): Promise<void> {
    while (this.#running.size > 0) await Promise.allSettled(this.#running);
  }
}
