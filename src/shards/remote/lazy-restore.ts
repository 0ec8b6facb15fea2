// A lazy restore. Its shards serve at once from remote engines, while the fetch thread downloads their files. As each
// shard's files arrive, a move replaces its engine by a local one. What the engines share goes with the last of them.
import { join } from 'node:path';
import pLimit from 'p-limit';
import { onAbort, untilAborted } from '../../base/abort.js';
import { backoffMs, retry, within } from '../../base/waiting.js';
import { publish } from '../../base/diagnostics.js';
import { backendClosed, hasCode, typed } from '../../base/errors.js';
import { type Cut, fileIdsOf } from '../../files/cut.js';
import { type StoredFile, sumOfSizes } from '../../format/handle.js';
import type { KeyGroupRange } from '../../format/key-groups.js';
import { nonce } from '../../format/objects.js';
import { Database } from '../../rocksdb/database.js';
import type { DatabaseBudget } from '../../rocksdb/tuning.js';
import { type ObjectStore, recipeOf } from '../../store/object-store.js';
import type { EngineStats } from '../engine.js';
import { Fetch } from '../fetch.js';
import type { Layout, Shard } from '../layout.js';
import { CONCURRENT_OPENS, removeFolder } from '../local-engine.js';
import type { Recipe } from '../plan.js';
import type { Meter, RestorePlan } from '../report.js';
import { FetchClient, fetchThreadFor, PATIENCE_MS } from './fetch-client.js';
import { RemoteEngine } from './remote-engine.js';

/** Every base keeps its logs in memory. A shard with more than this is restored eagerly. */
export const MAX_LOGGED_BYTES = 32 * 2 ** 20;
const REPORT_MS = 250;

/**
 * A ranged request costs as much as half a megabyte of a whole file. A job that catches up would make them without end,
 * and so starve the downloads that end them. So once they have cost half as much as the rest of the download will,
 * reads wait for their files first: this long for each request that they would make, and longer as the end nears.
 */
const BYTES_PER_FREE_REQUEST = 2 ** 20;
const MS_PER_REQUEST = 5;
const MAX_GIVING_WAY_MS = 2000;

/** For tests. */
export interface LazyTuning {
  /** A shard's whole files are not downloaded until this has resolved. Reads, writes and cuts go on. */
  readonly beforeArrival?: ((range: KeyGroupRange) => Promise<unknown> | undefined) | undefined;
  readonly patienceMs?: number | undefined;
}

export interface LazyOptions extends LazyTuning {
  /** Fetch only what is read, so that the shards stay remote. */
  readonly onDemand: boolean;
  /** Ends the restore for good, unless all its files have arrived. */
  readonly signal: AbortSignal | undefined;
}

interface LazyRequest extends LazyOptions {
  readonly store: ObjectStore;
  readonly files: readonly StoredFile[];
  readonly meter: Meter;
}

/** Gives a shard whose files are in the cache a local engine. */
type Replace = (shard: Shard, signal: AbortSignal) => Promise<unknown>;

/** What rules out a lazy restore before any checkpoint is read, if anything does. */
export function obstacleToLazy(store: ObjectStore, strategy: RestorePlan['strategy']): string | undefined {
  if (strategy !== 'auto') return `the strategy ${strategy} needs every file; use auto`;
  if (recipeOf(store)) return undefined;
  return `another thread cannot open ${store.location}; use a path, an s3:// location, or s3Store with settings in place of a client`;
}

/** The thread takes a while to start, so that should overlap with reading the checkpoint. */
export function prepareForLazy(store: ObjectStore): void {
  fetchThreadFor(recipeOf(store)!);
}

/** A merge reads every row of its sources, so a shard that has any is restored eagerly. So is one with huge logs. */
export function canBeRemote({ open, merge }: Recipe): boolean {
  return open !== undefined && merge.length === 0 && sumOfSizes(open.logs) <= MAX_LOGGED_BYTES;
}

export class LazyRestore {
  readonly layout: Layout;
  readonly client: FetchClient;
  readonly location: string;
  readonly #request: LazyRequest;
  readonly #fetch: Fetch;
  /** The engines that are yet to be closed. Each has a promise that resolves when no shard uses it. */
  readonly #engines = new Map<RemoteEngine, Promise<void> | undefined>();
  readonly #opens = pLimit(CONCURRENT_OPENS);
  /** Its reason is why no more will arrive. */
  readonly #stop = new AbortController();
  /** Aborted by the next download that fails, and then made anew. */
  #nextFailure = new AbortController();
  #lastFailure: { readonly error: unknown; readonly at: number } | undefined;
  readonly #scratch: Database;
  readonly #scratchBudget: DatabaseBudget;
  #isScratchOpen = false;
  #basesWanted = 0;
  /** The engines whose files are on their way. */
  readonly #downloading = new WeakSet<RemoteEngine>();
  /** The ranged requests that loads were expected to make, and those of the loads that began in this turn. */
  #requests = 0;
  #batch: { requests: number } | undefined;
  #released: Promise<void> | undefined;

