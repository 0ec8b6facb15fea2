// A partition in memory that also has transactions, retention and leader elections.
import { type MemoryRecord, PartitionLog } from '../../src/kafka/client/memory.js';
import type { KafkaBatch, KafkaBounds, KafkaRead } from '../../src/kafka/client/types.js';

export interface Transaction {
  outcome: 'open' | 'committed' | 'aborted';
}

export class ReplicatedLog extends PartitionLog {
  /** By offset. */
  readonly #entries: { leaderEpoch: number; transaction: Transaction | undefined }[] = [];
  #start = 0;
  #stableEnd = 0;
  #leaderEpoch = 0;

  override get bounds(): KafkaBounds {
    while (this.#entries[this.#stableEnd] && this.#entries[this.#stableEnd]!.transaction?.outcome !== 'open')
      this.#stableEnd++;
    return { ...super.bounds, start: BigInt(this.#start), end: BigInt(this.#stableEnd) };
  }

  override append(record: MemoryRecord, transaction?: Transaction): bigint {
    this.#entries.push({ leaderEpoch: this.#leaderEpoch, transaction });
    return super.append(record);
  }

  /** The marker that ends a transaction takes an offset, and no reader sees it. */
  appendMarker(): void {
    this.append({ key: null, value: null }, { outcome: 'aborted' });
  }

  override offsetAt(timestamp: number): bigint | undefined {
    const readable = this.messages.slice(this.#start, Number(this.bounds.end));
    return readable.find((one) => one.timestamp >= timestamp && this.#isVisible(one.offset))?.offset;
  }

  override read(request: KafkaRead, maxMessages: number): KafkaBatch | undefined {
    const { offset, leaderEpoch = -1 } = request;
    const from = Number(offset);
    const endOf = (epoch: number) => this.#entries.findLastIndex((entry) => entry.leaderEpoch <= epoch) + 1;
    if (
      leaderEpoch > this.#leaderEpoch ||
      (leaderEpoch >= 0 && leaderEpoch < this.#leaderEpoch && endOf(leaderEpoch) < from)
    ) {
      const { end, highWatermark } = this.bounds;
      return {
        messages: [],
        nextOffset: offset,
        end,
        highWatermark,
        leaderEpoch,
        truncatedAt: BigInt(endOf(leaderEpoch)),
      };
    }
    const epoch = this.#entries[from]?.leaderEpoch ?? leaderEpoch;
    const batch = super.read(request, Math.min(maxMessages, Math.max(0, endOf(epoch) - from)));
    return (
      batch && {
        ...batch,
        messages: batch.messages.filter((one) => this.#isVisible(one.offset)),
        leaderEpoch: batch.nextOffset > offset ? epoch : leaderEpoch,
      }
    );
  }

  /** Moves the start, as retention does. */
  deleteBefore(offset: number): void {
    this.#start = offset;
  }

  /** Elects a leader that has only the entries before `offset`. */
  electLeader(offset: number = this.#entries.length): void {
    this.#entries.length = this.messages.length = offset;
    this.#stableEnd = Math.min(this.#stableEnd, offset);
    this.#leaderEpoch++;
  }

  #isVisible(offset: bigint): boolean {
    return this.#entries[Number(offset)]!.transaction?.outcome !== 'aborted';
  }
}
