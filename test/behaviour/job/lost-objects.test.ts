import { expect, it } from 'vitest';
import { type Backend, fileChangelog, type Job } from 'keygroups';
import { hold, intercepted } from '../../support/intercepted-store.js';
import { dataOf, failure, fill, recorded, Rig, set, snapshot } from '../../support/rig.js';

const ways = {
  checkpoint: (job: Job, backend: Backend) => job.checkpoint([backend]),
  'snapshot and commit': async (job: Job, backend: Backend) => job.commit([await snapshot(job, backend)]),
};

it.each(Object.entries(ways))('reports a lost object, and the next %s uploads it again', async (_, take) => {
  const rig = new Rig();
  const first = await rig.start();
  const contents = await fill(first.backend);
  await first.backend.compact();
  const [lost] = dataOf(await take(first.job, first.backend), 'sst');
  await Promise.all([first.backend.close(), first.job.close()]);
  await rig.raw.delete([lost!]);

  const errors = recorded('keygroups:background-error');
  const [job, backend] = [await rig.job(), await rig.backend({ dir: first.dir })];
  await take(job, backend);
  expect(await job.collect()).toMatchObject({ missing: [lost] });
  expect(errors[0]).toMatchObject({ task: 'collect', error: failure('CORRUPT', lost) });
  for (let more = 0; more < 3; more++) {
    expect(await rig.restore(await take(job, backend))).toEqual(contents);
    await job.collect();
  }
  expect(await job.collect()).toEqual({ objectsDeleted: 0, bytesDeleted: 0 });
  expect(await rig.garbage()).toEqual([]);
});

it('refuses handles that refer to a lost object, and tells the next job of it', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const contents = set(backend, { a: '1' });
  const checkpoint = await job.checkpoint([backend]);
  await job.collect();
  await rig.raw.delete(dataOf(checkpoint));
  const handle = await snapshot(job, backend);
  await job.collect();
  await expect(job.commit([handle])).rejects.toMatchObject(failure('SUPERSEDED', 'missing'));
  await (await rig.job()).checkpoint([backend]);
  expect(await rig.restore()).toEqual(contents);
});

it('builds no light checkpoint on a snapshot that has lost an object', async () => {
  const rig = new Rig();
  const changelog = fileChangelog(rig.dir());
  const [job, backend] = [await rig.job(), await rig.backend({ changelog })];
  const contents = set(backend, { a: '1' });
  const checkpoint = await job.checkpoint([backend]);
  await job.collect();
  await rig.raw.delete(dataOf(checkpoint));
  await job.collect();
  const light = await backend.snapshot({ checkpointId: job.nextCheckpointId(), light: true });
  await expect(job.commit([light])).rejects.toMatchObject(failure('SUPERSEDED', 'not light'));
  expect(await job.checkpoint([backend], { light: true })).not.toHaveProperty('snapshotId');
  expect(await rig.restore()).toEqual(contents);
});

it("does not take a later job's collection for a loss", async () => {
  const rig = new Rig();
  const slow = intercepted(rig.raw);
  const [old, backend] = [await rig.job({ store: slow, retain: 1 }), await rig.backend()];
  set(backend, { a: '1' });
  await old.checkpoint([backend]);
  await old.collect();
  const errors = recorded('keygroups:background-error');
  const listing = hold(slow, /^list/);
  const collecting = old.collect();
  const job = await rig.job();
  await job.checkpoint([await rig.backend({ from: null })]);
  await job.collect();
  listing.release();
  await expect(collecting).rejects.toMatchObject(failure('FENCED'));
  expect(errors).toEqual([]);
});
