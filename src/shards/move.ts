// A restore that rescales. `restoreShard` is the whole algorithm; the rest of this file gives it its limits.
import pLimit, { type LimitFunction } from 'p-limit';
import { inTaskGroup, type TaskGroup } from '../base/task-group.js';
import { cutOf, emptyCut } from '../files/cut.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { filesOf } from '../format/handle.js';
import { boundsOf } from '../format/key-encoding.js';
import { type KeyGroupRange, widthOf } from '../format/key-groups.js';
import { type DatabaseBudget, SMALL_BUDGET } from '../rocksdb/tuning.js';
import type { ObjectStore } from '../store/object-store.js';
import { Fetch } from './fetch.js';
import { Shard, Layout } from './layout.js';
import { CONCURRENT_OPENS, LocalEngine, type Site } from './local-engine.js';
import { filesToFetch, neededOf } from './plan.js';
import { canBeRemote, type LazyRestore } from './remote/lazy-restore.js';
import type { Meter, PlannedSource, RestorePlan, ShardPlan } from './report.js';
import { ShardWorkers } from './workers.js';

export interface RestoreRequest {
  readonly checkpoint: CheckpointRecord | undefined;
  readonly plan: RestorePlan;
  /** Where the checkpoint lives. */
  readonly store: ObjectStore;
  readonly site: Site;
  readonly cleanStart: boolean;
  readonly workers: number;
  readonly meter: Meter;
  readonly signal: AbortSignal | undefined;
  /** If it is there, the files come through it, and most shards serve before they have theirs. */
  readonly lazy: LazyRestore | undefined;
}

/** Builds every shard of the plan, or fails with all of them closed and nothing left running. */
export async function restoreShards(request: RestoreRequest): Promise<Layout> {
  let restore: Restore | undefined;
  try {
    return await inTaskGroup(request.signal, (group) => (restore = new Restore(request, group)).run());
  } catch (error) {
    await Promise.all(restore?.opened.map((shard) => shard.close()) ?? []);
    throw error;
  } finally {
    await restore?.workers.close();
  }
}

class Restore {
  readonly opened: Shard[] = [];
  readonly workers: ShardWorkers;
  readonly #request: RestoreRequest;
  readonly #group: TaskGroup;
  readonly #fetch: Fetch;
  readonly #openLimit = pLimit(CONCURRENT_OPENS);
  readonly #mergeLimit: LimitFunction;
  readonly #shardsDone: (shards: number) => void;
  readonly #groupsMerged: (keyGroups: number) => void;

  constructor(request: RestoreRequest, group: TaskGroup) {
    const { plan, meter } = request;
    this.#request = request;
    this.#group = group;
    this.workers = new ShardWorkers(request.workers);
    this.#fetch = new Fetch(request.store, request.site.cache, group, meter);
    this.#mergeLimit = pLimit(request.workers + 1); // So that a source is ready when a worker is.
    this.#shardsDone = meter.progress('open', plan.shards.length);
    const merged = plan.shards.flatMap((shard) => shard.merge);
    this.#groupsMerged = meter.progress(
      'merge',
      merged.reduce((sum, source) => sum + widthOf(source.overlap), 0),
    );
  }

  /** Each shard is opened as soon as its own files are there, while later ones still download. */
  async run(): Promise<Layout> {
    const { checkpoint, plan, cleanStart, site, lazy } = this.#request;
    if (!lazy) await this.#fetch.start(checkpoint ? filesToFetch(checkpoint, plan.shards) : [], cleanStart);
    const shards = plan.shards.map((shard) => this.#group.run(() => this.#restoreShard(shard)));
    return new Layout(site, await Promise.all(shards));
  }

  async #restoreShard(shardPlan: ShardPlan): Promise<Shard> {
    const { plan } = this.#request;
    // 1. Score. The plan gave each stored shard that overlaps this one the fraction of its key groups that
    //    are wanted here, and chose the best. See `makePlan`.
    const { range, open: best, clip: strays, merge: rest } = shardPlan;

    // 2. Open the best directly, on its own files. No key is read.
    const shard = this.#openRemote(shardPlan) ?? (await this.#open(best, range));

    // 3. Clip its strays with point deletes. Reads never leave the range, so under `auto` this can wait.
    const later = plan.strategy === 'auto' && plan.clip === 'point';
    if (later) shard.strays = strays;
    const clips = later ? [] : strays.map((range) => this.#group.run(() => this.#clip(shard, range)));

    // 4. Merge the rest on worker threads. Each copies a run of key groups, with one prefix check per key.
    const merges = rest.map((source) => this.#group.run(() => this.#merge(shard, source)));

    await Promise.all([...clips, ...merges]);
    this.#shardsDone(1);
    return shard;
  }

  #openRemote(shardPlan: ShardPlan): Shard | undefined {
    const { checkpoint, lazy } = this.#request;
    if (!lazy || !canBeRemote(checkpoint!, shardPlan)) return undefined;
    const shard = new Shard(lazy.arrival.engineFor(neededOf(checkpoint!, shardPlan.open!), shardPlan.range));
    this.opened.push(shard);
    return shard;
  }

  /** Without a source, the shard is empty. */
  async #open(
    source: PlannedSource | undefined,
    range: KeyGroupRange,
    budget?: DatabaseBudget,
  ): Promise<Shard> {
    const { checkpoint, site, meter, lazy } = this.#request;
    const stored = source && neededOf(checkpoint!, source);
    const files = stored ? filesOf([stored]) : [];
    await (lazy ? lazy.fetch(files, this.#group.signal) : this.#fetch.arrived(files));
    return this.#openLimit(async () => {
      this.#group.signal.throwIfAborted();
      const cut = stored ? cutOf(stored, range) : emptyCut(range);
      const shard = new Shard(await meter.time('open', () => LocalEngine.open(site, cut, budget)));
      this.opened.push(shard);
      return shard;
    });
  }

  async #clip(shard: Shard, range: KeyGroupRange): Promise<void> {
    const { plan, meter } = this.#request;
    const keys = await meter.time('clip', async () => {
      if (plan.clip === 'point') return this.workers.clip(shard, range, this.#group.signal);
      shard.deleteRange(boundsOf(range));
      return 0;
    });
    meter.keysClipped += keys;
  }

  async #merge(target: Shard, source: PlannedSource): Promise<void> {
    const { checkpoint, meter } = this.#request;
    const { overlap } = source;
    // The target's files may hold stale keys here from an earlier owner, whatever was clipped back then.
    const { tables, logs } = target.lastCut;
    if (tables.length + logs.length > 0) await this.#clip(target, overlap);
    await this.#mergeLimit(async () => {
      if (filesOf([neededOf(checkpoint!, source)]).length === 0) return;
      const shard = await this.#open(source, overlap, SMALL_BUDGET);
      const keys = await meter.time('merge', () =>
        this.workers.merge(target, shard, overlap, this.#group.signal),
      );
      meter.keysMerged += keys;
      await shard.close();
    });
    this.#groupsMerged(widthOf(overlap));
  }
}
