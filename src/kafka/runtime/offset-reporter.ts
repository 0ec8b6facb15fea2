import { type Ownership, taskOf, tolerate } from './ownership.js';
import type { Position } from './source-record.js';
import { within } from '../waiting.js';

const LAST_REPORT_WAIT_MS = 2000;

/** Commits checkpointed offsets to Kafka. That copy is only for lag monitoring, so nothing waits long for it. */
export class OffsetReporter {
  readonly #owned: Ownership;
  /** By topic, the offsets that the store has and Kafka has not. */
  readonly #unreported = new Map<string, bigint>();
  #reporting: Promise<void> | undefined;

  constructor(owned: Ownership) {
    this.#owned = owned;
  }

  /** Also tries again whatever has failed before. */
  report(positions: readonly Position[] = []): void {
    for (const { topic, offset } of positions) this.#unreported.set(topic, offset);
    if (this.#unreported.size > 0) this.#reporting ??= this.#commitAll();
  }

  async finish(): Promise<void> {
    this.report();
    if (this.#reporting) await within(LAST_REPORT_WAIT_MS, this.#reporting);
    this.#unreported.clear();
  }

  async #commitAll(): Promise<void> {
    const { member, partition } = this.#owned;
    try {
      for (let next; (next = [...this.#unreported][0]);) {
        const [topic, offset] = next;
        await member.assignment.commit(partition, offset, topic);
        // A newer offset goes to the back, so that a busy topic does not keep the others waiting.
        const latest = this.#unreported.get(topic) ?? offset;
        this.#unreported.delete(topic);
        if (latest !== offset) this.#unreported.set(topic, latest);
      }
    } catch (error) {
      tolerate(taskOf(this.#owned, 'commit the offset of'), error);
    }
    this.#reporting = undefined;
  }
}
