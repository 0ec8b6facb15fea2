// How producers choose a keyed message's partition.
import { crc32 } from '@node-rs/crc32';
import { checkInteger, checkOneOf } from '../base/arguments.js';
import { invalid } from '../base/errors.js';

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

/** The partition count of topics that are read together. With unequal ones, a key's messages would not meet. */
export function commonCount<Count>(topics: readonly string[], counts: readonly Count[]): Count {
  if (new Set(counts).size === 1) return counts[0]!;
  const each = topics.map((topic, at) => `${topic} has ${String(counts[at])}`).join(', ');
  throw invalid(`The topics must have equal numbers of partitions, but ${each}; give them all the same`);
}

export function javaPartition(key: Buffer, partitionCount: number): number {
  return (murmur2(key) & 0x7fffffff) % partitionCount;
}

function murmur2(bytes: Buffer): number {
  const m = 0x5bd1e995;
  const whole = bytes.length & ~3;
  let hash = 0x9747b28c ^ bytes.length;
  for (let at = 0; at < whole; at += 4) {
    // Buffer's read methods would check their arguments, for every record that is sent.
    const word = Math.imul(
      bytes[at]! | (bytes[at + 1]! << 8) | (bytes[at + 2]! << 16) | (bytes[at + 3]! << 24),
      m,
    );
    hash = Math.imul(hash, m) ^ Math.imul(word ^ (word >>> 24), m);
  }
  for (let at = whole; at < bytes.length; at++) hash ^= bytes[at]! << (8 * (at - whole));
  if (whole < bytes.length) hash = Math.imul(hash, m);
  hash = Math.imul(hash ^ (hash >>> 13), m);
  return hash ^ (hash >>> 15);
}
