// The backends of a history: where they are opened, from which checkpoint, and what harm they have met.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import {
  assign,
  type Assignment,
  type BackendOptions,
  type Changelog,
  type Checkpoint,
  fileChangelog,
  listCheckpoints,
  openBackend,
  rangesOf,
  readCheckpoint,
} from 'keygroups';
import { EAGER_REBUILDS } from '../../support/background.js';
import { Disk } from './disk.js';
import type { Journal } from './journal.js';
import type { Link } from './network.js';
import type { Oracle } from './oracle.js';
import { type Barrier, KEY_GROUPS, Pipeline, START } from './pipeline.js';
import type { Random } from './random.js';
import type { Variant } from './variant.js';

export class Fleet {
  /** By checkpoint id. */
  readonly barriers = new Map<number, Barrier>();
  readonly disk: Disk;
  readonly #variant: Variant;
  readonly #random: Random;
  readonly #journal: Journal;
  readonly #oracle: Oracle;
  readonly #changelog: Changelog | undefined;
  readonly #pipelines = new Set<Pipeline>();
  readonly #freeDirs: string[] = [];
  readonly #audited = new Set<number>();
  #dirs = 0;

  constructor(
    root: string,
    canMount: boolean,
    variant: Variant,
    random: Random,
    journal: Journal,
    oracle: Oracle,
  ) {
    this.#oracle = oracle;
    const { logPartitions: partitions, localFaults } = variant;
    this.#variant = variant;
    this.#random = random;
    this.#journal = journal;
    this.#changelog = partitions > 0 ? fileChangelog(join(root, 'log'), { partitions }) : undefined;
    this.disk = new Disk(join(root, 'local'), canMount && localFaults, random, journal);
  }

