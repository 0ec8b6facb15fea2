import { untilAborted } from '../../base/abort.js';
import { KeyGroupsError } from '../../base/errors.js';
import type { KafkaBatch, KafkaBounds, KafkaMessage } from '../client/types.js';
import { retrying } from '../outage.js';
import { Bell } from '../waiting.js';
import { type Ownership, announce, taskOf } from './ownership.js';
import { isRecreated, NO_EPOCH, partitionCountChanged, type Position } from './source-record.js';

/** A partition's inputs, one for each topic, merged by timestamp. */
export class Inputs {
  readonly #owned: Ownership;
  readonly #all: readonly Input[];

  constructor(owned: Ownership, from: readonly Position[], signal: AbortSignal) {
    this.#owned = owned;
    this.#all = from.map((position) => new Input(owned, position, signal));
  }

  get positions(): Position[] {
    return this.#all.map((input) => input.position);
  }

  get caughtUp(): boolean {
    return this.#all.every((input) => input.isAtEnd);
  }

  /**
   * The input whose next message is the oldest. There is none while an input has a backlog but no message at
   * hand, since that message may be older still.
   */
  earliest(): Input | undefined {
    const all = this.#all;
    if (all.length === 1) return all[0]!.next && all[0];
    let earliest: Input | undefined;
    for (const input of all) {
      const { next } = input;
      if (!next && !input.isAtEnd) return undefined;
      if (next && (!earliest || next.timestamp < earliest.next!.timestamp)) earliest = input;
    }
    return earliest;
  }

  /** Reads until the signal aborts or a read fails for good. It never resolves. */
  pump(onChange: () => void): Promise<never> {
    const listener = { onChange, beforeOffering: (input: Input) => this.survey(input) };
    return Promise.race(this.#all.map((input) => input.pump(listener)));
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
    const count =
      settings.onPartitionCountChange === 'fail'
        ? await member.connection.partitionCount({ topic })
        : undefined;
    if (count !== undefined && count > partitionCount)
      throw partitionCountChanged(topic, partitionCount, count);
  }
}

export interface InputListener {
  /** Awaited before messages are offered that lie beyond the end that was known at its last call. */
  beforeOffering(input: Input): Promise<void>;
  onChange(): void;
}

/** One topic's part of a partition. It offers one batch, message by message, and reads the next meanwhile. */
export class Input {
  readonly topic: string;
  /** The batch on offer. */
  messages: readonly KafkaMessage[] = [];
  readonly #owned: Ownership;
  readonly #signal: AbortSignal;
  readonly #emptied = new Bell();
  #taken = 0;
  /** The positions before and after the batch on offer. */
  #before: Position;
  #after: Position;
  /** Of the log, at the least. Undefined until a broker has said. */
  #end: bigint | undefined;
  #endRefreshes = 0;
  #hasCheckedTopicId = false;

  constructor(owned: Ownership, from: Position, signal: AbortSignal) {
    this.topic = from.topic;
    this.#owned = owned;
    this.#signal = signal;
    this.#before = this.#after = from;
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

  /** After the messages that were taken. */
  get position(): Position {
    if (this.#taken === this.messages.length) return this.#after;
    if (this.#taken === 0) return this.#before;
    return { ...this.#after, offset: this.messages[this.#taken - 1]!.offset + 1n };
  }

  take(): KafkaMessage {
    const message = this.messages[this.#taken++]!;
    if (this.#taken === this.messages.length) this.#emptied.ring();
    return message;
  }

  /** Asks the broker now where the log ends. */
  async refreshEnd(): Promise<void> {
    const { end } = await this.#bounds();
    this.#endRefreshes++;
    if (this.#end === undefined || end > this.#end) this.#end = end;
  }

  /** Reads until the signal aborts or a read fails for good. It never resolves. */
  async pump(listener: InputListener): Promise<never> {
    const task = taskOf(this.#owned, 'read', `${this.topic}-${this.#owned.partition}`);
    let clearedUpTo = 0n;
    for (;;) {
      const from = this.#after;
      const reading = retrying(task, this.#signal, async () => {
        const batch = await this.#read(from);
        if (batch.nextOffset < from.offset || batch.topicId !== from.topicId) clearedUpTo = 0n;
        if (batch.messages.length > 0 && batch.nextOffset > clearedUpTo) {
          await untilAborted(listener.beforeOffering(this), this.#signal);
          clearedUpTo = batch.end;
        }
        return batch;
      });
      // A failure waits too, so that what was read before it is handled.
      await reading.catch(() => {});
      while (this.next) await untilAborted(this.#emptied.next(), this.#signal);
      const { messages, nextOffset, leaderEpoch, topicId } = await reading;
      this.messages = messages;
      this.#taken = 0;
      this.#before = from;
      this.#after = { ...from, offset: nextOffset, leaderEpoch, topicId };
      listener.onChange();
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
    const { end } = batch;
    const knowsBetter = refreshes !== this.#endRefreshes && this.#end! > end;
    if (!knowsBetter) this.#end = end;
    return { ...batch, topicId };
  }

  /** Applies `onOffsetOutOfRange`. */
  async #reset(missing: bigint, truncatedAt: bigint | 'recreated' | undefined): Promise<KafkaBatch> {
    const { settings, partition } = this.#owned;
    const name = `${this.topic}-${partition}`;
    const { start, end, highWatermark } = await this.#bounds();
    if (truncatedAt === undefined && start <= missing && missing <= end)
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
        `The state of ${name} is at offset ${missing}, but its log runs from ${start} to ${end}: ${why}; rebuild the state in a new store, or set onOffsetOutOfRange to 'earliest' or 'latest'`,
      );
    }
    const nextOffset = settings.onOffsetOutOfRange === 'earliest' ? start : end;
    this.#end = end;
    announce(this.#owned, 'reset', nextOffset, this.topic);
    return { messages: [], nextOffset, end, highWatermark, leaderEpoch: NO_EPOCH };
  }

  #bounds(): Promise<KafkaBounds> {
    const { member, partition } = this.#owned;
    return untilAborted(member.connection.bounds({ topic: this.topic, partition }), this.#signal);
  }
}
