import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { directoryStore } from 'keygroups';
import { describe, expect, it, vi } from 'vitest';
import { coded } from '../support/coded.js';
import { altered, connect, makeFileLog, Rig } from './support/rig.js';

/** One job, with a backend that has been replaced but still runs. Truncations land only at `truncate`. */
async function rivals() {
  const { changelog } = await makeFileLog(1);
  const asked: number[] = [];
  const late = altered(changelog, () => ({ truncate: async (_, offset) => void asked.push(offset) }));
  const rig = new Rig(late, { retain: 1 });
  const replaced = await rig.start();
  const run = await rig.start();
  const log = await connect(changelog);
  const truncate = () => log.truncate!(0, Math.max(...asked));
  return { rig, replaced, run, job: run.job, truncate, bounds: () => log.bounds(0) };
}

describe('a snapshot that lies lower in the changelog than an earlier one', () => {
  it('is refused, since what follows it may be truncated, and the next one commits', async () => {
    const { rig, replaced, run, job, truncate, bounds } = await rivals();
    const [first, second] = [job.nextCheckpointId(), job.nextCheckpointId()];
    const low = await run.write({ a: 1 }).backend.snapshot({ checkpointId: second });
    await job.commit([await replaced.write({ b: 1 }).backend.snapshot({ checkpointId: first })]);
    await replaced.backend.close(); // That makes it truncate.

    await expect(job.commit([low])).rejects.toThrow(coded('SUPERSEDED', /cut before/));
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

  it('commits if the changelog has lost its end', async () => {
    const { rig, replaced, run, job } = await rivals();
    await job.checkpoint(replaced.write({ b: 1 }).backends);
    rmSync(join(rig.changelog.location, 'batches-0', '0'.repeat(16)));

    const { handles } = await run.snapshot();
    expect(handles[0]!.changelog!.positions[0]!.offset).toBe(0);
  });
});

it('keeps what follows the latest snapshot when a listing misses its record', async () => {
  const rig = new Rig((await makeFileLog(1)).changelog, { retain: 1 });
  const real = directoryStore(rig.store);
  const run = await rig.start({
    store: {
      ...real,
      async *list(folder) {
        for await (const object of real.list(folder)) {
          if (!/^checkpoints\/.*001$/.test(object.name)) yield object;
        }
      },
    },
  });
  const snapshot = await run.write({ a: 1 }).snapshot();
  expect(snapshot.id % 1000).toBe(1);
  await run.write({ a: 2 }).light();
  await run.close();
  expect((await rig.peek()).values).toEqual({ a: 2 });
});
