// Reads a partition of each input topic, merges them by timestamp, and keeps the time that they have reached.
import { untilAborted } from '../../base/abort.js';
import { pause, Notifier } from '../../base/waiting.js';
import { KeyGroupsError } from '../../base/errors.js';
import { ignoreRejection } from '../../base/user-code.js';
import type { KafkaBatch, KafkaBounds, KafkaMessage } from '../client/types.js';
import { retrying } from '../outage.js';
import { type Ownership, announce, taskOf } from './ownership.js';
import { checkMovedBy } from '../partitioners.js';
import { isRecreated, NO_EPOCH, partitionCountChanged, type Position } from './source-record.js';

/** How often a partition that has messages waiting asks where its inputs end, to know its lag. */
const LAG_INTERVAL_MS = 1000;
/** A producer's clock may be this far ahead of ours without its timestamps counting as ahead. */
const CLOCK_SKEW_MS = 1000;

/** A partition's inputs, one for each topic, merged by timestamp. */
export class Inputs {
  readonly #owned: Ownership;
  readonly #all: readonly Input[];
  readonly #clock: PartitionClock;
  readonly #signal: AbortSignal;

  constructor(owned: Ownership, from: readonly Position[], clock: PartitionClock, signal: AbortSignal) {
    this.#owned = owned;
    this.#all = from.map((position) => new Input(owned, position, signal));
    this.#clock = clock;
    this.#signal = signal;
  }

  get positions(): Position[] {
    return this.#all.map((input) => input.position);
  }

  get caughtUp(): boolean {
    return this.#all.every((input) => input.isAtEnd);
  }

  /** How many offsets are yet to be taken. */
  get lag(): number {
    return this.#all.reduce((sum, input) => sum + input.lag, 0);
  }

