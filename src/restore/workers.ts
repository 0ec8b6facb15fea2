import { createRequire } from 'node:module';
import type { Piscina } from 'piscina';
import { KeyGroupsError } from '../base/errors.js';
import { type KeyGroupRange, split } from '../key-groups/range.js';
import type { Database } from '../rocksdb/database.js';
import type { KeyLoop, KeyLoopResult } from './key-loops.js';

const require = createRequire(import.meta.url);

/**
 * Worker threads for clipping and merging, started when first needed. A loop is stopped by a flag and
 * never by ending its thread, and a call settles only when no worker uses its databases any more.
 */
export class RestoreWorkers {
  readonly #threads: number;
  readonly #signal: AbortSignal;
  readonly #stop = new Int32Array(new SharedArrayBuffer(4));
  #pool: Piscina<KeyLoop, KeyLoopResult> | undefined;

  constructor(threads: number, signal: AbortSignal) {
    this.#threads = threads;
    this.#signal = signal;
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
    await this.#pool?.destroy();
  }

  async #run(target: Database, source: Database | undefined, range: KeyGroupRange): Promise<number> {
    this.#signal.throwIfAborted();
    const pool = (this.#pool ??= this.#start());
    const loop = { target: target.lend(), source: source?.lend(), stop: this.#stop };
    const results = await Promise.allSettled(
      split(range, this.#threads).map((range) => pool.run({ ...loop, range })),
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

  #start(): Piscina<KeyLoop, KeyLoopResult> {
    const { Piscina } = require('piscina') as typeof import('piscina');
    const pool = new Piscina<KeyLoop, KeyLoopResult>({
      filename: require.resolve('#workers/restore'),
      minThreads: 0,
      maxThreads: this.#threads,
      idleTimeout: 60_000,
      execArgv: [], // The caller's flags, such as --input-type, can stop a worker from starting.
      recordTiming: false,
      resourceLimits: { maxYoungGenerationSizeMb: 8 },
    });
    // A failure during a task rejects that task. One between tasks harms nothing, but must not go unheard.
    return pool.on('error', () => {});
  }
}
