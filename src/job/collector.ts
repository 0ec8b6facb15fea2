// Deletes what no retained checkpoint needs, and notices what one needs but the store has lost.
import pLimit from 'p-limit';
import { untilAborted } from '../base/abort.js';
import { publish } from '../base/diagnostics.js';
import { KeyGroupsError, typed } from '../base/errors.js';
import { sumOfSizes } from '../format/handle.js';
import type { Liveness } from '../format/liveness.js';
import { headName } from '../format/objects.js';
import { listAll, type ObjectStore, type StoredObject } from '../store/object-store.js';
import type { Committer } from './commit.js';

export interface CollectReport {
  readonly objectsDeleted: number;
  readonly bytesDeleted: number;
  /** There if retained checkpoints need objects that the store has lost. The next snapshot uploads them again. */
  readonly missing?: readonly string[];
}

/** How many commits may pass before the store is listed for orphans: after a failure, and otherwise. */
const SWEEP_SOON = 10;
const SWEEP_ANYWAY = 200;
/** How long `close` lets a collection go on. The next job deletes whatever is left. */
const CLOSE_GRACE_MS = 5000;

/** Lower heads come first, and data last. */
export async function listStore(store: ObjectStore, signal?: AbortSignal): Promise<StoredObject[]> {
  const folders = ['heads', 'checkpoints', 'data'];
  return (await Promise.all(folders.map((folder) => listAll(store, folder, signal)))).flat();
}

function lostObjects(store: ObjectStore, missing: readonly string[]): KeyGroupsError {
  const others = missing.length > 1 ? ` and ${missing.length - 1} more` : '';
  return new KeyGroupsError(
    'CORRUPT',
    `${store.location} has lost ${missing[0]}${others}, which retained checkpoints need; take a checkpoint, ` +
      'which uploads the local copies again, and see that nothing else deletes from the store',
  );
}

/**
 * Deletes garbage in the background, one pass at a time. It works only from a head whose commit was
 * acknowledged. Such garbage is never needed again, so a delete is safe even if it lands after the job was fenced.
 */
export class Collector {
  readonly #store: ObjectStore;
  readonly #stop = new AbortController();
  readonly #committer: Committer;
  readonly #inTurn = pLimit(1);
  #liveness: Liveness;
  /** Objects that recent commits expired. We know their names, so deleting them needs no listing. */
  readonly #expired = new Set<string>();
  /** Commits until the next listing. The first commit clears up after earlier jobs. */
  #sweepIn = 1;

  constructor(store: ObjectStore, committer: Committer) {
    this.#store = store;
    this.#committer = committer;
    this.#liveness = committer.liveness;
  }

  /** Call after each commit. */
  advance(): void {
    const [earlier, liveness] = [this.#liveness, this.#committer.liveness];
    if (liveness.head.id <= earlier.head.id) return;
    this.#liveness = liveness;
    // A skipped id is a snapshot or commit that was given up, and may have left objects.
    if (liveness.head.id !== earlier.head.id + 1) this.#sweepSoon();
    if (--this.#sweepIn > 0) {
      for (const name of [headName(earlier.head.id), ...earlier.needed(liveness)]) {
        if (liveness.isGarbage(name)) this.#expired.add(name);
      }
    }
    this.#schedule();
  }

  /** Lists the store in the background, without waiting for a commit. */
  start(): void {
    this.#sweepIn = 0;
    this.#schedule();
  }

  /** Lists the store and deletes all garbage. It then lists again, in case the store only pretended to. */
  sweep(): Promise<CollectReport> {
    return this.#enqueue(async () => {
      const { garbage, missing } = await this.#sweep();
      const deleted = new Set(garbage.map(({ name }) => name));
      const left = deleted.size > 0 ? await listStore(this.#store, this.#stop.signal) : [];
      const survivor = left.find(({ name }) => deleted.has(name));
      const report = { objectsDeleted: garbage.length, bytesDeleted: sumOfSizes(garbage) };
      if (!survivor) return missing.length > 0 ? { ...report, missing } : report;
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
    await this.#inTurn(() => {});
    clearTimeout(timer);
  }

  #schedule(): void {
    if (this.#inTurn.pendingCount > 0) return; // The pass that waits will do this one's work too.
    this.#enqueue(() => this.#pass()).catch((error: unknown) => {
      if (!this.#stop.signal.aborted) this.#report(error);
    });
  }

  async #pass(): Promise<void> {
    if (this.#sweepIn <= 0) await this.#sweep();
    const names = [...this.#expired];
    this.#expired.clear();
    await this.#delete(names);
  }

  async #sweep(): Promise<{ garbage: StoredObject[]; missing: string[] }> {
    this.#sweepIn = SWEEP_ANYWAY;
    this.#expired.clear();
    const before = this.#liveness;
    const listing = await listStore(this.#store, this.#stop.signal);
    // What was needed before the listing, and still is after it, cannot have been collected meanwhile.
    const listed = new Set(listing.map(({ name }) => name));
    const absent = [...new Set(before.needed())].filter((name) => !listed.has(name));
    const missing =
      absent.length > 0 ? await untilAborted(this.#committer.declareMissing(absent), this.#stop.signal) : [];
    if (missing.length > 0) this.#report(lostObjects(this.#store, missing));
    this.advance(); // That may have published a head.
    const garbage = listing.filter(({ name }) => this.#liveness.isGarbage(name));
    await this.#delete(garbage.map((object) => object.name));
    return { garbage, missing };
  }

  async #delete(names: readonly string[]): Promise<void> {
    if (names.length > 0) await this.#store.delete(names, { signal: this.#stop.signal });
  }

  #enqueue<T>(work: () => Promise<T>): Promise<T> {
    return this.#inTurn(work).catch((error: unknown) => {
      this.#sweepSoon();
      throw typed(error, `collect in ${this.#store.location}`, this.#stop.signal);
    });
  }

  #report(error: unknown): void {
    publish('keygroups:background-error', { task: 'collect', where: this.#store.location, error });
  }

  #sweepSoon(): void {
    this.#sweepIn = Math.min(this.#sweepIn, SWEEP_SOON);
  }
}
