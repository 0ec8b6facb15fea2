// Without a changelog, emitted records wait in the partition's own state, so a checkpoint holds them together with the
// changes and offsets that led to them. They are stored in numbered chunks, and are sent exactly once:
//
// 1. A chunk is sent only after a checkpoint that holds it is committed. So every later owner has the same chunk
//    under the same number, whatever the handler would do on a replay.
// 2. Each transaction also leaves a note in Kafka, which names the last chunk that it holds.
// 3. After a restore or any failure, a new producer ends its predecessor's transaction and reads the note. The
//    chunks up to it are discarded unsent.
// 4. Kafka forgets a note with its group. So chunks are held back until a note exists, and a checkpoint has
//    recorded that. A missing note then never means that nothing was sent, and the user has to decide.
import { untilAborted } from '../../base/abort.js';
import { hasCode, KeyGroupsError, messageOf } from '../../base/errors.js';
import { nonce } from '../../format/objects.js';
import type { Backend, ValueState } from '../../index.js';
import type { StoredRows } from '../../state/stored-rows.js';
import { pack, unpack } from '../../state/msgpack.js';
import { readHeaders } from '../client/record-batches.js';
import type { KafkaOutput, KafkaProducer } from '../client/types.js';
import { WireReader, WireWriter } from '../client/wire.js';
import { retryIfFenced, retrying } from '../outage.js';
import { javaPartition } from '../partitioners.js';
import { Notifier } from '../../base/waiting.js';
import { assertTakes, type CheckedRecord, type Limits } from './emit.js';
import type { OpenPartition } from './own-partition.js';
import { type Ownership, taskOf } from './ownership.js';

export const OUTBOX_STATE = 'keygroups:outbox';
/** Its key for the `Span`. The chunks' keys are their numbers. */
export const SPAN_KEY = 'span';

export const CHUNK_BYTES = 64 * 1024;
/** Of one transaction, which is all the output that a partition has in memory. */
const TRANSACTION_BYTES = 2 ** 20;
/** A note that is older is written again before more output relies on it. Kafka keeps one for a week by default. */
const NOTE_MAX_AGE_MS = 600_000;
/** A note that names no chunk. */
const NOTHING_SENT = 'none';

/** The chunks `[start, end)` are in the outbox. Those before were sent. */
export interface Span {
  readonly start: number;
  readonly end: number;
  /** No owner has sent the chunks from this one on, or will until a checkpoint releases them. */
  readonly heldFrom?: number | undefined;
}

export interface Chunk {
  /**
   * Drawn each time the partition is opened. Numbers are used again in a new store, or after a return to an
   * earlier checkpoint, so only the two together tell one chunk from all others.
   */
  readonly writer: string;
  /** The producer that sends it. A job that has another group or topics by then must ask this one what was sent. */
  readonly producerId: string;
  readonly topic: string;
  readonly records: Buffer;
  /** By record. A chunk that 5703241 wrote has neither, and its keys go where Java's producer would put them. */
  readonly timestamps?: readonly number[];
  readonly partitions?: readonly (number | null)[];
  /** The indexes of the records that the command has taken out. */
  readonly setAside?: readonly number[];
}

export function outboxSpan(backend: Backend): Span {
  const stored = hasOutbox(backend) ? backend.value<Span>(OUTBOX_STATE).get(SPAN_KEY) : undefined;
  return stored ?? { start: 0, end: 0 };
}

/** After a lazy restore, `outboxSpan` would otherwise block the thread, and fail if the store does. */
export async function loadOutboxSpan(backend: Backend): Promise<void> {
  if (backend.restored.lazy && hasOutbox(backend)) await backend.ready([SPAN_KEY]);
}

/** Opening the state would list it, in a job that may never emit. */
function hasOutbox(backend: Backend): boolean {
  return backend.states().some(({ name }) => name === OUTBOX_STATE);
}

/** Chunks are ordinary values of the state, but go past the row cache, which they would fill. */
export class StoredChunks {
  readonly #rows: StoredRows;

  constructor(backend: Backend) {
    this.#rows = backend.storedRows(OUTBOX_STATE, 'value');
  }

  put(number: number, chunk: Chunk): void {
    this.#rows.putBulk(number, pack(chunk));
  }

