import { randomBytes } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { expect, it } from 'vitest';
import { type Backend, type Checkpoint, type ObjectStore, rangeOf, subtaskOf } from 'keygroups';
import { parseHandle } from '../../../src/format/handle.js';
import { hold } from '../../support/intercepted-store.js';
import { streamOf } from '../../support/memory-store.js';
import { cacheOf, contentsOf, dataOf, failure, fill, Rig, rows, set, snapshot } from '../../support/rig.js';

const shardsOf = (checkpoint: Checkpoint) =>
  checkpoint.handles.flatMap((handle) => parseHandle(handle).shards);
const putsTo = (rig: Rig): string[] => rig.store.calls.splice(0).filter((call) => call.startsWith('put'));

it('uploads no data for unchanged state, also after a restore and after a rescale', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const contents = await fill(backend);
  await job.checkpoint([backend]);
  expect(putsTo(rig)).not.toEqual([]);
  await job.checkpoint([backend]);
  await job.checkpoint([await rig.backend()]);
  // They clip their strays. A rebuild would remove them from the files, and that is uploaded.
  const upkeep = { minGarbageBytes: Infinity };
  const halves = await Promise.all([0, 1].map((half) => rig.backend({ range: rangeOf(half, 2), upkeep })));
  for (const half of halves) await half.idle();
  await job.checkpoint(halves);
  expect(putsTo(rig)).toEqual([]);
  await job.collect();
  expect(await rig.restore()).toEqual(contents);
});

it('uploads nothing again when a commit collects the checkpoint that it was about to read', async () => {
  const rig = new Rig();
  const job = await rig.job({ retain: 1, store: rig.raw });
  const backend = await rig.backend();
  const contents = await fill(backend);
  const [first, second] = [await snapshot(job, backend), await snapshot(job, backend)];
  await job.commit([first]);
  putsTo(rig);

  const reading = hold(rig.store, /^get checkpoints/);
  const third = snapshot(job, backend);
  await reading.reached;
  await job.commit([second]);
  await job.collect();
  reading.release();
  await job.commit([await third]);
  expect(putsTo(rig)).toEqual([]);
  expect(await rig.restore()).toEqual(contents);
});

it('uploads only the new log bytes, and folds the parts of a log as they pile up', async () => {
  const rig = new Rig();
  const job = await rig.job({ retain: 1 });
  const backend = await rig.backend({ memoryBytes: 2 ** 26 });
  const contents = set(backend, rows(500));
  const first = (await job.checkpoint([backend])).bytes;
  let uploaded = 0;
  let latest!: Checkpoint;
  for (let round = 0; round < 100; round++) {
    Object.assign(contents, set(backend, rows(1, 1, round)));
    latest = await job.checkpoint([backend]);
    uploaded += latest.bytesUploaded;
    expect(dataOf(latest).length).toBeLessThanOrEqual(8);
    if (round % 33 === 0) expect(await rig.restore()).toEqual(contents);
  }
  expect(uploaded).toBeLessThan(5 * (latest.bytes - first));
});

it('carries restored logs through a chain of restores with few writes, and then lets go of them', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const contents = await fill(backend);
  await job.checkpoint([backend]);
  const dirs = [rig.dir(), rig.dir()];
  const logCounts: number[] = [];
  const uploads: number[] = [];
  for (let round = 0; round < 16; round++) {
    const restored = await rig.backend({ dir: dirs[round % 2]!, memoryBytes: 2 ** 24 });
    expect(contentsOf(restored)).toEqual(contents);
    Object.assign(contents, set(restored, { last: String(round), [`round ${round}`]: 'x' }));
    restored.value('v').delete(`key ${round}`);
    delete contents[`key ${round}`];
    const checkpoint = await job.checkpoint([restored]);
    logCounts.push(shardsOf(checkpoint)[0]!.logs.length);
    uploads.push(checkpoint.bytesUploaded);
    set(restored, { last: 'after the barrier' });
    await snapshot(job, restored); // The cached log now runs on past its committed cut.
    await restored.close();
  }
  expect(await rig.restore()).toEqual(contents);
  expect(Math.max(...logCounts)).toBe(7);
  expect(uploads.filter((bytes) => bytes > 1000).length).toBeLessThanOrEqual(3);
});

it('inherits logs through rescales without bringing back what another owner deleted', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const contents = set(backend, rows(30));
  await job.checkpoint([backend]);
  for (const [round, parallelism] of [2, 1, 3, 1].entries()) {
    const backends: Backend[] = [];
    for (let subtask = 0; subtask < parallelism; subtask++) {
      backends.push(
        await rig.backend({
          range: rangeOf(subtask, parallelism),
          memoryBytes: 2 ** 24,
          clip: round < 2 ? 'point' : 'range',
        }),
      );
    }
    expect(contentsOf(...backends)).toEqual(contents);
    for (const key of Object.keys(contents).slice(0, 6)) {
      backends[subtaskOf(key, parallelism)]!.value('v').delete(key);
      delete contents[key];
    }
    await job.checkpoint(backends);
  }
  expect(await rig.restore()).toEqual(contents);
});

it('goes from inherited logs to its own tables at the first flush', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const kept = set(backend, { kept: 'in the inherited log' });
  const [inherited] = dataOf(await job.checkpoint([backend]));
  const restored = await rig.backend();
  set(restored, { 'key 0': 'overwritten' });
  expect(dataOf(await job.checkpoint([restored]))).toContain(inherited);
  await fill(restored, 1);
  const contents = await fill(restored, 2);
  expect(dataOf(await job.checkpoint([restored]))).not.toContain(inherited);
  await job.collect();
  expect(await rig.restore()).toEqual({ ...kept, ...contents });
});

it('uploads afresh what was collected since it was uploaded or restored', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1 });
  const contents = await fill(backend);
  await job.checkpoint([backend]);
  for (const holder of [backend, await rig.backend()]) {
    await job.checkpoint([await rig.backend({ from: null })]);
    await job.collect();
    expect(await rig.names('data')).toEqual([]);
    await job.checkpoint([holder]);
    expect(await rig.restore()).toEqual(contents);
  }
});

it('does not upload afresh a local file that was damaged in the meantime', async () => {
  const rig = new Rig();
  const { job, backend, dir } = await rig.start({ retain: 1 });
  set(backend, { a: 'intact' });
  await job.checkpoint([backend]);
  await job.checkpoint([await rig.backend({ from: null })]);
  const [log] = cacheOf(dir) as [string];
  writeFileSync(log, 'damage', { flag: 'r+' });
  await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('CORRUPT', log));
});

it("gives a user's store chunks that it may keep", async () => {
  const rig = new Rig();
  const put: ObjectStore['put'] = async (name, body, options) => {
    const chunks: Uint8Array[] = [];
    for await (const chunk of body) chunks.push(chunk);
    await rig.raw.put(name, streamOf(Buffer.concat(chunks)), options);
  };
  const job = await rig.job();
  const backend = await rig.backend({ store: { ...rig.raw, put }, memoryBytes: 2 ** 28 });
  const contents = set(backend, { large: randomBytes(5 * 2 ** 20).toString('hex') }); // Too large to compress.
  await job.checkpoint([backend]);
  expect((await rig.restore()).large === contents.large).toBe(true);
});
