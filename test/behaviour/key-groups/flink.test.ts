import { readFileSync } from 'node:fs';
import fc from 'fast-check';
import { keyGroupOf, rangeOf, subtaskOf } from 'keygroups';
import { describe, expect, it } from 'vitest';

// Written by `bench/flink-peer/run vectors`.
const flink = JSON.parse(
  readFileSync(new URL('../../fixtures/flink-key-groups.json', import.meta.url), 'utf8'),
);
const groupsOf = (key) => flink.maxParallelisms.map((keyGroups) => keyGroupOf(key, keyGroups));

describe("Flink's vectors", () => {
  it('match for strings and 32-bit integers', () => {
    for (const { key, keyGroups } of [...flink.strings, ...flink.integers])
      expect(groupsOf(key)).toEqual(keyGroups);
  });

  it('match for longs, as bigints and as numbers beyond 32 bits', () => {
    let numbers = 0;
    for (const { key, keyGroups } of flink.longs) {
      expect(groupsOf(BigInt(key))).toEqual(keyGroups);
      if (!Number.isSafeInteger(+key) || (+key | 0) === +key) continue;
      expect(groupsOf(+key)).toEqual(keyGroups);
      numbers++;
    }
    expect(numbers).toBeGreaterThan(10);
  });

  it('match for operator ranges', () => {
    for (const { maxParallelism, parallelism, ranges } of flink.operatorRanges) {
      const ours = ranges.map((_, subtask) => rangeOf(subtask, parallelism, maxParallelism));
      expect(ours).toEqual(ranges.map(([first, last]) => ({ start: first, end: last + 1 })));
    }
  });
});

it('hashes bytes as Arrays.hashCode does, signed', () => {
  // An Integer is its own hash code.
  expect(groupsOf(new Uint8Array())).toEqual(groupsOf(1));
  expect(groupsOf(Uint8Array.of(1, 2, 3))).toEqual(groupsOf(30817));
  expect(groupsOf(Buffer.from([0xff, 0x80]))).toEqual(groupsOf((31 - 1) * 31 - 128));
});

it('routes a key to the subtask whose range holds its group', () => {
  const split = fc
    .integer({ min: 1, max: 32768 })
    .chain((groups) => fc.tuple(fc.constant(groups), fc.integer({ min: 1, max: groups })));
  fc.assert(
    fc.property(fc.string(), split, (key, [keyGroups, parallelism]) => {
      const { start, end } = rangeOf(subtaskOf(key, parallelism, keyGroups), parallelism, keyGroups);
      expect(keyGroupOf(key, keyGroups)).toBeGreaterThanOrEqual(start);
      expect(keyGroupOf(key, keyGroups)).toBeLessThan(end);
    }),
    { seed: 1 },
  );
});

it.each([
  1.5,
  NaN,
  Infinity,
  2 ** 53,
  2n ** 63n,
  -(2n ** 63n) - 1n,
  '\ud83d',
  'a\udc00',
  null,
  undefined,
  {},
  [],
  true,
])('refuses the key %o', (key) =>
  expect(() => keyGroupOf(key)).toThrow(expect.objectContaining({ code: 'INVALID' })),
);

it.each([
  () => keyGroupOf('a', 0),
  () => keyGroupOf('a', 32769),
  () => rangeOf(2, 2),
  () => rangeOf(-1, 2),
  () => rangeOf(0, 129),
  () => subtaskOf('a', 0),
  () => subtaskOf('a', 1.5),
])('refuses %s', (call) => expect(call).toThrow(expect.objectContaining({ code: 'INVALID' })));
