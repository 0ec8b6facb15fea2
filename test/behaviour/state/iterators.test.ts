import type { Backend } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { emptyBackend, noise } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

const COUNT = 1500;

interface Case {
  name: string;
  add(backend: Backend, index: number): void;
  iterate(backend: Backend): Iterable<unknown>;
}

const cases: Case[] = [
  { name: 'value entries', add: (b, i) => b.value('s').set(i, i), iterate: (b) => b.value('s').entries() },
  { name: 'map entries', add: (b, i) => b.map('s').set('k', i, i), iterate: (b) => b.map('s').entries('k') },
  {
    name: 'map entries in reverse',
    add: (b, i) => b.map('s').set('k', i, i),
    iterate: (b) => b.map('s').entries('k', { reverse: true }),
  },
  { name: 'timers', add: (b, i) => b.timers('s').set(i, i), iterate: (b) => b.timers('s').entries() },
  { name: 'map keys', add: (b, i) => b.map('s').set(i, 'f', i), iterate: (b) => b.map('s').keys() },
  { name: 'list values', add: (b, i) => b.list('s').push('k', i), iterate: (b) => b.list('s').values('k') },
  { name: 'list keys', add: (b, i) => b.list('s').push(i, i), iterate: (b) => b.list('s').keys() },
];

describe.each(cases)('an iterator over $name', (state) => {
  async function filled(): Promise<Backend> {
    const backend = await emptyBackend();
    for (let index = 0; index < COUNT; index++) state.add(backend, index);
    return backend;
  }

  it('sees the state as it was at the call, whatever is written meanwhile', async () => {
    const backend = await filled();
    const before = [...state.iterate(backend)];
    const items = state.iterate(backend);
    backend.drop('s');
    const seen: unknown[] = [];
    for (const item of items) state.add(backend, COUNT + seen.push(item));
    expect(before).toHaveLength(COUNT);
    expect(seen).toEqual(before);
    expect(backend.stats().openIterators).toBe(0);
  });

  it('is released on break, on an exception and on close', async () => {
    const backend = await filled();
    for (const _ of state.iterate(backend)) {
      expect(backend.stats().openIterators).toBeGreaterThan(0);
      break;
    }
    expect(() => {
      for (const _ of state.iterate(backend)) throw new Error('mine');
    }).toThrow('mine');
    expect(backend.stats().openIterators).toBe(0);

    const unfinished = state.iterate(backend)[Symbol.iterator]();
    unfinished.next();
    await backend.close();
    expect(() => unfinished.next()).toThrow(coded('CLOSED'));
    expect(unfinished.return!()).toMatchObject({ done: true });
  });
});

describe('an iterator', () => {
  it('is released when its codec fails', async () => {
    const backend = await emptyBackend();
    const codec = {
      encode: () => Buffer.from('{'),
      decode: (bytes: Uint8Array) => JSON.parse(String(bytes)),
    };
    const state = backend.value('s', { codec });
    for (let key = 0; key < 100; key++) state.set(key, key);
    expect(() => [...state.entries()]).toThrow(coded('CODEC'));
    expect(backend.stats().openIterators).toBe(0);
  });

  it('reads large values a few at a time, and misses none', async () => {
    const list = (await emptyBackend()).list<Buffer>('s');
    for (let index = 0; index < 40; index++) list.push('k', noise(index, 2 ** 20));
    const before = process.memoryUsage().external;
    const [first] = list.values('k');
    expect(process.memoryUsage().external - before).toBeLessThan(10 * 2 ** 20);
    expect(first!.equals(noise(0, 2 ** 20))).toBe(true);
    expect(Array.from(list.values('k'), (item, index) => item.equals(noise(index, 2 ** 20)))).toEqual(
      Array(40).fill(true),
    );
  });
});
