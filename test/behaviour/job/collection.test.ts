import { describe, expect, it } from 'vitest';
import { type Checkpoint, readCheckpoint } from 'keygroups';
import { checkpointName, newDataName } from '../../../src/format/objects.js';
import { failing, hold, passThrough } from '../../support/intercepted-store.js';
import { type Contents, failure, fill, realStores, Rig, set, snapshot } from '../../support/rig.js';

describe.each(realStores)('on %s', (_, newRig) => {
  it('retains the last checkpoints, and deletes all else without being asked', async () => {
    const rig = await newRig();
    const { job, backend } = await rig.start({ retain: 2 });
    const history: [Checkpoint, Contents][] = [];
    for (let version = 0; version < 5; version++) {
      const contents = await fill(backend, version);
      history.push([await job.checkpoint([backend]), contents]);
    }
    await job.close();
    expect(await rig.retained()).toEqual(history.slice(-2).map(([{ id }]) => id));
    expect(await rig.garbage()).toEqual([]);
    for (const [checkpoint, contents] of history.slice(-2))
      expect(await rig.restore(checkpoint)).toEqual(contents);
    await expect(readCheckpoint(rig.raw, history[0]![0].id)).rejects.toMatchObject(failure('NOT_FOUND'));
    await expect(rig.restore(history[0]![0])).rejects.toMatchObject(failure('NOT_FOUND'));
  });

  it('removes orphans, but neither uploads for a later id, epochs, nor objects that are not ours', async () => {
    const rig = await newRig();
    const { job, backend } = await rig.start();
    const abandoned = job.nextCheckpointId();
    await job.checkpoint([backend]);
    await job.collect();
    const spared = [newDataName(job.nextCheckpointId(), 'sst'), 'data/notes.txt', 'heads/README'];
    for (const name of [newDataName(abandoned, 'sst'), checkpointName(abandoned), ...spared])
      await rig.write(name, '12345');
    expect(await job.collect()).toEqual({ objectsDeleted: 2, bytesDeleted: 10 });
    expect(await rig.names('data', 'heads', 'epochs')).toEqual(
      expect.arrayContaining([...spared, 'epochs/0000000000000001']),
    );
  });

  it('commits while a collection hangs', async () => {
    const rig = await newRig();
    const { job, backend } = await rig.start({ retain: 1 });
    const deletes = hold(rig.store, /^delete/);
    await job.checkpoint([backend]);
    await deletes.reached;
    for (const a of ['1', '2', '3']) {
      set(backend, { a });
      await job.checkpoint([backend]);
    }
    deletes.release();
    await job.close();
    expect(await rig.garbage()).toEqual([]);
    expect(await rig.restore()).toEqual({ a: '3' });
  });

  it('lists the data once, not on every commit', async () => {
    const rig = await newRig();
    const { job, backend } = await rig.start();
    for (let round = 0; round < 15; round++) {
      set(backend, { a: String(round) });
      await job.checkpoint([backend]);
    }
    await job.close();
    expect(rig.store.calls.filter((call) => call === 'list data')).toHaveLength(1);
    expect(await rig.garbage()).toEqual([]);
  });
});

it.each([
  ['10 commits of an id that was given up', true, 10],
  ['200 commits in any case', false, 200],
])('finds an orphan by itself within %s', async (_, skipsId, commits) => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const { id } = await job.checkpoint([backend]);
  await job.collect();
  await rig.write(newDataName(skipsId ? job.nextCheckpointId() : id, 'log'), 'orphan');
  for (let commit = 0; commit < commits; commit++) await job.checkpoint([backend]);
  await job.close();
  expect(await rig.garbage()).toEqual([]);
});

it.each(['fail', 'do nothing'])('reports deletes that %s, and catches up once they work', async (fault) => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  rig.store.intercept =
    fault === 'fail'
      ? failing(/^delete/)
      : async (call, effect) => (call.startsWith('delete') ? (undefined as never) : effect());
  for (let commit = 0; commit < 3; commit++) await job.checkpoint([backend]);
  await expect(job.collect()).rejects.toMatchObject(failure('UNAVAILABLE', 'delete'));
  rig.store.intercept = passThrough;
  await job.collect();
  expect(await rig.garbage()).toEqual([]);
});

it('does not pile up the uploads of jobs that never get to commit', async () => {
  const rig = new Rig();
  for (let crash = 0; crash < 4; crash++) {
    const { job, backend } = await rig.start();
    set(backend, { a: String(crash) });
    await snapshot(job, backend);
    await job.close();
    expect(await rig.names('data')).toHaveLength(1);
  }
});

it('keeps its stored settings, and applies a lower `retain` at the next commit', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 4, keyGroups: 16 });
  for (let commit = 0; commit < 4; commit++) await job.checkpoint([backend]);
  const second = await rig.job();
  await second.checkpoint([backend]);
  expect([second.keyGroups, (await rig.retained()).length]).toEqual([16, 4]);
  const third = await rig.job({ retain: 1 });
  expect(await rig.retained()).toHaveLength(4);
  const { id } = await third.checkpoint([backend]);
  expect(await rig.retained()).toEqual([id]);
});

it('deletes no data that a retained checkpoint with a damaged record might need', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const contents = await fill(backend);
  const first = await job.checkpoint([backend]);
  await job.close();
  const record = await rig.read(checkpointName(first.id));
  await rig.write(checkpointName(first.id), 'damaged');
  const next = await rig.job();
  await next.checkpoint([await rig.backend({ from: null })]);
  await next.collect();
  await rig.write(checkpointName(first.id), record);
  expect(await rig.restore(await readCheckpoint(rig.raw, first.id))).toEqual(contents);
});
