import { describe, expect, it, vi } from 'vitest';
import { emptyBackend, noise, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

const PATIENTLY = { timeout: 60_000 };

describe('ttlMs', () => {
  it('expires each value, field and item that long after its last write', async () => {
    let now = 0;
    const backend = await emptyBackend({ now: () => now });
    const options = { ttlMs: 10 };
    const [value, map, list] = [
      backend.value('v', options),
      backend.map('m', options),
      backend.list('l', options),
    ];
    const seen = () => ({
      value: [value.get('k'), [...value.entries()].length],
      map: [map.get('k', 0), [...map.entries('k')].length, ...map.keys()],
      list: [...list.values('k'), ...list.keys()],
    });
    for (now of [0, 5]) {
      value.set('k', now);
      map.set('k', now, now);
      list.push('k', now);
    }
    now = 9;
    expect(seen()).toEqual({ value: [5, 1], map: [0, 2, 'k'], list: [0, 5, 'k'] });
    now = 10;
    expect(seen()).toEqual({ value: [5, 1], map: [undefined, 1, 'k'], list: [5, 'k'] });
    now = 15;
    expect(seen()).toEqual({ value: [undefined, 0], map: [undefined, 0], list: [] });
  });

  it('affects later writes only when it is added, changed or removed', async () => {
    let now = 0;
    const cluster = await startCluster(1, { now: () => now });
    for (const ttlMs of [undefined, 10, 100])
      cluster.backends[0]!.value('v', { ttlMs }).set(`${ttlMs}`, true);
    const backend = (await cluster.rescale(1))[0]!;
    now = 50;
    for (const ttlMs of [undefined, 1, 1000]) {
      expect(
        Array.from(backend.value<true, string>('v', { ttlMs }).entries(), ([key]) => key).sort(),
      ).toEqual(['100', 'undefined']);
    }
  });

  it.each([
    { writes: 40_000, bytes: 20, live: 2000, keyGroups: 128 },
    { writes: 4000, bytes: 20_000, live: 200, keyGroups: 1 },
  ])(
    'keeps $bytes-byte values of ever new keys at a steady number, even if the event loop never turns',
    async ({ writes, bytes, live, keyGroups }) => {
      let now = 0;
      const backend = await emptyBackend({ now: () => now, keyGroups });
      const state = backend.value('v', { ttlMs: live });
      let most = 0;
      for (; now < writes; now++) {
        state.set(now, noise(now, bytes));
        if (now % 100 === 0) most = Math.max(most, now - backend.stats().keysExpired);
      }
      expect(most).toBeLessThan(3 * live);
      expect([...state.entries()]).toHaveLength(live - 1);
    },
  );

  it('gives the disk space back', async () => {
    let now = 0;
    const backend = await emptyBackend({ now: () => now, shards: 1, memoryBytes: 2 ** 20 });
    const state = backend.value('v', { ttlMs: 500 });
    for (; now < 30_000; now++) state.set(now, noise(now, 1000));
    await vi.waitFor(() => expect(backend.stats().tableBytes).toBeLessThan((30_000 * 1000) / 4), PATIENTLY);
  });

  it('reclaims restored rows in the background, with no writes and no ttlMs', async () => {
    let now = 0;
    const cluster = await startCluster(1, { now: () => now });
    for (let key = 0; key < 1000; key++)
      cluster.backends[0]!.list('l', { ttlMs: key < 900 ? 10 : 20 }).push(key, key);
    const backend = (await cluster.rescale(1))[0]!;
    now = 10;
    const list = backend.list('l');
    await vi.waitFor(() => expect(backend.stats().keysExpired).toBe(900), PATIENTLY);
    now = 0; // What was only hidden would come back.
    expect([...list.keys()]).toHaveLength(100);
    backend.drop('l');
    expect(backend.stats().keysExpired).toBe(900);
  });

  it('deletes all that has expired when the backend is compacted', async () => {
    let now = 0;
    const backend = await emptyBackend({ now: () => now, shards: 1 });
    for (let key = 0; key < 3000; key++) backend.value('v', { ttlMs: key < 2990 ? 10 : 20 }).set(key, key);
    now = 10;
    await backend.compact();
    now = 0; // What was only hidden would come back.
    expect([...backend.value('v').entries()]).toHaveLength(10);
  });

  it.each(['the wall clock', "the caller's clock"])(
    'deletes the rows of a state that nobody opens, on %s',
    async (clock) => {
      let now = 0;
      const cluster = await startCluster(1, clock === 'the wall clock' ? {} : { now: () => now });
      const [writer] = cluster.backends;
      // Too few for a write to set off the sweep, and the event loop does not turn before the barrier.
      for (let key = 0; key < 200; key++) writer!.map('m', { ttlMs: key < 190 ? 1 : 1e9 }).set(key, 'f', key);
      const [backend] = await cluster.rescale(1);
      now = 1;
      await backend!.compact();
      expect(backend!.stats().keysExpired).toBe(190);
      const [early] = await cluster.rescale(1, { now: () => -1 }); // What was only hidden would come back.
      expect([...early!.map('m').keys()]).toHaveLength(10);
    },
  );

  it("never sweeps by the wall clock what was written under the caller's clock", async () => {
    const cluster = await startCluster(1, { now: () => 0 });
    for (const name of ['unopened', 'opened', 'written'])
      for (let key = 0; key < 100; key++) cluster.backends[0]!.value(name, { ttlMs: 10 }).set(key, key);
    const [onWallClock] = await cluster.rescale(1, { now: undefined });
    onWallClock!.value('opened', { ttlMs: 10 });
    for (let key = 100; key < 2000; key++) onWallClock!.value('written', { ttlMs: 1e9 }).set(key, key);
    await onWallClock!.compact();
    await (await cluster.rescale(1, { now: undefined }))[0]!.compact();
    const [backend] = await cluster.rescale(1);
    const counts = backend!.states().map(({ name }) => [name, [...backend!.value(name).entries()].length]);
    expect(Object.fromEntries(counts)).toEqual({ unopened: 100, opened: 100, written: 2000 });
  });

  it("does not sweep by the caller's clock a state of the wall clock that nobody opens", async () => {
    const cluster = await startCluster(1);
    cluster.backends[0]!.value('v', { ttlMs: 1e9 }).set('k', 1);
    await (await cluster.rescale(1, { now: () => Date.now() * 1000 }))[0]!.compact();
    expect((await cluster.rescale(1))[0]!.value('v').get('k')).toBe(1);
  });

  it('works with a clock that uses state itself', async () => {
    let tick = (): void => {};
    const backend = await emptyBackend({ memoryBytes: 2 ** 16, now: () => (tick(), 0) });
    const [state, other] = [backend.value('v', { ttlMs: 10 }), backend.value('other')];
    tick = () => {
      for (let key = 0; key < 100; key++) other.set(key, noise(key, 4000));
    };
    state.set('k', 'mine');
    expect(state.get('k')).toBe('mine');
  });

  it('is INVALID unless positive and finite, as is a clock that gives no time', async () => {
    let now = (): number => NaN;
    const backend = await emptyBackend({ now: () => now() });
    for (const ttlMs of [0, -1, NaN, Infinity])
      expect(() => backend.value('v', { ttlMs })).toThrow(coded('INVALID', /ttlMs/));
    for (now of [() => NaN, () => -Infinity, () => JSON.parse('{')]) {
      expect(() => backend.value('v', { ttlMs: 1 }).set('k', 1)).toThrow(coded('INVALID', /now\(\)/));
    }
  });
});
