// Faults in fencing and collection that other engines shipped. Each test is named after the public report.
import { expect, it, onTestFinished, vi } from 'vitest';
import { checkpointName, headName } from '../../../src/format/objects.js';
import { failing, hold, intercepted } from '../../support/intercepted-store.js';
import { type Contents, dataOf, failure, fill, recorded, Rig, set, snapshot } from '../../support/rig.js';

it("apache/flink#4410: an old collector's deletes land after a restart, a restore and a commit", async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const contents = await fill(backend);
  const expiring = await job.checkpoint([backend]);
  await job.collect();
  const deletes = hold(rig.store, /^delete/);
  await job.checkpoint([await rig.backend({ from: null })]);
  await deletes.reached;
  // The worst choice: the checkpoint whose objects are still there, but about to go.
  const restarted = await rig.job({ store: rig.raw });
  await restarted.checkpoint([await rig.backend({ store: rig.raw, from: expiring })]);
  deletes.release();
  await job.close();
  expect(await rig.names('data')).not.toContain(dataOf(expiring)[0]);
  expect(await rig.restore()).toEqual(contents);
});

it.each([-1, 1])(
  'slatedb/slatedb#1044: collecting between upload and commit, with the clock off by %i decade',
  async (decades) => {
    const rig = new Rig('directory');
    const { job, backend } = await rig.start({ retain: 1 });
    await job.checkpoint([backend]);
    const contents = await fill(backend);
    const handle = await snapshot(job, backend);
    vi.setSystemTime(Date.now() + decades * 3650 * 86_400_000);
    onTestFinished(() => void vi.useRealTimers());
    await job.collect();
    await job.commit([handle]);
    await job.collect();
    expect(await rig.restore()).toEqual(contents);
  },
);

it('benbjohnson/litestream#1270: a checkpoint that expires while it is restored is NOT_FOUND', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  await fill(backend);
  const from = await job.checkpoint([backend]);
  const [reader, dir] = [intercepted(rig.raw), rig.dir()];
  const tables = hold(reader, /^get .*\.sst/);
  const restore = rig.backend({ store: reader, dir, from });
  await tables.reached;
  await job.checkpoint([await rig.backend({ from: null })]);
  await job.collect();
  tables.release();
  await expect(restore).rejects.toMatchObject(failure('NOT_FOUND', 'does not retain'));
  expect(await rig.restore(undefined, { dir })).toEqual({});
});

it('ArroyoSystems/arroyo#1086: checkpoints go on while deletes fail, and a collector that dies after each delete is rerun', async () => {
  const rig = new Rig();
  const errors = recorded('keygroups:background-error');
  const { job, backend } = await rig.start({ retain: 1 });
  rig.store.intercept = failing(/^delete/);
  let contents: Contents = {};
  for (let version = 0; version < 3; version++) {
    contents = await fill(backend, version);
    await job.checkpoint([backend]);
  }
  await expect(job.collect()).rejects.toMatchObject(failure('UNAVAILABLE'));
  expect(errors[0]).toMatchObject({ task: 'collect', error: failure('UNAVAILABLE') });

  await job.checkpoint([backend]);
  const dying = intercepted(rig.raw, async (call, effect) => {
    if (!call.startsWith('delete')) return effect();
    await rig.raw.delete(call.split(' ').slice(1, 2));
    throw new Error('killed');
  });
  const next = await rig.job({ store: dying });
  for (let left = (await rig.garbage()).length; left > 0; left--) {
    await expect(next.collect()).rejects.toMatchObject(failure('UNAVAILABLE'));
    expect(await rig.garbage()).toHaveLength(left - 1);
  }
  expect(await next.collect()).toEqual({ objectsDeleted: 0, bytesDeleted: 0 });
  expect(await rig.restore()).toEqual(contents);
});

it('apache/samza#1676: a paused owner resumes after a takeover, is refused and harms nothing', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const contents = await fill(backend);
  await job.checkpoint([backend]);
  await job.collect();
  const replacement = await rig.backend({ from: null });
  set(replacement, { a: 'zombie' });
  const paused = hold(rig.store, /^put/);
  const commit = job.checkpoint([replacement]); // It would expire all that the new owner builds on.
  await paused.reached;
  const owner = await rig.job({ store: rig.raw });
  const latest = await owner.checkpoint([await rig.backend({ store: rig.raw })]);
  paused.release();
  await expect(commit).rejects.toMatchObject(failure('FENCED'));
  await job.close();
  expect(await owner.latest()).toEqual(latest);
  expect(await rig.restore()).toEqual(contents);
});

it('slatedb/slatedb#352: a stalled writer is not told that it committed a name that collection has freed', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const stalled = hold(rig.store, /^create heads/);
  const commit = job.checkpoint([backend]);
  await stalled.reached;
  for (let takeover = 0; takeover < 2; takeover++) {
    const owner = await rig.job({ store: rig.raw });
    await owner.checkpoint([backend]);
    await owner.collect();
  }
  expect(await rig.names('heads', 'checkpoints')).toEqual([
    checkpointName(3_000_000_001),
    headName(3_000_000_001),
  ]);
  stalled.release();
  await expect(commit).rejects.toMatchObject(failure('FENCED'));
  expect(await rig.retained()).toEqual([3_000_000_001]);
});
