// A read is synchronous, so when it needs the store, another thread has to do the fetching. One thread
// serves all the backends of this one: it takes a while to start, and longer to load the S3 SDK.
import { Worker } from 'node:worker_threads';
import { type DiagnosticEvents, publish } from '../../base/diagnostics.js';
import { KeyGroupsError, messageOf } from '../../base/errors.js';
import { fileOf } from '../../base/worker-pool.js';
import type { StoreRecipe } from '../../store/object-store.js';
import type { Connection } from './protocol.js';

const IDLE_MS = 60_000;

/** By the variables that their S3 clients are configured from. */
const threads = new Map<string, FetchThread>();

export class FetchThread {
  readonly #key: string;
  readonly #worker: Worker;
  readonly #users = new Set<(error: KeyGroupsError) => void>();
  readonly #idleTimer: NodeJS.Timeout;
  #holds = 0;

  private constructor(key: string, awsEnv: Record<string, string> | undefined) {
    const others = Object.entries(process.env).filter(([name]) => !name.startsWith('AWS_'));
    this.#key = key;
    this.#worker = new Worker(fileOf('fetch'), {
      env: { ...Object.fromEntries(others), ...awsEnv },
      workerData: { usesS3: awsEnv !== undefined },
      execArgv: [], // The caller's flags, such as --input-type, can stop a worker from starting.
      resourceLimits: { maxYoungGenerationSizeMb: 16 },
    });
    let cause: unknown = 'it was stopped';
    this.#worker
      .on('message', (event: DiagnosticEvents['keygroups:retry']) => publish('keygroups:retry', event))
      .on('error', (error) => (cause = error))
      .on('exit', () => this.#ended(cause))
      .unref();
    this.#idleTimer = setTimeout(() => this.#endIfIdle(), IDLE_MS).unref();
  }

  /** Starts the thread for this store, unless it runs. */
  static for(recipe: StoreRecipe): FetchThread {
    const awsEnv = 'env' in recipe ? recipe.env : undefined;
    const key = JSON.stringify(awsEnv ?? null);
    if (!threads.has(key)) threads.set(key, new FetchThread(key, awsEnv));
    return threads.get(key)!;
  }

  /** `onEnd` is called if the thread dies. Returns the function that disconnects. */
  connect(connection: Connection, onEnd: (error: KeyGroupsError) => void): () => void {
    this.#worker.postMessage(connection, [connection.port, connection.blockedPort]);
    this.#users.add(onEnd);
    return () => {
      this.#users.delete(onEnd);
      this.#idleTimer.refresh();
    };
  }

  /** Keeps the process alive while someone awaits `work`. Downloads alone do not. */
  async holding<T>(work: Promise<T>): Promise<T> {
    if (this.#holds++ === 0) this.#worker.ref();
    try {
      return await work;
    } finally {
      if (--this.#holds === 0) this.#worker.unref();
    }
  }

  #endIfIdle(): void {
    if (this.#users.size > 0) return;
    this.#forget();
    void this.#worker.terminate();
  }

  #ended(cause: unknown): void {
    this.#forget();
    const message = `The thread that fetches restored files ended: ${messageOf(cause)}; reopen the backend`;
    for (const onEnd of this.#users) onEnd(new KeyGroupsError('UNAVAILABLE', message, { cause }));
  }

  #forget(): void {
    if (threads.get(this.#key) === this) threads.delete(this.#key);
  }
}
