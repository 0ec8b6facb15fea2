import { describe, expect, it } from 'vitest';
import { emptyBackend, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

const upTo = (length: number): number[] => Array.from({ length }, (_, index) => index);

describe('map state', () => {
  it('refuses to clear a range whose bound is misnamed', async () => {
    const map = (await emptyBackend()).map('m');
    map.set('k', 9, 'kept');
    expect(() => map.clear('k', { lt: 5 } as object)).toThrow(coded('INVALID'));
    expect(map.get('k', 9)).toBe('kept');
  });

  it.each([
    ['numbers numerically', [Number.MIN_SAFE_INTEGER, -(2 ** 32), -1, 0, 2, 10, 2 ** 31, 2 ** 32]],
    ['strings by code point', ['', '\0', '10', '2', 'Z', 'a', 'a\0', 'é', '\uffff', '😀']],
    ['integers before strings before bytes', [-(2n ** 63n), 1, 1n, 2, '', new Uint8Array(0)]],
  ])('orders %s', async (_, fields) => {
    const map = (await emptyBackend()).map('m');
    for (const field of fields.toReversed()) map.set('k', field, null);
    expect(Array.from(map.entries('k'), ([field]) => field)).toEqual(fields);
  });

  it('reads a range from its start up to, and without, its end', async () => {
    const map = (await emptyBackend()).map<number, null>('m');
    for (const field of upTo(5)) map.set('k', field, null);
    const fields = (start?: number, end?: number) =>
      Array.from(map.entries('k', { start, end }), ([field]) => field);
    expect([fields(1, 3), fields(3), fields(undefined, 1), fields(2, 2), fields(3, 1)]).toEqual([
      [1, 2],
      [3, 4],
      [0],
      [],
      [],
    ]);
  });

  it.each([5, 32, 33, 1500])('reads the same of %i fields in reverse, last first', async (count) => {
    const map = (await emptyBackend({ keyGroups: 1 })).map<number, number>('m');
    for (const key of ['j', 'k', 'l']) for (const field of upTo(count)) map.set(key, field, -field);
    for (const range of [{}, { start: 2 }, { end: count - 1 }, { start: 1, end: 3 }, { start: 3, end: 1 }]) {
      expect([...map.entries('k', { ...range, reverse: true })]).toEqual(
        [...map.entries('k', range)].reverse(),
      );
    }
    expect(() => map.entries('k', { reverse: 1 as never })).toThrow(coded('INVALID', /reverse/));
  });

  it.each([10, 20_000])(
    'clears a range of %i fields from its start up to, and without, its end',
    async (count) => {
      const map = (await emptyBackend()).map<number, number>('m');
      const fields = () => Array.from(map.entries('k'), ([field]) => field);
      for (const field of upTo(count)) map.set('k', field, field);
      map.clear('k', { start: 5, end: 1 });
      map.clear('k', { start: 2, end: count - 2 });
      expect(fields()).toEqual([0, 1, count - 2, count - 1]);
      expect([1, 2, count - 3, count - 2].map((field) => map.get('k', field))).toEqual([
        1,
        undefined,
        undefined,
        count - 2,
      ]);
      map.clear('k', { end: 1 });
      map.clear('k', { start: count - 1 });
      expect(fields()).toEqual([1, count - 2]);
    },
  );

  it.each([3, 512, 513, 2000])('forgets all %i fields on clear, and keeps later ones', async (fields) => {
    const map = (await emptyBackend()).map('m');
    for (const field of upTo(fields)) map.set('k', field, 'old');
    map.clear('k');
    map.set('k', 1, 'new');
    expect(map.get('k', fields - 1)).toBeUndefined();
    expect([...map.entries('k')]).toEqual([[1, 'new']]);
  });
});

describe('list state', () => {
  it('appends with one write and no read', async () => {
    const backend = await emptyBackend();
    const list = backend.list('l');
    for (const item of upTo(5000)) list.push('k', item);
    expect(backend.stats()).toMatchObject({ reads: 0, writes: 5000 });
    expect([...list.values('k')]).toEqual(upTo(5000));
  });

  it('pushes all of an iterable in order, or none of it', async () => {
    const list = (await emptyBackend()).list('l');
    list.push('k', 0);
    list.pushAll('k', new Set([1, { two: 2 }]));
    list.pushAll('k', list.values('k'));
    list.pushAll('empty', []);
    expect(() => list.pushAll('k', [3, Symbol('s')])).toThrow(coded('CODEC'));
    expect(() => list.pushAll('k', 'abc')).toThrow(coded('INVALID', /iterable/));
    expect(() => list.pushAll(0.5, [])).toThrow(coded('INVALID'));
    expect([...list.values('k')]).toEqual([0, 1, { two: 2 }, 0, 1, { two: 2 }]);
    expect([...list.keys()]).toEqual(['k']);
  });

  it.each([0, -1])('keeps its order through rescales when subtask %i has pushed far more', async (busy) => {
    const cluster = await startCluster(2);
    const keys = upTo(12);
    const backend = cluster.backends.at(busy)!;
    const own = upTo(100).find((key) => cluster.ownerOf(key) === backend)!;
    for (const item of upTo(100)) backend.list('other').push(own, item);
    for (const [round, parallelism] of [1, 3, 2].entries()) {
      for (const key of keys) cluster.ownerOf(key).list('l').push(key, round);
      await cluster.rescale(parallelism);
    }
    expect(keys.map((key) => [...cluster.ownerOf(key).list('l').values(key)])).toEqual(
      keys.map(() => [0, 1, 2]),
    );
  });

  it('shows the items that are left as older ones expire, whether it is read empty or not', async () => {
    let now = 0;
    const list = (await emptyBackend({ now: () => now, keyGroups: 1, shards: 1 })).list('l', { ttlMs: 3 });
    for (; now < 30; now++) {
      const pushes = (time: number): number[] =>
        Array<number>(time >= 0 && time % 10 < 5 ? 100 : 0).fill(time);
      list.pushAll('k', pushes(now));
      expect([...list.values('k')]).toEqual([now - 2, now - 1, now].flatMap(pushes));
      if (now % 10 === 7) list.clear('k');
    }
  });

  it('can be filled and cleared again and again', async () => {
    const list = (await emptyBackend()).list('l');
    for (const length of [3, 600, 0, 1, 40]) {
      for (const item of upTo(length)) list.push('k', item);
      expect([...list.values('k')]).toEqual(upTo(length));
      list.clear('k');
      expect([...list.keys()]).toEqual([]);
    }
  });
});
