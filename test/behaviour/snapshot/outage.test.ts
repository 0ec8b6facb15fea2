import { expect, it } from 'vitest';
import { sumOfSizes } from '../../../src/format/handle.js';
import { listAll } from '../../../src/store/object-store.js';
import { hold } from '../../support/intercepted-store.js';
import { bytesUnder, Rig, rows, set } from '../../support/rig.js';

it('uploads the state less than three times for 60 checkpoints that queued up', async () => {
  const rig = new Rig();
  const job = await rig.job({ retain: 100 });
  const backend = await rig.backend({ memoryBytes: 2 ** 24 });
  // Tables, and logs too short to be flushed. A flush among the cuts would add new files with the same rows.
  const contents = set(backend, rows(2500));
  await backend.compact();
  Object.assign(contents, set(backend, rows(500, 0, 2500)));
  const outage = hold(rig.store, /./);
  const queued = Array.from({ length: 60 }, (_, index) => {
    Object.assign(contents, set(backend, { counter: `${index}` }));
    return job.checkpoint([backend]);
  });
  outage.release();
  const results = await Promise.allSettled(queued);
  for (const result of results)
    if (result.status === 'rejected') expect(result.reason.code).toBe('SUPERSEDED');
  expect(sumOfSizes(await listAll(rig.raw, 'data'))).toBeLessThan(3 * (await queued.at(-1)!).bytes);
  expect(await rig.restore()).toEqual(contents);
});

it('keeps a bounded number of outdated files while the state is rewritten in an outage', async () => {
  const rig = new Rig();
  const [job, dir] = [await rig.job(), rig.dir()];
  const backend = await rig.backend({ dir, memoryBytes: 2 ** 22 });
  const outage = hold(rig.store, /./);
  const versions = [rows(700, 0), rows(700, 1)];
  const queued: Promise<unknown>[] = [];
  const rewrite = async (version: number): Promise<void> => {
    set(backend, versions[version]!);
    queued.push(job.checkpoint([backend]).catch((error) => error.code));
    await new Promise((resolve) => setImmediate(resolve));
  };
  try {
    for (let index = 0; index < 50; index++) await rewrite(index % 2);
    expect(await queued[2]).toBe('SUPERSEDED');
    // The newest cut is large if compactions lagged. Rewriting more slowly lets them catch up.
    await expect
      .poll(() => rewrite(1).then(() => bytesUnder(dir)), { interval: 200, timeout: 20_000 })
      .toBeLessThan(24 * 2 ** 20);
  } finally {
    outage.release();
  }
  await Promise.all(queued);
  expect(await rig.restore()).toEqual(versions[1]);
});
