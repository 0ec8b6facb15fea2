import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { copyCheckpoint, openJob, rangeOf, readCheckpoint, subtaskOf } from 'keygroups';
import { parseCheckpoint } from '../../../src/format/checkpoint.js';
import { contentsOf, expectFailure, json, keygroups, runningJob, testBackend } from '../../support/cli.js';
import { coded } from '../../support/coded.js';
import { tempDir } from '../../support/temp-dir.js';
import { expectEveryKind, writeEveryKind } from './every-kind.js';

/** Two subtasks of `left`, each with its own offset and meta, and one of `right`. */
async function parallelJob() {
  const operators = ['left', 'right'];
  const { store, job, backend: right } = await runningJob({ operators, retain: 5 }, { operator: 'right' });
  const left = [
    await testBackend({ store, operator: 'left', range: rangeOf(0, 2) }),
    await testBackend({ store, operator: 'left', range: rangeOf(1, 2) }),
  ];
  for (let key = 0; key < 40; key++) left[subtaskOf(key, 2)]!.list('l').pushAll(key, [key, 'then']);
  left[0]!.map('empty');
  right.value('l').set(0, 'right');
  const checkpointId = job.nextCheckpointId();
  const handles = [...left, right].map((backend, at) =>
    backend.snapshot({ checkpointId, offsets: { [`in/${at}`]: `${at}0` }, meta: { watermark: at } }),
  );
  return { store, checkpoint: await job.commit(await Promise.all(handles)) };
}

describe('a copy with another number of key groups', () => {
  it.each([1, 1000])('has every kind of state, with deadlines and list order, in %i', async (keyGroups) => {
    const { store, job, backend } = await runningJob({}, { now: () => 1000 });
    writeEveryKind(backend, true);
    await job.checkpoint([backend]);
    await job.collect();
    const [before, to] = [contentsOf(store), tempDir()];

    await json(['copy', store, to, '--key-groups', `${keyGroups}`]);
    expect(await readCheckpoint(to)).toMatchObject({ keyGroups });
    expect(contentsOf(store)).toEqual(before);
    await expectEveryKind(to, true);
  });

  it("keeps the operators, offsets, each subtask's meta and retain, and a job goes on from it", async () => {
    const { store, checkpoint } = await parallelJob();
    const to = tempDir();
    const copy = await copyCheckpoint({ store, to, keyGroups: 7 });
    expect(copy).toMatchObject({ id: checkpoint.id, keyGroups: 7, offsets: checkpoint.offsets });
    expect(copy.handles.map(({ meta }) => meta)).toEqual([0, 1, 2].map((watermark) => ({ watermark })));
    expect((await json(['inspect', to])).retain).toBe(5);

    await using job = await openJob({ store: to });
    const [left, right] = await Promise.all(
      ['left', 'right'].map((operator) => testBackend({ store: to, operator })),
    );
    for (let key = 0; key < 40; key++) {
      left!.list('l').push(key, 'last');
      expect([...left!.list('l').values(key)]).toEqual([key, 'then', 'last']);
    }
    expect(left!.states()).toContainEqual({ name: 'empty', kind: 'map' });
    expect(right!.value('l').get(0)).toBe('right');
    const next = await job.checkpoint([left!, right!], { offsets: { 'in/0': '1' } });
    expect(next.offsets).toEqual({ ...checkpoint.offsets, 'in/0': '1' });
  });

  it("keeps a Kafka consumer's guard that a tool's checkpoint has handed on", async () => {
    const { store, job, backend } = await runningJob();
    const kafka = { group: 'g', partitionCount: 2 };
    await job.checkpoint([backend], { meta: { kafka } });
    await job.checkpoint([await testBackend({ store })]);
    const copy = await copyCheckpoint({ store, to: tempDir(), keyGroups: 2 });
    expect(parseCheckpoint(copy).handles[0]!.kafka).toEqual(kafka);
  });

  it('refuses a bad number, meta that would be lost and a store that exists', async () => {
    const { store } = await parallelJob();
    const to = join(tempDir(), 'new');
    await expect(copyCheckpoint({ store, to, keyGroups: 0.5 })).rejects.toEqual(coded('INVALID'));
    expectFailure(await keygroups(['copy', store, to, '--key-groups', '40000']), 2, '32768');
    expectFailure(await keygroups(['copy', store, to, '--key-groups', '1']), 2, 'different meta');
    expectFailure(await keygroups(['copy', store, store, '--key-groups', '9']), 2, 'not an empty store');
    expect(existsSync(to)).toBe(false);
  });
});
