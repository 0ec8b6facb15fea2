// The one place that reaches beneath kafkajs's `Broker`, to take a fetch's reply as bytes. kafkajs's decoder
// drops the batches that compaction has emptied, so a reader would never get past one; it lets one
// partition's error fail them all; and it takes longer over a message than a state update does.
import type { Broker } from 'kafkajs';
import { KeyGroupsError } from '../../base/errors.js';
import type { KafkaPartition } from '../client.js';
import { WireReader } from './wire-reader.js';

export interface FetchedPartition extends KafkaPartition {
  readonly errorCode: number;
  readonly lastStableOffset: bigint;
  readonly abortedTransactions: readonly { producerId: bigint; firstOffset: bigint }[];
  /** Record batches. The broker may cut the last one short. */
  readonly batches: Buffer;
}

type Lookup = (...api: unknown[]) => (fields: unknown) => { request: { apiVersion: number } };

const FETCH_VERSION = 11;
const READ_COMMITTED = 1;
const RESPONSE = { decode: decodeResponse, parse: (decoded: unknown) => decoded };

export async function sendFetch(
  broker: Broker,
  request: Parameters<Broker['fetch']>[0],
): Promise<FetchedPartition[]> {
  const lookup = (broker as Broker & { lookupRequest: Lookup }).lookupRequest;
  const lookupRequest: Lookup =
    (...api) =>
    (fields) => {
      const protocol = lookup(...api)(fields);
      if (protocol.request.apiVersion === FETCH_VERSION) return { ...protocol, response: RESPONSE };
      const message = `The broker and kafkajs agree on version ${protocol.request.apiVersion} of Fetch, not ${FETCH_VERSION}; use Kafka 2.3 or later and kafkajs 2.2`;
      throw new KeyGroupsError('UNSUPPORTED', message);
    };
  const view: Broker = Object.assign(Object.create(broker), { lookupRequest });
  return (await view.fetch({ ...request, isolationLevel: READ_COMMITTED })).partitions;
}

/** kafkajs holds back its next requests for `clientSideThrottleTime`. */
function decodeResponse(bytes: Buffer): { clientSideThrottleTime: number; partitions: FetchedPartition[] } {
  const reader = new WireReader(bytes);
  const clientSideThrottleTime = reader.int32();
  const errorCode = reader.int16();
  if (errorCode !== 0) throw new Error(`the broker answered with Kafka error code ${errorCode}`);
  reader.skip(4); // The fetch session.
  const topics = reader.array(() => {
    const topic = reader.take(reader.int16()).toString();
    return reader.array(() => decodePartition(reader, topic));
  });
  return { clientSideThrottleTime, partitions: topics.flat() };
}

function decodePartition(reader: WireReader, topic: string): FetchedPartition {
  const partition = reader.int32();
  const errorCode = reader.int16();
  reader.skip(8); // The high watermark.
  const lastStableOffset = reader.int64();
  reader.skip(8); // The log's start.
  const abortedTransactions = reader.array(() => ({
    producerId: reader.int64(),
    firstOffset: reader.int64(),
  }));
  reader.skip(4); // The preferred replica.
  const batches = reader.take(Math.max(0, reader.int32()));
  return { topic, partition, errorCode, lastStableOffset, abortedTransactions, batches };
}
