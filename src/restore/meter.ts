import type { Checkpoint } from '../checkpoint/types.js';
import { KeyGroupsError, messageOf } from '../base/errors.js';
import type { Progress, RestorePlan, RestoreReport } from './types.js';

type Phase = 'plan' | 'fetch' | 'open' | 'clip' | 'merge';

type FetchedBytes = Pick<RestoreReport, 'bytesDownloaded' | 'bytesReused'>;
export type Laziness = Pick<RestoreReport, 'lazy' | 'eagerBecause'>;

/** Counts and times a restore, and tells the caller how far it has come. */
export class Meter {
  keysMerged = 0;
  keysClipped = 0;
  readonly ms = { plan: 0, fetch: 0, open: 0, clip: 0, merge: 0, total: 0 };
  readonly #fetches: FetchedBytes[] = [];
  readonly #running = new Map<Phase, { count: number; since: number }>();
  readonly #onProgress: ((progress: Progress) => void) | undefined;

  constructor(onProgress: ((progress: Progress) => void) | undefined) {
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
      try {
        this.#onProgress?.({ phase, done, total });
      } catch (cause) {
        throw new KeyGroupsError('INVALID', `onProgress threw: ${messageOf(cause)}; fix the callback`, {
          cause,
        });
      }
    };
  }
}
