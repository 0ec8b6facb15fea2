import { randomBytes } from 'node:crypto';
import { describe, expect, it } from 'vitest';
import { directoryStore, listCheckpoints, rangeOf, readCheckpoint, subtaskOf } from 'keygroups';
import { replaceKeys } from '../../../src/admin/amend.js';
import { parseCheckpoint } from '../../../src/format/checkpoint.js';
import {
  contentsOf,
  expectFailure,
  json,
  keygroups,
  parseLines,
  runningJob,
  testBackend,
  threeCheckpoints,
} from '../../support/cli.js';
import { coded } from '../../support/coded.js';
import { expectEveryKind, writeEveryKind } from './every-kind.js';

async function everyKind() {
  const running = await runningJob({}, { now: () => 1000 });
  writeEveryKind(running.backend, true);
  await running.job.checkpoint([running.backend], { offsets: { in: '7' }, meta: 'kept' });
  await running.job.collect();
  return running;
}

async function exported(store: string): Promise<any[]> {
  return parseLines((await keygroups(['export', store, '--raw'])).stdout);
}

describe('set and delete', () => {
  it("change one key, and keep each subtask's offsets, meta and other files", async () => {
    const { store, job, backend } = await runningJob({}, { range: rangeOf(0, 2), shards: 4 });
    const backends = [backend, await testBackend({ store, range: rangeOf(1, 2), shards: 4 })];
    for (let key = 0; key < 40; key++) backends[subtaskOf(key, 2)]!.value('s').set(key, key);
    const checkpointId = job.nextCheckpointId();
    const handles = backends.map((each, at) =>
      each.snapshot({ checkpointId, offsets: { [at]: '5' }, meta: { at } }),
    );
    const before = parseCheckpoint(await job.commit(await Promise.all(handles)));

    await json(['set', store, 's', '7', '{"$bigint":"-1"}', '--key-type', 'number', '--force']);
    const after = parseCheckpoint(await readCheckpoint(store));
    expect(after.offsets).toEqual({ 0: '5', 1: '5' });
    expect(after.handles.map(({ meta }) => meta)).toEqual([{ at: 0 }, { at: 1 }]);
    const [old, now] = [before, after].map(({ handles }) =>
      handles.flatMap(({ shards }) => shards.map((shard) => JSON.stringify(shard))),
    );
    expect(now!.map((shard) => old!.includes(shard)).sort((a, b) => +a - +b)).toEqual([
      false,
      true,
      true,
      true,
    ]);
    await expect(job.checkpoint(backends)).rejects.toEqual(coded('FENCED'));

    await json(['delete', store, 's', '8', '--key-type', 'number', '--force']);
    const restored = new Map((await testBackend({ store })).value('s').entries());
    expect([restored.size, restored.get(7), restored.has(8), restored.get(9)]).toEqual([39, -1n, false, 9]);
    expect((await json(['verify', store])).ok).toBe(true);
  });

  it('replace a whole map, list or set of timers, and touch nothing else', async () => {
    const { store } = await everyKind();
    const before = await exported(store);
    for (const [state, value, printed] of [
      ['map', '{"$map":[["f",1]]}', '{"$map":[["f",1]]}\n'],
      ['list', '[2,1]', '[2,1]\n'],
      ['timers', '[9,-9]', '-9\n9\n'],
    ] as const) {
      await json(['set', store, state, 'ada', value, '--force']);
      expect((await keygroups(['get', store, state, 'ada'])).stdout).toBe(printed);
    }
    await json(['set', store, 'custom', 'ada', `{"$bytes":"${btoa('8')}"}`, '--raw', '--force']);
    expect(await json(['get', store, 'custom', 'ada', '--raw'])).toMatchObject({
      value: { $bytes: btoa('8') },
      codecIds: ['json-1'],
    });
    const list = (await testBackend({ store })).list('list');
    list.push('ada', 'later');
    expect([...list.values('ada')]).toEqual([2, 1, 'later']);

    for (const state of ['map', 'list', 'timers', 'custom', 'token', 'value'])
      await json(['delete', store, state, 'ada', '--force']);
    expect(await exported(store)).toEqual(before.filter(({ key }) => key !== 'ada'));
  });

  it("keep a key's deadline unless given another", async () => {
    const { store } = await everyKind();
    const deadlineAfter = async (...flags: string[]): Promise<unknown> => {
      await json(['set', store, 'token', 'ada', '1', '--force', ...flags]);
      return (await json(['get', store, 'token', 'ada'])).expiresAt;
    };
    expect(await deadlineAfter()).toBe(1010);
    expect(await deadlineAfter('--expires-at', '2000')).toBe(2000);
    expect(await deadlineAfter('--expires-at', 'never')).toBeUndefined();
  });

  it('fence nobody and write nothing if they refuse', async () => {
    const { store, job, backend } = await everyKind();
    const before = contentsOf(store);
    const cases: [string[], number, string][] = [
      [['set', store, 'value', 'ada', '1'], 2, 'pass --force'],
      [['delete', store, 'value', 'ada'], 2, 'pass --force'],
      [['compact', store], 2, 'pass --force'],
      [['set', store, 'valeu', 'ada', '1', '--force'], 1, 'no state "valeu"'],
      [['set', store, 'value', 'ada', 'text', '--force'], 2, 'Not JSON'],
      [['set', store, 'list', 'ada', '1', '--force'], 2, 'give [item'],
      [['set', store, 'timers', 'ada', '1.5', '--force'], 2, "A timer's time"],
      [['set', store, 'custom', 'ada', '1', '--force'], 2, 'pass --raw'],
      [['delete', store, 'value', 'nobody', '--force'], 4, 'has nothing'],
    ];
    for (const [args, code, message] of cases) expectFailure(await keygroups(args), code, message);
    expect(contentsOf(store)).toEqual(before);
    await job.checkpoint([backend]);
  });

  it('never undo a checkpoint that was committed after they looked', async () => {
    const { store, checkpoints, ids } = await threeCheckpoints();
    const checkpoint = parseCheckpoint(checkpoints[1]);
    const source = { store: directoryStore(store), checkpoint, signal: undefined };
    const address = { operator: 'default', state: checkpoint.handles[0]!.states[0]! };
    await expect(replaceKeys(source, address, [{ key: 'bob', rows: [] }])).rejects.toEqual(coded('BUSY'));
    expect((await readCheckpoint(store))!.id).toBe(ids[2]);
  });
});

