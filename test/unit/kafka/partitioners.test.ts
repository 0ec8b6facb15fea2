import fc from 'fast-check';
import kafkajs from 'kafkajs';
import { expect, it } from 'vitest';
import { checkPartitioner } from '../../../src/kafka/partitioners.js';

it("gives the murmur2 values of Kafka's own tests", () => {
  const hashes = {
    '21': -973932308,
    foobar: -790332482,
    'a-little-bit-long-string': -985981536,
    abc: 479470107,
  };
  for (const [key, hash] of Object.entries(hashes))
    expect(checkPartitioner('java')(Buffer.from(key), 2 ** 31)).toBe(hash & 0x7fffffff);
});

it("agrees with kafkajs's default partitioner", () => {
  const theirs = kafkajs.Partitioners.DefaultPartitioner();
  fc.assert(
    fc.property(fc.uint8Array({ minLength: 1 }), fc.integer({ min: 1, max: 50 }), (bytes, length) => {
      const key = Buffer.from(bytes);
      const partitionMetadata = Array.from({ length }, (_, partitionId) => ({ partitionId, leader: 0 }));
      const expected = theirs({ topic: 't', partitionMetadata, message: { key, value: null } } as never);
      expect(checkPartitioner()(key, length)).toBe(expected);
    }),
  );
});

it('takes the whole CRC-32 for librdkafka', () => {
  expect(checkPartitioner('librdkafka')(Buffer.from('123456789'), 1000)).toBe(0xcbf43926 % 1000);
});

it("refuses an unknown name, and a user's result that is no partition", () => {
  expect(() => checkPartitioner('murmur' as never)).toThrow(/partitioner must be one of/);
  expect(() => checkPartitioner((_, count) => count)(Buffer.of(1), 3)).toThrow(/from 0 to 2/);
});

it('takes murmur2 as unsigned for platformatic', () => {
  expect(checkPartitioner('platformatic')(Buffer.from('foobar'), 1000)).toBe((-790332482 >>> 0) % 1000);
});
