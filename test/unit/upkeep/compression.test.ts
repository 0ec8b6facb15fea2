import { randomBytes } from 'node:crypto';
import { setTimeout } from 'node:timers/promises';
import { expect, it, onTestFinished, vi } from 'vitest';
import type { Backend, Job } from 'keygroups';
import { LocalEngine } from '../../../src/shards/local-engine.js';
import { ShardWorkers } from '../../../src/shards/workers.js';
import { type Contents, contentsOf, patiently, recorded, Rig, rows, set } from '../../support/rig.js';

const memoryBytes = 2 ** 20;

/** Writes until RocksDB has compacted a table into its last level. */
async function fillLastLevel(job: Job, backend: Backend, write: (round: number) => void): Promise<void> {
  for (let round = 0; !JSON.stringify(await job.checkpoint([backend])).includes('"level":6'); round++) {
    write(round);
    await backend.drain();
  }
}

function spyOnOpens(): () => boolean[] {
  const open = vi.spyOn(LocalEngine, 'open');
  onTestFinished(() => void vi.restoreAllMocks());
  return () => open.mock.calls.map(([, , budget]) => budget?.uncompressed === true);
}

it('stops compressing in a flood that compactions fall behind, and makes up for it afterwards', async () => {
  const [rig, events, opens] = [new Rig(), recorded('keygroups:rebuild'), spyOnOpens()];
  const isBehind = vi.spyOn(LocalEngine.prototype, 'isBehind', 'get').mockReturnValue(false);
  const backend = await rig.backend({ memoryBytes, upkeep: { periodMs: 20, garbageShare: 2 } });
  const written: Contents = {};
  const flood = async (): Promise<void> => {
    Object.assign(written, set(backend, rows(400, 0, Object.keys(written).length)));
    await Promise.all([backend.drain(), setTimeout(20)]);
  };
  while (isBehind.mock.calls.length < 2) await flood();
  expect(opens()).toEqual([false]);

  isBehind.mockReturnValue(true);
  while (opens().length === 1) await flood();
  await flood();
  expect(opens().slice(0, 2)).toEqual([false, true]);

  await expect.poll(() => events, patiently).toMatchObject([{ reason: 'compression' }]);
  expect(contentsOf(backend)).toEqual(written);
  await (await rig.job()).checkpoint([backend]);
  expect(await rig.restore()).toEqual(written);
});

it('compresses, once, what an earlier backend left uncompressed', async () => {
  const rig = new Rig();
  const job = await rig.job();
  const open = LocalEngine.open.bind(LocalEngine);
  const spy = vi
    .spyOn(LocalEngine, 'open')
    .mockImplementation((site, cut) => open(site, cut, { ...site.budgetOf(cut.range), uncompressed: true }));
  const first = await rig.backend({ memoryBytes }).finally(() => spy.mockRestore());
  const written: Contents = {};
  await fillLastLevel(job, first, (round) => Object.assign(written, set(first, rows(400, 0, 400 * round))));
  const before = (await job.latest())!;

  const second = await rig.backend({ memoryBytes });
  await second.idle();
  expect((await job.checkpoint([second])).bytes).toBeLessThan(0.7 * before.bytes);

  const third = await rig.backend({ memoryBytes });
  await third.idle();
  expect([second, third].map((backend) => backend.stats().rebuilds)).toEqual([1, 0]);
  expect(contentsOf(third)).toEqual(written);
});

it('goes on measuring while compression fails', async () => {
  const rig = new Rig();
  const errors = recorded('keygroups:background-error');
  const open = LocalEngine.open.bind(LocalEngine);
  onTestFinished(() => void vi.restoreAllMocks());
  vi.spyOn(LocalEngine, 'open').mockImplementationOnce((site, cut) =>
    open(site, cut, { ...site.budgetOf(cut.range), uncompressed: true }),
  );
  vi.spyOn(LocalEngine, 'openCompacted').mockRejectedValue(new Error('no room'));
  const backend = await rig.backend({ memoryBytes, upkeep: { periodMs: 5 } });
  set(backend, rows(400));
  await expect.poll(() => errors.length, patiently).toBeGreaterThan(0);
  const measure = vi.spyOn(ShardWorkers.prototype, 'measure');
  const writeAndCount = (): number => {
    set(backend, rows(1, performance.now()));
    contentsOf(backend); // A scan hands the write to the shard.
    return measure.mock.calls.length;
  };
  await expect.poll(writeAndCount, { interval: 100, timeout: 10_000 }).toBeGreaterThan(0);
});

it('leaves rows alone that do not compress', async () => {
  const rig = new Rig();
  const job = await rig.job();
  const first = await rig.backend({ memoryBytes });
  await fillLastLevel(job, first, (round) => {
    for (let at = 0; at < 400; at++) first.value('v').set(400 * round + at, randomBytes(1000));
  });
  const second = await rig.backend({ memoryBytes });
  await second.idle();
  expect(second.stats().rebuilds).toBe(0);
});
