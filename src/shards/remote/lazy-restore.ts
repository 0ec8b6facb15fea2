// Whether a restore can be lazy, and what a lazy one reports. src/shard/remote/ does the work.
import { hasSubscribers } from 'node:diagnostics_channel';
import { untilAborted } from '../../base/abort.js';
import { publish } from '../../base/diagnostics.js';
import { hasCode } from '../../base/errors.js';
import type { CheckpointRecord } from '../../format/checkpoint.js';
import { type StoredFile, sumOfSizes } from '../../format/handle.js';
import type { KeyGroupRange } from '../../format/key-groups.js';
import { type ObjectStore, recipeOf } from '../../store/object-store.js';
import type { Layout } from '../layout.js';
import type { Site } from '../local-engine.js';
import { filesToFetch, neededOf } from '../plan.js';
import type { Laziness, Meter, RestorePlan, ShardPlan } from '../report.js';
import { Arrival } from './arrival.js';
import { FetchThread } from './fetch-thread.js';
import { MAX_LOGGED_BYTES } from './logged-rows.js';
import { PATIENCE_MS } from './protocol.js';
import { RemoteFiles } from './remote-files.js';

const REPORT_MS = 250;

/** For the command and for tests. */
export interface LazyTuning {
  /** A shard's whole files are not downloaded until this has resolved. Reads, writes and cuts go on. */
  readonly beforeArrival?: ((range: KeyGroupRange) => Promise<unknown> | undefined) | undefined;
  readonly patienceMs?: number | undefined;
}

export interface LazyRequest {
  readonly dir: string;
  readonly checkpoint: CheckpointRecord | undefined;
  readonly plan: RestorePlan;
  readonly store: ObjectStore;
  readonly site: Site;
  readonly cleanStart: boolean;
  readonly meter: Meter;
  readonly lazyTuning: LazyTuning;
}

export interface LazyStats {
  readonly shardsRemote: number;
  readonly bytesRemote: number;
  readonly blockingReads: number;
  readonly blockingReadMs: number;
}

export const NOTHING_REMOTE: LazyStats = {
  shardsRemote: 0,
  bytesRemote: 0,
  blockingReads: 0,
  blockingReadMs: 0,
};

/** What rules out a lazy restore before any checkpoint is read, if anything does. */
export function obstacleToLazy(store: ObjectStore, strategy: RestorePlan['strategy']): string | undefined {
  if (strategy !== 'auto') return `the strategy ${strategy} needs every file; use auto`;
  if (recipeOf(store)) return undefined;
  return `another thread cannot open ${store.location}; use a path, an s3:// location, or s3Store with settings in place of a client`;
}

/** For the report. `asked` is what was decided before the checkpoint was read. */
export function lazinessOf(asked: Laziness, restore: LazyRestore | undefined): Laziness {
  const noShard =
    asked.lazy && !restore ? 'no stored shard is opened as it is, with logs that fit in memory' : undefined;
  const eagerBecause = asked.eagerBecause ?? noShard;
  return { lazy: restore !== undefined, ...(eagerBecause && { eagerBecause }) };
}

/** The thread takes a while to start, so that should overlap with reading the checkpoint. */
export function prepareForLazy(store: ObjectStore): void {
  FetchThread.for(recipeOf(store)!);
}

/** A merge reads every row of its sources, so a shard that has any is restored eagerly. So is one with huge logs. */
export function canBeRemote(checkpoint: CheckpointRecord, { open, merge }: ShardPlan): boolean {
  if (!open || merge.length > 0) return false;
  return sumOfSizes(neededOf(checkpoint, open).logs) <= MAX_LOGGED_BYTES;
}

export class LazyRestore {
  readonly arrival: Arrival;
  /** It may be in a cached file. */
  foundDamage = false;
  readonly #request: LazyRequest;
  readonly #files: RemoteFiles;
  readonly #advance: (bytes: number) => void;
  #bytesDone = 0;
  #blockingReads = 0;
  #blockingReadMs = 0;

  private constructor(request: LazyRequest, files: RemoteFiles) {
    const { meter, site, plan, store, lazyTuning } = request;
    this.#request = request;
    this.#files = files;
    this.#advance = meter.progress('fetch', files.bytes);
    meter.include(files);
    this.arrival = new Arrival({
      site,
      range: plan.range,
      files,
      location: store.location,
      beforeArrival: lazyTuning.beforeArrival,
      onArrived: () => this.#report(),
      onBlocked: (durationMs) => this.#blocked(durationMs),
      onFailure: (error, final) => this.#failed(error, final),
    });
  }

  /** Resolves to undefined if no shard of the plan can be remote. */
  static async open(request: LazyRequest): Promise<LazyRestore | undefined> {
    const { checkpoint, store, site, cleanStart, plan } = request;
    if (!checkpoint || !plan.shards.some((shard) => canBeRemote(checkpoint, shard))) return undefined;
    const wanted = filesToFetch(checkpoint, plan.shards);
    const { patienceMs = PATIENCE_MS } = request.lazyTuning;
    const recipe = recipeOf(store)!;
    return new LazyRestore(
      request,
      await RemoteFiles.open({ recipe, cache: site.cache, wanted, cleanStart, patienceMs }),
    );
  }

  /** For the shards that are restored eagerly all the same. */
  async fetch(files: readonly StoredFile[], signal: AbortSignal): Promise<void> {
    const fetched = () => this.#files.client.holding(untilAborted(this.#files.fetch(files), signal));
    this.#files.hurry(files);
    await this.#request.meter.time('fetch', fetched);
  }

  /** Call once the shards serve. */
  start(shards: Layout, signal: AbortSignal | undefined): void {
    const timer = setInterval(
      () => this.#files.bytes - this.#files.bytesRemote > this.#bytesDone && this.#report(),
      REPORT_MS,
    ).unref();
    const arriving = this.#request.meter.time('fetch', () => this.arrival.run(shards, signal));
    void arriving.finally(() => clearInterval(timer));
  }

  stats(): LazyStats {
    return {
      shardsRemote: this.arrival.shardsRemote,
      bytesRemote: this.#files.bytesRemote,
      blockingReads: this.#blockingReads,
      blockingReadMs: this.#blockingReadMs,
    };
  }

  #report(failure?: { error: unknown }): void {
    const { dir } = this.#request;
    const { bytes: bytesTotal, bytesRemote } = this.#files;
    const advanced = Math.max(0, bytesTotal - bytesRemote - this.#bytesDone); // A retry starts a file again.
    this.#bytesDone += advanced;
    try {
      if (advanced > 0) this.#advance(advanced);
    } catch (error) {
      publish('keygroups:background-error', { task: 'arrive', where: dir, error });
    }
    const { shardsRemote } = this.arrival;
    publish('keygroups:arrival', { dir, shardsRemote, bytesRemote, bytesTotal, ...failure });
  }

  /** Subscribers may use the backend, so they must not run in the middle of a read. */
  #blocked(durationMs: number): void {
    this.#blockingReads++;
    this.#blockingReadMs += durationMs;
    const event = { dir: this.#request.dir, durationMs };
    if (hasSubscribers('keygroups:blocking-read'))
      queueMicrotask(() => publish('keygroups:blocking-read', event));
  }

  #failed(error: unknown, final: boolean): void {
    if (hasCode(error, 'CORRUPT')) this.foundDamage = true;
    queueMicrotask(() => {
      publish('keygroups:background-error', { task: 'arrive', where: this.#request.dir, error });
      if (final) this.#report({ error });
    });
  }
}