  get(number: number): Chunk {
    const stored = this.#rows.getBulk(number);
    if (stored) return unpack(stored, 0, stored.length) as Chunk;
    throw new KeyGroupsError(
      'CORRUPT',
      `Output that was not sent yet is missing from the state ${OUTBOX_STATE}; restore an earlier checkpoint, or drop that state to go on without it`,
    );
  }
}

/** A running partition's output. Only the open chunk is in memory. */
export class Outbox implements Span {
  start: number;
  end: number;
  heldFrom: number | undefined;
  /** When this owner last left a note with `producerId`. */
  notedAt = -Infinity;
  readonly chunks: StoredChunks;
  readonly origin: Pick<Chunk, 'writer' | 'producerId' | 'topic'>;
  /** Notified when there is more for the sender to do, and when it has done some. */
  readonly changed = new Notifier();
  readonly #backend: Backend;
  readonly #open = new RecordWriter();

  constructor(owned: Ownership, backend: Backend) {
    ({ start: this.start, end: this.end, heldFrom: this.heldFrom } = outboxSpan(backend));
    this.chunks = new StoredChunks(backend);
    this.origin = { writer: nonce(), producerId: producerIdOf(owned), topic: owned.settings.topic };
    this.#backend = backend;
  }

  get isEmpty(): boolean {
    return this.start === this.end && this.#open.length === 0;
  }