  /**
   * The input whose next message is the oldest. There is none while an input has a backlog but no message at
   * hand, since that message may be older still. So it is behind an open transaction.
   */
  earliest(): Input | undefined {
    const all = this.#all;
    if (all.length === 1) return all[0]!.next && all[0];
    let earliest: Input | undefined;
    let lowest = Infinity;
    for (const input of all) {
      const { next } = input;
      if (!next && !input.isAtEnd) return undefined;
      if (!next) continue;
      // A message that is ahead of the clock goes first, or all that follow it would wait for the other inputs to end.
      const rank = next.timestamp - (this.#clock.isAhead(next.timestamp) ? Number.MAX_SAFE_INTEGER : 0);
      if (rank >= lowest) continue;
      earliest = input;
      lowest = rank;
    }
    return earliest;
  }

  /** Reads until the signal aborts or a read fails for good. It never resolves. */
  pump(onChange: () => void): Promise<never> {
    const pumps = this.#all.map((input) => input.pump(() => this.survey(input), onChange));
    return Promise.race([...pumps, this.#followEnds()]);
  }

  /**
   * New messages and ticks wait for two answers that are newer than they are. A backlog needs them only once.
   *
   * 1. No topic has grown. Producers move keys as soon as one has. A moved key must not be handled by a
   *    partition that lacks its state, and its timers must not fire while its messages wait in a new partition.
   * 2. Where the other inputs end. One that looks idle may only be slow to answer, with older messages waiting.
   */
  async survey(except?: Input): Promise<void> {
    const others = this.#all.filter((input) => input !== except);
    await Promise.all([
      ...this.#all.map(({ topic }) => this.#assertNotGrown(topic)),
      ...others.map((input) => input.refreshEnd()),
    ]);
  }

  async #assertNotGrown(topic: string): Promise<void> {
    const { settings, member, partitionCount } = this.#owned;
    if (settings.onPartitionCountChange === 'continue') return;
    const count = await member.connection.partitionCount({ topic });
    if (count > partitionCount) throw partitionCountChanged(topic, partitionCount, count);
  }

  /** Reads say where the log ends, but they stop while a handler is slow or hangs. */
  async #followEnds(): Promise<never> {
    for (;;) {
      await pause(LAG_INTERVAL_MS, this.#signal);
      this.#signal.throwIfAborted();
      const waiting = this.#all.filter((input) => input.next);
      await Promise.allSettled(waiting.map((input) => input.refreshEnd())); // The reads report a broker's failures.
    }
  }
}

/** One topic's part of a partition. It offers one batch, message by message, and reads the next meanwhile. */
export class Input {
  readonly topic: string;
  /** The batch on offer. */
  messages: readonly KafkaMessage[] = [];
  readonly #owned: Ownership;
  readonly #signal: AbortSignal;
  readonly #emptied = new Notifier();
  #taken = 0;
  /** The positions before and after the batch on offer. */
  #before: Position;
  #after: Position;
  /**
   * The high watermark, at the least. Reads stop short of it while a transaction is open, and the messages behind
   * that are a backlog like any other. Undefined until a broker has said.
   */
  #end: bigint | undefined;
  #endRefreshes = 0;
  #hasCheckedTopicId = false;

  constructor(owned: Ownership, from: Position, signal: AbortSignal) {
    this.topic = from.topic;
    this.#owned = owned;
    this.#signal = signal;
    this.#before = this.#after = from;
    owned.member.partitioners.recall(from);
  }

  get next(): KafkaMessage | undefined {
    return this.#taken < this.messages.length ? this.messages[this.#taken] : undefined;
  }

  /** Whether no message of the batch on offer has been taken. */
  get isUntouched(): boolean {
    return this.#taken === 0;
  }

  get isAtEnd(): boolean {
    return this.#taken === this.messages.length && this.#end !== undefined && this.#after.offset >= this.#end;
  }

  get lag(): number {
    return Math.max(0, Number((this.#end ?? 0n) - (this.next ?? this.#after).offset));
  }

  /** After the messages that were taken. */
  get position(): Position {
    if (this.#taken === this.messages.length) return this.#after;
    if (this.#taken === 0) return this.#before;
    return { ...this.#after, offset: this.messages[this.#taken - 1]!.offset + 1n };
  }

  take(): KafkaMessage {
    const message = this.messages[this.#taken++]!;
    if (this.#taken === this.messages.length) this.#emptied.notify();
    return message;
  }

  /** Asks the broker now where the log ends. */
  async refreshEnd(): Promise<void> {
    const { highWatermark: end } = await this.#bounds();
    this.#endRefreshes++;
    if (this.#end === undefined || end > this.#end) this.#end = end;
  }

  /** `survey` is awaited before messages are offered that lie beyond the end that was known at its last call. */
  async pump(survey: () => Promise<void>, onChange: () => void): Promise<never> {
    const { member, partitionCount } = this.#owned;
    const task = taskOf(this.#owned, 'read', `${this.topic}-${this.#owned.partition}`);
    let clearedUpTo = 0n;
    for (;;) {
      const from = this.#after;
      const reading = retrying(task, this.#signal, async () => {
        const batch = await this.#read(from);
        if (batch.nextOffset < from.offset || batch.topicId !== from.topicId) clearedUpTo = 0n;
        if (batch.messages.length > 0 && batch.nextOffset > clearedUpTo) {
          await untilAborted(survey(), this.#signal);
          clearedUpTo = batch.end;
        }
        return batch;
      });
      // A failure waits too, so that what was read before it is handled.
      await reading.catch(() => {});
      while (this.next) await untilAborted(this.#emptied.next(), this.#signal);
      const { messages, nextOffset, leaderEpoch, topicId } = await reading;
      const after = { topic: this.topic, offset: nextOffset, leaderEpoch, topicId };
      let partitioning = isRecreated(from, topicId) ? undefined : from.partitioning;
      if (messages.length > 0) {
        partitioning = member.partitioners.learn(after, messages, partitionCount);
        this.#after = { ...from, partitioning }; // The last checkpoint remembers it, so a refusal outlasts a restart.
        member.partitioners.assertJoinable(partitionCount);
        checkMovedBy(this.#owned.settings, this.#after);
      }
      this.messages = messages;
      this.#taken = 0;
      this.#before = from;
      this.#after = { ...from, ...after, partitioning };
      onChange();
    }
  }

  async #read(from: Position): Promise<KafkaBatch & Pick<Position, 'topicId'>> {
    const { topic, offset, leaderEpoch } = from;
    const { member, partition } = this.#owned;
    const refreshes = this.#endRefreshes;
    const request = { topic, partition, offset, leaderEpoch };
    const batch = await untilAborted(member.connection.read(request), this.#signal);
    const isInLog = batch !== undefined && batch.truncatedAt === undefined;
    // A read names its topic only by name. An id that is asked for after it shows that the topic was the same.
    const hasNoNews = isInLog && batch.nextOffset === offset && this.#hasCheckedTopicId;
    const topicId = hasNoNews
      ? from.topicId
      : await untilAborted(member.connection.topicId({ topic }), this.#signal);
    if (isRecreated(from, topicId)) return { ...(await this.#reset(offset, 'recreated')), topicId };
    if (!isInLog) return { ...(await this.#reset(offset, batch?.truncatedAt)), topicId };
    this.#hasCheckedTopicId = true;
    const { highWatermark: end } = batch;
    const knowsBetter = refreshes !== this.#endRefreshes && this.#end! > end;
    if (!knowsBetter) this.#end = end;
    return { ...batch, topicId };
  }

  /** Applies `onOffsetOutOfRange`. */
  async #reset(missing: bigint, truncatedAt: bigint | 'recreated' | undefined): Promise<KafkaBatch> {
    const { settings, partition } = this.#owned;
    const name = `${this.topic}-${partition}`;
    const { start, end, highWatermark } = await this.#bounds();
    if (truncatedAt === undefined && start <= missing && missing <= highWatermark)
      throw new KeyGroupsError('UNAVAILABLE', `The brokers disagree on the offsets of ${name}; retry later`);
    if (settings.onOffsetOutOfRange === 'fail') {
      let why =
        missing < start ? 'messages were deleted unread' : 'the log was truncated or the topic recreated';
      if (truncatedAt === 'recreated')
        why = 'the topic was deleted and created again, so that offset means nothing';
      else if (truncatedAt !== undefined)
        why = `the log was truncated at offset ${truncatedAt}, after it was read`;
      throw new KeyGroupsError(
        'NOT_FOUND',
        `The state of ${name} is at offset ${missing}, but its log runs from ${start} to ${highWatermark}: ${why}; rebuild the state in a new store, or set onOffsetOutOfRange to 'earliest' or 'latest'`,
      );
    }
    const nextOffset = settings.onOffsetOutOfRange === 'earliest' ? start : end;
    this.#end = highWatermark;
    announce(this.#owned, 'reset', nextOffset, this.topic);
    return { messages: [], nextOffset, end, highWatermark, leaderEpoch: NO_EPOCH };
  }

  #bounds(): Promise<KafkaBounds> {
    const { member, partition } = this.#owned;
    return untilAborted(member.connection.bounds({ topic: this.topic, partition }), this.#signal);
  }
}

/** A partition's stream time, and the time by which its state expires. */
export class PartitionClock {
  /** The highest timestamp that was handled and is not ahead of the clock. */
  streamTime: number;
  /** The user's `now`, for this partition's backend. */
  readonly now: (() => number) | undefined;
  /**
   * Set for a `now` that takes no argument. It may return a variable that all partitions write, which is this one's
   * time only just after its own handler has run. So that is when it is read for the sweep.
   */
  sweepTime: number | undefined;
  #wallClock = 0;
  /** The lowest timestamp that was left out for being ahead. */
  #ahead = Infinity;

  constructor({ settings: { now }, partition }: Ownership, streamTime: number) {
    this.streamTime = streamTime;
    if (!now || now === Date.now) return;
    this.now = () => now({ partition, streamTime: this.streamTime });
    if (now.length === 0) this.sweepTime = -Infinity;
  }

  /** Whether it is ahead of the wall clock and of the user's, with which a test can move time on. */
  isAhead(timestamp: number): boolean {
    if (timestamp <= this.#wallClock) return false;
    this.#wallClock = Date.now() + CLOCK_SKEW_MS;
    return timestamp > this.#wallClock && timestamp > this.read();
  }

  advance(timestamp: number): void {
    if (timestamp <= this.streamTime) return;
    if (this.isAhead(timestamp)) this.#ahead = Math.min(this.#ahead, timestamp);
    else this.streamTime = timestamp;
  }

  /**
   * Counts a timestamp once the clock has reached it, or a producer whose clock is fast would stop the stream time.
   * That is safe only when no older message can be waiting.
   */
  catchUp(inputs: Inputs): void {
    if (this.#ahead === Infinity || this.isAhead(this.#ahead) || !inputs.caughtUp) return;
    this.streamTime = Math.max(this.streamTime, this.#ahead);
    this.#ahead = Infinity;
  }

  /** The user's time, or -Infinity. A `now` that is broken is reported by the state that needs it. */
  read(): number {
    try {
      const time: unknown = this.now?.();
      ignoreRejection(time);
      return typeof time === 'number' && !Number.isNaN(time) ? time : -Infinity;
    } catch {
      return -Infinity;
    }
  }
}
