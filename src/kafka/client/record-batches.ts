// Reads and writes Kafka's record batches. Neither library checks a batch's CRC, and kafkajs drops the batches that
// compaction has emptied, so that a reader would never get past one.
//
// batch:  | first offset: i64 | length of the rest: i32 | leader epoch: i32 | magic: i8 | crc: u32 |
//         | attributes: i16 | last offset delta: i32 | first timestamp: i64 | max timestamp: i64 |
//         | producer: i64 | producer epoch: i16 | sequence: i32 | count: i32 | records, perhaps compressed |
// record: | length | attributes: i8 | timestamp delta | offset delta | key | value | count | headers |
// In a record, numbers are varints and bytes follow their length. The CRC covers all that follows it.
import { crc32c } from '@node-rs/crc32';
import { KeyGroupsError } from '../../base/errors.js';
import type { FetchedPartition, ProducerId } from './requests.js';
import type { KafkaMessage, KafkaOutput, KafkaPartition } from './types.js';
import { varintBytes, WireReader, WireWriter } from './wire.js';

/** `codec` is the number in a record batch's attributes, from 1 to 4. */
export type Decompress = (codec: number, bytes: Buffer) => Buffer | Promise<Buffer>;

interface RecordBatch {
  readonly leaderEpoch: number;
  readonly attributes: number;
  readonly firstOffset: bigint;
  /** Compaction may remove the last records, or all of them, and leaves this as it was. */
  readonly endOffset: bigint;
  readonly firstTimestamp: number;
  readonly maxTimestamp: number;
  readonly producerId: bigint;
  readonly count: number;
  readonly records: Buffer;
}

const COMPRESSION = 0x07;
const LOG_APPEND_TIME = 0x08;
const TRANSACTIONAL = 0x10;
const CONTROL = 0x20;
/** Up to the end of the CRC. */
const MIN_LENGTH = 9;
const LAST_CODEC = 4;
/** Up to the end of the count of records. */
export const BATCH_HEADER_BYTES = 61;
const NO_HEADERS: KafkaMessage['headers'] = Object.freeze(Object.create(null));

/**
 * The messages at or after `from` that a read-committed consumer sees. The broker sends whole batches,
 * aborted ones included, and lists where each aborted transaction starts; its producer's next marker ends it.
 *
 * It stops where the leader epoch changes, so that the result has only one. It also stops before a damaged
 * batch, and throws only when that is the first.
 */
export async function committedMessages(
  fetched: FetchedPartition,
  from: bigint,
  decompress: Decompress,
): Promise<{ messages: KafkaMessage[]; nextOffset: bigint; leaderEpoch: number | undefined }> {
  const latestFirst = fetched.abortedTransactions.toSorted((a, b) => Number(b.firstOffset - a.firstOffset));
  const aborting = new Set<bigint>();
  const messages: KafkaMessage[] = [];
  let nextOffset = from;
  let leaderEpoch: number | undefined;
  for (const batch of wholeBatches(fetched.batches)) {
    if (!batch && nextOffset === from) throw damaged(fetched, from);
    if (!batch || batch.leaderEpoch !== (leaderEpoch ??= batch.leaderEpoch)) break;
    const { attributes, producerId } = batch;
    nextOffset = batch.endOffset;
    while (latestFirst.length > 0 && latestFirst.at(-1)!.firstOffset < batch.endOffset) {
      aborting.add(latestFirst.pop()!.producerId);
    }
    if (attributes & CONTROL) {
      if (isAbortMarker(fetched, batch)) aborting.delete(producerId);
    } else if (batch.count > 0 && !(attributes & TRANSACTIONAL && aborting.has(producerId))) {
      const reader = new WireReader(
        attributes & COMPRESSION ? await decompressed(fetched, batch, decompress) : batch.records,
      );
      for (let left = batch.count; left > 0; left--) {
        const message = readRecord(reader, fetched, batch);
        if (message.offset >= from) messages.push(message);
      }
    }
  }
  return { messages, nextOffset, leaderEpoch };
}

/** Undefined stands for a damaged batch. */
function* wholeBatches(bytes: Buffer): Generator<RecordBatch | undefined> {
  for (const reader = new WireReader(bytes); reader.remaining >= 12;) {
    const firstOffset = reader.int64();
    const length = reader.int32();
    if (length > reader.remaining) return;
    yield length < MIN_LENGTH ? undefined : readBatch(reader.take(length), firstOffset);
  }
}

function readBatch(bytes: Buffer, firstOffset: bigint): RecordBatch | undefined {
  const reader = new WireReader(bytes);
  const leaderEpoch = reader.int32();
  const magic = reader.int8();
  if (magic === 0 || magic === 1) {
    const message = 'The topic holds messages in a format from before Kafka 0.11; copy them to a new topic';
    throw new KeyGroupsError('UNSUPPORTED', message);
  }
  if (magic !== 2 || reader.int32() >>> 0 !== crc32c(bytes.subarray(MIN_LENGTH))) return undefined;
  const attributes = reader.int16();
  const endOffset = firstOffset + BigInt(reader.int32()) + 1n;
  const firstTimestamp = Number(reader.int64());
  const maxTimestamp = Number(reader.int64());
  const producerId = reader.int64();
  reader.skip(6);
  const count = reader.int32();
  const records = reader.take(reader.remaining);
  return {
    leaderEpoch,
    attributes,
    firstOffset,
    endOffset,
    firstTimestamp,
    maxTimestamp,
    producerId,
    count,
    records,
  };
}

