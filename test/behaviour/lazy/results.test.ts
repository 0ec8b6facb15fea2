import { rmSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { type Backend, planRestore, rangeOf } from 'keygroups';
import { MAX_LOGGED_BYTES } from '../../../src/shards/remote/lazy-restore.js';
import { cacheOf, contentsOf, dataOf, patiently, recorded } from '../../support/rig.js';
import { change, dump, keyOf, KEYS, LazyRig, TIGHT, VALUES } from './support.js';

describe('a lazy restore', () => {
  it.each([
    [1, 3],
    [3, 1],
  ])('gives what an eager one does from %i to %i, before and after its files arrive', async (from, to) => {
    const rig = await LazyRig.filled(from);
    const range = rangeOf(to >> 1, to);
    const eager = await rig.backend({ range });
    const { backend, arrive } = await rig.held({ range, ...TIGHT });
    expect(change(backend, 0)).toEqual(change(eager, 0));
    expect(dump(backend)).toEqual(dump(eager));
    expect(backend.stats().shardsRemote).toBe(backend.stats().shards);

    const arriving = arrive();
    for (let round = 1; round < 4; round++) {
      expect(change(backend, round)).toEqual(change(eager, round));
      await new Promise((resolve) => setTimeout(resolve, 10));
    }
    await arriving;
    expect(backend.stats()).toMatchObject({ shardsRemote: 0, bytesRemote: 0 });
    const { blockingReads } = backend.stats();
    expect(dump(backend)).toEqual(dump(eager));
    expect(backend.stats().blockingReads).toBe(blockingReads);
  });

  it('takes checkpoints before its files arrive, which keep those files and restore lazily too', async () => {
    const rig = await LazyRig.filled();
    const { checkpoint } = rig;
    const job = await rig.job({ retain: 1 });
    const eager = await rig.backend();
    let { backend, arrive } = await rig.held();
    for (let round = 0; round < 4; round++) {
      change(eager, round);
      change(backend, round);
      const taken = await job.checkpoint([backend]);
      await job.collect();
      expect(dataOf(taken, 'sst').sort()).toEqual(dataOf(checkpoint, 'sst').sort());
      if (round % 2 === 1) ({ backend, arrive } = await rig.held());
    }
    expect(dump(backend)).toEqual(dump(eager));
    expect(dump(await rig.backend())).toEqual(dump(eager));

    await arrive();
    change(eager, 4);
    change(backend, 4);
    await job.checkpoint([backend]);
    expect(dump(await rig.backend())).toEqual(dump(eager));
  });

  it('finishes a scan as it began, after the swap and after its files have been collected', async () => {
    const rig = await LazyRig.filled();
    const { checkpoint } = rig;
    const job = await rig.job({ retain: 1 });
    const { backend, arrive } = await rig.held();
    const scan = backend.value<string, string>('v').entries()[Symbol.iterator]();
    const seen = [scan.next().value];
    for (let index = 0; index < KEYS; index++) backend.value('v').delete(keyOf(index));
    await job.checkpoint([backend]); // The deletes reach the overlay, so the scan has to hold on to its engines.
    await arrive();
    await backend.compact();
    await job.checkpoint([backend]);
    await job.collect();
    const old = dataOf(checkpoint, 'sst');
    expect((await rig.names('data')).filter((name) => old.includes(name))).toEqual([]);
    for (let next = scan.next(); !next.done; next = scan.next()) seen.push(next.value);
    expect(Object.fromEntries(seen)).toEqual(VALUES);
  });

  it('fetches blocks, and none for keys that are ready', async () => {
    const rig = await LazyRig.filled();
    const blocked = recorded('keygroups:blocking-read');
    const { backend } = await rig.held();
    const { plan } = backend.restored;
    expect(backend.stats().bytesRemote).toBe(plan.bytes);

    const keys = [0, 10, 21, 530].map(keyOf);
    await backend.ready(keys);
    for (const key of keys) {
      expect(backend.value('v').get(key)).toBe(VALUES[key]);
      expect([...backend.map('m').entries(key), ...backend.list('l').values(key)].length > 0).toBe(
        key !== keyOf(21),
      );
    }
    expect(backend.timers('t').peek()).toEqual({ key: expect.any(String), time: 0 });
    await backend.value('v').prefetch([keyOf(777)]);
    expect(backend.value('v').get(keyOf(777))).toBe(VALUES[keyOf(777)]);
    expect(backend.stats().blockingReads).toBe(0);

    expect(contentsOf(backend)).toEqual(VALUES);
    // The reads above may have fetched every block, so only a backend that has read nothing is sure to block.
    const { backend: cold } = await rig.held();
    expect(contentsOf(cold)).toEqual(VALUES);
    await Promise.resolve();
    expect(cold.stats().blockingReads).toBeGreaterThan(0);
    expect(backend.stats().blockingReads + cold.stats().blockingReads).toBe(blocked.length);
  });

  it('does not block on a ready map that is read backwards, or on timers behind those that were deleted', async () => {
    const rig = new LazyRig('directory');
    const job = await rig.job({ keyGroups: 1 });
    const first = await rig.backend({ shards: 1 });
    const timerKey = (time: number): string => `${time} ${VALUES[keyOf(time % KEYS)]!.slice(0, 100)}`;
    for (let key = 0; key < 9; key++) first.map('m').set(key, 'field', Buffer.alloc(20_000, key));
    for (let time = 0; time < 9000; time++) first.timers('t').set(timerKey(time), time);
    await first.compact();
    await job.checkpoint([first]);

    const { backend } = await rig.held({ shards: 1 });
    for (let time = 0; time < 4000; time++) backend.timers('t').delete(timerKey(time), time);
    await job.checkpoint([backend]);
    await backend.ready([5]);
    expect([...backend.map('m').entries(5, { reverse: true })]).toHaveLength(1);
    expect(backend.timers('t').peek()?.time).toBe(4000);
    expect(backend.stats().blockingReads).toBe(0);
  });

  it('drops a state before its files arrive, and leaves the expiry sweep until they have', async () => {
    const rig = await LazyRig.filled();
    const job = await rig.job();
    let now = 0;
    const { backend, arrive } = await rig.held({ now: () => now });
    const brief = backend.value('brief', { ttlMs: 10 });
    for (let key = 0; key < 1000; key++, now++) brief.set(key, key);
    expect(backend.stats()).toMatchObject({ blockingReads: 0, keysExpired: 0 });
    expect([brief.get(0), brief.get(999)]).toEqual([undefined, 999]);

    backend.drop('m');
    backend.map('m').set(keyOf(0), 1, 'new');
    const fields = (from: Backend): unknown =>
      [...from.map('m').keys()].map((key) => [...from.map('m').entries(key)]);
    await job.checkpoint([backend]);
    for (const side of [backend, await rig.backend()]) expect(fields(side)).toEqual([[[1, 'new']]]);
    await Promise.all([backend.compact(), arrive()]);
    expect(backend.stats().keysExpired).toBe(991);
    expect(fields(backend)).toEqual([[[1, 'new']]]);
  });

  it('refuses wrong keys in ready, whether or not anything is remote', async () => {
    const rig = await LazyRig.filled();
    const range = rangeOf(0, 128);
    for (const backend of [await rig.backend({ range }), (await rig.held({ range })).backend]) {
      for (const keys of ['key', null, 7, [{}], Buffer.of(1), Object.keys(VALUES)])
        await expect(backend.ready(keys as never)).rejects.toMatchObject({ code: 'INVALID' });
      await backend.close();
      await expect(backend.ready()).rejects.toMatchObject({ code: 'CLOSED' });
    }
    await expect(rig.backend({ lazy: 'yes' as never })).rejects.toMatchObject({ code: 'INVALID' });
  });

  it('reports its progress until all is local, and reuses what the directory has', async () => {
    const rig = await LazyRig.filled();
    const { checkpoint } = rig;
    const [dir, events, progress] = [rig.dir(), recorded('keygroups:arrival'), [] as number[]];
    const { bytes } = planRestore(checkpoint, rangeOf(0, 1), { lazy: true });
    const first = await rig.backend({
      dir,
      lazy: true,
      onProgress: ({ phase, done }) => phase === 'fetch' && progress.push(done),
    });
    await first.idle();
    expect(events.at(-1)).toMatchObject({ dir, shardsRemote: 0, bytesRemote: 0, bytesTotal: bytes });
    expect(progress.at(-1)).toBe(bytes);
    expect(first.restored).toMatchObject({ lazy: true, bytesDownloaded: bytes, bytesReused: 0 });
    await first.close();

    rmSync(cacheOf(dir, 'sst')[0]!);
    const { backend, arrive } = await rig.held({ dir });
    expect(contentsOf(backend)).toEqual(VALUES);
    await arrive();
    expect(backend.restored.bytesReused).toBeGreaterThan(0);
    expect(contentsOf(backend)).toEqual(VALUES);
  });

  it('waits for its files before the first checkpoint into another store', async () => {
    const [old, fresh] = [await LazyRig.filled(), new LazyRig('directory')];
    const job = await fresh.job();
    const { backend, arrive } = await fresh.held({ fromStore: old.raw });
    change(backend, 0);
    const expected = dump(backend);
    const committed = job.checkpoint([backend]);
    change(backend, 1);
    await expect.poll(() => fresh.names('data'), patiently).not.toEqual([]); // The overlay's logs need no wait.
    await arrive();
    await committed;
    expect(dump(await fresh.backend())).toEqual(expected);
  });

  it('is eager for a shard whose logs are too large to keep in memory', async () => {
    const rig = await LazyRig.filled();
    const job = await rig.job();
    const { backend: first } = await rig.held();
    const large = Buffer.alloc(MAX_LOGGED_BYTES, 1);
    first.value('large').set('key', large);
    await job.checkpoint([first]);
    const { backend } = await rig.held();
    expect(backend.stats().shardsRemote).toBe(1);
    expect(large.equals(backend.value<Buffer>('large').get('key')!)).toBe(true);
  });

  it('is eager where it has to be, and says why', async () => {
    const rig = await LazyRig.filled(3);
    expect((await rig.backend({ lazy: true, from: null })).restored).toMatchObject({
      lazy: false,
      eagerBecause: expect.stringContaining('no stored'),
    });
    for (const [options, why] of [
      [{ store: rig.store }, 'another thread cannot open'],
      [{ strategy: 'merge' }, 'needs every file'],
    ] as const) {
      const backend = await rig.backend({ lazy: true, ...options });
      expect(backend.restored).toMatchObject({ lazy: false, eagerBecause: expect.stringContaining(why) });
      expect(contentsOf(backend)).toEqual(VALUES);
    }
    const { restored } = await rig.backend();
    expect([restored.lazy, restored.eagerBecause]).toEqual([false, undefined]);
  });

  it('restores eagerly just the shards that have to merge, and clips the others by range', async () => {
    const rig = await LazyRig.filled(3);
    const options = {
      shards: 4,
      range: { start: 0, end: 64 },
      overlapThreshold: 0.4,
      clip: 'range',
    } as const;
    const { backend, arrive } = await rig.held(options);
    expect(backend.restored.keysMerged).toBeGreaterThan(0);
    expect(backend.stats()).toMatchObject({ shards: 2, shardsRemote: 1 });
    const expected = dump(await rig.backend(options));
    expect(dump(backend)).toEqual(expected);
    await arrive();
    expect(dump(backend)).toEqual(expected);
  });
});
