import { createRequire } from 'node:module';
import type { Piscina } from 'piscina';
import { type ErrorCode, type KeyGroupsError, typed } from './errors.js';

const require = createRequire(import.meta.url);

// Piscina is loaded when first needed, but found now. If Node looks for a package while the process is at its
// limit of open files, it remembers the package as missing for good.
try {
  require.resolve('piscina');
} catch {
  // The first task reports it.
}

/** An error loses its class and code on leaving a worker, so it leaves as data. */
export interface WorkerFailure {
  readonly code: ErrorCode;
  readonly message: string;
}

/** `doing` completes "Could not …". */
export function workerFailure(error: unknown, doing: string): WorkerFailure {
  const { code, message } = typed(error, doing) as KeyGroupsError;
  return { code, message };
}

/** Threads that run modules of `workers/`, by default the one named. They start on demand, and when idle keep no process alive. */
export class WorkerPool<Task, Result> {
  readonly #name: string;
  readonly #threads: number;
  readonly #tasksPerThread: number;
  #pool: Piscina<Task, Result> | undefined;
  /** Why a pool was given up. */
  readonly #failures = new WeakMap<object, unknown>();

  /** A thread that holds several tasks starts the next without waiting for this event loop to hand it over. */
  constructor(name: string, threads: number, tasksPerThread = 1) {
    this.#tasksPerThread = tasksPerThread;
    this.#name = name;
    this.#threads = threads;
  }

  /** Rejects if its thread dies, or if none can be started. */
  async run(task: Task, name: string = this.#name): Promise<Result> {
    let pool = this.#pool;
    try {
      pool ??= this.#pool = this.#start();
      return await pool.run(task, { filename: require.resolve(`#workers/${name}`) });
    } catch (error) {
      const cause = pool ? this.#failQueue(pool, error) : error;
      throw typed(cause, `run a ${name} thread`);
    }
  }

  /** Call once every task has settled. */
  async close(): Promise<void> {
    await this.#pool?.destroy();
  }

  #start(): Piscina<Task, Result> {
    const { Piscina } = require('piscina') as typeof import('piscina');
    const pool = new Piscina<Task, Result>({
      filename: require.resolve(`#workers/${this.#name}`),
      minThreads: 0,
      maxThreads: this.#threads,
      concurrentTasksPerWorker: this.#tasksPerThread,
      idleTimeout: 60_000,
      execArgv: [], // The caller's flags, such as --input-type, can stop a worker from starting.
      recordTiming: false,
      resourceLimits: { maxYoungGenerationSizeMb: 8 },
    });
    return pool.on('error', (error) => this.#failQueue(pool, error));
  }

  /** With no thread left, Piscina would keep the queued tasks for ever. Returns the first cause. */
  #failQueue(pool: Piscina<Task, Result>, cause: unknown): unknown {
    if (pool === this.#pool && pool.threads.length === 0) {
      this.#pool = undefined;
      this.#failures.set(pool, cause);
      void pool.destroy();
    }
    return this.#failures.get(pool) ?? cause;
  }
}
