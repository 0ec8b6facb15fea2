import type { Checkpoint } from '../checkpoint/types.js';
import { KeyGroupsError, messageOf } from '../base/errors.js';
import type { Progress, RestorePlan, RestoreReport } from './types.js';

type Phase = 'plan' | 'fetch' | 'open' | 'clip' | 'merge';

/** Counts and times a restore, and tells the caller how far it has come. */
export class Meter {
  bytesDownloaded = 0;
  bytesReused = 0;
  keysMerged = 0;
  keysClipped = 0;
  readonly ms = { plan: 0, fetch: 0, open: 0, clip: 0, merge: 0, total: 0 };
  readonly #running = new Map<Phase, { count: number; since: number }>();
  readonly #onProgress: ((progress: Progress) => void) | undefined;

  constructor(onProgress: ((progress: Progress) => void) | undefined) {
    this.#onProgress = onProgress;
  }

  /** Call when the restore is over. Only background clipping counts on. */
  report(checkpoint: Checkpoint | undefined, plan: RestorePlan): RestoreReport {
    const { bytesDownloaded, bytesReused, keysMerged, ms } = this;
    const keysClipped = (): number => this.keysClipped;
    return {
      checkpoint: structuredClone(checkpoint),
      plan: structuredClone(plan),
      bytesDownloaded,
      bytesReused,
      keysMerged,
      get keysClipped() {
        return keysClipped();
      },
      ms,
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
