// A move is the one way in which a backend's shards change. It has four steps:
//
//   plan      scores the pieces that hold a range, and chooses which to open and which to merge (plan.ts)
//   fetch     pins their files in the cache, and downloads those that are missing (fetch.ts)
//   build     opens the best piece of each new shard, clips its strays and merges the rest in (`Builder`, below)
//   install   puts the new shards into the layout, in one turn of the event loop (layout.ts)
//
// `restore` takes its pieces from a checkpoint, `prefetch` is its first two steps, and `prepare` also opens the
// best pieces. `replace` takes them from shards that are in use. Until the install nothing relies on what was built,
// so a failure or a crash loses nothing.
import assert from 'node:assert';
import { setImmediate } from 'node:timers/promises';
import pLimit, { type LimitFunction } from 'p-limit';
import { untilAborted, withLinkedAbort } from '../base/abort.js';
import { hasCode } from '../base/errors.js';
import { Cleanup, inTaskGroup, type TaskGroup } from '../base/task-group.js';
import type { FileCache } from '../files/cache.js';
import { type Cut, emptyCut, fileIdsOf, filesIn } from '../files/cut.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { boundsOf } from '../format/key-encoding.js';
import { type KeyGroupRange, widthOf } from '../format/key-groups.js';
import { type DatabaseBudget, SMALL_BUDGET } from '../rocksdb/tuning.js';
import type { ObjectStore } from '../store/object-store.js';
import { Fetch } from './fetch.js';
import { Journal } from './journal.js';
import { type Layout, Shard } from './layout.js';
import { CONCURRENT_OPENS, LocalEngine } from './local-engine.js';
import { filesToFetch, planJoin, type Recipe, recipeFor } from './plan.js';
import { Prepared } from './prepared.js';
import { canBeRemote, type LazyOptions, LazyRestore } from './remote/lazy-restore.js';
import { Meter, type RestorePlan } from './report.js';
import { backgroundWorkers, type Workers, workersOf } from './workers.js';

export interface StoredPieces {
  /** Without one, the shards are empty. */
  readonly checkpoint: CheckpointRecord | undefined;
  readonly plan: RestorePlan;
  /** Where the checkpoint lives. */
  readonly store: ObjectStore;
  readonly meter: Meter;
  readonly signal: AbortSignal | undefined;
}

export interface RestoreRequest extends StoredPieces {
  readonly workers: number;
  readonly prepared: Prepared | undefined;
  /** If it is there, most shards serve before they have their files. */
  readonly lazy: LazyOptions | undefined;
}

/**
 * Adds the plan's shards to the layout, or fails with nothing changed and nothing left running. Resolves to whether
 * any of them is remote.
 */
export async function restore(layout: Layout, request: RestoreRequest): Promise<boolean> {
  const { checkpoint, plan, store, prepared, meter } = request;
  if (plan.shards.length === 0) return false; // The cache keeps what it has, for key groups that are yet to come.
  const { cache } = layout.local;
  const undo = new Cleanup();
  const workers = workersOf(request.workers);

  // 1. Plan. Each new shard gets a recipe: the stored piece to open, the strays to clip, and the pieces to merge.
  const recipes = plan.shards.map((shard) => recipeFor(checkpoint, shard));
  const files = filesToFetch(checkpoint, plan.shards);

  // 2. Fetch. A lazy restore downloads on another thread, so that files arrive while this one is blocked on a read.
  const lazy =
    request.lazy && recipes.some(canBeRemote)
      ? await LazyRestore.begin(layout, { ...request.lazy, store, files, meter })
      : undefined;
  const fetch = lazy ?? (await Fetch.onThisThread(cache, files, meter, store));
  undo.defer(() => fetch.close());

  try {
    // 3. Build. Each shard is opened as soon as its own files are there, while later ones still download. Reads
    //    never leave a shard's range, so under `auto` its strays can be clipped later.
    const clip = plan.strategy === 'auto' && plan.clip === 'point' ? 'later' : plan.clip;
    const opened = meter.progress('open', recipes.length);
    const arrived = (piece: Cut): Promise<void> => meter.time('fetch', () => fetch.arrived(fileIdsOf(piece)));
    const shards = await inTaskGroup(request.signal, (group) => {
      const builder = new Builder(layout, recipes, { clip, workers, arrived, prepared, meter, group, undo });
      const shardOf = async (recipe: Recipe): Promise<Shard> => {
        const engine =
          lazy && canBeRemote(recipe) ? lazy.engineFor(recipe.open!) : await builder.build(recipe);
        opened(1);
        return new Shard(recipe.range, engine, clip === 'later' ? recipe.clip : []);
      };
      return Promise.all(recipes.map((recipe) => group.run(() => shardOf(recipe))));
    });

    // 4. Install. When the files of a remote shard have arrived, a second move gives it a local engine.
    layout.install([], shards);
    lazy?.start((shard, signal) => replace(layout, [shard], { signal }));
  } catch (error) {
    await undo.run();
    if (hasCode(error, 'CORRUPT')) cache.distrust();
    throw error;
  } finally {
    await workers.pool.close();
  }
  if (!lazy) await fetch.close();
  return lazy !== undefined;
}