  add(record: CheckedRecord): void {
    if (this.#open.length === 0 && performance.now() - this.notedAt > NOTE_MAX_AGE_MS) {
      this.heldFrom ??= this.end;
      this.changed.notify();
    }
    this.#open.write(record);
    if (this.#open.length >= CHUNK_BYTES) this.seal();
  }

  /** Moves the open chunk into the state. Call it before every cut. */
  seal(): void {
    if (this.#open.length === 0) return;
    const number = this.end++;
    this.#saveSpan();
    this.chunks.put(number, { ...this.origin, ...this.#open.take() });
  }

  stopHolding(): void {
    this.heldFrom = undefined;
    this.#saveSpan();
  }

  discardBefore(number: number): void {
    while (this.start < number) this.#state.delete(this.start++);
    this.#saveSpan();
  }

  get #state(): ValueState<Span> {
    return this.#backend.value(OUTBOX_STATE);
  }

  #saveSpan(): void {
    const { start, end, heldFrom } = this;
    this.#state.set(SPAN_KEY, { start, end, ...(heldFrom !== undefined && { heldFrom }) });
  }
}

interface Producer {
  readonly id: string;
  readonly opened: KafkaProducer;
  /** What Kafka has for this id. */
  readonly note: string | undefined;
}

export class Sender {
  /** The chunks before this one are in a committed checkpoint. */
  committed: number;
  /** Those before this one are not held back by it. */
  released: number;
  readonly #owned: Ownership;
  readonly #open: OpenPartition;
  readonly #outbox: Outbox;
  #producer: Producer | undefined;

  constructor(owned: Ownership, open: OpenPartition, outbox: Outbox) {
    this.#owned = owned;
    this.#open = open;
    this.#outbox = outbox;
    this.committed = outbox.end;
    this.released = outbox.heldFrom ?? outbox.end;
  }

  /** Call it once a checkpoint with this span is committed. */
  release({ end, heldFrom = end }: Omit<Span, 'start'>): void {
    this.committed = end;
    this.released = heldFrom;
    this.#outbox.changed.notify();
  }

  /** Resolves once no more than this many chunks are in the outbox. */
  downTo(chunks: number): Promise<void> {
    return this.until(() => this.#outbox.end - this.#outbox.start <= chunks);
  }

  async until(holds: () => boolean): Promise<void> {
    while (!holds()) await this.#outbox.changed.next();
  }

  /** Sends until `signal` aborts or it fails for good. It never resolves. */
  async run(signal: AbortSignal): Promise<never> {
    const task = taskOf(this.#owned, 'send the output of');
    const outbox = this.#outbox;
    const hasWork = (): boolean => outbox.start < this.released || outbox.start === outbox.heldFrom;
    for (;;) {
      await untilAborted(this.until(hasWork), signal);
      if (outbox.start < this.released) {
        outbox.discardBefore(await retrying(task, signal, () => this.#sendSome(signal)));
      } else {
        await retrying(task, signal, () => this.#leaveNotes(signal));
        outbox.stopHolding();
      }
      outbox.changed.notify();
    }
  }

  /** It comes after all earlier chunks are sent, so it cannot hide that their note was lost. */
  async #leaveNotes(signal: AbortSignal): Promise<void> {
    const { start, end, chunks, origin } = this.#outbox;
    // Chunks that were restored may be another producer's.
    for (const of of start < end ? [chunks.get(start), origin] : [origin]) {
      if (of.producerId === origin.producerId && performance.now() - this.#outbox.notedAt < NOTE_MAX_AGE_MS)
        continue;
      const producer = await this.#producerFor(of, signal);
      await this.#commit(producer, [], producer.note ?? NOTHING_SENT, signal);
    }
  }

  /** Resolves to the number of the first chunk that Kafka still lacks. */
  async #sendSome(signal: AbortSignal): Promise<number> {
    const { start, chunks } = this.#outbox;
    const batch = [chunks.get(start)];
    const producer = await this.#producerFor(batch[0]!, signal);
    // Opening a producer must not count as a success, or sends could fail for ever without ending the outage.
    const unsent = this.#firstUnsent(producer, batch[0]!);
    if (unsent > start) return unsent;

    for (
      let bytes = batch[0]!.records.length;
      start + batch.length < this.released && bytes < TRANSACTION_BYTES;
    ) {
      const next = chunks.get(start + batch.length);
      if (next.producerId !== producer.id) break;
      batch.push(next);
      bytes += next.records.length;
    }
    const end = start + batch.length;
    try {
      await this.#commit(
        producer,
        await routed(this.#owned, batch, signal),
        `${batch.at(-1)!.writer} ${end}`,
        signal,
      );
    } catch (error) {
      if (!hasCode(error, 'INVALID', 'NOT_FOUND')) throw error;
      throw await untilAborted(this.#refusal(error as KeyGroupsError, start, batch), signal);
    }
    return end;
  }

  #firstUnsent({ id, note }: Producer, first: Chunk): number {
    const { start, chunks } = this.#outbox;
    // 5703241 left no note before its first transaction.
    if (note === undefined && (start > 0 || first.timestamps)) {
      throw new KeyGroupsError(
        'INEXACT',
        `Kafka has forgotten the group ${id}, which noted how much of the output in ${this.#location} was sent; ` +
          'list that with `keygroups output <store>`, and add `--force` and `--assume unsent` to send it, perhaps again, or `--assume sent` to skip it',
      );
    }
    const [writer, number] = note?.split(' ') ?? [];
    const end = Number(number);
    return end > start && end <= this.released && chunks.get(end - 1).writer === writer ? end : start;
  }

  async #producerFor({ producerId: id, topic }: Outbox['origin'], signal: AbortSignal): Promise<Producer> {
    if (this.#producer?.id === id) return this.#producer;
    const { member, partition } = this.#owned;
    const opened = await untilAborted(member.connection.producer({ id, topic, partition }), signal).catch(
      retryIfFenced,
    );
    // A former owner would not know the chunk that its successor sent last, and would send its own again. Asking
    // after the producer is open leaves no gap: a successor that comes later fences this producer first.
    await this.#open.assertNotFenced(signal);
    return (this.#producer = { id, opened, note: opened.progress });
  }

  async #commit(
    producer: Producer,
    records: KafkaOutput[],
    note: string,
    signal: AbortSignal,
  ): Promise<void> {
    this.#producer = undefined; // A producer whose send has failed is spent.
    await untilAborted(producer.opened.send(records, note), signal).catch(retryIfFenced);
    this.#producer = { ...producer, note };
    if (producer.id === this.#outbox.origin.producerId) this.#outbox.notedAt = performance.now();
  }

  /** The broker refuses a transaction as a whole. Its topics' present limits may show which record is the cause. */
  async #refusal(cause: KeyGroupsError, start: number, batch: readonly Chunk[]): Promise<KeyGroupsError> {
    const { outputs } = this.#owned.member;
    const limits = new Map<string, Limits>();
    const refusal = (why: unknown, id: string): KeyGroupsError => {
      const message = `${messageOf(why)}. The output waits in ${this.#location}; to go on without a record, list it with \`keygroups output <store>\`, and add \`--set-aside ${id} --force\``;
      return new KeyGroupsError(cause.code, message, { cause });
    };
    for (const [at, chunk] of batch.entries()) {
      for (const [index, record] of recordsOf(chunk).entries()) {
        if (!record) continue;
        try {
          if (!limits.has(record.topic)) limits.set(record.topic, await outputs.lookUp(record.topic));
          assertTakes(limits.get(record.topic)!, record);
        } catch (error) {
          const isRefused = hasCode(error, 'INVALID', 'NOT_FOUND');
          return isRefused ? refusal(error, recordId(start + at, index)) : refusal(cause, '<id>');
        }
      }
    }
    return refusal(cause, '<id>');
  }

  get #location(): string {
    return this.#open.location;
  }
}

export function producerIdOf({ settings, name }: Ownership): string {
  return `${settings.group}.output.${name}`;
}

/** Keys get their partitions as late as possible, since a topic may grow while they wait. */
export async function routed(
  { settings, member }: Ownership,
  chunks: readonly Omit<Chunk, keyof Outbox['origin']>[],
  signal: AbortSignal,
): Promise<KafkaOutput[]> {
  const counts = new Map<string, number>();
  const records: KafkaOutput[] = [];
  for (const chunk of chunks) {
    const clientRoutes = settings.partitionOf === javaPartition || !chunk.partitions;
    for (const record of recordsOf(chunk)) {
      if (!record) continue;
      const { topic, key, partition } = record;
      if (clientRoutes || key === null || partition !== undefined) {
        records.push(record);
        continue;
      }
      if (!counts.has(topic))
        counts.set(topic, await untilAborted(member.connection.partitionCount({ topic }), signal));
      records.push({ ...record, partition: settings.partitionOf(key, counts.get(topic)!) });
    }
  }
  return records;
}

/** What errors and the command call a record. */
export function recordId(chunk: number, index: number): string {
  return `${chunk}.${index}`;
}

// A chunk's `records` lie end to end:
//
//   record  | topic | key | value | number of headers: i32 | name | value | … |
//   field   | length: i32 BE, or -1 for null | bytes |
//
// A null topic is that of the record before.

export class RecordWriter {
  readonly #writer = new WireWriter();
  #topic: string | undefined;
  #timestamps: number[] = [];
  #partitions: (number | null)[] = [];

  /** Of the records so far. */
  get length(): number {
    return this.#writer.length;
  }

  write({ topic, key, value, headers, timestamp, partition }: CheckedRecord): void {
    const writer = this.#writer;
    writer
      .nullable(topic === this.#topic ? null : topic)
      .nullable(key)
      .nullable(value)
      .int32(headers.length);
    for (const [name, one] of headers) writer.nullable(name).nullable(one);
    this.#topic = topic;
    this.#timestamps.push(timestamp);
    this.#partitions.push(partition ?? null);
  }

  /** The records so far, valid until the next `write`, which starts afresh. */
  take(): Pick<Chunk, 'records' | 'timestamps' | 'partitions'> {
    this.#topic = undefined;
    const records = this.#writer.finish();
    return { records, timestamps: this.#timestamps.splice(0), partitions: this.#partitions.splice(0) };
  }
}

/** By index, with undefined for those that are set aside. They share the chunk's memory. */
export function recordsOf(chunk: Omit<Chunk, keyof Outbox['origin']>): (KafkaOutput | undefined)[] {
  const { timestamps, partitions, setAside = [] } = chunk;
  const reader = new WireReader(chunk.records);
  const records: (KafkaOutput | undefined)[] = [];
  for (let topic = '', index = 0; reader.remaining > 0; index++) {
    topic = reader.nullable()?.toString() ?? topic;
    const key = reader.nullable();
    const value = reader.nullable();
    const count = reader.int32();
    const headers = count === 0 ? undefined : { ...readHeaders(count, () => reader.nullable()) };
    const partition = partitions?.[index] ?? undefined;
    records.push({ topic, key, value, headers, timestamp: timestamps?.[index], partition });
  }
  for (const index of setAside) records[index] = undefined;
  return records;
}
