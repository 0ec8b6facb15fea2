import { createRequire } from 'node:module';
import type { Piscina } from 'piscina';
import { type ErrorCode, KeyGroupsError, shortageRemedy, typed } from './errors.js';

type Thread = Parameters<NonNullable<Piscina['options']['loadBalancer']>>[1][number];

let require: NodeJS.Require;

const files: Record<string, string> = {};

/**
 * Threads start when they are first needed, which may be in the middle of a recovery. So what they need is looked for
 * at once. That also matters because Node remembers a package as missing for good if it looks for it while the process
 * is at its limit of open files.
 */
export function assertThreadsCanStart(): void {
  try {
    fileOf('fetch');
    require.resolve('piscina');
  } catch (cause) {
    if (shortageRemedy(cause)) throw cause;
    const message =
      'keygroups cannot find the files of its worker threads; if it is in a bundle, leave `keygroups` external';
    throw new KeyGroupsError('UNSUPPORTED', message, { cause });
  }
}

/** The path of a module in `workers/`. It is looked up once, since every task needs it. */
export function fileOf(worker: string): string {
  require ??= createRequire(import.meta.url);
  return (files[worker] ??= require.resolve(`#workers/${worker}`));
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

/** Threads that run one module of `workers/`. They start on demand, and when idle keep no process alive. */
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
  async run(task: Task): Promise<Result> {
    let pool = this.#pool;
    try {
      pool ??= this.#pool = this.#start();
      return await pool.run(task);
    } catch (error) {
      const cause = pool ? this.#failQueue(pool, error) : error;
      throw typed(cause, `run a ${this.#name} thread`);
    }
  }

  /** Call once every task has settled. */
  async close(): Promise<void> {
    await this.#pool?.destroy();
  }

  #start(): Piscina<Task, Result> {
    const filename = fileOf(this.#name);
    const { Piscina } = require('piscina') as typeof import('piscina');
    const pool = new Piscina<Task, Result>({
      filename,
      minThreads: 0,
      maxThreads: this.#threads,
      concurrentTasksPerWorker: this.#tasksPerThread,
      loadBalancer: (_task, threads) => this.#threadFor(threads),
      idleTimeout: 60_000,
      execArgv: [], // The caller's flags, such as --input-type, can stop a worker from starting.
      recordTiming: false,
      resourceLimits: { maxYoungGenerationSizeMb: 8 },
    });
    return pool.on('error', (error) => this.#failQueue(pool, error));
  }

  /** Piscina's own choice would fill one thread before it starts another. */
  #threadFor(threads: readonly Thread[]): Thread | null {
    const [leastBusy] = threads.toSorted((a, b) => a.currentUsage - b.currentUsage);
    const limit = threads.length < this.#threads ? 1 : this.#tasksPerThread;
    return leastBusy && leastBusy.currentUsage < limit ? leastBusy : null;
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
