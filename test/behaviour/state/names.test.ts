import { describe, expect, it } from 'vitest';
import { emptyBackend, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

const KEYS = Array.from({ length: 20 }, (_, index) => index);

describe('a named state', () => {
  it('keeps its kind and contents through rescales in which nobody opens it', async () => {
    const cluster = await startCluster(2);
    for (const key of KEYS) {
      const backend = cluster.ownerOf(key);
      backend.value('v').set(key, key);
      backend.map('m').set(key, 'f', key);
      backend.list('l').push(key, key);
      backend.timers('t').set(key, key);
    }
    await cluster.rescale(3);
    const backend = (await cluster.rescale(1))[0]!;
    expect(backend.states()).toEqual([
      { name: 'l', kind: 'list' },
      { name: 'm', kind: 'map' },
      { name: 't', kind: 'timers' },
      { name: 'v', kind: 'value' },
    ]);
    expect(() => backend.list('v')).toThrow(coded('INVALID', /"v" is value state, not list state/));
    expect(() => backend.value('t')).toThrow(coded('INVALID'));
    expect(
      KEYS.map((key) => [
        backend.value('v').get(key),
        backend.map('m').get(key, 'f'),
        ...backend.list('l').values(key),
      ]),
    ).toEqual(KEYS.map((key) => [key, key, key]));
    expect(Array.from(backend.timers('t').due(Infinity), ({ key }) => key)).toEqual(KEYS);
  });

  it('cannot be committed with a different kind in each subtask', async () => {
    const cluster = await startCluster(2);
    cluster.backends[0]!.value('x');
    cluster.backends[1]!.list('x');
    await expect(cluster.checkpoint()).rejects.toThrow(coded('INVALID', /"x"/));
  });

  it('is not listed if its options are refused', async () => {
    const backend = await emptyBackend();
    expect(() => backend.value('x', { ttlMs: 0 })).toThrow(coded('INVALID'));
    expect(backend.states()).toEqual([]);
  });
});

describe('drop', () => {
  it('empties a state that was never opened, for good, and frees its name', async () => {
    const cluster = await startCluster(1);
    for (const key of KEYS) cluster.ownerOf(key).value('x').set(key, key);
    for (const backend of await cluster.rescale(3)) backend.drop('x');
    const backend = (await cluster.rescale(1))[0]!;
    expect(backend.states()).toEqual([]);
    expect([...backend.value('x').entries()]).toEqual([]);
  });

  it('leaves earlier objects empty, and a write through one starts the state anew', async () => {
    const backend = await emptyBackend({ keyGroups: 1 });
    const [value, timers] = [backend.value('v'), backend.timers('t')];
    for (let key = 0; key < 1000; key++) value.set(key, key);
    timers.set('a', 1);
    timers.peek();
    for (const name of ['v', 't', 'unknown']) backend.drop(name);
    expect([value.get(999), timers.peek(), backend.states()]).toEqual([undefined, undefined, []]);
    timers.set('a', 2);
    expect(backend.states()).toEqual([{ name: 't', kind: 'timers' }]);
    expect(backend.timers('t').peek()).toEqual({ key: 'a', time: 2 });
  });

  it('lets the name take another kind, which an earlier object cannot write to', async () => {
    const backend = await emptyBackend();
    const value = backend.value('x');
    backend.drop('x');
    backend.list('x').push('k', 1);
    expect(() => value.set('k', 2)).toThrow(coded('INVALID'));
    expect([...backend.list('x').values('k')]).toEqual([1]);
  });
});
