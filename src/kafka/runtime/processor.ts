// Runs the user's code for a partition: which call is next, what it may change, and what happens when it fails.
import { onAbort, untilAborted, withLinkedAbort } from '../../base/abort.js';
import { pause, Notifier, within } from '../../base/waiting.js';
import { hasCode, invalid, KeyGroupsError, messageOf } from '../../base/errors.js';
import type { Backend } from '../../index.js';
import type { Supervisor } from '../../rows/keyspace.js';
import type { KafkaMessage } from '../client/types.js';
import { Emitter } from './emit.js';
import { type Input, Inputs, type PartitionClock } from './inputs.js';
import type { EmittedRecord, PartitionContext } from './options.js';
import { type Outbox, OUTBOX_STATE } from './outbox.js';
import type { OpenPartition } from './own-partition.js';
import { type Ownership, taskOf, tolerate } from './ownership.js';
import type { Progress } from './source-record.js';

/** How much of an error's message a dead letter holds. */
const MAX_ERROR_LENGTH = 1000;

/**
 * Runs `onOpen`, messages and ticks, one at a time. State and offsets agree only between two such steps, so
 * checkpoints and queries go through `between`, and only a step may change the state. A step that fails or is
 * abandoned never ends, and so its half-made changes are never seen.
 */
export class Processor implements Supervisor {
  readonly ticker: Ticker;
  /** Messages that were handled to the end, and those of them that `onError` passed over. */
  readonly counts = { handled: 0, passedOver: 0 };
  /** The `performance.now()` at which the last of them ended, or the partition was opened. */
  progressAt = performance.now();
  readonly #owned: Ownership;
  readonly #backend: Backend;
  readonly #clock: PartitionClock;
  readonly #emitter: Emitter;
  readonly #signal: AbortSignal;
  readonly #onStateFailure: (error: unknown) => void;
  readonly #inputs: Inputs;
  readonly #context: PartitionContext;
  readonly #changed = new Notifier();
  readonly #waiting: (() => void)[] = [];
  /** The latest batch of each input that `prefetch` was given. */
  readonly #prefetched = new Map<Input, unknown>();
  #step: 'none' | 'onOpen' | 'handler' | 'onTick' | 'query' | 'abandoned';
  /** The latest that was taken. */
  #message: KafkaMessage | undefined;
  /** The `performance.now()` at which the user's running call began. */
  #calledAt = Infinity;
  /** Takes back the running handler's changes, when run from last to first. Only kept for `onError`. */
  #undo: (() => void)[] | undefined;

  /** `onStateFailure` hears of a failure of the store or the disk, whether or not the user's code catches it. */
  constructor(
    owned: Ownership,
    open: OpenPartition,
    output: Pick<Outbox, 'add'>,
    signal: AbortSignal,
    onStateFailure: (error: unknown) => void,
  ) {
    const { clock } = open;
    this.#owned = owned;
    this.#backend = open.backend;
    this.#clock = clock;
    this.#emitter = new Emitter(owned, (record) => output.add(record));
    this.#signal = signal;
    this.#inputs = new Inputs(owned, open.progress.positions, clock, signal);
    this.#step = owned.settings.onOpen ? 'onOpen' : 'none';
    this.ticker = new Ticker(this.#inputs);
    this.#onStateFailure = onStateFailure;
    const caughtUp = (): boolean =>
      this.#inputs.caughtUp && (this.#step !== 'onTick' || this.ticker.knowsEnds);
    this.#context = {
      partition: owned.partition,
      signal,
      emit: (record) => this.#emit(record),
      get caughtUp() {
        return caughtUp();
      },
      get streamTime() {
        return clock.streamTime;
      },
    };
  }

  get isBetween(): boolean {
    return this.#step === 'none';
  }

  get isOpening(): boolean {
    return this.#step === 'onOpen';
  }