  get open(): Pipeline[] {
    return [...this.#pipelines].filter(({ closed, backends }) => !closed && backends.length > 0);
  }

  /** Backends yet to be opened. They share one link, which is the job's if they run in its process. */
  plan(link: Link): Pipeline {
    const { regrids, shards, rescales } = this.#variant;
    const dirs = Array.from(
      { length: Math.max(rescales ? 2 : 1, 1 + this.#random.below(regrids ? 3 : shards)) },
      () => this.#freeDirs.pop() ?? join(this.disk.root, `${this.#dirs++}`),
    );
    const even = assign({ parallelism: dirs.length, keyGroups: KEY_GROUPS });
    const pipeline = new Pipeline(link, dirs, rescales ? this.scattered(dirs.length) : even);
    pipeline.harmed = this.disk.full;
    this.#pipelines.add(pipeline);
    return pipeline;
  }

  scattered(parallelism: number): Assignment {
    return Array.from({ length: KEY_GROUPS }, () => this.#random.below(parallelism));
  }

  /** From the latest checkpoint that has lost nothing, or now and then an older one. */
  async restore(pipeline: Pipeline, { store } = pipeline.link): Promise<Pipeline> {
    try {
      const retained = await listCheckpoints(store);
      const whole = retained.filter((checkpoint) => this.#oracle.lostOf(checkpoint).length === 0);
      const chosen = (this.#random.percent(40) && this.#random.pick(whole.slice(0, -1))) || whole.at(-1);
      const older = chosen && chosen !== retained.at(-1);
      if (older) this.#journal.note('olderCheckpointChosen', chosen.id);
      const from = chosen && (await readCheckpoint(store, chosen.id));
      const { lazy, rebuilds } = this.#variant;
      if (lazy) pipeline.fetchesFrom = from?.id;
      if (older) pipeline.overtaken = lazy;
      await this.#open(pipeline, from, {
        changelog: this.#changelog && pipeline.link.to(this.#changelog),
        ...(rebuilds && EAGER_REBUILDS),
        ...(lazy && pipeline.arrival.options),
      });
      return pipeline;
    } catch (error) {
      await this.close(pipeline);
      throw error;
    }
  }

  /** Backends that have yet to fetch the object may fail from here on, and the others have to upload it again. */
  lose(name: string): void {
    this.#journal.note('objectLost', name);
    this.#oracle.lose(name);
    for (const pipeline of this.#pipelines) {
      if (!this.#variant.lazy || (pipeline.backends.length > 0 && !pipeline.remote && !pipeline.next))
        continue;
      pipeline.harmed = pipeline.overtaken = true;
      pipeline.arrival.release();
    }
  }

  /** Call whenever the store has changed. */
  noteRetained(ids: readonly number[]): void {
    for (const pipeline of this.#pipelines) {
      const { fetchesFrom, rescaledFrom, backends } = pipeline;
      const byOthersAfter = (from = Infinity): boolean =>
        ids.some((id) => id > from && this.barriers.get(id)!.of !== pipeline);
      if (byOthersAfter(fetchesFrom) && (backends.length === 0 || pipeline.remote)) pipeline.overtaken = true;
      if (byOthersAfter(rescaledFrom)) pipeline.overtaken = true;
      // A snapshot that is under way may now need them.
      if (pipeline.overtaken && pipeline.uploading > 0) pipeline.arrival.release();
    }
  }

  /** Restores each retained checkpoint that is not a plain one, since nothing else shows a write that it lacks. */
  async audit(link: Link): Promise<void> {
    for (const { id, snapshotId } of await listCheckpoints(link.store)) {
      const { of, during } = this.barriers.get(id)!;
      const { harmed } = of!;
      if ((!harmed && !during && snapshotId === undefined) || this.#audited.has(id)) continue;
      if (this.#oracle.lostOf({ id, snapshotId }).length > 0) continue;
      this.#audited.add(id);
      const reader = this.plan(link);
      await this.#open(reader, await readCheckpoint(link.store, id), { fromChangelog: this.#changelog });
      await this.close(reader);
      if (harmed) this.#journal.note('harmedCheckpointAudited', id);
      if (during) this.#journal.note(`cutDuring${during}Audited`, id);
    }
  }

  /** One local fault, under these backends or in a directory that waits for later ones. */
  harm(pipeline: Pipeline): void {
    const { disk } = this;
    const roll = this.#random.below(100);
    if (disk.full) disk.makeRoom();
    else if (roll < 20 && this.#freeDirs.length > 0) disk.damage(this.#freeDirs.at(-1)!);
    else if (roll < 45 && disk.canFill) {
      for (const each of this.#pipelines) each.harmed = true;
      disk.fill();
    } else {
      pipeline.harmed = true;
      disk.damage(this.#random.pick(pipeline.dirs)!);
    }
  }

  /** Its directories, with whatever they have cached, go to later backends of any range. */
  async close(pipeline: Pipeline): Promise<void> {
    if (pipeline.closed) return;
    this.#journal.trace.push(`  closing ${String(pipeline)}`);
    await pipeline.close();
    this.#pipelines.delete(pipeline);
    this.#freeDirs.push(...pipeline.dirs);
  }

  async closeAll(): Promise<void> {
    await Promise.allSettled([...this.#pipelines].map((pipeline) => pipeline.close()));
    this.disk.close();
  }

  async #open(
    pipeline: Pipeline,
    from: Checkpoint | undefined,
    more: Partial<BackendOptions>,
  ): Promise<void> {
    const { dirs, link } = pipeline;
    this.#journal.trace.push(`  opening ${String(pipeline)} from ${from?.id}`);
    const options = {
      ...more,
      store: link.store,
      shards: this.#variant.shards,
      memoryBytes: 2 ** 16,
      workers: 1,
    };
    const results = await Promise.allSettled(
      dirs.map((dir, subtask) =>
        openBackend({
          ...options,
          from: from ?? null,
          dir,
          range: rangesOf(subtask, pipeline.assignment),
        }),
      ),
    );
    const backends = results.flatMap((result) => (result.status === 'fulfilled' ? [result.value] : []));
    if (backends.length < dirs.length) {
      await Promise.all(backends.map((backend) => backend.close()));
      results.forEach(valueOf);
    }
    const barrier = from ? this.barriers.get(from.id)! : START;
    pipeline.begin(backends, barrier);
    assert.equal(from?.offsets['source'] ?? '0', String(barrier.offset));
    // A check fetches every block, so half of the lazy restores are left to meet their holes later.
    const lazy = backends.some(({ restored }) => restored.lazy);
    if (!lazy || this.#random.percent(50)) pipeline.check(`restored ${from?.id}`);
    if (lazy) this.#journal.note('restoredLazily');
    if (from) this.#journal.note(from.snapshotId === undefined ? 'restored' : 'restoredLight', from.id);
  }
}

export function valueOf<T>(result: PromiseSettledResult<T>): T {
  if (result.status === 'rejected') throw result.reason;
  return result.value;
}
