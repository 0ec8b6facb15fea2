// batch:  | first offset: i64 | length of the rest: i32 | leader epoch: i32 | magic: i8 | crc: u32 |
//         | attributes: i16 | last offset delta: i32 | first timestamp: i64 | max timestamp: i64 |
//         | producer: i64 | producer epoch: i16 | sequence: i32 | count: i32 | records, perhaps compressed |
// record: | length | attributes: i8 | timestamp delta | offset delta | key | value | count | headers |
// In a record, numbers are varints and bytes follow their length.
import { KeyGroupsError } from '../../base/errors.js';
import type { KafkaBatch, KafkaMessage, KafkaPartition } from '../client.js';
import type { FetchedPartition } from './fetch-request.js';
import { WireReader } from './wire-reader.js';

/** kafkajs's `CompressionCodecs`, by the number in a batch's attributes. Users add to it. */
export type Codecs = Readonly<
  Record<number, (() => { decompress(bytes: Buffer): Promise<Buffer> }) | undefined>
>;

interface RecordBatch {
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
const CODEC_NAMES = ['no', 'gzip', 'Snappy', 'LZ4', 'ZSTD'];
const NO_HEADERS: KafkaMessage['headers'] = Object.freeze(Object.create(null));

/**
 * The messages at or after `from` that a read-committed consumer sees. The broker sends whole batches,
 * aborted ones included, and lists where each aborted transaction starts; its producer's next marker ends it.
 */
export async function committedMessages(
  fetched: FetchedPartition,
  from: bigint,
  codecs: Codecs,
): Promise<KafkaBatch> {
  const latestFirst = fetched.abortedTransactions.toSorted((a, b) => Number(b.firstOffset - a.firstOffset));
  const aborting = new Set<bigint>();
  const messages: KafkaMessage[] = [];
  let nextOffset = from;
  for (const batch of wholeBatches(fetched.batches)) {
    const { attributes, producerId } = batch;
    nextOffset = batch.endOffset;
    while (latestFirst.length > 0 && latestFirst.at(-1)!.firstOffset < batch.endOffset) {
      aborting.add(latestFirst.pop()!.producerId);
    }
    if (attributes & CONTROL) {
      if (isAbortMarker(fetched, batch)) aborting.delete(producerId);
    } else if (batch.count > 0 && !(attributes & TRANSACTIONAL && aborting.has(producerId))) {
      const reader = new WireReader(
        attributes & COMPRESSION ? await decompress(fetched, batch, codecs) : batch.records,
      );
      for (let left = batch.count; left > 0; left--) {
        const message = readRecord(reader, fetched, batch);
        if (message.offset >= from) messages.push(message);
      }
    }
  }
  return { messages, nextOffset };
}

function* wholeBatches(bytes: Buffer): Generator<RecordBatch> {
  for (const reader = new WireReader(bytes); reader.remaining >= 12;) {
    const firstOffset = reader.int64();
    const length = reader.int32();
    if (length > reader.remaining) return;
    yield readBatch(new WireReader(reader.take(length)), firstOffset);
  }
}

function readBatch(reader: WireReader, firstOffset: bigint): RecordBatch {
  reader.skip(4);
  if (reader.int8() !== 2) {
    const message = 'The topic holds messages in a format from before Kafka 0.11; copy them to a new topic';
    throw new KeyGroupsError('UNSUPPORTED', message);
  }
  reader.skip(4);
  const attributes = reader.int16();
  const endOffset = firstOffset + BigInt(reader.int32()) + 1n;
  const firstTimestamp = Number(reader.int64());
  const maxTimestamp = Number(reader.int64());
  const producerId = reader.int64();
  reader.skip(6);
  const count = reader.int32();
  const records = reader.take(reader.remaining);
  return { attributes, firstOffset, endOffset, firstTimestamp, maxTimestamp, producerId, count, records };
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
  return { topic, partition, offset, key, value, timestamp, headers: readHeaders(reader) };
}

function readHeaders(reader: WireReader): KafkaMessage['headers'] {
  let count = reader.varint();
  if (count <= 0) return NO_HEADERS;
  // It has no prototype, so a header may have any name.
  const headers: Record<string, Buffer | null | (Buffer | null)[]> = Object.create(null);
  for (; count > 0; count--) {
    const name = String(reader.varbytes());
    const value = reader.varbytes();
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

async function decompress({ topic }: KafkaPartition, batch: RecordBatch, codecs: Codecs): Promise<Buffer> {
  const type = batch.attributes & COMPRESSION;
  let codec;
  try {
    codec = codecs[type]!(); // kafkajs fills the places of the codecs that it lacks with functions that throw.
  } catch (cause) {
    const message = `${topic} uses ${CODEC_NAMES[type] ?? 'an unknown'} compression; add a codec for it to kafkajs's CompressionCodecs`;
    throw new KeyGroupsError('UNSUPPORTED', message, { cause });
  }
  return codec.decompress(batch.records);
}
