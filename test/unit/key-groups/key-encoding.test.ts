import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import {
  MAX_ENCODED_KEY_BYTES,
  MAX_KEY_BYTES,
  readKey,
  skipKey,
  writeKey,
} from '../../../src/format/key-encoding.js';
import type { Key } from '../../../src/format/key-groups.js';
import { compareKeys } from '../../model/property/model.js';

const target = Buffer.alloc(MAX_ENCODED_KEY_BYTES);
const encode = (key: Key): Buffer => Buffer.from(target.subarray(0, writeKey(target, 0, key)));

// Small alphabets, so that keys often are prefixes of each other.
const key = fc.oneof(
  fc.string({
    unit: fc.constantFrom('\0', '\u0001', '\u0002', 'a', 'é', '\ufeff', '\uffff', '😀'),
    maxLength: 3,
  }),
  fc.array(fc.constantFrom(0, 1, 2, 255), { maxLength: 3 }).map((bytes) => new Uint8Array(bytes)),
  fc.maxSafeInteger(),
  fc.bigInt(-(2n ** 63n), 2n ** 63n - 1n),
  fc.constantFrom<Key>(-1, 0, 1, -1n, 0n, 1n),
);
const settings = { seed: 1, numRuns: 3000 };

describe('the encoding of keys', () => {
  it('reads back what was written, whatever follows it', () => {
    const property = fc.property(key, key, (first, second) => {
      const both = Buffer.concat([encode(first), encode(second)]);
      expect([readKey(both, 0), readKey(both, skipKey(both, 0))]).toEqual([first, second]);
    });
    fc.assert(property, settings);
  });

  it('sorts as the keys do, and makes none a prefix of another', () => {
    const property = fc.property(key, key, (a, b) => {
      const common = Math.min(encode(a).length, encode(b).length);
      expect(encode(a).compare(encode(b), 0, common, 0, common)).toBe(Math.sign(compareKeys(a, b)));
    });
    fc.assert(property, settings);
  });

  it.each<[Key, string]>([
    ['a\0\u0001é', '206101010102c3a900'],
    [new Uint8Array([0, 255]), '300101ff00'],
    [-1, '107fffffffffffffff00'],
    [1n, '10800000000000000101'],
  ])('stores %o as the bytes that earlier checkpoints hold', (key, hex) => {
    expect(encode(key).toString('hex')).toBe(hex);
  });

  it('has room for the longest key when every byte is escaped', () => {
    const longest = new Uint8Array(MAX_KEY_BYTES);
    expect(readKey(encode(longest), 0)).toEqual(longest);
  });
});
