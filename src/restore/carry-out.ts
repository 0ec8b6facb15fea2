import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import pLimit from 'p-limit';
import type { CheckpointRecord } from '../checkpoint/checkpoint.js';
import { filesOf, type StoredShard } from '../checkpoint/handle.js';
import { type KeyGroupRange, widthOf } from '../key-groups/range.js';
import type { Database } from '../rocksdb/database.js';
import { type DatabaseBudget, SMALL_BUDGET } from '../rocksdb/tuning.js';
import { ShardCapture } from '../snapshot/capture.js';
import type { LocalDirectory } from '../files/local-directory.js';
import type { Shard } from '../buffer/keyspace.js';
import type { ObjectStore } from '../store/object-store.js';
import { inTaskGroup, type TaskGroup } from '../base/task-group.js';
import type { Strays } from './background-clip.js';
import { Fetch } from './fetch.js';
import { boundsOf } from './key-loops.js';
import type { Meter } from './meter.js';
import { openShard } from './open-shard.js';
import { filesToFetch, neededOf } from './plan.js';
import type { PlannedSource, RestorePlan, ShardPlan } from './types.js';
import { RestoreWorkers } from './workers.js';

/** An open holds one of libuv's four threads while it replays its logs; downloads need the others. */
const CONCURRENT_OPENS = 3;

export interface RestoreRequest {
  readonly checkpoint: CheckpointRecord | undefined;
  readonly plan: RestorePlan;
  /** Where the checkpoint lives. */
  readonly store: ObjectStore;
  readonly local: LocalDirectory;
  readonly cleanStart: boolean;
  readonly workers: number;
  readonly meter: Meter;
  readonly signal: AbortSignal | undefined;
  budgetOf(range: KeyGroupRange): DatabaseBudget;
}

export interface RestoredShard {
  readonly shard: Shard;
  readonly capture: ShardCapture;
  /** Left for background clipping. */
  readonly strays: readonly Strays[];
}

/** Builds every shard of the plan, or fails with all of them closed and nothing left running. */
export async function carryOut(request: RestoreRequest): Promise<RestoredShard[]> {
  let restore: Restore | undefined;
  try {
    return await inTaskGroup(request.signal, (group) => (restore = new Restore(request, group)).run());
  } catch (error) {
    await Promise.all(restore?.opened.map((db) => db.close()) ?? []);
    throw error;
  } finally {
    await restore?.workers.close();
  }
}

class Restore {
  readonly opened: Database[] = [];
  readonly workers: RestoreWorkers;
  readonly #request: RestoreRequest;
  readonly #group: TaskGroup;
  readonly #fetch: Fetch;
  readonly #openLimit = pLimit(CONCURRENT_OPENS);
  readonly #mergeLimit: ReturnType<typeof pLimit>;
  readonly #shardsDone: (shards: number) => void;
  readonly #groupsMerged: (keyGroups: number) => void;

  constructor(request: RestoreRequest, group: TaskGroup) {
    const { plan, meter } = request;
    this.#request = request;
    this.#group = group;
    this.workers = new RestoreWorkers(request.workers, group.signal);
    this.#fetch = new Fetch(request.store, request.local.cache, group, meter);
    this.#mergeLimit = pLimit(request.workers + 1); // So that a source is ready when a worker is.
    this.#shardsDone = meter.progress('open', plan.shards.length);
    const merged = plan.shards.flatMap((shard) => shard.merge);
    this.#groupsMerged = meter.progress(
      'merge',
      merged.reduce((sum, source) => sum + widthOf(source.overlap), 0),
    );
  }

  /** Each shard is opened as soon as its own files are there, while later ones still download. */
  async run(): Promise<RestoredShard[]> {
    const { checkpoint, plan, cleanStart } = this.#request;
    await this.#fetch.start(checkpoint ? filesToFetch(checkpoint, plan.shards) : [], cleanStart);
    return Promise.all(plan.shards.map((shard) => this.#group.run(() => this.#shard(shard))));
  }

  async #shard({ range, open, clip, merge }: ShardPlan): Promise<RestoredShard> {
    const { plan, local } = this.#request;
    const base = open ? this.#needed(open) : { range, sequence: 0, tableSequence: 0, tables: [], logs: [] };
    const db = await this.#open(`shard-${range.start}`, base, this.#request.budgetOf(range));
    const shard = { range, db, changed: merge.length > 0 };
    const capture = new ShardCapture(shard, local.cache, base);

    const inBackground = plan.strategy === 'auto' && plan.clip === 'point';
    const hasFiles = filesOf([base]).length > 0;
    await Promise.all([
      ...(inBackground ? [] : clip).map((strays) => this.#group.run(() => this.#clear(db, strays))),
      ...merge.map((source) =>
        this.#group.run(async () => {
          // The base may hold stale keys here from an earlier owner, whatever was clipped back then.
          if (hasFiles) await this.#clear(db, source.overlap);
          await this.#mergeLimit(() => this.#merge(db, source));
          this.#groupsMerged(widthOf(source.overlap));
        }),
      ),
    ]);
    this.#shardsDone(1);
    return { shard, capture, strays: inBackground ? clip.map((strays) => ({ db, range: strays })) : [] };
  }

  async #clear(db: Database, range: KeyGroupRange): Promise<void> {
    const { plan, meter } = this.#request;
    const keys = await meter.time('clip', async () => {
      if (plan.clip === 'point') return this.workers.clip(db, range);
      db.deleteRange(boundsOf(range));
      return 0;
    });
    meter.keysClipped += keys;
  }

  async #merge(target: Database, source: PlannedSource): Promise<void> {
    const { meter } = this.#request;
    const stored = this.#needed(source);
    if (filesOf([stored]).length === 0) return;
    const db = await this.#open(`source-${source.overlap.start}`, stored, SMALL_BUDGET);
    const keys = await meter.time('merge', () => this.workers.merge(target, db, source.overlap));
    meter.keysMerged += keys;
    await db.close();
    await rm(db.path, { recursive: true, force: true });
  }

  async #open(name: string, stored: StoredShard, budget: DatabaseBudget): Promise<Database> {
    const { local, meter } = this.#request;
    await this.#fetch.arrived(filesOf([stored]));
    return this.#openLimit(async () => {
      this.#group.signal.throwIfAborted();
      const db = await meter.time('open', () =>
        openShard(join(local.work, name), stored, local.cache, budget),
      );
      this.opened.push(db);
      return db;
    });
  }

  #needed(source: PlannedSource): StoredShard {
    return neededOf(this.#request.checkpoint!, source);
  }
}
