// Ways to make a backend's background work happen when a test wants it.
import type { BackendOptions } from 'keygroups';

/** Rebuilds a shard for a few bytes of garbage, within milliseconds. */
export const EAGER_REBUILDS = { upkeep: { periodMs: 10, garbageShare: 0.05, minGarbageBytes: 1 } };

/** Background work happens only in `idle` and `compact`, however slowly the test runs. */
export const UPKEEP_ON_REQUEST = { upkeep: { periodMs: 3_600_000 } };

/** Keeps the shards of lazy restores remote until they are let go. */
export class HeldArrival {
  readonly #held: (() => void)[] = [];

  readonly options: Partial<BackendOptions> = {
    lazy: true,
    lazyTuning: { beforeArrival: () => new Promise<void>((resolve) => this.#held.push(resolve)) },
  };

  /** By default, all of them. */
  release(shards = Infinity): void {
    for (const resolve of this.#held.splice(0, shards)) resolve();
  }
}
