// A backend's background work: clipping strays, measuring garbage, rebuilding shards without it, and reopening
// them with the memory that is due. This file keeps the facts and carries the tasks out, and policy.ts chooses them.
import { randomInt } from 'node:crypto';
import { statfs } from 'node:fs/promises';
import { setImmediate } from 'node:timers/promises';
import pLimit from 'p-limit';
import { inTurnOf, untilAborted, withLinkedAbort } from '../base/abort.js';
import { publish } from '../base/diagnostics.js';
import { backendClosed, hasCode, KeyGroupsError, typed } from '../base/errors.js';
import { hull, type KeyGroupRange, widthOf } from '../format/key-groups.js';
import type { Layout, Shard } from './layout.js';
import { replace } from './move.js';
import {
  type MaintenanceLimits,
  nextTask,
  piecesOf,
  type RebuildReason,
  type ShardFacts,
  type Task,
} from './policy.js';
import type { Meter } from './report.js';
import { BACKGROUND_THREADS, backgroundWorkers, type Loop } from './workers.js';

/**
 * What measuring may read without finding a reason to rebuild: 2 MB a second, saved up for at most a minute.
 * It counts bytes and not time, since a busy event loop makes a scan seem long, and would stop all for minutes.
 */
const SCAN_BYTES_PER_MS = 2000;
const MAX_SCAN_BYTES = SCAN_BYTES_PER_MS * 60_000;
/** After each failure in a row the wait doubles, up to this many periods. A rebuild is too dear to retry soon. */
const MAX_PERIODS_AFTER_FAILURE = 64;

/** Looking at a shard lists its files, so 256 at once would hold the event loop. */
const SHARDS_PER_TURN = 16;
/** A shard that took less than this in a period has no use for the disk that is reserved for its log. */
const QUIET_BYTES = 64 * 1024;

/** Less than this in a period is not heavy writing, however small the memtables are. */
const MIN_HEAVY_BYTES = 256 * 1024;
/** A scan takes its CPU from the job, so a shard that is being written is measured once in this many periods. */
const BUSY_PERIODS = 12;

/** A smaller or narrower shard is always scanned whole. */
const MIN_SAMPLED_BYTES = 8 * 2 ** 20;
const MIN_SAMPLED_GROUPS = 4;
/** An estimate is believed only if it is at least this share of what is stored, and so calls for no rebuild. */
const BELIEVED_SHARE = 0.75;

const slots = pLimit(BACKGROUND_THREADS);

export interface MaintenanceOptions {
  /** The cells of the job-wide grid. */
  readonly grid: readonly KeyGroupRange[];
  readonly limits: MaintenanceLimits;
}

/** What was seen of one shard. See `ShardFacts`. */
interface History {
  storedBytes: number;
  garbageBytes: number;
  recentBytes: number;
  /** The engine's count of bytes written, when this period began. */
  written: number;
  measuredIn: number;
  /** The periods without heavy writing since it was last measured. */
  periodsWaited: number;
  outdated: boolean;
  rebuilt: boolean;
}

export class Maintenance {
  /** Of the last restore or rescale, which counts the clipping that it left for later. */
  meter: Meter;
  readonly #layout: Layout;
  readonly #options: MaintenanceOptions;
  readonly #histories = new WeakMap<Shard, History>();
  readonly #counts = { rebuilding: false, rebuilds: 0, bytesReclaimed: 0 };
  /** Rounds of tasks take turns, so no shard is clipped while it is being rebuilt. */
  readonly #inTurn = pLimit(1);
  readonly #stop = new AbortController();
  #period = 0;
  #scanBytesLeft = MAX_SCAN_BYTES;
  /** How much the latest measurement read. */
  #lastScanBytes = 0;
  /** Whether every shard was local when this period began. */
  #isLocal: boolean;
  #timer: NodeJS.Timeout | undefined;

  constructor(layout: Layout, options: MaintenanceOptions, meter: Meter) {
    this.meter = meter;
    this.#layout = layout;
    this.#options = options;
    this.#isLocal = layout.isLocal();
    this.#schedule(1); // The first moments after a restore belong to the job, which has input to catch up on.
  }