/** Brings the files that `restore` would need into the cache. They stay pinned until the result is closed. */
export async function prefetch(
  cache: FileCache,
  request: StoredPieces,
  filesAtOnce = Infinity,
): Promise<Fetch> {
  const { checkpoint, plan, store, meter, signal } = request;
  const files = filesToFetch(checkpoint, plan.shards);
  const fetch = await Fetch.onThisThread(cache, files, meter, store);
  try {
    // One file that has expired does not stop the others, most of which the next checkpoint will need too.
    const limit = pLimit(filesAtOnce);
    const arrivals = files.map(({ id }) => limit(() => fetch.arrived([id])));
    const unlessMissing = (error: unknown): void => {
      if (!hasCode(error, 'CORRUPT')) throw error;
    };
    await untilAborted(Promise.all(arrivals.map((arrival) => arrival.catch(unlessMissing))), signal);
    await Promise.all(arrivals);
    // Opening a database syncs, and would wait behind gigabytes that the system is still writing back.
    await cache.sync(files, signal);
    return fetch;
  } catch (error) {
    await fetch.close();
    throw error;
  }
}

/** The job's records share the event loop with these downloads, and more would lengthen each of its turns. */
const PREPARED_FILES_AT_ONCE = 2;

/** Gets ready for a `restore` after which the layout has so many `groups`. It takes over what it can of `earlier`. */
export async function prepare(
  layout: Layout,
  request: StoredPieces,
  { groups, earlier }: { groups: number; earlier: Prepared | undefined },
): Promise<Prepared> {
  const { checkpoint, plan, meter, signal } = request;
  const prepared = new Prepared(
    layout.local.cache,
    await prefetch(layout.local.cache, request, PREPARED_FILES_AT_ONCE),
  );
  // What is merged in could not be brought up to date afterwards.
  const recipes = plan.shards.map((shard) => ({ ...recipeFor(checkpoint, shard), merge: [] }));
  const undo = new Cleanup();
  undo.defer(() => prepared.close());
  try {
    await inTaskGroup(signal, async (group) => {
      const builder = new Builder(layout, recipes, {
        clip: 'later',
        groups,
        prepared: earlier,
        meter,
        group,
        undo,
      });
      for (const recipe of recipes)
        // One at a time, since the job is running.
        if (recipe.open)
          prepared.engines.set(await builder.build(recipe), { ...recipe.open, range: recipe.range });
    });
    return prepared;
  } catch (error) {
    await undo.run();
    if (hasCode(error, 'CORRUPT')) layout.local.cache.distrust();
    throw error;
  }
}

export interface ReplaceRequest {
  /** Whether to leave nothing in the files but live rows. That rewrites them all. */
  readonly compact?: boolean;
  readonly signal: AbortSignal;
}

/**
 * Replaces a shard, or neighbouring shards together, by one with the same rows, while reads, writes and cuts go on.
 * It stops if another move removes one of them first.
 */
export function replace(layout: Layout, shards: readonly Shard[], request: ReplaceRequest): Promise<Shard> {
  assert(!shards.some((shard) => shard.journal), 'a shard gets one successor at a time');
  const signals = [request.signal, ...shards.map(({ removed }) => removed.signal)];
  const move = withLinkedAbort(signals, async ({ signal }) => {
    signal.throwIfAborted();
    const [undo, cleanup] = [new Cleanup(), new Cleanup()];
    const pinned: Cut[] = [];
    cleanup.defer(layout.local.cache.pin(() => filesIn(pinned).keys()));
    try {
      // 1. Plan. The pieces are the shards as they are now, and a journal notes every later write.
      const journal = new Journal(layout.local.work);
      cleanup.defer(() => journal.close());
      for (const shard of shards) shard.journal = journal;
      const pieces = shards.map((shard) => shard.cut());
      const recipe = planJoin(pieces);

      // 2. Fetch. The files are in the cache, and only have to stay there.
      pinned.push(...pieces);

      // 3. Build, beside the engines in use. A compaction drops range tombstones and all that they cover.
      const clip = request.compact ? 'range' : 'later';
      let engine = await inTaskGroup(signal, (group) =>
        new Builder(layout, [recipe], { clip, meter: new Meter(undefined), group, undo }).build(recipe),
      );
      if (request.compact) {
        pinned.push(engine.cutLiveFiles());
        await undo.run();
        engine = await LocalEngine.openCompacted(layout.local, pinned.at(-1)!, engine.budget, signal, pinned);
        undo.defer(() => engine.close());
      }

      // 4. Install. The journal is applied a slice in each turn of the event loop, and the last in this one.
      while (!signal.aborted && !journal.catchUp(engine)) await setImmediate();
      signal.throwIfAborted();
      const successor = new Shard(recipe.range, engine, clip === 'later' ? recipe.clip : []);
      layout.install(shards, [successor]);
      return successor;
    } catch (error) {
      for (const shard of shards) shard.journal = undefined;
      await undo.run();
      throw error;
    } finally {
      await cleanup.run();
    }
  });
  return layout.moves.track(move);
}

