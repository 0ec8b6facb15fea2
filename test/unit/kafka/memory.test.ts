import { expect, it, vi } from 'vitest';
import type { BackendOptions } from '../../../src/backend/types.js';
import { freshJob } from '../../support/kafka-consumer.js';

/** The `memoryBytes` of the backends that are opening or open, and the highest sum that they reached. */
const ledger = vi.hoisted(() => ({ dir: '', open: new Map<string, number>(), peakBytes: 0 }));

vi.mock('../../../src/backend/open-backend.js', async (importOriginal) => {
  const { openBackend } = await importOriginal<typeof import('../../../src/backend/open-backend.js')>();
  return {
    async openBackend(options: BackendOptions) {
      if (!options.dir.startsWith(ledger.dir)) return openBackend(options);
      ledger.open.set(options.dir, options.memoryBytes!);
      ledger.peakBytes = Math.max(
        ledger.peakBytes,
        [...ledger.open.values()].reduce((sum, one) => sum + one),
      );
      const backend = await openBackend(options);
      const close = backend.close.bind(backend);
      backend.close = () => close().finally(() => ledger.open.delete(options.dir));
      return backend;
    },
  };
});

it('divides one budget among the open partitions, and keeps to it through rebalances', async () => {
  const job = await freshJob(4);
  const memoryBytes = 64 * 2 ** 20;
  const member = job.start({ memoryBytes });
  ledger.dir = member.dir;
  const holds = (partitions: number) =>
    member.until(() => {
      expect(member.open()).toHaveLength(partitions);
      expect([...ledger.open.values()]).toEqual(Array(partitions).fill(memoryBytes / 4));
    });
  await holds(4);
  const other = job.start();
  await holds(2);
  await other.stop();
  await holds(4);
  await member.stop();
  expect([ledger.peakBytes, ledger.open.size]).toEqual([memoryBytes, 0]);
});
