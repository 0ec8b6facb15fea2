import { describe, expect, it } from 'vitest';
import { emptyBackend, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

describe('close', () => {
  it('makes every method CLOSED, but itself', async () => {
    const backend = await emptyBackend();
    const [value, map, list, timers] = [
      backend.value('v'),
      backend.map('m'),
      backend.list('l'),
      backend.timers('t'),
    ];
    value.set(1, 1);
    timers.set(1, 1);
    const due = timers.due(1);
    const uses = [
      () => [backend.value('v')],
      () => backend.map('m'),
      () => backend.list('l'),
      () => backend.timers('t'),
      () => backend.states(),
      () => backend.drop('v'),
      () => backend.snapshot({ checkpointId: 1 }),
      () => backend.confirm(1),
      () => backend.prepare({ range: [] }),
      () => backend.rescale({ range: [], from: new Promise(() => {}) }),
      () => backend.load(),
      () => backend.drain(),
      () => backend.idle(),
      () => backend.compact(),
      () => backend.ready(),
      () => backend.stats(),
      () => value.get(1),
      () => value.set(1, 1),
      () => value.delete(1),
      () => value.entries(),
      () => value.prefetch([]),
      () => map.get(1, 1),
      () => map.set(1, 1, 1),
      () => map.delete(1, 1),
      () => map.entries(1),
      () => map.clear(1),
      () => map.keys(),
      () => list.push(1, 1),
      () => list.values(1),
      () => list.clear(1),
      () => list.keys(),
      () => timers.set(1, 1),
      () => timers.delete(1, 1),
      () => timers.peek(),
      () => timers.due(1),
      () => [...due],
    ];
    const closing = backend.close();
    await Promise.all(
      uses.map((use) => expect(async () => use(), String(use)).rejects.toThrow(coded('CLOSED'))),
    );
    await closing;
    for (const use of uses.slice(0, -1))
      await expect(async () => use(), String(use)).rejects.toThrow(coded('CLOSED'));
    await expect(backend[Symbol.asyncDispose]()).resolves.toBeUndefined();
  });

  it('fails a prefetch in flight', async () => {
    const backend = await emptyBackend();
    const loading = backend.value('v').prefetch(Array(10_000).keys());
    await Promise.all([expect(loading).rejects.toThrow(coded('CLOSED')), backend.close()]);
  });

  it('lets a checkpoint in flight finish', async () => {
    const cluster = await startCluster(1);
    cluster.ownerOf(1).value('v').set(1, 'kept');
    await Promise.all([cluster.checkpoint(), cluster.ownerOf(1).close()]);
    await cluster.restart(1);
    expect(cluster.ownerOf(1).value('v').get(1)).toBe('kept');
  });

  it('from inside a codec fails the write', async () => {
    const backend = await emptyBackend();
    const codec = { encode: () => (void backend.close(), new Uint8Array(1)), decode: () => 1 };
    expect(() => backend.value('v', { codec }).set(1, 1)).toThrow(coded('CLOSED'));
  });
});
