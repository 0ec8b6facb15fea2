// How producers choose a keyed message's partition.
import { crc32 } from '@node-rs/crc32';
import { checkInteger, checkOneOf } from '../base/arguments.js';

/**
 * `'java'` is murmur2, the default of Java's producer and of kafkajs 2. `'librdkafka'` is CRC-32, the default
 * of librdkafka and the Python, Go and .NET clients that are built on it.
 */
export type Partitioner = 'java' | 'librdkafka' | PartitionOf;
export type PartitionOf = (key: Buffer, partitionCount: number) => number;

export function checkPartitioner(partitioner: Partitioner = 'java'): PartitionOf {
  if (typeof partitioner === 'function')
    return (key, count) => checkInteger("The partitioner's result", partitioner(key, count), 0, count - 1);
  return checkOneOf('partitioner', partitioner, ['java', 'librdkafka']) === 'java'
    ? javaPartition
    : (key, count) => crc32(key) % count;
}

export function javaPartition(key: Buffer, partitionCount: number): number {
  return (murmur2(key) & 0x7fffffff) % partitionCount;
}

function murmur2(bytes: Buffer): number {
  const m = 0x5bd1e995;
  const whole = bytes.length & ~3;
  let hash = 0x9747b28c ^ bytes.length;
  for (let at = 0; at < whole; at += 4) {
    const word = Math.imul(bytes.readInt32LE(at), m);
    hash = Math.imul(hash, m) ^ Math.imul(word ^ (word >>> 24), m);
  }
  if (whole < bytes.length) hash = Math.imul(hash ^ bytes.readUIntLE(whole, bytes.length - whole), m);
  hash = Math.imul(hash ^ (hash >>> 13), m);
  return hash ^ (hash >>> 15);
}