  /** What the state reflects, if `isBetween`. */
  get progress(): Progress {
    return { positions: this.#inputs.positions, streamTime: this.#clock.streamTime };
  }

  get lag(): number {
    return this.#inputs.lag + (this.#step === 'handler' ? 1 : 0);
  }

  /** Calls back now, or when the running step has ended. The callback must not throw. */
  between(callback: () => void): void {
    if (this.#step === 'none') callback();
    else this.#waiting.push(callback);
  }

  /** Runs a query's function. Call it between steps. */
  read<T>(read: (backend: Backend) => T): T {
    this.#step = 'query';
    try {
      return read(this.#backend);
    } finally {
      if (this.#step === 'query') this.#step = 'none';
    }
  }

  /** Gives up on the running step, if there is one, and on all that the last checkpoint lacks. */
  abandon(): void {
    this.#step = 'abandoned';
  }

  /** Reads the inputs and keeps time for `run`, until the signal aborts. It never resolves. */
  feed(): Promise<never> {
    const { onTick, tickIntervalMs } = this.#owned.settings;
    const { notify } = this.#changed;
    const ticking = onTick ? [this.ticker.run(tickIntervalMs, notify, this.#signal)] : [];
    return Promise.race([this.#inputs.pump(notify), ...ticking]);
  }

  /** Once the signal aborts, it returns between two steps. It awaits `room` before each turn. */
  run(room: () => Promise<void>): Promise<void> {
    return withLinkedAbort([], ({ signal }) =>
      Promise.race([this.#runSteps(room), this.#watchCalls(signal)]),
    );
  }

  // What the backend asks of its supervisor.

  get sweepTime(): number | undefined {
    return this.#clock.sweepTime;
  }

  mayChange(state: string): boolean {
    return this.#isChanging || (state === OUTBOX_STATE && this.#step !== 'query');
  }

  undoOf(state: string): (() => void)[] | undefined {
    // The sender changes the outbox while a handler waits, and that must stay.
    return this.#undo && state !== OUTBOX_STATE ? this.#undo : undefined;
  }

  assertMayManage(): void {
    if (this.#isChanging || this.#step === 'query')
      throw invalid("The consumer checkpoints and closes a partition's backend itself; leave that to it");
  }

  onFailure(error: unknown): void {
    if (hasCode(error, 'CODEC')) return; // That is the user's own, and leaves the state sound.
    this.abandon();
    this.#onStateFailure(error);
  }

  get #isChanging(): boolean {
    return this.#step === 'handler' || this.#step === 'onTick' || this.#step === 'onOpen';
  }

  get #isStopped(): boolean {
    return this.#signal.aborted || this.#step === 'abandoned';
  }

  async #runSteps(room: () => Promise<void>): Promise<void> {
    const { turns } = this.#owned.member;
    const cancel = onAbort(this.#signal, this.#changed.notify);
    try {
      if (this.isOpening) await this.#call('onOpen');
      while (!this.#isStopped) {
        if (!this.#inputs.earliest() && !this.ticker.isDue()) {
          await this.#changed.next();
          continue;
        }
        await room();
        const endsAt = await turns.next();
        if (!this.#isStopped && this.ticker.isDue()) await this.#call('onTick');
        await this.#handleUntil(endsAt);
      }
    } finally {
      cancel();
    }
  }

  /** The path of every message. It handles at least one if there is one, so that slow ticks cannot starve it. */
  async #handleUntil(endsAt: number): Promise<void> {
    const { handler, prefetch, onError } = this.#owned.settings;
    const [inputs, backend, context] = [this.#inputs, this.#backend, this.#context];
    const [clock, emitter] = [this.#clock, this.#emitter];
    let now = performance.now();
    for (let input = inputs.earliest(); input && !this.#isStopped; input = inputs.earliest()) {
      if (prefetch && input.isUntouched && this.#prefetched.get(input) !== input.messages)
        return this.#prefetch(input);
      this.#step = 'handler';
      const message = (this.#message = input.take());
      clock.catchUp(inputs);
      clock.advance(message.timestamp);
      if (onError !== 'fail') this.#undo = [];
      this.#calledAt = now;
      try {
        const result = handler(message, backend, context);
        if (clock.sweepTime !== undefined) clock.sweepTime = clock.read();
        if (isThenable(result)) {
          await result;
          // Another partition's handler may have set the clock, before this one did or after.
          if (clock.sweepTime !== undefined) clock.sweepTime = Math.min(clock.sweepTime, clock.read());
        }
        now = this.#returned();
        if (emitter.needsLookUp) now = await this.#lookUpTopics();
        emitter.release();
      } catch (cause) {
        now = await this.#passOver(message, cause);
      }
      this.#undo = undefined;
      this.counts.handled++;
      this.progressAt = now;
      this.#endStep();
      if (now >= endsAt) return;
    }
  }

  async #call(name: 'onOpen' | 'onTick'): Promise<void> {
    this.#step = name;
    if (name === 'onTick' && this.ticker.knowsEnds) this.#clock.catchUp(this.#inputs);
    this.#calledAt = performance.now();
    try {
      await this.#owned.settings[name]!(this.#backend, this.#context);
      this.#returned();
      await this.#lookUpTopics();
      this.#emitter.release();
    } catch (cause) {
      throw this.#failure(cause);
    }
    if (name === 'onTick') this.ticker.done();
    this.#endStep();
  }

  /** It changes nothing, so it is no step, and checkpoints and queries go on meanwhile. */
  async #prefetch(input: Input): Promise<void> {
    this.#prefetched.set(input, input.messages);
    this.#calledAt = performance.now();
    try {
      await this.#owned.settings.prefetch!(input.messages, this.#backend);
      this.#returned();
    } catch (cause) {
      throw this.#failure(cause);
    }
  }

  #endStep(): void {
    if (this.#step === 'abandoned') return;
    this.#step = 'none';
    while (this.#waiting.length > 0 && this.isBetween) this.#waiting.shift()!();
  }

  #emit(record: EmittedRecord): void {
    // A later call belongs to no message, so no replay would repeat it after a crash.
    if (!this.#isChanging)
      throw invalid('emit works only while handler, onTick or onOpen runs; await whatever calls it');
    // Retention would delete a record of 1970 at once.
    const time = this.#step === 'handler' ? this.#message!.timestamp : this.#clock.streamTime || Date.now();
    this.#emitter.emit(record, time, this.#undo !== undefined);
  }

  /** A topic that is missing or out of reach is no fault of one message, so `onError` does not apply. */
  async #lookUpTopics(): Promise<number> {
    await this.#emitter.lookUp(this.#signal).catch((cause: unknown) => {
      throw this.#failure(cause, 'fix it');
    });
    return performance.now();
  }

  /** Ends the timing of the user's call, and returns the time. */
  #returned(): number {
    const now = performance.now();
    this.#assertInTime(now);
    this.#calledAt = Infinity;
    return now;
  }

  /** One timer for all calls, since one for each would cost more than a quick handler does. */
  async #watchCalls(signal: AbortSignal): Promise<void> {
    const { handlerTimeoutMs } = this.#owned.settings;
    while (!signal.aborted && this.#step !== 'abandoned') {
      const now = performance.now();
      this.#assertInTime(now);
      await pause(Math.min(this.#calledAt - now, 0) + handlerTimeoutMs, signal);
    }
  }

  #assertInTime(now: number): void {
    const { handlerTimeoutMs } = this.#owned.settings;
    if (now - this.#calledAt <= handlerTimeoutMs) return;
    const cause = new Error(`It did not finish within handlerTimeoutMs, ${handlerTimeoutMs} ms`);
    throw this.#failure(
      cause,
      'onError passes over only what it throws, so give it a deadline or raise the limit,',
    );
  }

  /** Applies `onError` to a message whose handler threw, and returns the time. */
  async #passOver(message: KafkaMessage, cause: unknown): Promise<number> {
    const { onError } = this.#owned.settings;
    const undo = this.#undo;
    // A handler that was told to stop may have failed for that reason, so the next owner tries the message again.
    if (!undo || this.#isStopped) throw this.#failure(cause);
    this.#calledAt = Infinity;
    this.#undo = undefined;
    this.#emitter.discard();
    try {
      for (const step of undo.reverse()) step();
      if (typeof onError === 'object')
        this.#emitter.emit(deadLetter(onError.deadLetterTopic, message, cause), Date.now());
      if (this.#emitter.needsLookUp) await this.#lookUpTopics();
      this.#emitter.release();
    } catch (refusal) {
      if (this.#isStopped) throw this.#failure(refusal);
      throw this.#failure(cause, `onError could not pass it over (${messageOf(refusal)}), so fix either`);
    }
    this.counts.passedOver++;
    const { topic, partition, offset } = message;
    const text = `The handler failed at offset ${offset} of ${topic}-${partition}: ${messageOf(cause)}; onError passed it over`;
    // Its stack would show only this file, and taking one costs as much as several messages do.
    const { stackTraceLimit } = Error;
    Reflect.set(Error, 'stackTraceLimit', 0);
    const error = new KeyGroupsError('HANDLER', text, { cause, topic, partition, offset });
    Reflect.set(Error, 'stackTraceLimit', stackTraceLimit);
    tolerate(taskOf(this.#owned, 'handle a message of'), error);
    return performance.now();
  }

  /** Abandons the running step, and says why the partition stops. */
  #failure(cause: unknown, remedy?: string): unknown {
    const [step, signal] = [this.#step, this.#signal];
    if (step === 'abandoned') return cause; // The reason was given then.
    if (step !== 'none') this.abandon();
    this.#calledAt = Infinity;
    // A handler that heeds `context.signal` has not failed.
    const heeded = cause === signal.reason || hasCode(cause, 'ABORT_ERR') || (this.#undo && !remedy);
    if (signal.aborted && heeded) return signal.reason;
    const { partition, name } = this.#owned;
    const { topic, offset } = (step === 'handler' && this.#message) || {};
    const what = topic
      ? `The handler failed at offset ${offset} of ${topic}-${partition}`
      : `${step === 'none' ? 'prefetch' : step} failed in ${name}`;
    remedy ??= topic ? 'fix it, or set onError to pass over such messages,' : 'fix it';
    const message = `${what}: ${messageOf(cause)}; ${remedy} and start the consumer again, which resumes from the last checkpoint`;
    return new KeyGroupsError('HANDLER', message, { cause, topic, partition, offset });
  }
}

function deadLetter(topic: string, message: KafkaMessage, error: unknown): EmittedRecord {
  const headers = {
    ...message.headers,
    'keygroups.topic': message.topic,
    'keygroups.partition': String(message.partition),
    'keygroups.offset': String(message.offset),
    'keygroups.timestamp': String(message.timestamp),
    'keygroups.error': (typeof error === 'string' ? error : messageOf(error)).slice(0, MAX_ERROR_LENGTH),
  };
  return { topic, key: message.key, value: message.value, headers };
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
  readonly #taken = new Notifier();
  readonly #alarm = new Notifier();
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
    this.#alarm.notify();
  }

  done(): void {
    this.ticks++;
    this.#due = 'no';
    this.#taken.notify();
  }

  /** Runs until `signal` aborts. It never resolves. */
  async run(intervalMs: number, onDue: () => void, signal: AbortSignal): Promise<never> {
    for (let startedAt = performance.now(); ;) {
      const timer = setTimeout(this.#alarm.notify, Math.max(0, startedAt + intervalMs - performance.now()));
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
