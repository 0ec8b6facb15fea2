// The requests that kafkajs lacks.
import { createRequire } from 'node:module';
import type { KafkaPartition } from '../client.js';
import { BrokerError } from '../protocol/failure.js';
import type { Exchange, Untyped } from './internals.js';

const require = createRequire(import.meta.url);
const encoder = (): Untyped => new (require('kafkajs/src/protocol/encoder.js'))();
const decoder = (bytes: Buffer): Untyped => new (require('kafkajs/src/protocol/decoder.js'))(bytes);

const A_CONSUMER = -1;
const ANY_EPOCH = -1;
/** In the newer versions, a list's count is a byte that is one too high, and tagged fields follow each part. */
const ONE_ITEM = 2;
const NO_TAGS = 0;

export function endOfEpoch({ topic, partition }: KafkaPartition, leaderEpoch: number): Exchange {
  const encode = async (): Promise<unknown> => {
    const partitions = [encoder().writeInt32(partition).writeInt32(ANY_EPOCH).writeInt32(leaderEpoch)];
    return encoder()
      .writeInt32(A_CONSUMER)
      .writeArray([encoder().writeString(topic).writeArray(partitions)]);
  };
  const decode = (bytes: Buffer): object => {
    const reply = decoder(bytes);
    reply.forward(8); // The throttle time, and the count of topics.
    reply.readString();
    reply.forward(4); // The count of partitions.
    throwIfFailed(reply.readInt16());
    reply.forward(4); // The partition.
    return { leaderEpoch: reply.readInt32(), endOffset: BigInt(reply.readInt64().toString()) };
  };
  return exchange({ apiKey: 23, apiVersion: 3, apiName: 'OffsetForLeaderEpoch', encode }, decode);
}

/** Version 7 is the first that waits for transactions. */
export function stableMetadata(group: string, { topic, partition }: KafkaPartition): Exchange {
  const encode = async (): Promise<unknown> =>
    encoder()
      .writeInt8(NO_TAGS) // Those of the request's header.
      .writeUVarIntString(group)
      .writeInt8(ONE_ITEM)
      .writeUVarIntString(topic)
      .writeInt8(ONE_ITEM)
      .writeInt32(partition)
      .writeInt8(NO_TAGS)
      .writeBoolean(true) // Require a stable offset.
      .writeInt8(NO_TAGS);
  const decode = (bytes: Buffer): object => {
    throwIfFailed(bytes.readInt16BE(bytes.length - 3)); // The group's error code ends the reply, before its tags.
    const reply = decoder(bytes);
    reply.forward(6); // The header's tags, the throttle time, and the count of topics.
    reply.readUVarIntString();
    reply.forward(17); // The count of partitions, the partition, its offset and its leader epoch.
    const metadata: string | null = reply.readUVarIntString();
    throwIfFailed(reply.readInt16());
    return { metadata };
  };
  return exchange({ apiKey: 9, apiVersion: 7, apiName: 'OffsetFetch', encode }, decode);
}

/** Version 10 is the first with topic ids. */
export function metadata(names: readonly string[]): Exchange {
  const encode = async (): Promise<unknown> => {
    const request = encoder()
      .writeInt8(NO_TAGS)
      .writeUVarInt(names.length + 1);
    for (const name of names)
      request.writeBuffer(Buffer.alloc(16)).writeUVarIntString(name).writeInt8(NO_TAGS);
    return request.writeBuffer(Buffer.alloc(4)); // Three options that are off, and no tags.
  };
  const decode = (bytes: Buffer): object => {
    const reply = decoder(bytes);
    const list = (item: () => unknown): unknown[] => Array.from({ length: reply.readUVarInt() - 1 }, item);
    reply.forward(5); // The header's tags, and the throttle time.
    const brokers = list(() => {
      const broker = { nodeId: reply.readInt32(), host: reply.readUVarIntString(), port: reply.readInt32() };
      reply.readUVarIntString(); // The rack.
      reply.forward(1);
      return broker;
    });
    reply.readUVarIntString(); // The cluster's id.
    reply.forward(4); // The controller.
    const topics = list(() => {
      const errorCode = reply.readInt16();
      reply.readUVarIntString();
      const id = reply.readBytes(16).toString('base64url');
      reply.forward(1); // Whether it is internal.
      const partitions = list(() => {
        reply.forward(2); // The error code.
        const partition = {
          partition: reply.readInt32(),
          leader: reply.readInt32(),
          epoch: reply.readInt32(),
        };
        for (let lists = 0; lists < 3; lists++) list(() => reply.readInt32()); // Of replicas.
        reply.forward(1);
        return partition;
      });
      reply.forward(5); // The operations that are allowed, and tags.
      return { errorCode, id, partitions };
    });
    return { brokers, topics };
  };
  return exchange({ apiKey: 3, apiVersion: 10, apiName: 'Metadata', encode }, decode);
}

function exchange(request: Exchange['request'], decode: (bytes: Buffer) => object): Exchange {
  return { request, response: { decode, parse: (decoded) => decoded } };
}

function throwIfFailed(errorCode: number): void {
  if (errorCode !== 0) throw new BrokerError(errorCode);
}
