import { describe, expect, it } from 'vitest';
import { copyCheckpoint, readCheckpoint } from 'keygroups';
import { failing, hold, intercepted } from '../../support/intercepted-store.js';
import { memoryStore } from '../../support/memory-store.js';
import { dataOf, failure, fill, realStores, Rig, set } from '../../support/rig.js';

async function source(rig = new Rig()) {
  const { job, backend } = await rig.start({ retain: 2, keyGroups: 64 });
  const olderContents = await fill(backend);
  const older = await job.checkpoint([backend], { offsets: { s: '1' } });
  const contents = { ...olderContents, ...set(backend, { a: 'latest' }) };
  const latest = await job.checkpoint([backend], { offsets: { s: '2' } });
  await job.collect();
  return { rig, job, backend, older, olderContents, latest, contents };
}

describe.each(realStores)('on %s', (_, newRig) => {
  it('copies a checkpoint that outlives its source, and that a job continues from', async () => {
    const { rig, contents, latest } = await source(await newRig());
    const target = await newRig();
    const copy = await copyCheckpoint({ store: rig.raw, to: target.raw });
    await rig.raw.delete(await rig.names('data', 'checkpoints', 'heads'));
    expect(await readCheckpoint(target.raw)).toEqual(copy);
    const { job, backend } = await target.start();
    const next = await job.checkpoint([backend]);
    expect(next).toMatchObject({ keyGroups: 64, offsets: { s: '2' }, bytesUploaded: 0 });
    expect(next.id).toBeGreaterThan(latest.id);
    expect(await target.restore()).toEqual(contents);
  });

  it('forks without a write to the source, and stands alone from the first snapshot', async () => {
    const { rig, older, olderContents } = await source(await newRig());
    const [fork, watched] = [await newRig(), intercepted(rig.raw)];
    const job = await fork.job({ keyGroups: 64, retain: 1 });
    const backend = await fork.backend({ fromStore: watched, from: older });
    await job.checkpoint([backend]);
    await job.collect();
    expect(watched.calls.filter((call) => !/^(get|list)/.test(call))).toEqual([]);
    await rig.raw.delete(await rig.names('data'));
    expect(await fork.restore()).toEqual(olderContents);
  });
});

it('copies an older checkpoint, and only its objects', async () => {
  const { rig, older, olderContents } = await source();
  const target = new Rig();
  await copyCheckpoint({ store: rig.raw, to: target.raw, id: older.id });
  expect(await target.restore()).toEqual(olderContents);
  expect(await target.garbage()).toEqual([]);
});

it('refuses a source without that checkpoint, and a target that is in use', async () => {
  const { rig } = await source();
  const used = new Rig();
  await used.job();
  await expect(copyCheckpoint({ store: used.raw, to: memoryStore() })).rejects.toMatchObject(
    failure('NOT_FOUND'),
  );
  await expect(copyCheckpoint({ store: rig.raw, to: memoryStore(), id: 5 })).rejects.toMatchObject(
    failure('NOT_FOUND'),
  );
  await expect(used.backend({ fromStore: memoryStore() })).rejects.toMatchObject(failure('NOT_FOUND'));
  for (const to of [used.raw, rig.raw]) {
    await expect(copyCheckpoint({ store: rig.raw, to })).rejects.toMatchObject(
      failure('INVALID', 'not an empty store'),
    );
  }
});

it.each([/^put data/, /^create epochs/, /^create heads/])(
  'is CORRUPT until a copy that failed at %s is run again',
  async (call) => {
    const { rig, contents } = await source();
    const target = new Rig();
    target.store.intercept = failing(call);
    await expect(copyCheckpoint({ store: rig.raw, to: target.store })).rejects.toMatchObject(
      failure('UNAVAILABLE'),
    );
    await expect(target.restore()).rejects.toMatchObject(failure('CORRUPT'));
    await copyCheckpoint({ store: rig.raw, to: target.raw });
    expect(await target.restore()).toEqual(contents);
  },
);

it('does not copy a damaged object', async () => {
  const { rig, latest } = await source();
  const [name] = dataOf(latest, 'sst') as [string];
  await rig.write(name, (await rig.read(name)).fill(7, 0, 8));
  const target = new Rig();
  await expect(copyCheckpoint({ store: rig.raw, to: target.raw })).rejects.toMatchObject(
    failure('CORRUPT', name),
  );
  expect(await target.names('heads')).toEqual([]);
});

it('refuses the slower of two copies that both found the target empty', async () => {
  const { rig, older, latest } = await source();
  const target = new Rig();
  const record = hold(target.store, /^create checkpoints/);
  const slower = copyCheckpoint({ store: rig.raw, to: target.store, id: older.id });
  await record.reached;
  await copyCheckpoint({ store: rig.raw, to: target.raw });
  record.release();
  await expect(slower).rejects.toMatchObject(failure('INVALID', 'not an empty store'));
  expect(await target.retained()).toEqual([latest.id]);
});
