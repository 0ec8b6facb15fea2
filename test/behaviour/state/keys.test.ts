import { type Backend, type Key, keyGroupOf } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { emptyBackend, noise, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

const bytes = (...values: number[]): Uint8Array => new Uint8Array(values);
const LOOKALIKES: Key[] = [
  '',
  '\0',
  '\u0001',
  '1',
  'a',
  'a\0',
  'a\0b',
  'ab',
  1,
  1n,
  bytes(),
  bytes(0),
  bytes(97),
  bytes(97, 0),
];

/** Every method that takes a key. */
function usesOf(backend: Backend, key: Key): (() => unknown)[] {
  const [value, map, list, timers] = [
    backend.value('v'),
    backend.map('m'),
    backend.list('l'),
    backend.timers('t'),
  ];
  return [
    () => value.get(key),
    () => value.set(key, 1),
    () => value.delete(key),
    () => value.prefetch([key]),
    () => map.get(key, 1),
    () => map.set(key, 1, 1),
    () => map.delete(key, 1),
    () => map.entries(key),
    () => map.clear(key),
    () => list.push(key, 1),
    () => list.values(key),
    () => list.clear(key),
    () => timers.set(key, 1),
    () => timers.delete(key, 1),
  ];
}

describe('keys', () => {
  it('are not confused with keys or fields that they are a prefix of', async () => {
    const backend = await emptyBackend({ keyGroups: 1 });
    const [map, list] = [backend.map('m'), backend.list('l')];
    for (const [index, key] of LOOKALIKES.entries()) {
      list.push(key, index);
      for (const field of LOOKALIKES) map.set(key, field, index);
    }
    for (const [index, key] of LOOKALIKES.entries()) {
      expect([...list.keys()]).toHaveLength(LOOKALIKES.length - index);
      expect([...map.keys()]).toHaveLength(LOOKALIKES.length - index);
      expect([...list.values(key)]).toEqual([index]);
      expect(Array.from(map.entries(key), ([, value]) => value)).toEqual(LOOKALIKES.map(() => index));
      list.clear(key);
      map.clear(key);
    }
  });

  it('are not confused with the end of a state name', async () => {
    const backend = await emptyBackend({ keyGroups: 1 });
    const names = ['a', 'a\0', 'a ', 'a b', 'ab', 'a'.repeat(255)];
    for (const name of names) backend.value(name).set('b', name);
    for (const name of names) {
      expect([...backend.value(name).entries()]).toEqual([['b', name]]);
      backend.drop(name);
    }
  });

  it('outside the range are INVALID in every method', async () => {
    const start = keyGroupOf('ada') + 1;
    for (const use of usesOf(await emptyBackend({ range: { start, end: start + 1 } }), 'ada')) {
      await expect(async () => use()).rejects.toThrow(coded('INVALID', /"ada" is in key group .*subtaskOf/));
    }
  });

  it('that cannot be stored exactly are INVALID in every method', async () => {
    const backend = await emptyBackend();
    for (const key of [
      0.5,
      NaN,
      2 ** 53,
      2n ** 63n,
      '\ud800',
      null,
      undefined,
      {},
      [1],
      new Uint16Array(1),
    ] as Key[]) {
      const uses = [...usesOf(backend, key), () => backend.map('m').set(1, key, 1)];
      for (const use of uses) await expect(async () => use()).rejects.toThrow(coded('INVALID'));
    }
  });

  it('are copied, so a buffer can be reused', async () => {
    const state = (await emptyBackend()).value('v');
    const key = bytes(5);
    state.set(key, 'five');
    key[0] = 6;
    expect([...state.entries()]).toEqual([[bytes(5), 'five']]);
  });
});

describe('limits', () => {
  it('allow a key and a field of 16 KiB under the smallest budget, and refuse a byte more', async () => {
    const cluster = await startCluster(1, { memoryBytes: 2 ** 16 });
    const [name, longest] = ['n'.repeat(255), '\0'.repeat(2 ** 14)];
    const map = cluster.backends[0]!.map(name);
    map.set(longest, longest, noise(1, 8000));
    cluster.backends[0]!.timers('t').set(longest, 1);
    for (const tooLong of [`${longest}a`, 'é'.repeat(2 ** 13 + 1), new Uint8Array(2 ** 14 + 1)]) {
      expect(() => map.set(tooLong, 1, 1)).toThrow(coded('INVALID', /over the limit of 16384/));
      expect(() => map.set(1, tooLong, 1)).toThrow(coded('INVALID', /over the limit of 16384/));
    }
    const [restored] = await cluster.rescale(1);
    expect([...restored!.map(name).entries(longest)]).toEqual([[longest, noise(1, 8000)]]);
    expect(restored!.timers('t').peek()).toEqual({ key: longest, time: 1 });
  });

  it('allow a value of 64 MiB, and refuse a byte more', async () => {
    const codec = {
      encode: (length: number) => new Uint8Array(length),
      decode: (stored: Uint8Array) => stored.length,
    };
    const state = (await emptyBackend()).value('v', { codec });
    state.set('a', 2 ** 26);
    expect(() => state.set('a', 2 ** 26 + 1)).toThrow(coded('INVALID', /over the limit of 67108864/));
    expect(state.get('a')).toBe(2 ** 26);
  });

  it('refuse a state name that is empty, too long or ill-formed', async () => {
    const backend = await emptyBackend();
    for (const name of ['', 'é'.repeat(128), '\ud800'])
      expect(() => backend.value(name)).toThrow(coded('INVALID', /1 to 255 bytes/));
  });
});
