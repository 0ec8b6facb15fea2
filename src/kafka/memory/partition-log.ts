import type { KafkaBatch, KafkaBounds, KafkaMessage, KafkaPartition, KafkaRead } from '../client.js';
import type { Bell } from '../waiting.js';

export type MemoryRecord = Pick<KafkaMessage, 'key' | 'value'> & {
  readonly headers?: KafkaMessage['headers'] | undefined;
  readonly timestamp?: number | undefined;
};

export interface TransactionState {
  outcome: 'open' | 'committed' | 'aborted';
}

interface Entry {
  readonly leaderEpoch: number;
  /** Undefined for the marker that ends a transaction. */
  readonly message: KafkaMessage | undefined;
  readonly transaction: TransactionState | undefined;
}

/** One partition's log. An entry's offset is its index. */
export class PartitionLog {
  /** Rung when it grows. */
  readonly readers = new Set<Bell>();
  readonly #at: KafkaPartition;
  readonly #entries: Entry[] = [];
  #start = 0;
  #stableEnd = 0;
  #leaderEpoch = 0;

  constructor(at: KafkaPartition) {
    this.#at = at;
  }

  get bounds(): KafkaBounds {
    while (this.#entries[this.#stableEnd] && this.#entries[this.#stableEnd]!.transaction?.outcome !== 'open')
      this.#stableEnd++;
    return {
      start: BigInt(this.#start),
      end: BigInt(this.#stableEnd),
      highWatermark: BigInt(this.#entries.length),
    };
  }

  /** Returns the offset. Without a record, it appends a transaction's marker. */
  append(record: MemoryRecord | undefined, transaction?: TransactionState): bigint {
    const offset = BigInt(this.#entries.length);
    const message = record && {
      ...this.#at,
      offset,
      key: record.key && Buffer.from(record.key),
      value: record.value && Buffer.from(record.value),
      timestamp: record.timestamp ?? Date.now(),
      headers: { ...record.headers },
    };
    this.#entries.push({ leaderEpoch: this.#leaderEpoch, message, transaction });
    for (const reader of this.readers) reader.ring();
    return offset;
  }

  read({ offset, leaderEpoch = -1 }: KafkaRead, maxEntries: number): KafkaBatch | undefined {
    const entries = this.#entries;
    const { start, ...ends } = this.bounds;
    const from = Number(offset);
    if (leaderEpoch >= 0) {
      const epochEnd = entries.findLastIndex((entry) => entry.leaderEpoch <= leaderEpoch) + 1;
      if (leaderEpoch > this.#leaderEpoch || (leaderEpoch < this.#leaderEpoch && epochEnd < from))
        return { messages: [], nextOffset: offset, ...ends, leaderEpoch, truncatedAt: BigInt(epochEnd) };
    }
    if (offset < start || from > entries.length) return undefined;
    const found = entries
      .slice(from, Math.min(from + maxEntries, Number(ends.end)))
      .filter((entry) => entry.leaderEpoch === entries[from]!.leaderEpoch);
    const messages = found.flatMap(({ message, transaction }) =>
      message && transaction?.outcome !== 'aborted' ? [message] : [],
    );
    const nextOffset = offset + BigInt(found.length);
    return { messages, nextOffset, ...ends, leaderEpoch: found[0]?.leaderEpoch ?? leaderEpoch };
  }

  /** Moves the start, as retention does. */
  deleteBefore(offset: number): void {
    this.#start = offset;
  }

  /** Elects a leader that has only the entries before `offset`. */
  electLeader(offset: number = this.#entries.length): void {
    this.#entries.length = offset;
    this.#stableEnd = Math.min(this.#stableEnd, offset);
    this.#leaderEpoch++;
  }
}
