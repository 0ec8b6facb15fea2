import { expect, it, onTestFinished, vi } from 'vitest';
import { WorkerPool } from '../../../src/base/worker-pool.js';

it('starts all its threads before it queues tasks at one', async () => {
  const started = vi.fn();
  const pool = new WorkerPool('read', 3, 8);
  process.on('worker', started);
  onTestFinished(() => (process.off('worker', started), pool.close()));
  const task = { databases: [], keys: { bytes: new Uint8Array(), lengths: new Int32Array() }, maxBytes: 1 };
  await pool.run(task);
  expect(started).toHaveBeenCalledTimes(1);
  await Promise.all(Array.from({ length: 6 }, () => pool.run(task)));
  expect(started).toHaveBeenCalledTimes(3);
});
