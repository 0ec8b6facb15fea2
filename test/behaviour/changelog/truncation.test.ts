import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { directoryStore, type ObjectStore, subtaskOf } from 'keygroups';
import { describe, expect, it, vi } from 'vitest';
import { coded } from '../../support/coded.js';
import { altered, connect, makeFileLog, Rig } from '../../support/changelog/rig.js';

/** One job, with a backend that has been replaced but still runs. Truncations land only at `truncate`. */
async function rivals() {
  const { changelog } = await makeFileLog(1);
  const asked: number[] = [];
  const late = altered(changelog, () => ({ truncate: async (_, offset) => void asked.push(offset) }));
  const rig = new Rig(late, { retain: 1 });
  const replaced = await rig.start();
  const run = await rig.start();
  const log = await connect(changelog);
  const truncate = () => log.truncate!(0, Math.max(0, ...asked));
  return { rig, replaced, run, job: run.job, truncate, bounds: () => log.bounds(0) };
}

/** A listing can miss what is created or deleted while it runs. */
function listingAllBut(location: string, misses: (name: string) => boolean): ObjectStore {
  const real = directoryStore(location);
  return {
    ...real,
    async *list(folder) {
      for await (const object of real.list(folder)) if (!misses(object.name)) yield object;
    },
  };
}

describe('a snapshot that lies lower in the changelog than an earlier one', () => {
  it('is refused, since what follows it may be truncated, and the next one commits', async () => {
    const { rig, replaced, run, job, truncate, bounds } = await rivals();
    const [first, second] = [job.nextCheckpointId(), job.nextCheckpointId()];
    const low = await run.write({ a: 1 }).backend.snapshot({ checkpointId: second });
    await job.commit([await replaced.write({ b: 1 }).backend.snapshot({ checkpointId: first })]);
    await replaced.backend.close(); // That makes it truncate.

    await expect(job.commit([low])).rejects.toThrow(coded('SUPERSEDED', /lies below/));
    await run.snapshot();
    await run.write({ a: 2 }).light();
    await truncate();
    expect((await bounds()).start).toBeGreaterThan(low.changelog!.positions[0]!.offset);
    expect((await rig.peek()).values).toEqual({ a: 2 });
  });

  it('is not what a backend takes whose last append was long ago', async () => {
    const { rig, replaced, run, job, truncate, bounds } = await rivals();
    run.write({ a: 1 }).values(); // A scan hands the write to the changelog.
    await vi.waitFor(async () => expect((await bounds()).end).toBe(1), 10_000);
    await job.checkpoint(replaced.write({ b: 1 }).backends);
    await replaced.backend.close();

    await run.snapshot();
    await run.write({ a: 2 }).light();
    await truncate();
    expect((await bounds()).start).toBe(2);
    expect((await rig.peek()).values).toEqual({ a: 2 });
  });

  it('commits if the changelog has lost its end, and keeps what follows it', async () => {
    const { rig, replaced, run, job, truncate } = await rivals();
    await replaced.write({ b: 1 }).flush();
    await job.checkpoint(replaced.write({ b: 2 }).backends);
    for (const offset of ['0', '1'])
      rmSync(join(rig.changelog.location, 'batches-0', offset.padStart(16, '0')));

    const snapshot = await run.backend.snapshot({ checkpointId: job.nextCheckpointId() });
    expect(snapshot.changelog!.positions[0]!.offset).toBe(0);
    const light = await run
      .write({ a: 2 })
      .backend.snapshot({ checkpointId: job.nextCheckpointId(), light: true });
    await run.backend.close();
    await job.commit([snapshot]);
    await job.commit([light]);
    await truncate();
    expect((await rig.peek()).values).toEqual({ a: 2 });
  });
});

it('refuses a light checkpoint that was cut before its snapshot', async () => {
  const { rig, run, job } = await rivals();
  const [first, second] = [job.nextCheckpointId(), job.nextCheckpointId()];
  const light = await run.write({ a: 1 }).backend.snapshot({ checkpointId: second, light: true });
  await job.commit([await run.write({ a: 2 }).backend.snapshot({ checkpointId: first })]);
  await expect(job.commit([light])).rejects.toThrow(coded('SUPERSEDED', /not light/));
  expect((await rig.peek()).values).toEqual({ a: 2 });
});

it('does not go by the snapshot of a fenced job when listings show no other', async () => {
  const rig = new Rig((await makeFileLog(1)).changelog, { retain: 1 });
  let missing = false;
  const zombie = await rig.start({
    store: listingAllBut(rig.store, (name) => missing && /\/0*2\d{9}$/.test(name)),
  });
  const run = await rig.start();
  await run.write({ a: 1 }).snapshot();
  await run.write({ a: 2 }).light();
  await run.close();
  await expect(zombie.write({ b: 1 }).snapshot()).rejects.toThrow(coded('FENCED'));
  missing = true;
  await zombie.backend.close();
  expect((await rig.peek()).values).toEqual({ a: 2 });
});

it('keeps what follows the latest snapshot when a listing misses its record', async () => {
  const rig = new Rig((await makeFileLog(1)).changelog, { retain: 1 });
  const run = await rig.start({
    store: listingAllBut(rig.store, (name) => /^checkpoints\/.*001$/.test(name)),
  });
  const snapshot = await run.write({ a: 1 }).snapshot();
  expect(snapshot.id % 1000).toBe(1);
  await run.write({ a: 2 }).light();
  await run.close();
  expect((await rig.peek()).values).toEqual({ a: 2 });
});

it('truncates up to the latest snapshot after each rescale', async () => {
  const rig = new Rig((await makeFileLog(1)).changelog, { retain: 1 });
  for (const parallelism of [1, 3, 2]) {
    const run = await rig.start({}, parallelism);
    run.backends[subtaskOf('a', parallelism)]!.value('v').set('a', parallelism);
    const { handles } = await run.snapshot();
    await run.close();
    const lowest = Math.min(...handles.map(({ changelog }) => changelog!.positions[0]!.offset));
    expect(lowest).toBeGreaterThan(0);
    expect((await (await connect(rig.changelog)).bounds(0)).start).toBe(lowest);
  }
});
