import fc from 'fast-check';
import {
  type Checkpoint,
  type KeyGroupRange,
  type PlanOptions,
  planRestore,
  rangeOf,
  type RestorePlan,
} from 'keygroups';
import { describe, expect, it } from 'vitest';
import { formatRange, split, tilingFault } from '../../../src/format/key-groups.js';
import { newDataName, nonce } from '../../../src/format/objects.js';
import { coded } from '../../support/coded.js';

const MiB = 2 ** 20;
const range = (start: number, end: number): KeyGroupRange => ({ start, end });
const between = (cuts: number[]): KeyGroupRange[] =>
  cuts.slice(1).map((end, index) => range(cuts[index]!, end));

/** A handle of one shard for each range between `cuts`, with table files over the ranges that `tablesOf` gives. */
function checkpointOf(
  cuts: number[],
  fileBytes = 100,
  tablesOf = (owned: KeyGroupRange) => [owned],
): Checkpoint {
  const common = { format: 1, storeId: nonce(), keyGroups: cuts.at(-1)!, bytes: 0, bytesUploaded: 0 };
  const table = (range: KeyGroupRange) => {
    const parts = [{ object: newDataName(1, 'sst'), size: fileBytes, crc32: 0 }];
    return { id: nonce(), number: 1, size: fileBytes, range, parts, level: 0, metadata: '' };
  };
  const handles = between(cuts).map((range) => ({
    ...common,
    checkpointId: 1,
    operator: 'default',
    cells: 1,
    range,
    offsets: [],
    states: [],
    listSequence: 0,
    shards: [{ range, sequence: 0, tableSequence: 0, tables: tablesOf(range).map(table), logs: [] }],
  }));
  return { ...common, id: 1, createdAt: 0, offsets: {}, handles };
}

function outline(plan: RestorePlan): string[] {
  return plan.shards.map(({ range, open, clip, merge }) =>
    [
      formatRange(range),
      open ? `open #${open.handle}` : 'empty',
      ...clip.map((strays) => `clip ${formatRange(strays)}`),
      ...merge.map((source) => `merge #${source.handle}`),
    ].join(' '),
  );
}

