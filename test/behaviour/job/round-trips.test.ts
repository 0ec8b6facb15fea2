import { expect, it } from 'vitest';
import { type Backend, type ObjectStore, rangeOf, subtaskOf } from 'keygroups';
import { failing, hold, type InterceptedStore, passThrough } from '../../support/intercepted-store.js';
import { dataOf, failure, Rig, rows, set, snapshot } from '../../support/rig.js';

/**
 * Holds every call of `work`, and lets each round through once it has the number of calls that is expected of it.
 * A call that waited for another of its round would never come. Resolves to the kinds of call in each round.
 */
async function inRounds(store: InterceptedStore, sizes: number[], work: () => Promise<unknown>) {
  const rounds: Record<string, number>[] = [];
  const held: { call: string; release: () => void }[] = [];
  store.intercept = async (call, effect) => {
    if (!call.startsWith('delete')) await new Promise<void>((release) => held.push({ call, release }));
    return effect();
  };
  const done = work();
  try {
    for (const size of sizes) {
      await expect.poll(() => held.length, { interval: 1, timeout: 20_000 }).toBe(size);
      const round: Record<string, number> = {};
      for (const { call, release } of held.splice(0)) {
        const kind = call.split('/')[0]!;
        round[kind] = (round[kind] ?? 0) + 1;
        release();
      }
      rounds.push(round);
    }
    await done;
  } finally {
    store.intercept = passThrough;
    for (const { release } of held) release();
  }
  return rounds;
}

async function steadyJob(shards: number) {
  const rig = new Rig();
  const [job, backend] = [await rig.job(), await rig.backend({ shards, memoryBytes: 2 ** 26 })];
  set(backend, rows(400, 'first'));
  await job.checkpoint([backend]);
  await job.collect();
  return { rig, job, backend, contents: set(backend, rows(400, 'second')) };
}

it('takes a checkpoint in three round trips, with the pieces of all shards in the first', async () => {
  const { rig, job, backend, contents } = await steadyJob(24);
  expect(await inRounds(rig.store, [26, 1, 1], () => job.checkpoint([backend]))).toEqual([
    { 'get heads': 1, 'put data': 24, 'create checkpoints': 1 },
    { 'create heads': 1 },
    { 'get epochs': 1 },
  ]);
  expect(await rig.restore()).toEqual(contents);
});

it('takes a snapshot in one round trip, and commits it in three', async () => {
  const { rig, job, backend, contents } = await steadyJob(2);
  const take = async () => job.commit([await snapshot(job, backend)]);
  expect(await inRounds(rig.store, [3, 1, 1, 1], take)).toEqual([
    { 'get heads': 1, 'put data': 2 },
    { 'create checkpoints': 1 },
    { 'create heads': 1 },
    { 'get epochs': 1 },
  ]);
  expect(await rig.restore()).toEqual(contents);
});

it('reads bytes in proportion to the backends for an idle checkpoint', async () => {
  const bytesRead = async (count: number): Promise<number> => {
    const rig = new Rig();
    let bytes = 0;
    const get: ObjectStore['get'] = async (name) => {
      bytes += (await rig.read(name))?.length ?? 0;
      return rig.raw.get(name);
    };
    const store = { ...rig.raw, get };
    const job = await rig.job({ store });
    const backends: Backend[] = [];
    for (let index = 0; index < count; index++) {
      backends.push(await rig.backend({ store, range: rangeOf(index, count) }));
      for (let key = 0; key < 100; key++) {
        if (subtaskOf(key, count) === index) backends[index]!.value('v').set(key, key);
      }
    }
    for (let round = 0; round < 3; round++) await job.checkpoint(backends);
    bytes = 0;
    await job.checkpoint(backends);
    await job.commit(await Promise.all(backends.map(snapshotUnder(job.nextCheckpointId()))));
    return bytes;
  };
  const snapshotUnder = (checkpointId: number) => (backend: Backend) => backend.snapshot({ checkpointId });
  expect(await bytesRead(16)).toBeLessThan(4.2 * (await bytesRead(4)));
});

it('publishes no head before the data has landed, and clears up the record if it never does', async () => {
  const { rig, job, backend, contents } = await steadyJob(1);
  const retained = await rig.retained();
  rig.store.intercept = failing(/^put/);
  const puts = hold(rig.store, /^put/);
  const controller = new AbortController();
  const aborted = job.checkpoint([backend], { signal: controller.signal });
  await expect.poll(() => rig.names('checkpoints')).toHaveLength(2);
  controller.abort('stop');
  await expect(aborted).rejects.toBe('stop');
  puts.release();
  rig.store.intercept = failing(/^put/);
  await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('UNAVAILABLE'));
  expect(await rig.retained()).toEqual(retained);
  rig.store.intercept = passThrough;
  await job.checkpoint([backend]);
  await job.collect();
  expect([await rig.restore(), await rig.garbage()]).toEqual([contents, []]);
});

it('commits what the head allows, when the record was written on a wrong guess', async () => {
  const { rig, job, backend, contents } = await steadyJob(1);
  const other = await rig.backend({ from: null });
  for (let count = 0; count < 3; count++) await job.checkpoint([other]);
  await job.collect();
  const checkpoint = await job.checkpoint([backend]);
  expect(await job.latest()).toEqual(checkpoint);
  expect(await rig.names('data')).toEqual(expect.arrayContaining(dataOf(checkpoint)));
  expect(await rig.restore()).toEqual(contents);
});

it("recovers when another backend's handle was committed under the id of its snapshot", async () => {
  const { rig, job, backend, contents } = await steadyJob(1);
  const { checkpointId } = await snapshot(job, backend);
  await job.commit([await (await rig.backend()).snapshot({ checkpointId })]);
  await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('SUPERSEDED'));
  await job.checkpoint([backend]);
  expect(await rig.restore()).toEqual(contents);
});
