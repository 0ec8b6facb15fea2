import { expect, it } from 'vitest';
import { hold, passThrough } from '../../support/intercepted-store.js';
import { fill, Rig, set, snapshot } from '../../support/rig.js';

it('keeps the files of a slow snapshot while later ones compact and prune the cache', async () => {
  const rig = new Rig();
  // A backend that has seen no head reads no file until it has one.
  const [backend, job] = [await rig.backend(), await rig.job()];
  const contents = await fill(backend);
  const heads = hold(rig.store, /^get heads/);
  const slow = snapshot(job, backend);
  await heads.reached;
  rig.store.intercept = passThrough;
  for (let version = 1; version < 6; version++) {
    await fill(backend, version);
    backend.confirm((await snapshot(job, backend)).checkpointId);
  }
  heads.release();
  await job.commit([await slow]);
  expect(await rig.restore()).toEqual(contents);
});

it('does not upload again because an abandoned snapshot finished after the committed one', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  await fill(backend);
  const puts = hold(rig.store, /^put data\/0000001000000001/);
  const abandoned = snapshot(job, backend);
  await puts.reached;
  await job.checkpoint([backend]);
  puts.release();
  await abandoned;
  expect((await job.checkpoint([backend])).bytesUploaded).toBe(0);
});

it.each([/^get heads/, /^put/])('aborts a checkpoint that hangs at %s, and takes the next', async (call) => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const contents = await fill(backend);
  const [held, controller] = [hold(rig.store, call), new AbortController()];
  const aborted = job.checkpoint([backend], { signal: controller.signal });
  await held.reached;
  controller.abort('stop');
  await expect(aborted).rejects.toBe('stop');
  expect(await rig.retained()).toEqual([]);
  held.release();
  Object.assign(contents, set(backend, { a: 'later' }));
  await job.checkpoint([backend]);
  expect(backend.stats()).toMatchObject({ snapshots: 1, snapshotsFailed: 1 });
  expect(await rig.restore()).toEqual(contents);
});

it('finishes a snapshot in progress on close', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const contents = await fill(backend);
  const handle = snapshot(job, backend);
  await backend.close();
  await job.commit([await handle]);
  expect(await rig.restore()).toEqual(contents);
});