interface BuildOptions {
  /** How strays are removed: by point deletes, by range tombstones, or by point deletes in the background. */
  readonly clip: 'point' | 'range' | 'later';
  /** Default: those of background work. */
  readonly workers?: Workers;
  /** Resolves when the piece's files are in the cache. By default they are. */
  readonly arrived?: (piece: Cut) => Promise<void>;
  readonly prepared?: Prepared | undefined;
  /** How many key groups are to share the memory, if not as many as the layout has planned. */
  readonly groups?: number;
  readonly meter: Meter;
  readonly group: TaskGroup;
  /** Gets a step that closes each engine, for when the move fails. */
  readonly undo: Cleanup;
}

/** Makes the engines of one move. `build` is the whole algorithm, and the rest gives it its limits. */
class Builder {
  readonly #layout: Layout;
  readonly #options: BuildOptions & { readonly workers: Workers };
  readonly #opens = pLimit(CONCURRENT_OPENS);
  readonly #merges: LimitFunction;
  readonly #groupsMerged: (keyGroups: number) => void;

  constructor(layout: Layout, recipes: readonly Recipe[], options: BuildOptions) {
    this.#layout = layout;
    this.#options = { workers: backgroundWorkers, ...options };
    this.#merges = pLimit(this.#options.workers.perLoop + 1); // So that a piece is open when a worker is free.
    const groups = recipes.flatMap(({ merge }) => merge).reduce((sum, { range }) => sum + widthOf(range), 0);
    this.#groupsMerged = options.meter.progress('merge', groups);
  }

  async build(recipe: Recipe): Promise<LocalEngine> {
    const { clip, group, arrived, prepared, groups } = this.#options;
    // 1. Score. The plan gave each piece the fraction of its key groups that are wanted here, and chose the best.
    const { range, open: best = emptyCut(range), clip: strays, merge: rest } = recipe;
    const [bestArrived, ...restArrived] = [best, ...rest].map((piece) =>
      group.run(() => untilAborted(arrived?.(piece), group.signal)),
    );

    // 2. Open the best directly, on its own files. No key is read.
    await bestArrived;
    const engine = await this.#open({ ...best, range }, this.#layout.budgetOf(range, groups), prepared);

    // 3. Clip its strays.
    const clips = clip === 'later' ? [] : strays.map((range) => group.run(() => this.#clip(engine, range)));

    // 4. Merge the rest on worker threads. Each copies a run of key groups, with one prefix check per key.
    const merges = rest.map((piece, at) =>
      group.run(async () => {
        // The opened files may hold stale keys here from an earlier owner, whatever was clipped back then.
        if (fileIdsOf(best).length > 0) await this.#clip(engine, piece.range);
        await restArrived[at];
        if (fileIdsOf(piece).length > 0) await this.#merges(() => this.#merge(engine, piece));
        this.#groupsMerged(widthOf(piece.range));
      }),
    );

    await Promise.all([...clips, ...merges]);
    return engine;
  }

  #open(cut: Cut, budget: DatabaseBudget, prepared?: Prepared): Promise<LocalEngine> {
    const { meter, group, undo } = this.#options;
    const open = async (): Promise<LocalEngine> =>
      (await prepared?.take(cut, group.signal)) ?? LocalEngine.open(this.#layout.local, cut, budget);
    return this.#opens(async () => {
      group.signal.throwIfAborted();
      const engine = await meter.time('open', open);
      undo.defer(() => engine.close());
      return engine;
    });
  }

  async #clip(engine: LocalEngine, range: KeyGroupRange): Promise<void> {
    const { clip, workers, meter, group } = this.#options;
    const keys = await meter.time('clip', async () => {
      if (clip !== 'range') return engine.clip(range, { workers, signal: group.signal });
      engine.deleteRange(boundsOf(range));
      return 0;
    });
    meter.keysClipped += keys;
  }

  async #merge(target: LocalEngine, piece: Cut): Promise<void> {
    const { workers, meter, group } = this.#options;
    const source = await this.#open(piece, SMALL_BUDGET);
    const keys = await meter.time('merge', () => target.merge(source, { workers, signal: group.signal }));
    meter.keysMerged += keys;
    await source.close();
  }
}
