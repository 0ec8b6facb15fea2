// Version 11 of a fetch's reply, down to each partition's bytes. Both libraries would decode it further, and
// neither checks a batch's CRC or keeps the bytes to check it with. kafkajs also drops the batches that
// compaction has emptied, so a reader would never get past one, and lets one partition's error fail them all.
import type { KafkaPartition } from './types.js';
import { BrokerError } from './failure.js';
import { WireReader } from './wire.js';

export interface FetchedPartition extends KafkaPartition {
  readonly errorCode: number;
  readonly highWatermark: bigint;
  readonly lastStableOffset: bigint;
  readonly abortedTransactions: readonly { producerId: bigint; firstOffset: bigint }[];
  /** Record batches. The broker may cut the last one short. */
  readonly batches: Buffer;
}

export const FETCH_VERSION = 11;

export function decodeFetch(bytes: Buffer): { throttleMs: number; partitions: FetchedPartition[] } {
  const reader = new WireReader(bytes);
  const throttleMs = reader.int32();
  const errorCode = reader.int16();
  if (errorCode !== 0) throw new BrokerError(errorCode);
  reader.skip(4); // The fetch session.
  const topics = reader.array(() => {
    const topic = reader.take(reader.int16()).toString();
    return reader.array(() => decodePartition(reader, topic));
  });
  return { throttleMs, partitions: topics.flat() };
}

function decodePartition(reader: WireReader, topic: string): FetchedPartition {
  const partition = reader.int32();
  const errorCode = reader.int16();
  const highWatermark = reader.int64();
  const lastStableOffset = reader.int64();
  reader.skip(8); // The log's start.
  const abortedTransactions = reader.array(() => ({
    producerId: reader.int64(),
    firstOffset: reader.int64(),
  }));
  reader.skip(4); // The preferred replica.
  const batches = reader.take(Math.max(0, reader.int32()));
  return { topic, partition, errorCode, highWatermark, lastStableOffset, abortedTransactions, batches };
}
