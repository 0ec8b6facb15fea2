import { untilAborted } from '../../base/abort.js';
import type { Inputs } from './inputs.js';
import { Bell, within } from '../waiting.js';

/** How long a tick waits for the brokers, and then for the last few messages. */
const ANSWER_WAIT_MS = 1000;
const CATCH_UP_WAIT_MS = 100;
/** An older answer says nothing, for example after the process was paused. */
const MAX_ANSWER_AGE_MS = 2000;

/**
 * Says when a partition's next tick is due. It first asks where the inputs end, because an idle partition and
 * one whose broker is silent look the same, and timers must not fire ahead of a backlog.
 */
export class Ticker {
  /** How many have run. */
  ticks = 0;
  readonly #inputs: Inputs;
  readonly #taken = new Bell();
  readonly #alarm = new Bell();
  #due: 'no' | 'once caught up' | 'now' = 'no';
  #askedAt = -Infinity;

  constructor(inputs: Inputs) {
    this.#inputs = inputs;
  }

  /** Whether the inputs' ends are recent enough to be believed. */
  get knowsEnds(): boolean {
    return performance.now() - this.#askedAt < MAX_ANSWER_AGE_MS;
  }

  /** Whether to tick now. Call `done` after that tick. */
  isDue(): boolean {
    return this.#due === 'now' || (this.#due === 'once caught up' && this.#inputs.caughtUp);
  }

  /** Ends the wait for the next tick. */
  hurry(): void {
    this.#alarm.ring();
  }

  done(): void {
    this.ticks++;
    this.#due = 'no';
    this.#taken.ring();
  }

  /** Runs until `signal` aborts. It never resolves. */
  async run(intervalMs: number, onDue: () => void, signal: AbortSignal): Promise<never> {
    for (let startedAt = performance.now(); ;) {
      const timer = setTimeout(this.#alarm.ring, Math.max(0, startedAt + intervalMs - performance.now()));
      await untilAborted(this.#alarm.next(), signal).finally(() => clearTimeout(timer));
      startedAt = performance.now();
      // The reads report a broker's failures, and the group a topic's growth.
      const answered = await within(ANSWER_WAIT_MS, this.#inputs.survey()).catch(() => false);
      this.#askedAt = answered ? startedAt : -Infinity;
      const taken = untilAborted(this.#taken.next(), signal);
      this.#due = 'once caught up';
      onDue();
      // Under steady traffic there is nearly always a message in flight, and no tick would ever be caught up.
      if (await within(Math.min(intervalMs, CATCH_UP_WAIT_MS), taken)) continue;
      this.#due = 'now';
      onDue();
      await taken;
    }
  }
}
