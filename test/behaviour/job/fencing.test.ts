import { describe, expect, it } from 'vitest';
import { copyCheckpoint, listCheckpoints, openJob, readCheckpoint, warm } from 'keygroups';
import { hold, intercepted } from '../../support/intercepted-store.js';
import { memoryStore } from '../../support/memory-store.js';
import { failure, fill, realStores, Rig, set } from '../../support/rig.js';

describe.each(realStores)('on %s', (_, newRig) => {
  it('refuses the commits of a job once another has opened, and keeps what it had committed', async () => {
    const rig = await newRig();
    const { job, backend } = await rig.start();
    set(backend, { a: 'committed' });
    const committed = await job.checkpoint([backend]);
    const successor = await rig.job();
    set(backend, { a: 'zombie' });
    await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('FENCED'));
    await expect(job.collect()).rejects.toMatchObject(failure('FENCED'));
    expect(await successor.latest()).toEqual(committed);
    expect(await rig.restore()).toEqual({ a: 'committed' });
  });

  it('leaves exactly one of several jobs that open at once able to commit', async () => {
    const rig = await newRig();
    const opened = await Promise.allSettled([rig.job(), rig.job(), rig.job(), rig.job()]);
    const backend = await rig.backend();
    const outcomes: string[] = [];
    for (const result of opened) {
      const commit =
        result.status === 'fulfilled' ? result.value.checkpoint([backend]) : Promise.reject(result.reason);
      outcomes.push(
        await commit.then(
          () => 'committed',
          (error: { code: string }) => error.code,
        ),
      );
    }
    expect(outcomes.sort()).toEqual(['FENCED', 'FENCED', 'FENCED', 'committed']);
  });
});

it.each(['before', 'after'] as const)(
  'fences a job that is overtaken just %s its head lands',
  async (when) => {
    const rig = new Rig();
    const { job, backend } = await rig.start();
    const head = hold(rig.store, /^create heads/, when);
    const commit = job.checkpoint([backend]);
    await head.reached;
    await rig.job({ store: rig.raw });
    head.release();
    await expect(commit).rejects.toMatchObject(failure('FENCED'));
    expect(await rig.retained()).toHaveLength(when === 'after' ? 1 : 0);
  },
);

it('takes over a checkpoint that was acknowledged while it was opening', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const slow = intercepted(rig.raw);
  const epoch = hold(slow, /^create epochs\/\d/);
  const opening = rig.job({ store: slow });
  await epoch.reached;
  const checkpoint = await job.checkpoint([backend]);
  epoch.release();
  expect(await (await opening).latest()).toEqual(checkpoint);
});

it('gives out rising ids across jobs, and lets a backend outlive its job', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const contents = await fill(backend);
  expect((await job.checkpoint([backend])).id).toBe(1_000_000_001);
  expect(await (await rig.job()).checkpoint([backend])).toMatchObject({
    id: 2_000_000_001,
    bytesUploaded: 0,
  });
  expect(await rig.restore()).toEqual(contents);
});

it('is not fenced by readers, backends, savepoints or a job with wrong options', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  await job.checkpoint([backend]);
  const reader = intercepted(rig.raw);
  await readCheckpoint(reader);
  await listCheckpoints(reader);
  await copyCheckpoint({ store: reader, to: memoryStore() });
  await warm({ store: reader, dir: rig.dir() });
  await rig.backend({ store: reader });
  await expect(openJob({ store: reader, keyGroups: 64 })).rejects.toMatchObject(failure('INVALID', '128'));
  expect(reader.calls.filter((call) => !/^(get|list)/.test(call))).toEqual([]);
  await expect(job.checkpoint([backend])).resolves.toBeDefined();
});
