import { publish } from '../base/diagnostics.js';
import { typed } from '../base/errors.js';
import type { Shards } from '../shard/shards.js';
import { ShardWorkers } from '../shard/workers.js';
import type { Meter } from './meter.js';

/** The first moments after a restore belong to the job, which has input to catch up on. */
const START_DELAY_MS = 1000;

/** Deletes strays on one worker thread while the backend is in use. Only disk space depends on it. */
export class BackgroundClip {
  running: boolean;
  readonly #shards: Shards;
  readonly #meter: Meter;
  readonly #dir: string;
  readonly #stop = new AbortController();
  readonly #timer: NodeJS.Timeout | undefined;
  #done: Promise<void> | undefined;

  constructor(shards: Shards, meter: Meter, dir: string) {
    this.#shards = shards;
    this.#meter = meter;
    this.#dir = dir;
    this.running = shards.all.some(({ strays }) => strays.length > 0);
    if (this.running)
      this.#timer = setTimeout(() => void this.idle().catch(() => {}), START_DELAY_MS).unref();
  }

  /** Starts at once if it has not yet. */
  idle(): Promise<void> {
    clearTimeout(this.#timer);
    return (this.#done ??= this.#clip());
  }

  /** Resolves when no worker uses the databases. */
  async stop(): Promise<void> {
    clearTimeout(this.#timer);
    this.#stop.abort();
    await this.#done?.catch(() => {});
  }

  async #clip(): Promise<void> {
    const workers = new ShardWorkers(1);
    try {
      for (const shard of this.#shards.all) {
        for (const range of shard.strays) {
          const keys = await this.#meter.time('clip', () => workers.clip(shard, range, this.#stop.signal));
          this.#meter.keysClipped += keys;
        }
        shard.strays = [];
      }
    } catch (cause) {
      if (this.#stop.signal.aborted) return;
      const error = typed(cause, `clip strays in ${this.#dir}`);
      publish('keygroups:background-error', { task: 'clip', where: this.#dir, error });
      throw error;
    } finally {
      await workers.close();
      this.running = false;
    }
  }
}