describe('planRestore', () => {
  it.each<[string, number[], KeyGroupRange, PlanOptions, string[]]>([
    ['opens an unchanged range as it is', [0, 50, 100], range(50, 100), {}, ['[50, 100) open #1']],
    ['clips on both sides', [0, 100], range(40, 60), {}, ['[40, 60) open #0 clip [0, 40) clip [60, 100)']],
    [
      'prefers the higher fraction to more key groups',
      [0, 10, 100],
      range(0, 60),
      {},
      ['[0, 60) open #0 merge #1'],
    ],
    [
      'breaks a tie by key groups',
      [0, 20, 70, 100],
      range(0, 100),
      {},
      ['[0, 100) open #1 merge #0 merge #2'],
    ],
    ['breaks a full tie by position', [0, 50, 100], range(0, 100), {}, ['[0, 100) open #0 merge #1']],
    [
      'opens a half under merge',
      [0, 100],
      range(0, 50),
      { strategy: 'merge' },
      ['[0, 50) open #0 clip [50, 100)'],
    ],
    [
      'copies less than a half under merge',
      [0, 100],
      range(0, 49),
      { strategy: 'merge' },
      ['[0, 49) empty merge #0'],
    ],
    [
      'opens a source at the threshold',
      [0, 100],
      range(0, 75),
      { overlapThreshold: 0.75 },
      ['[0, 75) open #0 clip [75, 100)'],
    ],
    [
      'copies a source below it',
      [0, 100],
      range(0, 74),
      { overlapThreshold: 0.75 },
      ['[0, 74) empty merge #0'],
    ],
    [
      'opens nothing under copy',
      [0, 50, 100],
      range(0, 100),
      { strategy: 'copy' },
      ['[0, 100) empty merge #0 merge #1'],
    ],
    [
      'cuts the range along the grid',
      [0, 25, 50, 100],
      range(20, 50),
      { shards: 4 },
      ['[20, 25) open #0 clip [0, 20)', '[25, 50) open #1'],
    ],
    [
      'has no more cells than key groups',
      [0, 1, 2],
      range(0, 2),
      { shards: 16 },
      ['[0, 1) open #0', '[1, 2) open #1'],
    ],
  ])('%s', (_, cuts, wanted, options, expected) => {
    expect(outline(planRestore(checkpointOf(cuts), wanted, options))).toEqual(expected);
  });

  it('scores a source by the share of its key groups that is taken', () => {
    const [shard] = planRestore(checkpointOf([0, 40, 100]), range(10, 55)).shards;
    expect([shard!.open, ...shard!.merge]).toMatchObject([
      { score: 0.75, overlap: range(10, 40) },
      { score: 0.25, overlap: range(40, 55) },
    ]);
  });

  it('leaves out the files that lie outside the range, and clips only as far as the others reach', () => {
    const plan = planRestore(
      checkpointOf([0, 100], 100, (owned) => split(owned, 4)),
      range(25, 60),
    );
    expect([plan.bytes, ...outline(plan)]).toEqual([200, '[25, 60) open #0 clip [60, 75)']);
  });

  it('takes key groups from their owner, whatever the files of others hold', () => {
    const plan = planRestore(
      checkpointOf([0, 50, 100], 100, () => [range(0, 100)]),
      range(0, 50),
    );
    expect([plan.bytes, ...outline(plan)]).toEqual([100, '[0, 50) open #0 clip [50, 100)']);
  });

  it('counts a file that several shards need once', () => {
    expect(planRestore(checkpointOf([0, 100]), range(0, 100), { shards: 4 }).bytes).toBe(100);
  });

  it.each<[PlanOptions['strategy'], number, string[]]>([
    ['auto', MiB, ['[0, 100) open #0 merge #1 merge #2']],
    ['auto', MiB + 1, ['[0, 40) open #0', '[40, 100) open #1 merge #2']],
    ['merge', 100 * MiB, ['[0, 100) open #0 merge #1 merge #2']],
  ])('under %s, plans pieces of %i bytes as %j', (strategy, bytes, expected) => {
    expect(outline(planRestore(checkpointOf([0, 40, 70, 100], bytes), range(0, 100), { strategy }))).toEqual(
      expected,
    );
  });

  it('takes each key group once, into at most twice as many shards as cells, and changes nothing', () => {
    const cuts = fc.uniqueArray(fc.integer({ min: 1, max: 127 }), { maxLength: 40, size: 'max' });
    const count = fc.integer({ min: 1, max: 9 });
    const strategy = fc.constantFrom('auto', 'merge', 'copy');
    const property = fc.property(
      cuts,
      count,
      count,
      count,
      strategy,
      (inner, shards, parallelism, subtask, strategy) => {
        const checkpoint = checkpointOf([0, ...inner.toSorted((a, b) => a - b), 128], 1000 * MiB);
        const before = JSON.stringify(checkpoint);
        const wanted = rangeOf(subtask % parallelism, parallelism);
        const plan = planRestore(checkpoint, wanted, { shards, strategy });
        const cells = split(range(0, 128), shards).filter(
          (cell) => cell.start < wanted.end && wanted.start < cell.end,
        );
        expect(plan.shards.length).toBeLessThanOrEqual(cells.length * (strategy === 'auto' ? 2 : 1));
        expect(
          tilingFault(
            plan.shards.map(({ range }) => range),
            wanted,
          ),
        ).toBeUndefined();
        for (const { range, open, merge, clip } of plan.shards) {
          expect(
            tilingFault(
              [open ?? [], merge].flat().map(({ overlap }) => overlap),
              range,
            ),
          ).toBeUndefined();
          expect(clip.filter(({ start, end }) => start < range.end && range.start < end)).toEqual([]);
        }
        expect(JSON.stringify(checkpoint)).toBe(before);
      },
    );
    fc.assert(property, { seed: 1, numRuns: 200 });
  });

  it.each<[KeyGroupRange, PlanOptions, RegExp]>([
    [range(0, 101), {}, /range.end/],
    [range(5, 5), {}, /range.end/],
    [range(0, 1), { operator: 'typo' }, /no operator "typo"; choose one of "default"/],
    [range(0, 1), { overlapThreshold: 1.1 }, /overlapThreshold/],
    [range(0, 1), { shards: 257 }, /shards/],
  ])('refuses %j with %j', (wanted, options, message) => {
    expect(() => planRestore(checkpointOf([0, 100]), wanted, options)).toThrow(coded('INVALID', message));
  });
});
