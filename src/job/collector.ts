import { publish } from '../base/diagnostics.js';
import { KeyGroupsError, typed } from '../base/errors.js';
import { sumOfSizes } from '../format/handle.js';
import type { Liveness } from '../format/liveness.js';
import { headName } from '../format/objects.js';
import type { ObjectStore, StoredObject } from '../store/object-store.js';
import type { CollectReport } from './job.js';

/** How many commits may pass before the store is listed for orphans: after a failure, and otherwise. */
const SWEEP_SOON = 10;
const SWEEP_ANYWAY = 200;
/** How long `close` lets a collection go on. The next job deletes whatever is left. */
const CLOSE_GRACE_MS = 5000;

/** The objects that no checkpoint under this head needs. Lower heads come first, and data last. */
export async function findGarbage(
  store: ObjectStore,
  liveness: Liveness,
  signal?: AbortSignal,
): Promise<StoredObject[]> {
  const garbage: StoredObject[] = [];
  for (const folder of ['heads', 'checkpoints', 'data']) {
    for await (const object of store.list(folder, { signal })) {
      if (liveness.isGarbage(object.name)) garbage.push(object);
    }
  }
  return garbage;
}

/**
 * Deletes garbage in the background, one pass at a time. It works only from a head whose commit was
 * acknowledged. Such garbage is never needed again, so a delete is safe even if it lands after the job was fenced.
 */
export class Collector {
  readonly #store: ObjectStore;
  readonly #stop = new AbortController();
  #liveness: Liveness;
  /** Objects that recent commits expired. We know their names, so deleting them needs no listing. */
  readonly #expired = new Set<string>();
  /** Commits until the next listing. The first commit clears up after earlier jobs. */
  #sweepIn = 1;
  #queue: Promise<unknown> = Promise.resolve();
  #scheduled = false;

  constructor(store: ObjectStore, liveness: Liveness) {
    this.#store = store;
    this.#liveness = liveness;
  }

  /** Call with each acknowledged head. */
  advance(liveness: Liveness): void {
    const earlier = this.#liveness;
    if (liveness.head.id <= earlier.head.id) return;
    this.#liveness = liveness;
    // A skipped id is a snapshot or commit that was given up, and may have left objects.
    if (liveness.head.id !== earlier.head.id + 1) this.#sweepSoon();
    if (--this.#sweepIn > 0) {
      for (const name of [headName(earlier.head.id), ...earlier.expiredBy(liveness)]) {
        if (liveness.isGarbage(name)) this.#expired.add(name);
      }
    }
    if (this.#scheduled) return;
    this.#scheduled = true;
    this.#enqueue(() => this.#pass()).catch((error: unknown) => {
      if (this.#stop.signal.aborted) return;
      publish('keygroups:background-error', { task: 'collect', where: this.#store.location, error });
    });
  }

  /** Lists the store and deletes all garbage. It then lists again, in case the store only pretended to. */
  sweep(): Promise<CollectReport> {
    return this.#enqueue(async () => {
      const garbage = await this.#sweep();
      const deleted = new Set(garbage.map(({ name }) => name));
      const left = deleted.size > 0 ? await findGarbage(this.#store, this.#liveness, this.#stop.signal) : [];
      const survivor = left.find(({ name }) => deleted.has(name));
      if (!survivor) return { objectsDeleted: garbage.length, bytesDeleted: sumOfSizes(garbage) };
      throw new KeyGroupsError(
        'UNAVAILABLE',
        `${survivor.name} is still in ${this.#store.location} after it was deleted; check that the store carries out deletes`,
      );
    });
  }

  async close(): Promise<void> {
    const error = new KeyGroupsError(
      'CLOSED',
      `The job in ${this.#store.location} closed while collecting; open a new one`,
    );
    const timer = setTimeout(() => this.#stop.abort(error), CLOSE_GRACE_MS);
    await this.#queue;
    clearTimeout(timer);
  }

  async #pass(): Promise<void> {
    this.#scheduled = false;
    if (this.#sweepIn <= 0) await this.#sweep();
    const names = [...this.#expired];
    this.#expired.clear();
    await this.#delete(names);
  }

  async #sweep(): Promise<StoredObject[]> {
    this.#sweepIn = SWEEP_ANYWAY;
    this.#expired.clear();
    const garbage = await findGarbage(this.#store, this.#liveness, this.#stop.signal);
    await this.#delete(garbage.map((object) => object.name));
    return garbage;
  }

  async #delete(names: readonly string[]): Promise<void> {
    if (names.length > 0) await this.#store.delete(names, { signal: this.#stop.signal });
  }

  #enqueue<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work).catch((error: unknown) => {
      this.#sweepSoon();
      throw typed(error, `collect in ${this.#store.location}`, this.#stop.signal);
    });
    this.#queue = result.catch(() => {});
    return result;
  }

  #sweepSoon(): void {
    this.#sweepIn = Math.min(this.#sweepIn, SWEEP_SOON);
  }
}
