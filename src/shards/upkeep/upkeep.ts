import pLimit from 'p-limit';
import { untilAborted, withLinkedAbort } from '../../base/abort.js';
import { publish } from '../../base/diagnostics.js';
import { backendClosed, hasCode, typed } from '../../base/errors.js';
import type { KeyGroupRange } from '../../format/key-groups.js';
import type { Layout } from '../layout.js';
import { type ChoreOptions, Chores } from './chores.js';
import { Ledger } from './ledger.js';
import { type Chore, nextChore, piecesOf, type UpkeepLimits } from './policy.js';

/**
 * What measuring may read without finding a reason to rebuild: 2 MB a second, saved up for at most a minute.
 * It counts bytes and not time, since a busy event loop makes a scan seem long, and would stop all for minutes.
 */
const SCAN_BYTES_PER_MS = 2000;
const MAX_SCAN_BYTES = SCAN_BYTES_PER_MS * 60_000;
/** After each failure in a row the wait doubles, up to this many periods. A rebuild is too dear to retry soon. */
const MAX_PERIODS_AFTER_FAILURE = 64;

export interface UpkeepOptions extends ChoreOptions {
  /** The cells of the job-wide grid. */
  readonly grid: readonly KeyGroupRange[];
  readonly limits: UpkeepLimits;
}

/** Decides when a backend's background work runs: clipping strays, measuring garbage and rebuilding shards. */
export class Upkeep {
  readonly #shards: Layout;
  readonly #options: UpkeepOptions;
  readonly #ledger: Ledger;
  readonly #chores: Chores;
  /** Rounds of chores take turns, so no shard is clipped while it is being rebuilt. */
  readonly #inTurn = pLimit(1);
  readonly #stop = new AbortController();
  #scanBytesLeft = MAX_SCAN_BYTES;
  /** Whether any shard was remote when this period began. */
  #isRemote: boolean;
  #timer: NodeJS.Timeout | undefined;

  constructor(shards: Layout, options: UpkeepOptions) {
    this.#shards = shards;
    this.#options = options;
    this.#isRemote = shards.isRemote;
    this.#ledger = new Ledger(shards, options.grid);
    this.#chores = new Chores(shards, this.#ledger, options);
    this.#schedule(1); // The first moments after a restore belong to the job, which has input to catch up on.
  }

  stats(): Chores['counts'] & { clipping: boolean; garbageBytes: number } {
    const clipping = this.#shards.all.some(({ strays }) => strays.length > 0);
    return { clipping, garbageBytes: this.#ledger.garbageBytes, ...this.#chores.counts };
  }

  /** Does now all that is due. A close ends it early, without an error. */
  async idle(): Promise<void> {
    try {
      await this.#round(this.#stop.signal, true, () => this.#nextChore());
    } catch (error) {
      if (!this.#stop.signal.aborted) throw error;
    }
  }

  /** Rebuilds every cell that may hold any garbage. */
  async compact(signal: AbortSignal | undefined): Promise<void> {
    let cell = 0;
    const next = (): Chore | undefined => {
      const facts = this.#ledger.facts();
      while (cell < this.#options.grid.length) {
        const shards = piecesOf(facts, cell++);
        const isClean =
          shards.length < 2 && shards.every((at) => this.#ledger.isClean(this.#shards.all[at]!));
        if (!isClean) return { kind: 'rebuild', shards, reason: 'requested' };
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
    this.#stop.abort(backendClosed(this.#options.dir));
    await this.#inTurn(() => {});
  }

  #schedule(periods: number): void {
    if (this.#stop.signal.aborted) return;
    this.#timer = Upkeep.#tickIn(new WeakRef(this), periods, periods * this.#options.limits.periodMs);
  }

  /** The timer keeps neither the process alive nor a backend that was dropped without being closed. */
  static #tickIn(upkeep: WeakRef<Upkeep>, periods: number, ms: number): NodeJS.Timeout {
    return setTimeout(() => {
      const alive = upkeep.deref();
      if (alive) alive.#tick(periods, ms);
    }, ms).unref();
  }

  #tick(periods: number, ms: number): void {
    // A round would wait for remote shards, and keep the process alive. The period in which they arrive is
    // skipped too, so that a job has as long to catch up on its input as after an eager restore.
    const wasRemote = this.#isRemote;
    this.#isRemote = this.#shards.isRemote;
    if (wasRemote) return this.#schedule(1);
    this.#scanBytesLeft = Math.min(MAX_SCAN_BYTES, this.#scanBytesLeft + SCAN_BYTES_PER_MS * ms);
    let chore: Chore | undefined;
    const next = (): Chore | undefined => {
      const hasMeasured = chore?.kind === 'measure';
      chore = this.#nextChore();
      if (hasMeasured && chore?.kind !== 'rebuild') this.#scanBytesLeft -= this.#chores.lastScanBytes;
      return chore?.kind === 'measure' && this.#scanBytesLeft <= 0 ? undefined : chore;
    };
    this.#round(this.#stop.signal, false, next).then(
      () => this.#schedule(1),
      () => this.#schedule(Math.min(MAX_PERIODS_AFTER_FAILURE, 2 * periods)), // It was published.
    );
  }

  #nextChore(): Chore | undefined {
    return nextChore(this.#ledger.facts(), this.#options.limits);
  }

  /** Does chores until there is none. Writes made meanwhile wait for the next round, so each round ends. */
  async #round(signal: AbortSignal, atOnce: boolean, next: () => Chore | undefined): Promise<void> {
    await untilAborted(this.#shards.arrived(), signal); // Every chore reads all of a shard's files.
    const round = async (): Promise<void> => {
      let chore: Chore | undefined;
      try {
        signal.throwIfAborted();
        await this.#ledger.beginPeriod(atOnce);
        while ((chore = next())) {
          await this.#chores.run(chore, signal);
          signal.throwIfAborted();
        }
      } catch (cause) {
        signal.throwIfAborted();
        const [task, where] = [chore?.kind ?? 'measure', this.#options.dir];
        const error = typed(cause, `${task} a shard in ${where}`);
        if (hasCode(error, 'CORRUPT')) this.#shards.site.cache.distrust();
        publish('keygroups:background-error', { task, where, error });
        throw error;
      }
    };
    return untilAborted(this.#inTurn(round), signal);
  }
}
