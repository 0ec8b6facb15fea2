import { describe, expect, it } from 'vitest';
import { listCheckpoints, readCheckpoint } from 'keygroups';
import { checkpointName, encodeRecord, headName, newDataName } from '../../../src/format/objects.js';
import { hold, intercepted } from '../../support/intercepted-store.js';
import { failure, realStores, Rig, set } from '../../support/rig.js';

async function committed(rig = new Rig()) {
  const { job, backend } = await rig.start();
  const older = await job.checkpoint([backend]);
  set(backend, { a: '1' });
  const latest = await job.checkpoint([backend]);
  await job.collect();
  return { rig, job, backend, older, latest, name: headName(latest.id) };
}

async function expectRefused(rig: Rig, expected: object): Promise<void> {
  const before = await rig.names('heads', 'epochs', 'checkpoints', 'data');
  await expect(readCheckpoint(rig.raw)).rejects.toMatchObject(expected);
  await expect(listCheckpoints(rig.raw)).rejects.toMatchObject(expected);
  await expect(rig.backend()).rejects.toMatchObject(expected);
  await expect(rig.job()).rejects.toMatchObject(expected);
  expect(await rig.names('heads', 'epochs', 'checkpoints', 'data')).toEqual(before);
}

it('finds the latest checkpoint, and opens a job, in as many requests among 10,000 objects as among a few', async () => {
  const { rig, latest } = await committed();
  const requests = async (): Promise<string[]> => {
    const store = intercepted(rig.raw);
    expect(await readCheckpoint(store)).toEqual(latest);
    await rig.job({ store });
    return store.calls.map((call) => call.replace(/\/.*/, ''));
  };
  const few = await requests();
  for (let id = 1; id <= 5000; id++) {
    await rig.write(newDataName(id, 'sst'), 'x');
    await rig.write(checkpointName(id), 'x');
  }
  expect(await requests()).toEqual(few);
  expect(few.slice(0, 4)).toEqual(['list heads', 'get heads', 'list heads', 'get checkpoints']);
  // Any other listing would take a request for each thousand objects.
  expect(new Set(few.filter((call) => call.startsWith('list')))).toEqual(new Set(['list heads']));
});

describe.each(realStores)('on %s', (_, newRig) => {
  it('never takes a damaged or missing head for an empty store, or for the head below it', async () => {
    const { rig, name, older } = await committed(await newRig());
    const head = await rig.read(name);
    const { body } = JSON.parse(String(head)) as { body: object };
    await rig.write(headName(older.id), encodeRecord({ ...body, id: older.id, checkpoints: [] }));
    for (const damaged of ['', head.subarray(0, -1), String(head).replace('"retain":3', '"retain":4')]) {
      await rig.write(name, damaged);
      await expectRefused(rig, failure('CORRUPT', name));
    }
    await rig.raw.delete(await rig.names('heads'));
    await expectRefused(rig, failure('CORRUPT', 'heads/'));
  });
});

it('has no checkpoint in an empty store, or under a job that committed none', async () => {
  const rig = new Rig();
  expect(await readCheckpoint(rig.raw)).toBeUndefined();
  expect(await (await rig.job()).latest()).toBeUndefined();
  expect(await listCheckpoints(rig.raw)).toEqual([]);
});

it('is UNSUPPORTED under a head in a newer format', async () => {
  const { rig, name } = await committed();
  await rig.write(name, '{"format":2,"anything":"else"}');
  await expectRefused(rig, failure('UNSUPPORTED', name));
});

it.each<[string, (head: { checkpoints: object[] }) => object]>([
  ['the id of another', (head) => ({ ...head, id: 7 })],
  ['no operators', (head) => ({ ...head, operators: [] })],
  ['its checkpoints out of order', (head) => ({ ...head, checkpoints: head.checkpoints.toReversed() })],
])('refuses a head with a good checksum and %s', async (_, change) => {
  const { rig, name } = await committed();
  const { body } = JSON.parse(String(await rig.read(name))) as { body: { checkpoints: object[] } };
  await rig.write(name, encodeRecord(change(body)));
  await expectRefused(rig, failure('CORRUPT', name));
});

it.each([/^get heads/, /^get checkpoints/])(
  'reads on when commits delete what it is about to %s',
  async (call) => {
    const { rig, job, backend } = await committed();
    const reader = intercepted(rig.raw);
    const get = hold(reader, call);
    const reading = readCheckpoint(reader);
    await get.reached;
    for (let commit = 0; commit < 3; commit++) await job.checkpoint([backend]);
    await job.collect();
    get.release();
    expect(await reading).toEqual(await job.latest());
  },
);

it("does not take a fenced job's head for the latest when a listing misses the one being replaced", async () => {
  const { rig, job, backend } = await committed();
  const successor = await rig.job();
  const latest = await successor.checkpoint([backend]);
  await successor.collect();
  await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('FENCED'));
  let listings = 0;
  const reader = intercepted(rig.raw, async (call, effect) => {
    const result = await effect();
    if (call !== 'list heads' || listings++ > 0) return result;
    return (result as { name: string }[]).filter(({ name }) => name !== headName(latest.id)) as typeof result;
  });
  expect(await readCheckpoint(reader)).toEqual(latest);
});
