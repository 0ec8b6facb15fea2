import { expect, it } from 'vitest';
import { DEFAULT_LIMITS, nextTask, type ShardFacts } from '../../../src/shards/policy.js';

const MB = 2 ** 20;
const atRest = {
  hasStrays: false,
  memoryShare: 1,
  storedBytes: 10 * MB,
  garbageBytes: 0,
  recentBytes: 0,
  outdatedSince: undefined,
  isBusy: false,
};
const taskFor = (...shards: Partial<ShardFacts>[]) =>
  nextTask(
    shards.map((facts, cell) => ({ cell, ...atRest, ...facts })),
    DEFAULT_LIMITS,
  );

it('clips first, then joins pieces, then rebuilds the worst, then measures the stalest', () => {
  const stale = [{ outdatedSince: 5 }, { outdatedSince: 2 }];
  const wasteful = [...stale, { garbageBytes: 4 * MB }, { garbageBytes: 9 * MB }];
  const split = [...wasteful, { cell: 9 }, { cell: 9 }, { cell: 9 }];
  expect(taskFor(...split, { hasStrays: true })).toEqual({ kind: 'clip', shard: 7 });
  expect(taskFor(...split)).toEqual({ kind: 'rebuild', shards: [4, 5, 6], reason: 'pieces' });
  expect(taskFor(...wasteful)).toEqual({ kind: 'rebuild', shards: [3], reason: 'garbage' });
  expect(taskFor(...stale)).toEqual({ kind: 'measure', shard: 1 });
});

it('reopens a shard that has far more or less memory than its due', () => {
  for (const memoryShare of [0.4, 1.2])
    expect(taskFor({ memoryShare })).toEqual({ kind: 'reopen', shard: 0 });
  for (const memoryShare of [0.6, 1.05]) expect(taskFor({ memoryShare })).toBeUndefined();
});

it('measures again before it rebuilds a shard that RocksDB may have compacted since', () => {
  expect(taskFor({ garbageBytes: 9 * MB, outdatedSince: 1 })).toEqual({ kind: 'measure', shard: 0 });
});

it.each<[string, Partial<ShardFacts>]>([
  ['is at rest', {}],
  ['is busy', { isBusy: true, outdatedSince: 1 }],
  ['has a small share of garbage', { garbageBytes: 2.9 * MB }],
  ['has few bytes of garbage', { storedBytes: 200_000, garbageBytes: 200_000, outdatedSince: 1 }],
  ['would have its garbage back at once', { garbageBytes: 9 * MB, recentBytes: 6 * MB, outdatedSince: 1 }],
])('leaves a shard alone that %s', (_, facts) => {
  expect(taskFor(facts)).toBeUndefined();
});