  stats(): {
    clipping: boolean;
    garbageBytes: number;
    rebuilding: boolean;
    rebuilds: number;
    bytesReclaimed: number;
  } {
    const { all } = this.#layout;
    const garbageBytes = all.reduce((sum, shard) => sum + (this.#histories.get(shard)?.garbageBytes ?? 0), 0);
    return { clipping: all.some(({ strays }) => strays.length > 0), garbageBytes, ...this.#counts };
  }

  /** Does now all that is due. A close ends it early, without an error. */
  async idle(): Promise<void> {
    try {
      await this.#round(this.#stop.signal, true, () => this.#nextTask());
    } catch (error) {
      if (!this.#stop.signal.aborted) throw error;
    }
  }

  /** Rebuilds every cell that may hold any garbage. */
  async compact(signal: AbortSignal | undefined): Promise<void> {
    let doneUntil = 0;
    const next = (): Task | undefined => {
      const [facts, { all }] = [this.#facts(), this.#layout];
      for (const [at, shard] of all.entries()) {
        if (shard.range.start < doneUntil) continue;
        const shards = piecesOf(facts, facts[at]!.cell);
        doneUntil = all[shards.at(-1)!]!.range.end;
        if (shards.length > 1 || !this.#isClean(shard))
          return { kind: 'rebuild', shards, reason: 'requested' };
      }
      return undefined;
    };
    try {
      await withLinkedAbort([signal, this.#stop.signal], (linked) => this.#round(linked.signal, true, next));
    } catch (error) {
      signal?.throwIfAborted();
      this.#stop.signal.throwIfAborted();
      throw error;
    }
  }

  /** Resolves when no worker uses the shards. */
  async stop(): Promise<void> {
    clearTimeout(this.#timer);
    this.#stop.abort(backendClosed(this.#layout.dir));
    await this.#inTurn(() => {});
  }

  /** The timer keeps neither the process alive nor a backend that was dropped, so its callback must not use `this`. */
  #schedule(periods: number): void {
    if (this.#stop.signal.aborted) return;
    const maintenance = new WeakRef(this);
    const ms = periods * this.#options.limits.periodMs;
    this.#timer = setTimeout(() => {
      const alive = maintenance.deref();
      if (alive) alive.#tick(periods, ms);
    }, ms).unref();
  }

  #tick(periods: number, ms: number): void {
    // A round would wait for remote shards, and keep the process alive. The period in which they arrive is
    // skipped too, so that a job has as long to catch up on its input as after an eager restore.
    const wasLocal = this.#isLocal;
    this.#isLocal = this.#layout.isLocal();
    if (!wasLocal || !this.#isLocal) return this.#schedule(1);
    this.#scanBytesLeft = Math.min(MAX_SCAN_BYTES, this.#scanBytesLeft + SCAN_BYTES_PER_MS * ms);
    let task: Task | undefined;
    const next = (): Task | undefined => {
      const hasMeasured = task?.kind === 'measure';
      task = this.#nextTask();
      if (hasMeasured && task?.kind !== 'rebuild') this.#scanBytesLeft -= this.#lastScanBytes;
      return task?.kind === 'measure' && this.#scanBytesLeft <= 0 ? undefined : task;
    };
    this.#round(this.#stop.signal, false, next).then(
      () => this.#schedule(1),
      () => this.#schedule(Math.min(MAX_PERIODS_AFTER_FAILURE, 2 * periods)), // It was published.
    );
  }

  #nextTask(): Task | undefined {
    return nextTask(this.#facts(), this.#options.limits);
  }

  /** Does tasks until there is none. Writes made meanwhile wait for the next round, so each round ends. */
  async #round(signal: AbortSignal, atOnce: boolean, next: () => Task | undefined): Promise<void> {
    const layout = this.#layout;
    await untilAborted(layout.arrived(), signal); // Every task reads all of a shard's files.
    const round = async (): Promise<void> => {
      let task: Task | undefined;
      try {
        signal.throwIfAborted();
        await this.#beginPeriod(atOnce);
        // A rescale that has begun meanwhile may have brought remote shards.
        while (layout.isLocal() && (task = next())) {
          await this.#run(task, signal);
          signal.throwIfAborted();
        }
      } catch (cause) {
        signal.throwIfAborted();
        const [kind, where] = [task?.kind ?? 'measure', layout.dir];
        const error = typed(cause, `${kind} a shard in ${where}`);
        if (hasCode(error, 'CORRUPT')) layout.local.cache.distrust();
        publish('keygroups:background-error', { task: kind, where, error });
        throw error;
      }
    };
    return untilAborted(this.#inTurn(round), signal);
  }

  /** With `atOnce`, recent writes are no reason to put a rebuild off. */
  async #beginPeriod(atOnce: boolean): Promise<void> {
    this.#period++;
    for (const [index, shard] of this.#layout.all.entries()) {
      if (index % SHARDS_PER_TURN === SHARDS_PER_TURN - 1) await setImmediate();
      if (shard.removed.signal.aborted) continue;
      const [history, { engine }] = [this.#historyOf(shard), shard];
      const recentBytes = engine.bytesWritten - history.written;
      if ((recentBytes > 0 || history.recentBytes > 0) && (atOnce || recentBytes < QUIET_BYTES))
        engine.trim();
      if (recentBytes > 0) Object.assign(history, { outdated: true, storedBytes: engine.storedBytes() });
      history.recentBytes = atOnce ? 0 : recentBytes;
      history.written = engine.bytesWritten;
      if (!isWrittenHeavily(history, shard)) history.periodsWaited++;
    }
  }

  #historyOf(shard: Shard): History {
    const history = this.#histories.get(shard) ?? {
      storedBytes: shard.engine.storedBytes(),
      garbageBytes: 0,
      recentBytes: 0,
      written: 0,
      measuredIn: 0,
      periodsWaited: 0,
      outdated: true,
      rebuilt: false,
    };
    this.#histories.set(shard, history);
    return history;
  }

  #facts(): ShardFacts[] {
    const cellStarts = new Set(this.#options.grid.map(({ start }) => start));
    let [cell, end] = [-1, -1];
    return this.#layout.all.map((shard) => {
      if (shard.range.start !== end || cellStarts.has(end)) cell++;
      ({ end } = shard.range);
      const history = this.#historyOf(shard);
      const { storedBytes, garbageBytes, recentBytes, periodsWaited } = history;
      return {
        cell,
        hasStrays: shard.strays.length > 0,
        memoryShare:
          (1 + shard.engine.budget.blockCacheBytes) /
          (1 + this.#layout.budgetOf(shard.range).blockCacheBytes),
        storedBytes,
        garbageBytes,
        recentBytes,
        outdatedSince: history.outdated ? history.measuredIn : undefined,
        isBusy:
          isWrittenHeavily(history, shard) || (recentBytes >= QUIET_BYTES && periodsWaited < BUSY_PERIODS),
      };
    });
  }

  /** Whether the shard is sure to hold nothing but live rows. A measurement is not that exact. */
  #isClean(shard: Shard): boolean {
    const { rebuilt, storedBytes } = this.#historyOf(shard);
    return (rebuilt || storedBytes === 0) && shard.engine.bytesWritten === 0;
  }

  /** A task ends early, and without an error, if a rescale takes one of its shards away. */
  async #run(task: Task, outer: AbortSignal): Promise<void> {
    const shards = (task.kind === 'rebuild' ? task.shards : [task.shard]).map((at) => this.#layout.all[at]!);
    const removals = shards.map(({ removed }) => removed.signal);
    await withLinkedAbort([outer, ...removals], ({ signal }) =>
      inTurnOf(slots, signal, () => {
        const loop = { workers: backgroundWorkers, signal };
        if (task.kind === 'rebuild') return this.#rebuild(shards, task.reason, signal);
        if (task.kind === 'reopen')
          return replace(this.#layout, shards, { signal }).then(() => this.#layout.retired());
        return task.kind === 'clip' ? this.#clip(shards[0]!, loop) : this.#measure(shards[0]!, loop);
      }),
    ).catch((error: unknown) => {
      if (!removals.some(({ aborted }) => aborted)) throw error;
    });
  }

  async #clip(shard: Shard, loop: Loop): Promise<void> {
    const { meter } = this;
    for (const range of shard.strays) {
      const keys = await meter.time('clip', () => shard.engine.clip(range, loop));
      meter.keysClipped += keys;
    }
    shard.strays = [];
  }

  /**
   * Keys spread evenly, so two key groups usually tell that there is little garbage. The smaller of the two counts,
   * since one huge key can make its group look like plenty.
   */
  async #measure(shard: Shard, loop: Loop): Promise<void> {
    const { range, engine } = shard;
    const storedBytes = engine.storedBytes();
    let liveBytes = -1;
    if (storedBytes >= MIN_SAMPLED_BYTES && widthOf(range) >= MIN_SAMPLED_GROUPS) {
      const inGroup = (start: number): Promise<number> => engine.liveBytes({ start, end: start + 1 }, loop);
      const group = randomInt(range.start, range.end - 1);
      liveBytes = widthOf(range) * Math.min(await inGroup(group), await inGroup(group + 1));
      this.#lastScanBytes = (2 * storedBytes) / widthOf(range);
    }
    if (liveBytes < BELIEVED_SHARE * storedBytes) {
      liveBytes = await engine.liveBytes(range, loop);
      this.#lastScanBytes = storedBytes;
    }
    // Writes made since the period began may be missing from the measurement, and outdate it in the next.
    Object.assign(this.#historyOf(shard), {
      storedBytes,
      garbageBytes: Math.max(0, storedBytes - liveBytes),
      measuredIn: this.#period,
      periodsWaited: 0,
      outdated: false,
    });
  }

