// The cost of an operation follows the live rows, and not the rows that have been deleted.
import { describe, expect, it } from 'vitest';
import { CHURN_WORKLOADS } from '../../../bench/suites/churn-workloads.js';
import { RunIndexes } from '../../../src/rows/run-indexes.js';
import { startingWith } from '../../../src/format/rows.js';
import { Rig } from '../../support/rig.js';
import { watchReads, watchTombstones } from './shard-work.js';

const MEMORY = { memoryBytes: 2 ** 24 };

const upTo = (length: number): number[] => Array.from({ length }, (_, index) => index);

it('the tombstones of a map without an index are counted', async () => {
  const tombstonesIn = watchTombstones();
  const map = (await new Rig().backend(MEMORY)).map('m');
  for (const field of upTo(10)) map.delete('k', field);
  expect(tombstonesIn(() => expect([...map.entries('k')]).toEqual([]))).toBe(10);
});

describe('after many rows have passed', () => {
  it.each([
    ['queue', 1000, 200],
    ['ranged-queue', 1000, 200],
    ['long-queue', 1000, 200],
    ['stack', 1000, 200],
    ['map-window', 1000, 200],
    ['scattered-window', 1000, 200],
    ['large-scattered-window', 6000, 1000],
    ['list-window', 1000, 200],
    ['timers', 2000, 1000],
    ['expiring', 8000, 1000],
    ['scan-beside-churn', 2000, 200],
    ['scan-of-churn', 2000, 200],
  ])('%s steps over at most a few tombstones for each new row', async (name, before, measured) => {
    const tombstonesIn = watchTombstones();
    let now = 0;
    const backend = await new Rig().backend({ ...MEMORY, keyGroups: 4, now: () => now });
    const { pass, probe } = CHURN_WORKLOADS[name]!(backend, 's');
    const passRows = (count: number): void => {
      for (const end = now + count; now < end; now++) {
        pass(now);
        if (now % 100 === 0) probe?.();
      }
    };
    passRows(before);
    expect(tombstonesIn(() => passRows(measured))).toBeLessThanOrEqual(2 * measured);
  });

  it.each([
    ['while the cache turns over', 20, 0],
    ['after the cache has lost its rows', 0, 20_000],
  ])('a stack is read from the cache %s', async (_, writesBetween, writesAtOnce) => {
    const work = watchReads();
    const backend = await new Rig().backend({ ...MEMORY, keyGroups: 4 });
    const { pass } = CHURN_WORKLOADS.stack!(backend, 's');
    const other = backend.value('other');
    let written = 0;
    const write = (count: number): void =>
      upTo(count).forEach(() => other.set(written++, Buffer.alloc(1000)));
    for (const row of upTo(1000)) {
      pass(row);
      write(row === 500 ? writesAtOnce : writesBetween);
    }
    expect(work.gets).toBeLessThanOrEqual(64);
  });

  it("a first scan steps over no other state's or key's tombstones", async () => {
    const tombstonesIn = watchTombstones();
    const backend = await new Rig().backend({ ...MEMORY, keyGroups: 4 });
    const map = backend.map('b');
    for (const key of upTo(500)) {
      for (const name of ['a', 'c']) backend.map(name).delete(key, 0);
      backend.map('d').set(key, 0, 0);
      for (const other of upTo(10)) map.delete(other === 5 ? 10 : other, key);
      map.set(5, key, 0);
    }
    const scans = [
      () => backend.map('d').keys(),
      () => map.entries(5),
      () => map.entries(5, { reverse: true }),
    ];
    for (const scan of scans) expect(tombstonesIn(() => expect([...scan()]).toHaveLength(500))).toBe(0);
  });
});

describe('a clear', () => {
  it.each([600, 10_000])('of %i rows leaves other keys in the cache', async (count) => {
    const backend = await new Rig().backend(MEMORY);
    const [value, map, list] = [backend.value('v'), backend.map('m'), backend.list('l')];
    for (const key of upTo(100)) value.set(key, key);
    map.set('other', 0, 'kept');
    for (const field of upTo(count)) map.set('k', field, field);
    list.pushAll('k', upTo(count));
    const unfinished = list.values('k');
    map.clear('k');
    list.clear('k');
    expect([...upTo(100).map((key) => value.get(key)), map.get('other', 0)]).toEqual([...upTo(100), 'kept']);
    expect(backend.stats()).toMatchObject({ reads: 101, cacheHits: 101 });
    expect([map.get('k', 0), map.get('k', count - 1), ...list.values('k')]).toEqual([undefined, undefined]);
    expect([...unfinished]).toEqual(upTo(count));
  });

  it('by a range tombstone leaves nothing of a run that was indexed', async () => {
    const backend = await new Rig().backend({ ...MEMORY, keyGroups: 1 });
    const timers = backend.timers('t');
    for (const time of upTo(9000)) timers.set('k', time);
    expect([...timers.due(999)]).toHaveLength(1000);
    for (const time of upTo(1000)) timers.set('again', time);
    expect([...timers.entries()]).toHaveLength(9000);
    backend.drop('t');
    expect([timers.peek(), ...timers.entries()]).toEqual([undefined]);
  });
});

// A native iterator's memory only returns when the event loop turns.
it('makes no native iterator for short scans, even if they write or break off', async () => {
  const work = watchReads();
  const backend = await new Rig().backend(MEMORY);
  const [map, value] = [backend.map<number, number>('m'), backend.value('v')];
  for (const field of upTo(100)) map.set('k', field, 0);
  for (const key of upTo(100)) value.set(key, 0);
  for (const round of upTo(50)) {
    for (const [field] of map.entries('k')) map.set('k', field, round);
    for (const [key] of value.entries()) if (value.update(key, () => round) === round) break;
    const [first] = map.entries('k');
    expect(first).toEqual([0, round]);
  }
  expect([work.iterators, backend.stats().openIterators]).toEqual([0, 0]);
});

it('keeps the indexes of runs within their budget', () => {
  const indexes = new RunIndexes(50_000);
  const empty = { get: () => undefined, query: () => ({ rows: [], finished: true }) };
  let most = 0;
  for (const key of upTo(200)) {
    const prefix = Buffer.from([0, 0, 2, 1, 0x6d, 0x20, ...Buffer.from(String(key)), 0]);
    const write = (field: number, deleted: boolean): void =>
      indexes.wrote(Buffer.concat([prefix, Buffer.from(String(field))]), deleted);
    for (const field of upTo(32)) write(field, true);
    indexes.read(empty, startingWith(prefix), 1, true);
    for (const field of upTo(50)) write(field, false);
    most = Math.max(most, indexes.bytes);
  }
  expect(most).toBeGreaterThan(25_000);
  expect(most).toBeLessThanOrEqual(50_000);
});
