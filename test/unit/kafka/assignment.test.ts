import fc from 'fast-check';
import { expect, it } from 'vitest';
import {
  assignPartitions,
  type Claim,
  decodeSubscription,
  encodeSubscription,
  NO_CLAIM,
} from '../../../src/kafka/client/assignment.js';

type Member = Claim & { memberId: string };

const fresh = (memberId: string, claim: Partial<Claim> = {}): Member => ({
  ...NO_CLAIM,
  memberId,
  generationId: -1,
  owned: [],
  ...claim,
});
const owner = (memberId: string, owned: number[], claim: Partial<Claim> = {}) =>
  fresh(memberId, { generationId: 1, owned, holding: owned, ...claim });
const partitionsOf = (members: Member[], count: number) =>
  assignPartitions(members, count).map(({ partitions }) => partitions);

/** What the members claim after one rebalance. A slow one has neither closed nor warmed anything since. */
function rebalance(members: Member[], count: number, slow: string[] = []): Member[] {
  const shares = assignPartitions(members, count);
  const generationId = Math.max(...members.map((one) => one.generationId)) + 1;
  const next = members.map((member, at) => {
    const { partitions, incoming } = shares[at]!;
    const isSlow = slow.includes(member.memberId);
    const holding = [...new Set([...partitions, ...(isSlow ? member.holding : [])])];
    const warm = incoming.filter((one) => !isSlow || member.warm.includes(one));
    const local = [...new Set([...member.local, ...holding, ...warm])];
    return { ...member, generationId, owned: partitions, holding, incoming, warm, local };
  });
  const held = next.flatMap(({ holding }) => holding);
  expect(new Set(held).size, 'a partition is open twice').toBe(held.length);
  return next;
}

const settle = (members: Member[], count: number) =>
  rebalance(rebalance(rebalance(members, count), count), count);

it('is a round robin in the order of ids, for a group without a past', () => {
  expect(partitionsOf([fresh('c'), fresh('a'), fresh('b')], 5)).toEqual([[2], [0, 3], [1, 4]]);
});

it('believes the later of two claims', () => {
  const claim = (id: string, generationId: number) => fresh(id, { generationId, owned: [0] });
  expect(partitionsOf([claim('a', 1), claim('b', 2)], 2)).toEqual([[1], [0]]);
});

it('leaves a partition with its owner for as long as the next one is not warm', () => {
  let members = [owner('a', [0, 1]), fresh('b')];
  for (let round = 0; round < 5; round++) members = rebalance(members, 2, ['b']);
  expect(members).toMatchObject([{ owned: [0, 1] }, { owned: [], incoming: [1] }]);
});

it('gives a restarted member the partitions whose files it has', () => {
  const members = settle([owner('a', [0, 1, 2, 3]), fresh('b', { local: [0, 3] })], 4);
  expect(members.map(({ owned }) => owned)).toEqual([
    [1, 2],
    [0, 3],
  ]);
});

it('gives the partitions of a dead member to those with their files, a standby first, as balance allows', () => {
  const [a, b] = [owner('a', [0]), owner('b', [1])];
  expect(partitionsOf([a, { ...b, local: [2] }], 3)).toEqual([[0], [1, 2]]);
  const both = [
    { ...a, local: [2, 3] },
    { ...b, local: [2, 3], warm: [2] },
  ];
  expect(partitionsOf(both, 4)).toEqual([
    [0, 3],
    [1, 2],
  ]);
  expect(partitionsOf([a, { ...b, local: [2, 3], warm: [2, 3] }], 4).map(({ length }) => length)).toEqual([
    2, 2,
  ]);
});

it('has every partition closed at once when all members leave', () => {
  const leaving = { leaving: true };
  expect(partitionsOf([owner('a', [0], leaving), owner('b', [1], leaving)], 2)).toEqual([[], []]);
});

const ids = fc.subarray(['a', 'b', 'c', 'd', 'e', 'f'], { minLength: 1 });
const regroup = (members: Member[], present: string[]) =>
  present.map((id) => members.find(({ memberId }) => memberId === id) ?? fresh(id));

it('is even after three rebalances, with the fewest moves', () => {
  const property = fc.property(fc.integer({ min: 1, max: 20 }), fc.array(ids), (count, history) => {
    let members: Member[] = [];
    for (const present of history) {
      const before = regroup(members, present);
      members = settle(before, count);
      const shares = members.map(({ owned }) => owned.length);
      expect(shares.reduce((sum, one) => sum + one)).toBe(count);
      expect(Math.max(...shares) - Math.min(...shares)).toBeLessThanOrEqual(1);

      const small = Math.floor(count / present.length);
      const had = before.map(({ owned }) => owned.length);
      const larger = Math.min(count % present.length, had.filter((share) => share > small).length);
      const mostKept = had.reduce((sum, share) => sum + Math.min(share, small), larger);
      const kept = members.flatMap(({ owned }, at) => owned.filter((one) => before[at]!.owned.includes(one)));
      expect(kept).toHaveLength(mostKept);
    }
  });
  fc.assert(property, { numRuns: 200 });
});

it('ends every move, whoever came, died, left or was slow in the middle of it', () => {
  const history = fc.array(fc.record({ present: ids, slow: ids, leaving: fc.subarray(['b', 'c']) }), {
    minLength: 1,
  });
  const property = fc.property(fc.integer({ min: 1, max: 20 }), history, (count, steps) => {
    let members: Member[] = [];
    for (const { present, slow, leaving } of steps) {
      members = regroup(members, [...new Set(['a', ...present])]).map((one) => ({
        ...one,
        leaving: one.leaving || leaving.some((id) => id === one.memberId),
      }));
      members = rebalance(members, count, slow);
    }
    members = settle(members, count);
    expect(members.flatMap(({ incoming }) => incoming)).toEqual([]);
    expect(members.flatMap(({ leaving, owned }) => (leaving ? [] : owned))).toHaveLength(count);
    expect(partitionsOf(members, count)).toEqual(members.map(({ owned }) => owned));
  });
  fc.assert(property, { numRuns: 300 });
});

it('keeps a subscription small, although its member has the files of thousands of partitions', () => {
  const { memberId: _, ...claim } = owner('a', [7, 9], { local: [...Array(5000).keys()] });
  const bytes = encodeSubscription(['topic'], claim);
  expect(bytes.length).toBeLessThan(200);
  expect(decodeSubscription(bytes)).toEqual(claim);
});
