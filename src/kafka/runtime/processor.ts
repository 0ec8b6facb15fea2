import { onAbort, untilAborted } from '../../base/abort.js';
import { hasCode, invalid, KeyGroupsError, messageOf } from '../../base/errors.js';
import type { Backend } from '../../index.js';
import { Bell, within } from '../waiting.js';
import { type Input, Inputs } from './inputs.js';
import type { OpenPartition } from './own-partition.js';
import { Emitter } from './emit.js';
import type { Outbox } from './outbox.js';
import type { Ownership } from './ownership.js';
import type { Progress } from './source-record.js';
import type { EmittedRecord, PartitionContext } from './options.js';

/**
 * Runs the user's code for one open partition: messages and ticks, one at a time. State and offsets agree only
 * between two of them, so checkpoints and queries go through `between`. A handler that throws or is abandoned
 * never ends its step, and so its half-made changes are never seen.
 */
export class Processor {
  readonly ticker: Ticker;
  readonly #owned: Ownership;
  readonly #backend: Backend;
  readonly #emitter: Emitter;
  readonly #signal: AbortSignal;
  readonly #inputs: Inputs;
  readonly #context: PartitionContext;
  readonly #changed = new Bell();
  readonly #waiting: (() => void)[] = [];
  #step: 'none' | 'message' | 'tick' | 'abandoned' = 'none';
  #streamTime: number;
  /** The timestamp of what the running call emits. */
  #emitTime = 0;
  /** The latest batch of each input that `prefetch` was given. */
  readonly #prefetched = new Map<Input, unknown>();

  constructor(owned: Ownership, { backend, progress }: OpenPartition, outbox: Outbox, signal: AbortSignal) {
    this.#owned = owned;
    this.#backend = backend;
    this.#emitter = new Emitter(owned, (record) => outbox.add(record));
    this.#signal = signal;
    this.#inputs = new Inputs(owned, progress.positions, signal);
    this.ticker = new Ticker(this.#inputs);
    this.#streamTime = progress.streamTime;
    const caughtUp = (): boolean => this.#inputs.caughtUp && (this.#step !== 'tick' || this.ticker.knowsEnds);
    const streamTime = (): number => this.#streamTime;
    this.#context = {
      partition: owned.partition,
      signal,
      emit: (record) => this.#emit(record),
      get caughtUp() {
        return caughtUp();
      },
      get streamTime() {
        return streamTime();
      },
    };
  }

  get isBetween(): boolean {
    return this.#step === 'none';
  }

