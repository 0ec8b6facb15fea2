// After a lazy restore any read may need the store. A call that fails for that reason can be made again.
import { expect, it } from 'vitest';
import type { Backend } from 'keygroups';
import { HeldArrival } from '../../support/background.js';
import { noise, startCluster } from '../../support/cluster.js';
import { StoreOutage } from '../../support/outage.js';

const upTo = (length: number): number[] => Array.from({ length }, (_, index) => index);
const text = (seed: number, bytes: number): string => noise(seed, bytes).toString('hex');

/** Restores what `fill` wrote, from tables of which nothing has been fetched. */
async function restoredLazily(
  keyGroups: number,
  fill: (backend: Backend) => void,
): Promise<{ backend: Backend; outage: StoreOutage }> {
  const cluster = await startCluster(1, { keyGroups, shards: 1, memoryBytes: 2 ** 20 });
  fill(cluster.backends[0]!);
  await cluster.backends[0]!.compact();
  const outage = new StoreOutage(cluster.store);
  const options = { ...new HeldArrival().options, store: outage.path, cleanStart: true };
  const [backend] = await cluster.rescale(1, options);
  backend!.value('absent').get(0); // This opens the shard.
  return { backend: backend!, outage };
}

it.each(['a new loop', 'the same iterator'])(
  'fires every timer once when %s goes on after a failure',
  async (how) => {
    const { backend, outage } = await restoredLazily(2, (writer) => {
      for (const time of upTo(4000)) writer.timers('t').set(text(time, 100), time);
    });
    const timers = backend.timers('t');
    timers.peek();
    const due = timers.due(Infinity);
    const fired: number[] = [];
    const fireSome = (): boolean => {
      const iterator = (how === 'a new loop' ? timers.due(Infinity) : due)[Symbol.iterator]();
      for (let count = 0; count < 50; count++) {
        const { done, value } = iterator.next();
        if (done) return false;
        fired.push(value.time);
      }
      return true;
    };
    while (outage.during(fireSome));
    expect(outage.failures).toBeGreaterThan(0);
    expect(fired.join()).toBe(upTo(4000).join());
  },
);

it('does not end a scan that has failed as if it were complete', async () => {
  const { backend, outage } = await restoredLazily(2, (writer) => {
    for (const key of upTo(500)) writer.value('v').set(key, text(key, 500));
  });
  const entries = backend.value('v').entries();
  outage.begin();
  expect(() => [...entries]).toThrow(/ELOOP/);
  outage.end();
  expect(() => [...entries]).toThrow(/ELOOP/);
  expect(backend.stats().openIterators).toBe(0);
  expect(outage.after(() => [...backend.value('v').entries()])).toHaveLength(500);
});

it('drops all of a state or none of it', async () => {
  const { backend, outage } = await restoredLazily(16, (writer) => {
    for (const key of upTo(500)) writer.value('v').set(key, text(key, 500));
  });
  const state = backend.value('v');
  let seen = 0;
  for (const _ of state.entries()) if (++seen === 60) break; // The first key groups need the store no more.
  outage.during(
    () => backend.drop('v'),
    () => expect(outage.after(() => [...state.entries()])).toHaveLength(500),
  );
  expect([outage.failures, ...state.entries()]).toEqual([1]);
});

it('counts each update, push, clear and refreshing read once', async () => {
  const keys = upTo(12);
  const options = { ttlMs: 1e9, ttlRefresh: 'read' } as const;
  const { backend, outage } = await restoredLazily(16, (writer) => {
    for (const key of keys) {
      writer.value('v').set(key, [0, text(key, 9000)]);
      writer.list('l', options).push(key, text(key, 9000));
      for (const field of upTo(4)) writer.map('m').set(key, field, text(field, 9000));
    }
  });
  const [value, list, map] = [backend.value<[number]>('v'), backend.list('l', options), backend.map('m')];
  for (const key of keys) {
    outage.during(() => value.update(key, (old) => [old![0] + 1]));
    outage.during(() => list.push(key, 'last'));
    outage.during(() => map.clear(key, { start: 1 }));
    expect(outage.during(() => [...list.values(key)])).toEqual([text(key, 9000), 'last']);
    expect([value.get(key), outage.after(() => [...map.entries(key)].length)]).toEqual([[1], 1]);
  }
  expect(outage.failures).toBeGreaterThan(0);
});

it('needs no store for the sweep that writes set off', async () => {
  const { backend, outage } = await restoredLazily(2, (writer) => {
    for (const key of upTo(500)) writer.list('l', { ttlMs: 1e9 }).push(key, text(key, 500));
  });
  outage.begin();
  for (const item of upTo(2000)) backend.list('l', { ttlMs: 1e9 }).push('k', item);
  outage.end();
  expect(outage.after(() => [...backend.list('l').values('k')])).toEqual(upTo(2000));
});
