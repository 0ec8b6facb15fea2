// Keeping track of work that has started, so that none runs on behind a failure or a `close`.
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

/** A stack of steps that release what was acquired. Node 20 has no `AsyncDisposableStack`. */
export class Cleanup {
  readonly #steps = new Set<() => Promise<void>>();

  /** Adds a step. Calling the returned function runs it early, and `run` then skips it. */
  defer(step: () => unknown): () => Promise<void> {
    const once = async (): Promise<void> => {
      if (this.#steps.delete(once)) await step();
    };
    this.#steps.add(once);
    return once;
  }

  /** Runs the steps, newest first. One that fails does not stop the others; the first failure is thrown last. */
  async run(): Promise<void> {
    const failures: unknown[] = [];
    for (const step of [...this.#steps].reverse()) await step().catch((error) => failures.push(error));
    if (failures.length > 0) throw failures[0];
  }
}
