import { describe, expect, it } from 'vitest';
import { startCluster } from '../../support/cluster.js';

describe('writeBackRows', () => {
  const KEYS = 4096; // Whole batches, so that none waits when its key comes round again.
  const ROUNDS = 20;

  /** Counts on every key, and resolves to the sequence number that RocksDB had reached at the barrier. */
  async function writesReachingRocksDb(writeBackRows: number): Promise<number> {
    const cluster = await startCluster(1, { shards: 1, writeBackRows });
    const backend = cluster.backends[0]!;
    const counts = backend.value<number>('counts');
    for (let write = 0; write < KEYS * ROUNDS; write++)
      counts.set(write % KEYS, (counts.get(write % KEYS) ?? 0) + 1);
    const [restored] = await cluster.rescale(1);
    expect([...restored!.value('counts').entries()].filter(([, count]) => count === ROUNDS)).toHaveLength(
      KEYS,
    );
    return restored!.restored.checkpoint.handles[0].shards[0].sequence;
  }

  it('lets a rewritten row reach RocksDB once per barrier, and loses none', async () => {
    expect(await writesReachingRocksDb(0)).toBe(KEYS * ROUNDS);
    expect(await writesReachingRocksDb(KEYS)).toBe(2 * KEYS);
  });

  it('writes the rows that are over the limit as usual', async () => {
    expect(await writesReachingRocksDb(1000)).toBe(2 * 1000 + (KEYS - 1000) * ROUNDS);
  });
});
