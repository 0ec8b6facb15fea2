import { setImmediate } from 'node:timers/promises';
import { publish } from '../base/diagnostics.js';
import { type ExpirySweep, STEP_ROWS } from './expiry.js';

/** The most that one turn of the event loop reads, over all states together. */
const TURN_ROWS = 2 * STEP_ROWS;
/** A state's first step is this short, so that one with nothing to delete does not keep the others waiting. */
const SAMPLE_ROWS = 64;
/** What it costs, in rows, to find that a state has nothing due. */
const IDLE_STATE_ROWS = 1 / 16;
/** A step in which this share of the rows had expired is worth following at once with another. */
const FRUITFUL_SHARE = 0.25;

/** Pauses between turns: while it deletes much, while it reads and deletes nothing, and while nothing is due. */
const FRUITFUL_MS = 1;
const FRUITLESS_MS = 40;
const IDLE_MS = 1000;

/** Sweeps a backend's states in turn on a timer, so that rows also expire in states that nobody writes. */
export class BackgroundSweep {
  readonly #dir: string;
  readonly #now: () => number;
  /** In the order in which they are to be visited. */
  readonly #sweeps = new Set<ExpirySweep>();
  /** How many visits in a row have found nothing due. */
  #idleVisits = 0;
  #timer: NodeJS.Timeout | undefined;

  constructor(dir: string, now: () => number) {
    this.#dir = dir;
    this.#now = now;
  }

  add(sweep: ExpirySweep): void {
    this.#sweeps.add(sweep);
    this.#idleVisits = 0;
    this.#timer ??= this.#turnIn(FRUITLESS_MS);
  }

  delete(sweep: ExpirySweep): void {
    this.#sweeps.delete(sweep);
  }

  /** Deletes all that has expired by now, without pausing, but lets the event loop turn between steps. */
  async finish(signal: AbortSignal | undefined): Promise<void> {
    if (this.#sweeps.size === 0) return;
    const now = this.#now();
    for (const sweep of Array.from(this.#sweeps)) {
      // A state that is dropped meanwhile leaves the set.
      while (this.#sweeps.has(sweep) && !sweep.step(now, TURN_ROWS).idle) {
        await setImmediate();
        signal?.throwIfAborted();
      }
    }
  }

  close(): void {
    clearTimeout(this.#timer);
  }

  #turnIn(delayMs: number): NodeJS.Timeout {
    return setTimeout(() => {
      let pauseMs = IDLE_MS;
      try {
        pauseMs = this.#turn(this.#now());
      } catch (error) {
        queueMicrotask(() =>
          publish('keygroups:background-error', { task: 'expire', where: this.#dir, error }),
        );
      }
      this.#timer = this.#turnIn(pauseMs);
    }, delayMs).unref();
  }

  /** Returns how long to pause afterwards. */
  #turn(now: number): number {
    let cost = 0;
    let expired = 0;
    // A Set's iterator also reaches what is added on the way, so this goes round and round.
    for (const sweep of this.#sweeps) {
      if (this.#idleVisits >= this.#sweeps.size) break;
      let idle = true;
      for (let budget = SAMPLE_ROWS; ; budget = Math.min(STEP_ROWS, TURN_ROWS - cost)) {
        // A state that is still worth sweeping stays at the front for the next turn.
        if (cost >= TURN_ROWS) return pauseAfter(expired / cost);
        const step = sweep.step(now, budget);
        idle &&= step.idle;
        cost += step.cost;
        expired += step.expired;
        if (step.expired <= FRUITFUL_SHARE * step.cost) break;
      }
      this.#idleVisits = idle ? this.#idleVisits + 1 : 0;
      cost += IDLE_STATE_ROWS;
      this.#sweeps.delete(sweep);
      this.#sweeps.add(sweep);
    }
    this.#idleVisits = 0;
    return IDLE_MS;
  }
}

/** The more of its reading leads to deletes, the more of the event loop the sweep may take. */
function pauseAfter(expiredShare: number): number {
  return Math.max(FRUITFUL_MS, FRUITLESS_MS * (1 - expiredShare / FRUITFUL_SHARE));
}
