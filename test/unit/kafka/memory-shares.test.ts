import fc from 'fast-check';
import { expect, it } from 'vitest';
import { shareMemory } from '../../../src/kafka/runtime/memory-shares.js';

const MiB = 2 ** 20;

/** The shares after each assignment, for a member that keeps what it can. */
function history(memoryBytes: number, partitionCount: number, assignments: number[][]) {
  let shares = new Map<number, number>();
  return assignments.map((assigned) => {
    const held = new Map([...shares].filter(([partition]) => assigned.includes(partition)));
    shares = shareMemory({ memoryBytes, partitionCount, assigned, held });
    return { shares, reopened: [...held].filter(([one, bytes]) => shares.get(one) !== bytes).length };
  });
}

it('keeps to the budget through any history, and starves no partition', () => {
  const assignments = fc.array(fc.subarray([...Array(40).keys()]));
  fc.assert(
    fc.property(fc.integer({ min: 40 * MiB, max: 999 * MiB }), assignments, (memoryBytes, all) => {
      for (const [at, { shares }] of history(memoryBytes, 40, all).entries()) {
        expect(new Set(shares.keys())).toEqual(new Set(all[at]));
        expect([...shares.values()].reduce((sum, one) => sum + one, 0)).toBeLessThanOrEqual(memoryBytes);
        const least = Math.max(MiB, Math.floor(memoryBytes / shares.size / 8) - 1);
        expect([...shares.values()].filter((bytes) => bytes < least)).toEqual([]);
      }
    }),
  );
});

it.each([
  [12, 6, 4, 3, 2, 3, 4, 6, 12],
  [2, 3, 4, 6],
  [3, 6, 3, 6],
])('reopens nothing as a member of a group over 12 partitions has %i, %i, %i, %i…', (...counts) => {
  const assignments = counts.map((count) => [...Array(count).keys()]);
  expect(history(256 * MiB, 12, assignments).filter(({ reopened }) => reopened > 0)).toEqual([]);
});