  /** What the state reflects, if `isBetween`. */
  get progress(): Progress {
    return { positions: this.#inputs.positions, streamTime: this.#streamTime };
  }

  /** Calls back now, or when the running handler has finished. The callback must not throw. */
  between(callback: () => void): void {
    if (this.#step === 'none') callback();
    else this.#waiting.push(callback);
  }

  /** Gives up on the running handler, if there is one. */
  abandon(): void {
    if (this.#step !== 'none') this.#step = 'abandoned';
  }

  /** Reads the inputs and keeps time for `run`, until the signal aborts. It never resolves. */
  feed(): Promise<never> {
    const { onTick, tickIntervalMs } = this.#owned.settings;
    const { ring } = this.#changed;
    const ticking = onTick ? [this.ticker.run(tickIntervalMs, ring, this.#signal)] : [];
    return Promise.race([this.#inputs.pump(ring), ...ticking]);
  }

  /** Once the signal aborts, it returns between two messages. It awaits `room` before each turn. */
  async run(room: () => Promise<void>): Promise<void> {
    const { turns } = this.#owned.member;
    const cancel = onAbort(this.#signal, this.#changed.ring);
    try {
      while (!this.#signal.aborted) {
        if (!this.#inputs.earliest() && !this.ticker.isDue()) {
          await this.#changed.next();
          continue;
        }
        await room();
        const endsAt = await turns.next();
        if (!this.#signal.aborted && this.ticker.isDue()) await this.#tick();
        await this.#handleUntil(endsAt);
      }
    } finally {
      cancel();
    }
  }

  /** The path of every message. It handles at least one if there is one, so that slow ticks cannot starve it. */
  async #handleUntil(endsAt: number): Promise<void> {
    const { handler, prefetch } = this.#owned.settings;
    const [inputs, backend, context, signal] = [this.#inputs, this.#backend, this.#context, this.#signal];
    for (let input = inputs.earliest(); input && !signal.aborted; input = inputs.earliest()) {
      if (prefetch && input.isUntouched && this.#prefetched.get(input) !== input.messages)
        return this.#prefetch(input);
      this.#step = 'message';
      const message = input.take();
      if (message.timestamp > this.#streamTime) this.#streamTime = message.timestamp;
      this.#emitTime = message.timestamp;
      try {
        const result = handler(message, backend, context);
        if (isThenable(result)) await result;
        if (this.#emitter.isWaiting) await this.#emitter.settle(signal);
      } catch (cause) {
        const { offset, topic, partition } = message;
        throw this.#failure(`The handler failed at offset ${offset} of ${topic}-${partition}`, cause);
      }
      this.#endStep();
      if (performance.now() >= endsAt) return;
    }
  }

  async #tick(): Promise<void> {
    this.#step = 'tick';
    this.#emitTime = this.#streamTime || Date.now(); // Retention would delete a record of 1970 at once.
    try {
      await this.#owned.settings.onTick!(this.#backend, this.#context);
      await this.#emitter.settle(this.#signal);
    } catch (cause) {
      throw this.#failure(`onTick failed in ${this.#owned.name}`, cause);
    }
    this.ticker.done();
    this.#endStep();
  }

  async #prefetch(input: Input): Promise<void> {
    this.#prefetched.set(input, input.messages);
    try {
      await this.#owned.settings.prefetch!(input.messages, this.#backend);
    } catch (cause) {
      throw this.#failure(`prefetch failed in ${input.topic}-${this.#owned.partition}`, cause);
    }
  }

  #endStep(): void {
    if (this.#step === 'abandoned') return;
    this.#step = 'none';
    if (this.#waiting.length > 0) for (const callback of this.#waiting.splice(0)) callback();
  }

  #emit(record: EmittedRecord): void {
    // A later call belongs to no message, so no replay would repeat it after a crash.
    if (this.#step !== 'message' && this.#step !== 'tick')
      throw invalid('emit works only while handler or onTick runs; await whatever calls it');
    this.#emitter.emit(record, this.#emitTime);
  }

  #failure(what: string, cause: unknown): unknown {
    this.abandon();
    const signal = this.#signal;
    // A handler that heeds `context.signal` has not failed.
    if (signal.aborted && (cause === signal.reason || hasCode(cause, 'ABORT_ERR'))) return signal.reason;
    const message = `${what}: ${messageOf(cause)}; fix it and start the consumer again, which resumes from the last checkpoint`;
    return new KeyGroupsError('HANDLER', message, { cause });
  }
}

export function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as Partial<PromiseLike<unknown>> | null | undefined)?.then === 'function';
}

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

const TURN_MS = 5;

/**
 * Shares the thread among partitions: one of them runs its handler for a short while in each pass of the
 * event loop. However many have a backlog, heartbeats, uploads and restores get a step in between.
 */
export class Turns {
  readonly #waiting: ((endsAt: number) => void)[] = [];

  /** Resolves to the `performance.now()` at which the caller should ask again. */
  next(): Promise<number> {
    return new Promise((resolve) => {
      if (this.#waiting.push(resolve) === 1) setImmediate(this.#grant);
    });
  }

  readonly #grant = (): void => {
    this.#waiting.shift()!(performance.now() + TURN_MS);
    if (this.#waiting.length > 0) setImmediate(this.#grant);
  };
}
