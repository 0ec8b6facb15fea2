import { onAbort } from '../base/abort.js';
import { KeyGroupsError } from '../base/errors.js';
import { WorkerPool } from '../base/worker-pool.js';
import { type KeyGroupRange, split } from '../format/key-groups.js';
import type { LoopResult, RowLoop } from './borrowed.js';
import type { Shard } from './layout.js';
import { localEngineOf } from './local-engine.js';

/**
 * Threads that loop over the rows of shards, started when first needed. A loop is stopped by a flag and never
 * by ending its thread, and a call settles only when no thread uses its shards any more.
 */
export class ShardWorkers {
  readonly #threads: number;
  readonly #pool: WorkerPool<RowLoop, LoopResult>;

  constructor(threads: number) {
    this.#threads = threads;
    this.#pool = new WorkerPool('clip', threads);
  }

  /** Deletes every key in the range, one by one. Resolves to their number. */
  clip(shard: Shard, range: KeyGroupRange, signal: AbortSignal): Promise<number> {
    localEngineOf(shard).willWrite(range);
    return this.#run('clip', shard, shard, range, signal);
  }

  /** Copies the source's rows in the range. Resolves to their number. */
  merge(target: Shard, source: Shard, range: KeyGroupRange, signal: AbortSignal): Promise<number> {
    localEngineOf(target).willWrite(range);
    return this.#run('merge', target, source, range, signal);
  }

  /** Resolves to the bytes of the live rows in the range. */
  measure(shard: Shard, range: KeyGroupRange, signal: AbortSignal): Promise<number> {
    return this.#run('measure', shard, shard, range, signal);
  }

  /** Call once every loop has settled. */
  close(): Promise<void> {
    return this.#pool.close();
  }

  async #run(
    worker: string,
    target: Shard,
    source: Shard,
    whole: KeyGroupRange,
    signal: AbortSignal,
  ): Promise<number> {
    signal.throwIfAborted();
    const { db } = localEngineOf(source);
    const stop = new Int32Array(new SharedArrayBuffer(4));
    const loop = { target: localEngineOf(target).db.lend(), source: db.lend(), stop };
    const unlink = onAbort(signal, () => Atomics.store(stop, 0, 1));
    const results = await Promise.allSettled(
      split(whole, this.#threads).map((range) => this.#pool.run({ ...loop, range }, worker)),
    );
    unlink();
    signal.throwIfAborted();
    let count = 0;
    for (const result of results) {
      if (result.status === 'rejected') throw result.reason;
      if (typeof result.value !== 'number') {
        db.damaged ||= result.value.code === 'CORRUPT';
        throw new KeyGroupsError(result.value.code, result.value.message);
      }
      count += result.value;
    }
    return count;
  }
}
