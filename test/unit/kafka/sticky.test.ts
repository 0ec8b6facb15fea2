import fc from 'fast-check';
import { expect, it } from 'vitest';
import { assignPartitions, type Claim } from '../../../src/kafka/client/assignment.js';

const fresh = (memberId: string): Claim => ({ memberId, generationId: -1, owned: [], holding: [] });
const ownedBy = (owners: readonly (string | undefined)[], id: string) =>
  [...owners.keys()].filter((partition) => owners[partition] === id);
/** Each member joins holding all that it owns. */
const rebalance = (owners: readonly (string | undefined)[], ids: readonly string[]) =>
  assignPartitions(
    ids.map((id) => ({
      memberId: id,
      generationId: 1,
      owned: ownedBy(owners, id),
      holding: ownedBy(owners, id),
    })),
    owners.length,
  );

it('is a round robin in the order of ids, for a group without a past', () => {
  expect(assignPartitions(['c', 'a', 'b'].map(fresh), 5)).toEqual(['a', 'b', 'c', 'a', 'b']);
});

it('gives a restarted member the partitions that it had', () => {
  const alone = rebalance(['a', 'b', 'a', 'b'], ['a']);
  expect(rebalance(rebalance(alone, ['a', 'b']), ['a', 'b'])).toEqual(['a', 'b', 'a', 'b']);
});

it('believes the later of two claims', () => {
  const claim = (id: string, generationId: number) => ({ ...fresh(id), generationId, owned: [0] });
  expect(assignPartitions([claim('a', 1), claim('b', 2)], 2)).toEqual(['b', 'a']);
});

it('never hands a held partition over, and is even after two rounds with the fewest moves', () => {
  const groups = fc.array(fc.uniqueArray(fc.constantFrom('a', 'b', 'c', 'd', 'e', 'f'), { minLength: 1 }));
  const property = fc.property(fc.integer({ min: 1, max: 20 }), groups, (count, history) => {
    let before = Array.from<string | undefined>({ length: count });
    for (const ids of history) {
      const between = rebalance(before, ids);
      const after = rebalance(between, ids);
      for (const [partition, holder] of before.entries()) {
        if (ids.some((id) => id === holder)) expect([holder, undefined]).toContain(between[partition]);
      }
      const shares = ids.map((id) => ownedBy(after, id).length);
      expect(after).not.toContain(undefined);
      expect(Math.max(...shares) - Math.min(...shares)).toBeLessThanOrEqual(1);

      const small = Math.floor(count / ids.length);
      const had = ids.map((id) => ownedBy(before, id).length);
      const larger = Math.min(count % ids.length, had.filter((share) => share > small).length);
      const mostKept = had.reduce((sum, share) => sum + Math.min(share, small), larger);
      expect(after.filter((owner, partition) => owner === before[partition])).toHaveLength(mostKept);
      before = after;
    }
  });
  fc.assert(property, { numRuns: 100 });
});