function readRecord(
  reader: WireReader,
  { topic, partition }: KafkaPartition,
  batch: RecordBatch,
): KafkaMessage {
  reader.varint();
  reader.skip(1);
  const createdAt = batch.firstTimestamp + reader.varint();
  const timestamp = batch.attributes & LOG_APPEND_TIME ? batch.maxTimestamp : createdAt;
  const offset = batch.firstOffset + BigInt(reader.varint());
  const key = reader.varbytes();
  const value = reader.varbytes();
  const count = reader.varint();
  const headers = count > 0 ? readHeaders(count, () => reader.varbytes()) : NO_HEADERS;
  return { topic, partition, offset, key, value, timestamp, headers };
}

/** `next` reads a name or a value. */
export function readHeaders(count: number, next: () => Buffer | null): KafkaMessage['headers'] {
  // It has no prototype, so a header may have any name.
  const headers: Record<string, Buffer | null | (Buffer | null)[]> = Object.create(null);
  for (; count > 0; count--) {
    const name = String(next());
    const value = next();
    const earlier = headers[name];
    if (Array.isArray(earlier)) earlier.push(value);
    else headers[name] = earlier === undefined ? value : [earlier, value];
  }
  return headers;
}

// A marker's key: | version: i16 | type: i16, 0 for abort and 1 for commit |
function isAbortMarker(source: KafkaPartition, batch: RecordBatch): boolean {
  return (
    batch.count > 0 && readRecord(new WireReader(batch.records), source, batch).key?.readInt16BE(2) === 0
  );
}

async function decompressed(
  source: KafkaPartition,
  batch: RecordBatch,
  decompress: Decompress,
): Promise<Buffer> {
  const codec = batch.attributes & COMPRESSION;
  if (codec > LAST_CODEC) {
    const message = `${source.topic} uses compression codec ${codec}, which is unknown; use gzip, Snappy, LZ4 or ZSTD`;
    throw new KeyGroupsError('UNSUPPORTED', message);
  }
  return decompress(codec, batch.records);
}

export function damaged({ topic, partition }: KafkaPartition, offset: bigint): KeyGroupsError {
  const message = `The record batch at offset ${offset} of ${topic}-${partition} is damaged; make a replica with a sound copy the partition's leader`;
  return new KeyGroupsError('CORRUPT', message);
}

/** Writes one uncompressed batch, record by record. */
export class BatchWriter {
  count = 0;
  readonly #writer = new WireWriter().raw(Buffer.alloc(BATCH_HEADER_BYTES));
  readonly #now = Date.now();
  #firstTimestamp = 0;
  #maxTimestamp = 0;

  /** Returns false if the batch would be over `maxBytes`. It takes any record as its first. */
  add(
    { key, value, headers, timestamp = this.#now }: Omit<KafkaOutput, 'topic'>,
    maxBytes = Infinity,
  ): boolean {
    const writer = this.#writer;
    if (this.count === 0) this.#firstTimestamp = timestamp;
    const delta = timestamp - this.#firstTimestamp;
    const encodedHeaders = headers && encodeHeaders(headers);
    const fields = fieldBytes(key) + fieldBytes(value) + (encodedHeaders?.length ?? 1);
    const length = 1 + varintBytes(delta) + varintBytes(this.count) + fields;
    if (this.count > 0 && writer.length + varintBytes(length) + length > maxBytes) return false;
    writer.varint(length).int8(0).varint(delta).varint(this.count++).varbytes(key).varbytes(value);
    if (encodedHeaders) writer.raw(encodedHeaders);
    else writer.varint(0);
    this.#maxTimestamp = Math.max(this.#maxTimestamp, timestamp);
    return true;
  }

  /** With a producer the batch is part of a transaction, and `sequence` numbers its first record. */
  finish(producer?: ProducerId, sequence = -1): Buffer {
    const bytes = this.#writer.finish();
    const header = new WireWriter()
      .int64(0)
      .int32(bytes.length - 12)
      .int32(-1)
      .int8(2)
      .int32(0); // The CRC is filled in last.
    header.int16(producer ? TRANSACTIONAL : 0).int32(this.count - 1);
    header.int64(this.#firstTimestamp).int64(this.#maxTimestamp);
    header.int64(producer?.producerId ?? -1).int16(producer?.producerEpoch ?? -1);
    header.int32(sequence).int32(this.count).finish().copy(bytes);
    bytes.writeUInt32BE(crc32c(bytes.subarray(21)), 17);
    return bytes;
  }
}

/** A little more than the record takes in a batch. */
export function roughBytes({ key, value, headers }: KafkaOutput): number {
  return 24 + (key?.length ?? 0) + (value?.length ?? 0) + (headers ? encodeHeaders(headers).length : 0);
}

function fieldBytes(field: Buffer | null): number {
  return field ? varintBytes(field.length) + field.length : 1;
}

function encodeHeaders(headers: KafkaOutput['headers']): Buffer {
  const pairs = Object.entries(headers!).flatMap(([name, values]) =>
    [values ?? null].flat().map((one) => [name, one] as const),
  );
  const writer = new WireWriter().varint(pairs.length);
  for (const [name, bytes] of pairs) writer.varbytes(Buffer.from(name)).varbytes(bytes);
  return writer.finish();
}
