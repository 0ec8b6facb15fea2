import { describe, expect, it } from 'vitest';
import { assign, type Assignment, keyGroupOf, rangeOf, rangesOf, subtaskOf } from 'keygroups';
import { failure } from '../../support/rig.js';

function randomFrom(seed: number) {
  return () => (seed = (seed * 48271) % 2147483647) / 2147483647;
}

const subtasks = (parallelism: number) => Array.from({ length: parallelism }, (_, subtask) => subtask);
const moved = (from: Assignment, to: Assignment) => to.filter((owner, group) => owner !== from[group]).length;
const totals = (assignment: Assignment, parallelism: number, load = assignment.map(() => 1)) =>
  subtasks(parallelism).map((subtask) =>
    load.reduce((sum, each, group) => sum + (assignment[group] === subtask ? each : 0), 0),
  );

describe('assign', () => {
  it.each([
    [1, 128],
    [3, 128],
    [7, 10],
    [128, 128],
  ])('starts from the ranges of rangeOf: %i subtasks, %i groups', (parallelism, keyGroups) => {
    const assignment = assign({ parallelism, keyGroups });
    for (const subtask of subtasks(parallelism))
      expect(rangesOf(subtask, assignment)).toEqual([rangeOf(subtask, parallelism, keyGroups)]);
    expect(rangesOf(parallelism, assignment)).toEqual([]);
  });

  it('routes a key to the owner of its group', () => {
    const assignment = assign({ parallelism: 5, from: assign({ parallelism: 4, keyGroups: 100 }) });
    for (let key = 0; key < 500; key++)
      expect(subtaskOf(key, assignment)).toBe(assignment[keyGroupOf(key, 100)]);
  });

  it.each([1, 2, 3, 4, 5, 6, 7, 8])(
    'stays even, moves only what it must and keeps ranges few over 300 steps, seed %i',
    (seed) => {
      const random = randomFrom(seed * 7919);
      let [parallelism, assignment] = [4, assign({ parallelism: 4 })];
      for (let step = 0; step < 300; step++) {
        parallelism = Math.min(12, Math.max(2, parallelism + [-2, -1, 1, 2][Math.floor(4 * random())]!));
        const next = assign({ parallelism, from: assignment });
        const shares = totals(next, parallelism).sort((a, b) => b - a);
        const before = totals(assignment, parallelism).sort((a, b) => b - a);
        const canStay = shares.reduce((sum, share, rank) => sum + Math.min(share, before[rank]!), 0);
        expect(shares[0]! - shares.at(-1)!).toBeLessThanOrEqual(1);
        expect(moved(assignment, next)).toBe(128 - canStay);
        expect(
          subtasks(parallelism).flatMap((subtask) => rangesOf(subtask, next)).length,
        ).toBeLessThanOrEqual(40);
        assignment = next;
      }
    },
  );

  it('moves whole cells where the shares allow it', () => {
    const next = assign({ parallelism: 8, from: assign({ parallelism: 4 }) });
    const edges = subtasks(8).flatMap((subtask) => rangesOf(subtask, next).map(({ start }) => start));
    expect(edges.filter((edge) => edge % 8 !== 0)).toEqual([]);
  });

  it.each([0.5, 0.8, 1, 1.3])(
    'relieves the busiest subtask under a Zipf load of exponent %f, and then moves nothing',
    (exponent) => {
      const random = randomFrom(17);
      for (let parallelism = 2; parallelism <= 12; parallelism++) {
        const order = subtasks(128).map(() => random());
        const load = order.map((place) => 1e6 / order.filter((other) => other <= place).length ** exponent);
        const from = assign({ parallelism });
        const next = assign({ parallelism, from, load });
        const mean = load.reduce((sum, each) => sum + each) / parallelism;
        expect(Math.max(...totals(next, parallelism, load))).toBeLessThanOrEqual(
          Math.max(1.15 * mean, ...load),
        );
        if (Math.max(...load) < 0.8 * mean) expect(moved(from, next)).toBeLessThanOrEqual(16);
        expect(assign({ parallelism, from: next, load })).toEqual(next);
      }
    },
  );

  it('makes room for a group that fits nowhere as things are', () => {
    const load = [6, 6, 4, 4];
    expect(totals(assign({ parallelism: 2, load }), 2, load)).toEqual([10, 10]);
  });

  it('gives a new subtask its share even though the load is tolerable without it', () => {
    const load = subtasks(128).map(() => 5);
    const next = assign({ parallelism: 11, from: assign({ parallelism: 10 }), load });
    expect(totals(next, 11).at(-1)).toBe(11);
  });

  it.each([
    [{ parallelism: 0 }, 'parallelism'],
    [{ parallelism: 3, from: [0, 1] }, 'parallelism'],
    [{ parallelism: 1, from: [0, -1] }, 'from'],
    [{ parallelism: 1, load: [1, NaN] }, 'load'],
    [{ parallelism: 1, keyGroups: 4, load: [1] }, 'one entry for each'],
    [{ parallelism: 1, loads: [1] }, 'did you mean "load"'],
  ])('refuses %j', (options, naming) => {
    expect(() => assign(options)).toThrow(expect.objectContaining(failure('INVALID', naming)));
  });
});
