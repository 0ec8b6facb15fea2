import { describe, expect, it, onTestFinished, vi } from 'vitest';
import type { Backend } from 'keygroups';
import { Rig } from '../../support/rig.js';
import { type Reads, watchReads } from './shard-work.js';

/** Restores `idle` states with nothing to expire and then one with `expired` rows, under a fake timer. */
async function restored(idle: number, expired: number): Promise<{ backend: Backend; work: Reads }> {
  const rig = new Rig();
  const options = { memoryBytes: 2 ** 24 };
  const job = await rig.job();
  const writer = await rig.backend({ ...options, now: () => 0 });
  const names = Array.from({ length: idle }, (_, index) => `idle ${index}`);
  for (const name of names) writer.value(name, { ttlMs: 100 }).set('k', 0);
  for (let key = 0; key < expired; key++) writer.value('tokens', { ttlMs: 1 }).set(key, 0);
  await job.checkpoint([writer]);
  await writer.close();
  const work = watchReads();
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
  onTestFinished(() => void vi.useRealTimers());
  const backend = await rig.backend({ ...options, now: () => 1 });
  return { backend, work };
}

describe('the background sweep', () => {
  it('reads little in one turn however many states there are, and finds the one that has expired', async () => {
    const { backend, work } = await restored(1000, 5000);
    let turns = 0;
    for (; backend.stats().keysExpired < 5000 && turns < 150; turns++) {
      work.queries = work.rowsRead = 0;
      vi.advanceTimersToNextTimer();
      expect(work.queries).toBeLessThan(150);
      expect(work.rowsRead).toBeLessThan(1200);
    }
    expect(backend.stats().keysExpired).toBe(5000);
  });

  it('hardly pauses while it deletes, and then reads no more', async () => {
    const { backend, work } = await restored(0, 20_000);
    vi.advanceTimersByTime(100);
    expect(backend.stats().keysExpired).toBe(20_000);
    work.queries = 0;
    vi.advanceTimersByTime(10_000);
    expect(work.queries).toBe(0);
  });

  it('does not read states that are new and have nothing due', async () => {
    const { backend, work } = await restored(0, 0);
    for (let state = 0; state < 100; state++) backend.value(`new ${state}`, { ttlMs: 10 }).set('k', 0);
    vi.advanceTimersByTime(10_000);
    expect(work.queries).toBe(0);
  });
});
