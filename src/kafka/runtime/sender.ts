import { untilAborted } from '../../base/abort.js';
import { hasCode, KeyGroupsError } from '../../base/errors.js';
import type { KafkaOutput, KafkaProducer } from '../client/types.js';
import { retrying } from '../outage.js';
import type { OpenPartition } from './own-partition.js';
import { readRecords } from './outbox-records.js';
import type { Chunk, Outbox } from './outbox.js';
import { type Ownership, taskOf } from './ownership.js';
import { Bell } from '../waiting.js';

/** Of one transaction, which is all the output that a partition has in memory. */
const TRANSACTION_BYTES = 2 ** 20;

/**
 * Sends a partition's outbox exactly once:
 *
 * 1. A chunk is sent only after a checkpoint that holds it is committed. So every later owner has the same chunk
 *    under the same number, whatever the handler would do on a replay.
 * 2. Each transaction also records, in Kafka, the last chunk that it holds.
 * 3. After a restore or any failure, a new producer ends its predecessor's transaction and reads that record.
 *    The chunks up to it are discarded unsent.
 */
export class Sender {
  readonly #owned: Ownership;
  readonly #open: OpenPartition;
  readonly #outbox: Outbox;
  readonly #changed = new Bell();
  /** The chunks before this one are in a committed checkpoint. */
  committed: number;
  #producer: { readonly id: string; readonly opened: KafkaProducer } | undefined;

  constructor(owned: Ownership, open: OpenPartition, outbox: Outbox) {
    this.#owned = owned;
    this.#open = open;
    this.#outbox = outbox;
    this.committed = outbox.end;
  }

  release(end: number): void {
    this.committed = end;
    this.#changed.ring();
  }

  /** Resolves once no more than this many chunks are in the outbox. */
  async downTo(chunks: number): Promise<void> {
    while (this.#outbox.end - this.#outbox.start > chunks) await this.#changed.next();
  }

  /** Resolves once all that is committed has been sent. */
  async drained(): Promise<void> {
    while (this.#outbox.start < this.committed) await this.#changed.next();
  }

  /** Sends until `signal` aborts or it fails for good. It never resolves. */
  async run(signal: AbortSignal): Promise<never> {
    const task = taskOf(this.#owned, 'send the output of');
    for (;;) {
      while (this.#outbox.start >= this.committed) await untilAborted(this.#changed.next(), signal);
      this.#outbox.discardBefore(await retrying(task, signal, () => this.#sendSome(signal)));
      this.#changed.ring();
    }
  }

  /** Resolves to the number of the first chunk that Kafka still lacks. */
  async #sendSome(signal: AbortSignal): Promise<number> {
    const outbox = this.#outbox;
    let chunk = outbox.chunk(outbox.start);
    if (this.#producer?.id !== chunk.producerId) {
      // Opening a producer must not count as a success, or sends could fail for ever without ending the outage.
      const unsent = await this.#openProducer(chunk, signal);
      if (unsent > outbox.start) return unsent;
    }

    const producer = this.#producer!;
    const records: KafkaOutput[] = [];
    let end = outbox.start + 1;
    readRecords(chunk.records, records);
    for (let bytes = chunk.records.length; end < this.committed && bytes < TRANSACTION_BYTES; end++) {
      const next = outbox.chunk(end);
      if (next.producerId !== producer.id) break;
      chunk = next;
      readRecords(chunk.records, records);
      bytes += chunk.records.length;
    }
    this.#producer = undefined; // A producer whose send has failed is spent.
    await untilAborted(producer.opened.send(records, `${chunk.writer} ${end}`), signal).catch(retryIfFenced);
    this.#producer = producer;
    return end;
  }

  async #openProducer({ producerId: id, topic }: Chunk, signal: AbortSignal): Promise<number> {
    const { member, partition } = this.#owned;
    const opening = member.connection.producer({ id, topic, partition });
    const opened = await untilAborted(opening, signal).catch(retryIfFenced);
    // A former owner would not know the chunk that its successor sent last, and would send its own again. Asking
    // after the producer is open leaves no gap: a successor that comes later fences this producer first.
    await this.#open.assertNotFenced(signal);
    this.#producer = { id, opened };
    const [writer, number] = opened.progress?.split(' ') ?? [];
    const end = Number(number);
    const outbox = this.#outbox;
    const isOurs = end > outbox.start && end <= this.committed && outbox.chunk(end - 1).writer === writer;
    return isOurs ? end : outbox.start;
  }
}

/** A former owner can fence the producer, and so can a timeout. Only the store knows who owns the partition. */
function retryIfFenced(cause: unknown): never {
  if (!hasCode(cause, 'FENCED')) throw cause;
  throw new KeyGroupsError('UNAVAILABLE', 'The producer was fenced; retry with a new one', { cause });
}
