import { notifyUser } from '../base/user-code.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import type { Checkpoint } from '../format/types.js';

export interface PlanOptions {
  /** Default `'default'`. */
  operator?: string | undefined;
  /**
   * `auto` (default) opens whatever is too big to merge quickly, and clips in the background. `merge`
   * ends with one shard per cell of the grid, clipped. `copy` fills new shards key by key.
   */
  strategy?: 'auto' | 'merge' | 'copy' | undefined;
  /** How strays are removed: by `point` deletes (default) or by `range` tombstones. */
  clip?: 'point' | 'range' | undefined;
  /** The score, from 0 to 1, that a source needs to be opened directly. Default 0, or 0.5 under `merge`. */
  overlapThreshold?: number | undefined;
  /** Cells in the job-wide shard grid, up to 256. Default: the checkpoint's, else 16. */
  shards?: number | undefined;
  /** Resolve before the files are here, and fetch what is read. Small pieces are then opened too. Default false. */
  lazy?: boolean | undefined;
}

/** What a restore will do, as plain data. */
export interface RestorePlan {
  readonly operator: string;
  /** The key groups to restore, sorted and joined, and their span. */
  readonly ranges: readonly KeyGroupRange[];
  readonly range: KeyGroupRange;
  readonly strategy: 'auto' | 'merge' | 'copy';
  readonly clip: 'point' | 'range';
  /** To download into an empty directory. */
  readonly bytes: number;
  /** The new backend's shards, in order. */
  readonly shards: readonly ShardPlan[];
}

export interface ShardPlan {
  readonly range: KeyGroupRange;
  /** Opened directly. Without one, the shard starts empty. */
  readonly open: PlannedSource | undefined;
  /** Key groups outside `range` for which the opened files may hold strays. */
  readonly clip: readonly KeyGroupRange[];
  /** Copied in key by key. */
  readonly merge: readonly PlannedSource[];
}

/** A shard of the checkpoint that a new shard takes key groups from. */
export interface PlannedSource {
  /** Its handle's index in the checkpoint, and its own in the handle. */
  readonly handle: number;
  readonly shard: number;
  /** What it owned. */
  readonly range: KeyGroupRange;
  /** What is taken. */
  readonly overlap: KeyGroupRange;
  /** Key groups taken over key groups owned. */
  readonly score: number;
  /** Of its files that reach into `overlap`. */
  readonly bytes: number;
}

/** How far one phase has come. Phases overlap, and later releases may add others. */
export interface Progress {
  /**
   * `fetch` counts bytes downloaded or found locally, `merge` counts key groups, `open` counts shards, and
   * `replay` and `trim` count changelog offsets.
   */
  readonly phase: 'fetch' | 'open' | 'merge' | 'replay' | 'trim';
  readonly done: number;
  readonly total: number;
}

export interface ChangelogReport {
  /** The checkpoint whose files were opened. Undefined if all state came from the log, or there is none. */
  readonly snapshotId: number | undefined;
  /** False after `bestEffort` or `adoptChangelog` took effect: the state may not match the offsets. */
  readonly exact: boolean;
  readonly recordsReplayed: number;
  /** Appended to supersede records that were never committed. */
  readonly recordsTrimmed: number;
  readonly ms: { readonly replay: number; readonly trim: number };
}

export interface RestoreReport {
  /** Undefined if the backend started empty. */
  readonly checkpoint: Checkpoint | undefined;
  readonly plan: RestorePlan;
  /** Whether `openBackend` resolved without waiting for the files. */
  readonly lazy: boolean;
  /** Only if `lazy` was asked for and could not be had: why not. */
  readonly eagerBecause?: string | undefined;
  /** After a lazy restore, this and `bytesReused` rise until `ready()` resolves. */
  readonly bytesDownloaded: number;
  /** Found in the local directory. */
  readonly bytesReused: number;
  readonly keysMerged: number;
  /** By point deletes. Under `auto` it rises until `idle()` resolves. */
  readonly keysClipped: number;
  /** Only if a changelog was given. */
  readonly changelog?: ChangelogReport | undefined;
  /** Milliseconds for which each phase had work running. Phases overlap, so they do not add up to `total`. */
  readonly ms: {
    readonly plan: number;
    readonly fetch: number;
    readonly open: number;
    readonly clip: number;
    readonly merge: number;
    readonly total: number;
  };
}

type Phase = 'plan' | 'fetch' | 'open' | 'clip' | 'merge';

type FetchedBytes = Pick<RestoreReport, 'bytesDownloaded' | 'bytesReused'>;
export type Laziness = Pick<RestoreReport, 'lazy' | 'eagerBecause'>;

/** Counts and times a restore, and tells the caller how far it has come. */
export class Meter {
  readonly startedAt = performance.now();
  keysMerged = 0;
  keysClipped = 0;
  readonly ms = { plan: 0, fetch: 0, open: 0, clip: 0, merge: 0, total: 0 };
  readonly #fetches: FetchedBytes[] = [];
  readonly #running = new Map<Phase, { count: number; since: number }>();
  readonly #onProgress: ((progress: Progress) => void) | undefined;
  readonly #dir: string;

  constructor(onProgress: ((progress: Progress) => void) | undefined, dir = '') {
    this.#dir = dir;
    this.#onProgress = onProgress;
  }

  get bytesDownloaded(): number {
    return this.#fetches.reduce((sum, fetch) => sum + fetch.bytesDownloaded, 0);
  }

  get bytesReused(): number {
    return this.#fetches.reduce((sum, fetch) => sum + fetch.bytesReused, 0);
  }

  /** Counts its bytes, now and later. */
  include(fetch: FetchedBytes): void {
    this.#fetches.push(fetch);
  }

  /** Call when the backend opens. Arrival and background clipping count on. */
  report(checkpoint: Checkpoint | undefined, plan: RestorePlan, laziness: Laziness): RestoreReport {
    const meter = (): this => this;
    return {
      checkpoint: structuredClone(checkpoint),
      plan: structuredClone(plan),
      ...laziness,
      get bytesDownloaded() {
        return meter().bytesDownloaded;
      },
      get bytesReused() {
        return meter().bytesReused;
      },
      keysMerged: this.keysMerged,
      get keysClipped() {
        return meter().keysClipped;
      },
      ms: this.ms,
    };
  }

  /** Time that several tasks of one phase share is counted once. */
  async time<T>(phase: Phase, task: () => Promise<T>): Promise<T> {
    const running = this.#running.get(phase) ?? { count: 0, since: performance.now() };
    this.#running.set(phase, running);
    running.count++;
    try {
      return await task();
    } finally {
      if (--running.count === 0) {
        this.ms[phase] += performance.now() - running.since;
        this.#running.delete(phase);
      }
    }
  }

  /** Returns the function that adds to what is done of a phase. */
  progress(phase: Progress['phase'], total: number): (amount: number) => void {
    let done = 0;
    return (amount) => {
      done += amount;
      notifyUser('onProgress', this.#dir, () => this.#onProgress?.({ phase, done, total }));
    };
  }
}