  /** Replaces a shard, or the pieces of one cell, by one shard that holds their live rows and nothing else. */
  async #rebuild(pieces: readonly Shard[], reason: RebuildReason, signal: AbortSignal): Promise<void> {
    const layout = this.#layout;
    const start = performance.now();
    const bytesBefore = pieces.reduce((sum, { engine }) => sum + engine.storedBytes(), 0);
    const range = hull(pieces.map((piece) => piece.range));
    let history: History;
    this.#counts.rebuilding = true;
    try {
      await checkRoom(layout.local.work, pieces);
      history = this.#historyOf(await replace(layout, pieces, { compact: true, signal }));
      await layout.retired();
    } finally {
      this.#counts.rebuilding = false;
      await layout.local.cache.prune();
    }
    Object.assign(history, { measuredIn: this.#period, outdated: false, rebuilt: true });
    const bytesReclaimed = Math.max(0, bytesBefore - history.storedBytes);
    this.#counts.rebuilds++;
    this.#counts.bytesReclaimed += bytesReclaimed;
    const durationMs = performance.now() - start;
    publish('keygroups:rebuild', { dir: layout.dir, range, reason, bytesReclaimed, durationMs });
  }
}

function isWrittenHeavily({ recentBytes }: History, { engine }: Shard): boolean {
  return recentBytes >= Math.max(MIN_HEAVY_BYTES, engine.budget.memtableBytes / 2);
}

/** A rebuild must not take the disk space that the shards in use need. */
async function checkRoom(dir: string, pieces: readonly Shard[]): Promise<void> {
  const { bavail, bsize } = await statfs(dir);
  const bytes = pieces.reduce((sum, { engine }) => sum + engine.stats().tableBytes, 0);
  const needed = (pieces.length > 1 ? 3 : 1.5) * bytes;
  if (bavail * bsize >= needed) return;
  const message = `Rebuilding a shard needs ${Math.ceil(needed / 2 ** 20)} MiB free in ${dir}; make room`;
  throw new KeyGroupsError('UNAVAILABLE', message);
}