describe('compact', () => {
  it('deletes no row for its age until it is told the time', async () => {
    const { store } = await everyKind();
    const before = await exported(store);
    expect((await keygroups(['compact', store, '--force'])).stdout).toContain('Expired rows were kept');
    expect((await json(['compact', store, '--force', '--expire-at', '1009'])).rowsExpired).toBe(0);
    expect(await exported(store)).toEqual(before);
    await expectEveryKind(store, true);

    const live = await keygroups(['export', store, '--raw', '--now', '1010']);
    expect((await json(['compact', store, '--force', '--expire-at', '1010'])).rowsExpired).toBe(21);
    expect(await exported(store)).toEqual(parseLines(live.stdout));
    expect(await readCheckpoint(store)).toMatchObject({ offsets: { in: '7' }, handles: [{ meta: 'kept' }] });
  });

  it('gives back the space of what was deleted, and of earlier checkpoints only if asked', async () => {
    const { store, job, backend } = await runningJob();
    for (let key = 0; key < 200; key++) backend.value('s').set(key, randomBytes(10_000));
    const { id } = await job.checkpoint([backend]);
    for (let key = 10; key < 200; key++) backend.value('s').delete(key);
    await job.checkpoint([backend]);

    const { bytesBefore, bytes } = await json(['compact', store, '--force']);
    expect(bytes).toBeLessThan(bytesBefore / 10);
    expect((await listCheckpoints(store))[0]!.id).toBe(id);
    await json(['compact', store, '--force', '--drop-older']);
    let stored = 0;
    for await (const { size } of directoryStore(store).list('data')) stored += size;
    expect(stored).toBeLessThan(bytesBefore / 10);
    expect((await json(['inspect', store])).retain).toBe(3);
    expect(await exported(store)).toHaveLength(10);
  });
});
