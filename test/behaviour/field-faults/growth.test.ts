// Unbounded growth that other engines shipped. Each test is named after the public report.
import { cpSync, rmSync, statSync } from 'node:fs';
import { expect, it } from 'vitest';
import {
  bytesUnder,
  cacheOf,
  type Contents,
  patiently,
  Rig,
  rows,
  set,
  snapshot,
} from '../../support/rig.js';

/** The peak of the second half, over that of the first. */
function growthOf(samples: number[]): number {
  const half = samples.length >> 1;
  return Math.max(...samples.slice(half)) / Math.max(...samples.slice(0, half));
}

it('apache/flink#24880: files and handles level off over 2,000 tiny checkpoints of rising keys', async () => {
  const rig = new Rig();
  const { job, backend, dir } = await rig.start();
  const state = backend.value<string, number>('v');
  const samples = { objects: [] as number[], handleBytes: [] as number[], cached: [] as number[] };
  for (let round = 0; round < 2000; round++) {
    state.set(round, rows(1, round)['key 0']!);
    state.delete(round - 50);
    const { handles } = await job.checkpoint([backend]);
    if (round % 7 > 0) continue;
    samples.objects.push((await rig.names('data', 'heads', 'checkpoints')).length);
    samples.handleBytes.push(JSON.stringify(handles).length);
    samples.cached.push(cacheOf(dir).length);
  }
  expect(Math.max(...samples.objects)).toBeLessThan(60);
  expect(Math.max(...samples.cached)).toBeLessThan(30);
  expect(growthOf(samples.handleBytes)).toBeLessThan(1.5);
  expect(Object.keys(await rig.restore())).toHaveLength(50);
});

it('apache/flink#20249: local disk stays bounded over 100 aborted snapshots', async () => {
  const rig = new Rig();
  const { job, backend, dir } = await rig.start();
  const versions = [rows(100, 1), rows(100, 2)];
  await job.checkpoint([backend]);
  /** Resolves to the bytes that only the cache keeps on disk: the database has let go of them. */
  async function abortOne(written: Contents): Promise<number> {
    set(backend, written);
    const controller = new AbortController();
    const aborted = job.checkpoint([backend], { signal: controller.signal });
    controller.abort('stop');
    await expect(aborted).rejects.toBe('stop');
    const cached = cacheOf(dir).map((path) => statSync(path, { throwIfNoEntry: false }));
    return cached.reduce((sum, file) => sum + (file?.nlink === 1 ? file.size : 0), 0);
  }
  for (let round = 0; round < 100; round++) await abortOne(versions[round % 2]!);
  // Of the 10 MB that were written.
  await expect.poll(() => abortOne(versions[0]!), patiently).toBeLessThan(1_000_000);
});

it('apache/flink#20249: local disk stays bounded over 100 crashes', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const contents = set(backend, rows(20));
  await job.checkpoint([backend]);
  const localBytes: number[] = [];
  let dir = rig.dir();
  for (let crash = 0; crash < 100; crash++) {
    const crashing = await rig.backend({ dir, memoryBytes: 2 ** 24 });
    set(crashing, rows(20, crash));
    await snapshot(job, crashing);
    // What a crash leaves: the directory as it is while open. crashes.test.ts kills real processes.
    const [from, to] = [dir, rig.dir()];
    await expect.poll(() => cpSync(from, to, { recursive: true }) ?? 'copied', patiently).toBe('copied');
    await crashing.close();
    rmSync(from, { recursive: true });
    dir = to;
    localBytes.push(bytesUnder(dir));
  }
  expect(growthOf(localBytes)).toBeLessThan(1.5);
  expect(await rig.restore(undefined, { dir })).toEqual(contents);
});
