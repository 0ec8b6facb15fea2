// With very many key groups, the work follows the rows and not the groups.
import { expect, it } from 'vitest';
import { HeldArrival } from '../../support/background.js';
import { startCluster } from '../../support/cluster.js';
import { Layout } from '../../../src/shards/layout.js';
import { keyspaceOf } from '../keyspace-of.js';
import { watchReads } from './shard-work.js';

const keyGroups = 32_768;
const upTo = (length: number): number[] => Array.from({ length }, (_, index) => index);

it('scans, peeks, sweeps and drops a state of one row in a few reads', async () => {
  const cluster = await startCluster(1, { keyGroups, now: () => 0 });
  cluster.backends[0]!.value('v', { ttlMs: 10 }).set('a', 1);
  cluster.backends[0]!.timers('t').set('b', 5);
  const [backend] = await cluster.rescale(1);
  const reads = watchReads();
  expect([...backend!.value('v').entries()]).toEqual([['a', 1]]);
  expect(backend!.timers('t').peek()).toEqual({ key: 'b', time: 5 });
  await backend!.compact();
  backend!.drop('v');
  expect([...backend!.value('v').entries()]).toEqual([]);
  expect(reads.queries).toBeLessThan(100);
});

it('misses no row, whether the groups around it are empty or full', async () => {
  let now = 0;
  const cluster = await startCluster(1, { keyGroups: 2000, now: () => now });
  for (const [name, count] of [
    ['sparse', 30],
    ['dense', 5000],
  ] as const) {
    for (const key of upTo(count)) {
      cluster.backends[0]!.value(name, { ttlMs: 10 }).set(key, key);
      cluster.backends[0]!.timers(`${name} timers`).set(key, key);
    }
    const [backend] = await cluster.rescale(1);
    const state = backend!.value<number, number>(name);
    const entries = state.entries();
    for (const key of upTo(count)) if (key % 2 > 0) state.delete(key); // The scan still shows these.
    expect(Array.from(entries, ([key]) => key).sort((a, b) => a - b)).toEqual(upTo(count));
    expect([...state.entries()]).toHaveLength(count / 2);
    expect(Array.from(backend!.timers(`${name} timers`).due(Infinity), ({ time }) => time)).toEqual(
      upTo(count),
    );
    now += 10;
    await backend!.compact();
    expect(backend!.stats().keysExpired).toBe(count / 2);
  }
});

it('fetches for ready what the timers take, after which they wait for nothing', async () => {
  const names = upTo(20).map((index) => `timers ${index}`);
  const cluster = await startCluster(1, { keyGroups });
  for (const [index, name] of names.entries()) cluster.backends[0]!.timers(name).set(index, index);
  await cluster.backends[0]!.compact();
  const [backend] = await cluster.rescale(1, { ...new HeldArrival().options, cleanStart: true });
  const { shards } = keyspaceOf(backend!);
  let runs = 0;
  shards.load = (reads) => ((runs += reads.runs.length), Layout.prototype.load.call(shards, reads));
  await backend!.ready(['k']);
  expect(runs).toBeLessThan(1000);
  expect(names.map((name) => backend!.timers(name).peek()?.time)).toEqual(upTo(20));
  expect(backend!.stats().blockingReads).toBe(0);
});
