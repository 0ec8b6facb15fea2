import { existsSync, readFileSync } from 'node:fs';
import { expect, it } from 'vitest';
import { noise } from '../../support/cluster.js';
import { patiently, Rig } from '../../support/rig.js';

const IO = '/proc/thread-self/io';
const bytesReadByThisThread = (): number => Number(/rchar: (\d+)/.exec(readFileSync(IO, 'latin1'))![1]);

it.runIf(existsSync(IO))("reads no other state's huge value to find a short list", async () => {
  const backend = await new Rig().backend({ memoryBytes: 2 ** 21 });
  const [lists, large] = [backend.list('lists'), backend.value<Buffer>('large')];
  for (let key = 0; key < 3000; key++) lists.push(key, noise(key, 100));
  await backend.compact();
  const { tableBytes } = backend.stats();
  // Two fill the memtables, and the third sets off their flush.
  for (let key = 0; key < 3; key++) large.set(key, noise(key, 2 ** 21));
  await expect.poll(() => backend.stats().tableBytes, patiently).toBeGreaterThan(tableBytes + 2 ** 21);

  const before = bytesReadByThisThread();
  for (let key = 0; key < 200; key++) expect([...lists.values(key)]).toHaveLength(1);
  expect(bytesReadByThisThread() - before).toBeLessThan(200 * 64 * 1024);
  expect(Array.from(large.entries(), ([key, value]) => value.equals(noise(key as number, 2 ** 21)))).toEqual([
    true,
    true,
    true,
  ]);
});
