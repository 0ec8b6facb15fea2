import { KeyGroupsError } from '../base/errors.js';
import { WorkerPool } from '../base/worker-pool.js';
import { type KeyGroupRange, split } from '../key-groups/range.js';
import type { Database } from '../rocksdb/database.js';
import type { KeyLoop, KeyLoopResult } from './key-loops.js';

/**
 * Worker threads for clipping and merging, started when first needed. A loop is stopped by a flag and
 * never by ending its thread, and a call settles only when no worker uses its databases any more.
 */
export class RestoreWorkers {
  readonly #threads: number;
  readonly #signal: AbortSignal;
  readonly #stop = new Int32Array(new SharedArrayBuffer(4));
  readonly #pool: WorkerPool<KeyLoop, KeyLoopResult>;

  constructor(threads: number, signal: AbortSignal) {
    this.#threads = threads;
    this.#signal = signal;
    this.#pool = new WorkerPool('restore', threads);
    signal.addEventListener('abort', () => Atomics.store(this.#stop, 0, 1), { once: true });
  }

  /** Resolves to the number of keys deleted. */
  clip(target: Database, range: KeyGroupRange): Promise<number> {
    return this.#run(target, undefined, range);
  }

  /** Resolves to the number of keys copied. */
  merge(target: Database, source: Database, range: KeyGroupRange): Promise<number> {
    return this.#run(target, source, range);
  }

  /** Call once every loop has settled. */
  async close(): Promise<void> {
    await this.#pool.close();
  }

  async #run(target: Database, source: Database | undefined, range: KeyGroupRange): Promise<number> {
    this.#signal.throwIfAborted();
    const loop = { target: target.lend(), source: source?.lend(), stop: this.#stop };
    const results = await Promise.allSettled(
      split(range, this.#threads).map((range) => this.#pool.run({ ...loop, range })),
    );
    this.#signal.throwIfAborted();
    let keys = 0;
    for (const result of results) {
      if (result.status === 'rejected') throw result.reason;
      if ('code' in result.value) {
        (source ?? target).damaged ||= result.value.code === 'CORRUPT';
        throw new KeyGroupsError(result.value.code, result.value.message);
      }
      keys += result.value.keys;
    }
    return keys;
  }
}
