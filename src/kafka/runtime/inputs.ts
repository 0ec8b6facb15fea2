import { Input } from './input.js';
import type { Ownership } from './ownership.js';
import { partitionCountChanged, type Position } from './source-record.js';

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
    const count = settings.onPartitionCountChange === 'fail' ? await member.counts.of(topic) : undefined;
    if (count !== undefined && count > partitionCount)
      throw partitionCountChanged(topic, partitionCount, count);
  }
}
