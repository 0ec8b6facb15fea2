import { openBackend } from 'keygroups';
import { expect, it } from 'vitest';
import { interceptRocksDB } from '../../support/intercepted-calls.js';
import { freshJob } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';

/** The memory that RocksDB may use in each shard under `dir` that is opening or open, and their highest sum. */
function watchBudgets(dir: string): { open: Map<unknown, number>; peakBytes: number } {
  const budgets = { open: new Map<unknown, number>(), peakBytes: 0 };
  const watched = new Set<unknown>();
  interceptRocksDB('db_init', (real, path) => {
    const db = real(path);
    if (String(path).startsWith(dir) && String(path).includes('shard-')) watched.add(db);
    return db;
  });
  interceptRocksDB('db_open', (real, db, options, opened) => {
    if (watched.has(db)) budgets.open.set(db, options.memtableMemoryBudget + options.cacheSize);
    const sum = [...budgets.open.values()].reduce((total, one) => total + one, 0);
    budgets.peakBytes = Math.max(budgets.peakBytes, sum);
    return real(db, options, opened);
  });
  interceptRocksDB('db_close', (real, db, closed) =>
    real(db, (error: unknown) => (budgets.open.delete(db), closed(error))),
  );
  return budgets;
}

/** What RocksDB gets in a backend of one shard. */
async function budgetFor(memoryBytes: number): Promise<number> {
  const dir = tempDir();
  const budgets = watchBudgets(dir);
  await (await openBackend({ store: tempDir(), dir, from: null, shards: 1, memoryBytes })).close();
  return budgets.peakBytes;
}

it('divides one budget among the open partitions, and keeps to it through rebalances', async () => {
  const job = await freshJob(4);
  const memoryBytes = 64 * 2 ** 20;
  const quarter = await budgetFor(memoryBytes / 4);
  expect(quarter).toBeGreaterThan(memoryBytes / 16);
  const dir = tempDir();
  const budgets = watchBudgets(dir);
  const member = job.start({ dir, memoryBytes });
  const holds = (partitions: number) =>
    member.until(() => {
      expect(member.open()).toHaveLength(partitions);
      expect([...budgets.open.values()]).toEqual(Array(partitions).fill(quarter));
    });
  await holds(4);
  const other = job.start();
  await holds(2);
  await other.stop();
  await holds(4);
  await member.stop();
  expect([budgets.peakBytes, budgets.open.size]).toEqual([4 * quarter, 0]);
});
