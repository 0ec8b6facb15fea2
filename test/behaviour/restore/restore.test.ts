import { type Backend, planRestore, type Progress } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { type Cluster, noise, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';
import { countRocksDB } from '../../support/intercepted-calls.js';

const KEYS = 3000;

async function filled(parallelism: number, shards = 1): Promise<Cluster> {
  const cluster = await startCluster(parallelism, { shards, cleanStart: true });
  for (let key = 0; key < KEYS; key++) cluster.ownerOf(key).value('v').set(key, noise(key, 100));
  return cluster;
}

const sum = (backends: Backend[], read: (backend: Backend) => number): number =>
  backends.reduce((total, backend) => total + read(backend), 0);
const keysIn = (backend: Backend): number => [...backend.value('v').entries()].length;

describe('a restore', () => {
  it.each(['auto', 'merge', 'copy'] as const)(
    'under %s follows its plan, and touches no key on the main thread',
    async (strategy) => {
      const cluster = await filled(3);
      const checkpoint = await cluster.checkpoint();
      const onRows = countRocksDB('db_get_many_sync', 'batch_put', 'batch_del', 'db_query', 'iterator_init');
      const options = { strategy, overlapThreshold: 0 };
      const backends = await cluster.restart(2, { ...options, workers: 2 });
      const more = strategy === 'copy' ? [] : await cluster.restart(4, options);
      for (const backend of more) await backend.idle();

      expect(onRows.calls).toBe(0);
      expect(sum(backends, ({ restored }) => restored.keysMerged)).toBeGreaterThan(0);
      expect(sum(more, ({ restored }) => restored.keysClipped) > 0).toBe(strategy !== 'copy');
      for (const { range, restored } of [...backends, ...more]) {
        expect(restored.plan).toEqual(planRestore(checkpoint, range, options));
        expect(restored.bytesDownloaded).toBe(restored.plan.bytes);
      }
      expect(sum(cluster.backends, keysIn)).toBe(KEYS);
      expect(onRows.calls).toBeGreaterThan(0);
    },
  );

  it('along the grid downloads each byte once, and clips and merges nothing', async () => {
    const cluster = await filled(1, 4);
    const { bytes } = await cluster.checkpoint();
    const backends = await cluster.restart(4, { strategy: 'merge' });
    expect(sum(backends, ({ restored }) => restored.bytesDownloaded)).toBe(bytes);
    expect(sum(backends, ({ restored }) => restored.keysClipped + restored.keysMerged)).toBe(0);
    expect(sum(backends, keysIn)).toBe(KEYS);
  });

  it.each([
    { strategy: 'auto', clip: 'point', background: true, clipped: KEYS },
    { strategy: 'merge', clip: 'point', background: false, clipped: KEYS },
    { strategy: 'auto', clip: 'range', background: false, clipped: 0 },
  ] as const)(
    'under $strategy deletes $clipped strays by $clip clipping',
    async ({ background, clipped, ...options }) => {
      const backends = await (await filled(1)).rescale(2, options);
      expect(backends[1]!.stats().clipping).toBe(background);
      expect(sum(backends, keysIn)).toBe(KEYS);
      for (const backend of backends) await backend.idle();
      expect(backends.map((backend) => backend.stats().clipping)).toEqual([false, false]);
      expect(sum(backends, ({ restored }) => restored.keysClipped)).toBe(clipped);
      expect(sum(backends, keysIn)).toBe(KEYS);
    },
  );

  it('reports progress to the end of each phase', async () => {
    const last = new Map<string, Progress>();
    await (await filled(2)).rescale(1, { onProgress: (progress) => last.set(progress.phase, progress) });
    expect([...last.keys()].sort()).toEqual(['fetch', 'merge', 'open']);
    for (const { done, total } of last.values()) expect(done).toBe(total);
  });

  it.each(['fetch', 'merge'])('that is stopped in its %s phase frees the directory', async (phase) => {
    const cluster = await filled(3);
    await cluster.checkpoint();
    const stop = new AbortController();
    const onProgress = (progress: Progress): void => {
      if (progress.phase === phase) stop.abort(new Error('mine'));
    };
    await expect(cluster.restart(1, { signal: stop.signal, onProgress })).rejects.toThrow('mine');
    const failing = (progress: Progress): unknown => progress.phase === phase && JSON.parse('{');
    await expect(cluster.restart(1, { onProgress: failing })).rejects.toThrow(coded('INVALID', /onProgress/));
    expect(sum(await cluster.restart(1), keysIn)).toBe(KEYS);
  });
});