  private constructor(layout: Layout, request: LazyRequest, fetch: Fetch<FetchClient>) {
    this.layout = layout;
    this.client = fetch.downloads;
    this.location = request.store.location;
    this.#request = request;
    this.#fetch = fetch;
    // The fetch thread opens it, so that the first read does not wait for its syncs, and an early write still can.
    this.#scratch = Database.unopened(join(layout.local.work, `overlay-${nonce()}`));
    this.#scratchBudget = { ...layout.budgetOf({ start: 0, end: layout.plannedGroups }), blockCacheBytes: 0 }; // The bases have the block caches.
    this.client.call('openScratch', this.#scratch.lend(), this.#scratchBudget, false).then(
      () => (this.#isScratchOpen = true),
      () => {}, // The first write hears of it.
    );
  }

  static async begin(layout: Layout, request: LazyRequest): Promise<LazyRestore> {
    const { store, files, meter, patienceMs = PATIENCE_MS } = request;
    const recipe = recipeOf(store)!;
    const fetch = await Fetch.begin(
      layout.local.cache,
      files,
      meter,
      (list) => new FetchClient({ ...list, recipe, patienceMs }),
    );
    return new LazyRestore(layout, request, fetch);
  }

  /** It serves at once, though the piece's files are in the store. */
  engineFor(piece: Cut): RemoteEngine {
    const engine = new RemoteEngine(this, piece);
    this.#engines.set(engine, undefined);
    for (const { file } of [...piece.tables, ...piece.logs]) file.arrived = () => this.replaced(engine);
    return engine;
  }

  /** For the shards that are restored eagerly all the same. */
  arrived(fileIds: readonly string[]): Promise<void> {
    this.hurry(fileIds);
    return this.client.holding(this.#fetch.arrived(fileIds));
  }

  /** Call once the shards are in the layout. */
  start(replace: Replace): void {
    const { meter, signal } = this.#request;
    const unlink = onAbort(signal, () => this.#end(signal?.reason));
    const timer = setInterval(() => this.#report(), REPORT_MS).unref();
    for (const engine of this.#engines.keys()) this.#engines.set(engine, this.#bring(engine, replace));
    void meter
      .time('fetch', () => Promise.all(Array.from(this.#engines.values(), (arrival) => arrival!)))
      .finally(() => {
        clearInterval(timer);
        unlink();
      });
  }

  /** For a restore that failed before its shards were in the layout. */
  async close(): Promise<void> {
    await Promise.all([...this.#engines.keys()].map((engine) => engine.close()));
    await this.#release();
  }

  /** The database of the overlays. The first use may block until it is open. */
  scratch(): Database {
    if (!this.#isScratchOpen) {
      this.assertSound();
      this.client.block('openScratch', this.#scratch.lend(), this.#scratchBudget, true);
      this.#isScratchOpen = true;
    }
    return this.#scratch;
  }

  /** Each engine's share of what the restore has in memory, and has yet to download. */
  shareOfEach(): Pick<EngineStats, 'memtableBytes' | 'bytesRemote'> {
    const memtableBytes = this.#isScratchOpen ? this.#scratch.property('size-all-mem-tables') : 0;
    const { size } = this.#engines;
    return { memtableBytes: memtableBytes / size, bytesRemote: this.#fetch.bytesRemaining / size };
  }

  /** Throws if the restore has failed for good, or if a download has failed since that time. */
  assertSound(since = Infinity): void {
    this.#stop.signal.throwIfAborted();
    if (this.#lastFailure && this.#lastFailure.at >= since) throw this.#lastFailure.error;
  }

  /** Returns the error to throw. */
  readFailed(error: unknown): unknown {
    if (hasCode(error, 'CORRUPT', 'NOT_FOUND')) this.#fail(error);
    return this.#stop.signal.aborted ? this.#stop.signal.reason : error;
  }

  /** A job that has come to a second shard will come to them all, and should not wait for each in turn. */
  opening(): void {
    if (++this.#basesWanted !== 2) return;
    for (const engine of this.#engines.keys()) if (this.isInUse(engine)) engine.openInBackground();
  }

  /** Resolves when a load that is expected to make so many requests should go ahead, or no longer needs to. */
  async giveWay(engine: RemoteEngine, requests: number): Promise<void> {
    if (requests === 0 || !this.#downloading.has(engine)) return;
    this.#requests += requests;
    const batch = (this.#batch ??= { requests: 0 });
    batch.requests += requests;
    await Promise.resolve(); // The other shards' parts of the same batch are counted meanwhile.
    this.#batch = undefined;
    const excess = (this.#requests * BYTES_PER_FREE_REQUEST) / this.#fetch.bytesRemaining;
    if (excess < 1) return;
    const waitMs = Math.min(MAX_GIVING_WAY_MS, batch.requests * MS_PER_REQUEST * excess);
    this.hurry(fileIdsOf(engine.restored));
    await within(waitMs, this.replaced(engine)).catch(() => {}); // The load may succeed where a download fails.
  }

  /** Moves these files to the front of the queue. */
  hurry(fileIds: readonly string[]): void {
    this.client.call('hurry', fileIds).catch(() => {}); // Whoever fetches them hears of the failure.
  }

  isInUse(engine: RemoteEngine): boolean {
    return this.#shardOf(engine) !== undefined;
  }

  /** Resolves once no shard uses the engine. Any download's failure rejects it, since its own may be queued behind. */
  async replaced(engine: RemoteEngine): Promise<void> {
    if (!this.isInUse(engine)) return;
    this.assertSound();
    await this.client.holding(untilAborted(this.#engines.get(engine), this.#nextFailure.signal));
    this.layout.assertOpen();
  }

  async closed(engine: RemoteEngine): Promise<void> {
    this.#engines.delete(engine);
    if (this.#engines.size === 0) await this.#release();
  }

  #shardOf(engine: RemoteEngine): Shard | undefined {
    return this.layout.all.find((shard) => shard.engine === engine);
  }

  /** An outage is waited out, for as long as it takes. Damage ends the whole restore, as it would an eager one. */
  async #bring(engine: RemoteEngine, replace: Replace): Promise<void> {
    const { onDemand, beforeArrival } = this.#request;
    const { signal } = this.#stop;
    const { range, tables, logs } = engine.restored;
    const mayArrive = onDemand ? new Promise(() => {}) : beforeArrival?.(range);

    const arrive = async (shard: Shard): Promise<void> => {
      const wait = (work: unknown): Promise<unknown> =>
        untilAborted(untilAborted(work, signal), shard.removed.signal);
      await wait(mayArrive);
      this.#downloading.add(engine);
      await wait(this.#fetch.arrived(fileIdsOf(engine.restored)));
      await this.#opens(() => replace(shard, signal));
      for (const { file } of [...tables, ...logs]) file.arrived = undefined;
      this.#report({});
    };
    // A rescale may narrow the shard, split it or drop it meanwhile.
    const attempt = async (): Promise<void> => {
      for (let shard; (shard = this.#shardOf(engine));) {
        const { removed } = shard;
        await arrive(shard).catch((error: unknown) => {
          if (!removed.signal.aborted) throw error;
        });
      }
    };
    const waitMsAfter = (cause: unknown, failures: number): number => {
      const error = typed(cause, `restore into ${this.layout.dir}`);
      if (this.client.hasEnded || !hasCode(error, 'UNAVAILABLE', 'INVALID')) throw error;
      this.#lastFailure = { error, at: performance.now() };
      this.#nextFailure.abort(error);
      this.#nextFailure = new AbortController();
      publish('keygroups:background-error', { task: 'arrive', where: this.layout.dir, error });
      return backoffMs(failures);
    };
    await retry(attempt, waitMsAfter, { signal, ref: false }).catch((error: unknown) => this.#fail(error));
  }

  /** Publishes the progress if there was any, or if there is other `news`. */
  #report(news?: { error?: unknown }): void {
    const { dir, all } = this.layout;
    try {
      if (!this.#fetch.report() && !news) return;
    } catch (error) {
      publish('keygroups:background-error', { task: 'arrive', where: dir, error });
    }
    const { bytesTotal, bytesRemaining: bytesRemote } = this.#fetch;
    const shardsRemote = all.filter(({ engine }) => !engine.isLocal).length;
    publish('keygroups:arrival', { dir, shardsRemote, bytesRemote, bytesTotal, ...news });
  }

  #fail(error: unknown): void {
    if (this.#stop.signal.aborted || ![...this.#engines.keys()].some((engine) => this.isInUse(engine)))
      return;
    this.#end(error);
    if (hasCode(error, 'CORRUPT')) this.layout.local.cache.distrust(); // The damage may be in a cached file.
    queueMicrotask(() => {
      publish('keygroups:background-error', { task: 'arrive', where: this.layout.dir, error });
      this.#report({ error });
    });
  }

  #end(reason: unknown): void {
    this.#stop.abort(reason);
    this.#nextFailure.abort(reason);
    void this.client.close();
  }

  #release(): Promise<void> {
    this.#stop.abort(backendClosed(this.layout.dir));
    return (this.#released ??= (async () => {
      await this.#fetch.close();
      await this.#scratch.close();
      await removeFolder(this.#scratch.path);
    })());
  }
}
