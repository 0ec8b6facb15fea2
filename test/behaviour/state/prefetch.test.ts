import type { Backend } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { type ClusterOptions, noise, startCluster } from '../../support/cluster.js';

const upTo = (length: number): number[] => Array.from({ length }, (_, index) => index);

/** A backend with nothing in its cache, whose state `v` has a value for each key. */
async function cold(
  keys: number[],
  valueOf: (key: number) => unknown,
  options?: ClusterOptions,
): Promise<Backend> {
  const cluster = await startCluster(1, options);
  const state = cluster.backends[0]!.value('v');
  for (const key of keys) state.set(key, valueOf(key));
  return (await cluster.rescale(1))[0]!;
}

describe('prefetch', () => {
  it('serves the gets that follow from memory, those of absent keys too', async () => {
    const backend = await cold(upTo(5000), String);
    const state = backend.value('v');
    await state.prefetch(new Set(upTo(6000)).values());
    expect(upTo(6000).map((key) => state.get(key))).toEqual(
      upTo(6000).map((key) => (key < 5000 ? String(key) : undefined)),
    );
    expect(backend.stats()).toMatchObject({ reads: 6000, cacheHits: 6000 });
  });

  it('loads more bytes than one read returns', async () => {
    const keys = upTo(220);
    const backend = await cold(keys, (key) => noise(key, 100_000), { memoryBytes: 2 ** 29 });
    const state = backend.value<Buffer>('v');
    await state.prefetch(keys);
    expect(keys.every((key) => state.get(key)!.equals(noise(key, 100_000)))).toBe(true);
    expect(backend.stats().cacheHits).toBe(keys.length);
  });

  it('leaves values that are too large for the cache to get', async () => {
    const backend = await cold(upTo(3), (key) => noise(key, 20_000), { memoryBytes: 2 ** 16 });
    await backend.value('v').prefetch(upTo(3));
    expect(backend.value('v').get(2)).toEqual(noise(2, 20_000));
  });

  // The cache's two generations hold about 100 kB each here.
  describe.each([0, 150, 500])('when %i kB of other writes pass through the cache', (kilobytes) => {
    it.each<[string, (backend: Backend) => void, unknown]>([
      ['set', (backend) => backend.value('v').set(7, 'new'), 'new'],
      [
        'set too large to cache',
        (backend) => backend.value('v').set(7, 'n'.repeat(20_000)),
        'n'.repeat(20_000),
      ],
      ['delete', (backend) => backend.value('v').delete(7), undefined],
      ['drop', (backend) => backend.drop('v'), undefined],
    ])('loses to a %s made while it is in flight', async (_, write, expected) => {
      const backend = await cold(upTo(600), () => 'old', { keyGroups: 1, memoryBytes: 2 ** 16 });
      await backend.value('v').prefetch([8]); // Starts the thread.
      const loading = backend.value('v').prefetch([7]);
      // Gives the read time to see the old value, while its result cannot be delivered.
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
      write(backend);
      for (const key of upTo(kilobytes)) backend.value('other').set(key, noise(key, 1000));
      await loading;
      expect(backend.value('v').get(7)).toBe(expected);
    });
  });
});
