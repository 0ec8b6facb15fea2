// Faults in taking snapshots that other engines shipped. Each test is named after the public report.
import { expect, it } from 'vitest';
import { type Checkpoint } from 'keygroups';
import { parseHandle } from '../../../src/format/handle.js';
import { failing, hold, passThrough } from '../../support/intercepted-store.js';
import { type Contents, contentsOf, failure, fill, Rig, set, snapshot } from '../../support/rig.js';

it('apache/spark#41089: two histories that repeat a file number and size both restore', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 5 });
  set(backend, { base: 'shared' });
  const base = await job.checkpoint([backend]);
  const dir = rig.dir();
  const histories: [Checkpoint, Contents][] = [];
  for (const value of ['one', 'two']) {
    // Too many restores in a row for the logs to be inherited, so that tables repeat as well as logs.
    let from = base;
    for (let restore = 0; restore < 7; restore++) {
      const branch = await rig.backend({ dir, from });
      set(branch, { [`key ${restore}`]: value });
      from = await (await rig.job({ retain: 20 })).checkpoint([branch]);
      if (restore === 6) histories.push([from, contentsOf(branch)]);
      await branch.close();
    }
  }
  const [one, two] = histories.map(([{ handles }]) => {
    const { tables, logs } = parseHandle(handles[0]).shards[0]!;
    return {
      tables: tables.map(({ number }) => number),
      logs: logs.map(({ number, size }) => [number, size]),
    };
  });
  expect(one).toEqual(two);
  expect(one!.tables).not.toEqual([]);
  for (const [checkpoint, contents] of histories)
    expect(await rig.restore(checkpoint, { dir })).toEqual(contents);
});

it.each(['before', 'after'] as const)(
  'apache/flink#18297: N-1 and N+1 restore when N fails at any storage call, %s it takes effect',
  async (when) => {
    const rig = new Rig();
    const { job, backend } = await rig.start();
    let contents = await fill(backend);
    let previous = await job.checkpoint([backend]);
    let failures = 0;
    for (let reached = true; reached; failures++) {
      await job.collect();
      const next = await fill(backend, failures + 1);
      let calls = 0;
      rig.store.intercept = failing((call) => !call.startsWith('delete') && calls++ === failures, when);
      await job.checkpoint([backend]).catch(() => {}); // It survives the failure of its early record.
      reached = calls > failures;
      rig.store.intercept = passThrough;
      const latest = await job.checkpoint([backend]);
      await job.collect();
      expect(await rig.restore(previous)).toEqual(contents);
      [previous, contents] = [latest, next];
    }
    expect(await rig.restore(previous)).toEqual(contents);
    expect(failures).toBeGreaterThan(5); // Two heads, a log, the record and the fence.
  },
);

const fates = ['commit', 'abandon', 'abort'] as const;
const endings = fates.flatMap((first) =>
  fates.flatMap(
    (second) =>
      [
        [first, second, [0, 1]],
        [first, second, [1, 0]],
      ] as const,
  ),
);

it.each(endings)(
  'apache/flink#22669: overlapping snapshots share new files; %s the first, %s the second, in order %j',
  async (first, second, order) => {
    const rig = new Rig();
    const { job, backend } = await rig.start({ retain: 1 });
    const shared = await fill(backend);
    const snapshots = [first, second].map((fate, index) => {
      const contents = { ...shared, ...set(backend, { last: String(index) }) };
      const [checkpointId, controller] = [job.nextCheckpointId(), new AbortController()];
      const puts = hold(rig.store, new RegExp(`^put data/0*${checkpointId}`));
      return {
        fate,
        contents,
        controller,
        puts,
        handle: backend.snapshot({ checkpointId, signal: controller.signal }),
      };
    });
    await Promise.all(snapshots.map(({ puts }) => puts.reached));
    for (const index of order) {
      const { fate, contents, controller, puts, handle } = snapshots[index]!;
      if (fate === 'abort') controller.abort('stop');
      puts.release();
      if (fate === 'abort') await expect(handle).rejects.toBe('stop');
      else await handle;
      if (fate !== 'commit') continue;
      const commit = job.commit([await handle]);
      if (index === 0 && order[0] === 1 && second === 'commit') {
        await expect(commit).rejects.toMatchObject(failure('SUPERSEDED'));
        continue;
      }
      await commit;
      await job.collect();
      expect(await rig.restore()).toEqual(contents);
    }
    await job.checkpoint([backend]);
    await job.collect();
    expect(await rig.restore()).toEqual(snapshots[1]!.contents);
  },
);

it("apache/spark#54697: a commit is refused when the snapshot's base expired after its upload", async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const contents = await fill(backend);
  await job.checkpoint([backend]);
  const unrelated = await snapshot(job, await rig.backend({ from: null }));
  const dependent = await snapshot(job, backend);
  await job.commit([unrelated]);
  await job.collect();
  await expect(job.commit([dependent])).rejects.toMatchObject(failure('SUPERSEDED', 'has expired'));
  await job.checkpoint([backend]);
  expect(await rig.restore()).toEqual(contents);
});
