import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { type Codec, keyGroupOf, rangeOf, subtaskOf } from 'keygroups';
import { parseCheckpoint } from '../../../src/format/checkpoint.js';
import { objectsOf } from '../../../src/format/handle.js';
import { expectFailure, json, keygroups, parseLines, runningJob, testBackend } from '../../support/cli.js';
import { tempDir } from '../../support/temp-dir.js';

const jsonCodec: Codec<unknown> = {
  encode: (value) => Buffer.from(JSON.stringify(value)),
  decode: (bytes) => JSON.parse(Buffer.from(bytes).toString()),
};

describe('get and export', () => {
  it('print all four kinds of state', async () => {
    const { store, job, backend } = await runningJob();
    backend.value('value').set('ada', undefined);
    backend.map('map').set('ada', 2, 'two');
    backend.map('map').set('ada', 1, 'one');
    for (const item of ['x', 'y']) backend.list('list').push('ada', item);
    for (const time of [20, 10]) backend.timers('timers').set('ada', time);
    backend.timers('timers').set('bob', 15);
    await job.checkpoint([backend]);

    const env = { TMPDIR: tempDir() };
    const lines = parseLines((await keygroups(['export', store], { env })).stdout);
    expect(lines.filter(({ key }) => key === 'ada')).toEqual([
      { state: 'list', kind: 'list', key: 'ada', value: ['x', 'y'] },
      {
        state: 'map',
        kind: 'map',
        key: 'ada',
        value: {
          $map: [
            [1, 'one'],
            [2, 'two'],
          ],
        },
      },
      { state: 'timers', kind: 'timers', key: 'ada', value: 10 },
      { state: 'timers', kind: 'timers', key: 'ada', value: 20 },
      { state: 'value', key: 'ada', value: { $undefined: true } },
    ]);
    expect(lines).toHaveLength(6);
    for (const state of ['list', 'map', 'timers', 'value']) {
      const [found, missing] = await Promise.all([
        keygroups(['get', store, state, 'ada', '--json'], { env }),
        keygroups(['get', store, state, 'nobody'], { env }),
      ]);
      expect(parseLines(found.stdout)).toEqual(
        lines.filter((line) => line.state === state && line.key === 'ada'),
      );
      expectFailure(missing, 4, 'has nothing for the key "nobody"');
    }
    expect(readdirSync(env.TMPDIR)).toEqual([]);

    const chosen = await keygroups(['export', store, '--state', 'map', '--state', 'list']);
    expect(parseLines(chosen.stdout).map(({ state }) => state)).toEqual(['list', 'map']);
    expectFailure(await keygroups(['export', store, '--state', 'lst']), 1, 'choose one of "list", "map"');
  });

  it('keep apart the values that JSON would confuse', async () => {
    const forms: [unknown, unknown][] = [
      [2n ** 70n, { $bigint: '1180591620717411303424' }],
      [new Uint8Array([1, 255]), { $bytes: 'Af8=' }],
      [Buffer.from([1, 255]), { $buffer: 'Af8=' }],
      [new Uint8Array([1, 255]).buffer, { $ArrayBuffer: 'Af8=' }],
      [new DataView(new Uint8Array([1, 255]).buffer), { $DataView: 'Af8=' }],
      [new Float64Array([1.5, -0]), { $Float64Array: [1.5, { $number: '-0' }] }],
      [new BigInt64Array([-1n]), { $BigInt64Array: [{ $bigint: '-1' }] }],
      [new Date(1), { $date: '1970-01-01T00:00:00.001Z' }],
      [new Date(NaN), { $date: null }],
      [new Map([[1n, new Set([null])]]), { $map: [[{ $bigint: '1' }, { $set: [null] }]] }],
      [
        [NaN, -Infinity],
        [{ $number: 'NaN' }, { $number: '-Infinity' }],
      ],
      [{ a: undefined }, { a: { $undefined: true } }],
      [/a/gu, { $regexp: { source: 'a', flags: 'gu' } }],
      [new TypeError('no', { cause: 1 }), { $error: { name: 'TypeError', message: 'no', cause: 1 } }],
      [{ $bigint: '1' }, { $object: { $bigint: '1' } }],
      [{ $object: { $date: 1n } }, { $object: { $object: { $object: { $date: { $bigint: '1' } } } } }],
      [
        { $a: 1, $b: 2 },
        { $a: 1, $b: 2 },
      ],
    ];
    const { store, job, backend } = await runningJob();
    for (const [value] of forms) backend.list('all').push('key', value);
    await job.checkpoint([backend]);
    expect((await json(['export', store])).value).toEqual(forms.map(([, form]) => form));
  });

  it('find keys of every type', async () => {
    const { store, job, backend } = await runningJob();
    const state = backend.value('s');
    for (const key of ['-1', -1, -1n, new Uint8Array([255])]) state.set(key, typeof key);
    await job.checkpoint([backend]);
    const cases = [
      [['-1'], '"string"\n'],
      [['-1', '--key-type', 'number'], '"number"\n'],
      [['-1', '--key-type', 'bigint'], '"bigint"\n'],
      [['/w==', '--key-type', 'bytes'], '"object"\n'],
      [['{"$bigint":"-1"}', '--key-type', 'json'], '"bigint"\n'],
    ] as const;
    const outcomes = await Promise.all(cases.map(([args]) => keygroups(['get', store, 's', ...args])));
    expect(outcomes).toEqual(cases.map(([, stdout]) => ({ code: 0, stdout, stderr: '' })));
    expectFailure(await keygroups(['get', store, 's', '1.5', '--key-type', 'number']), 2, 'not an integer');
  });

  it('never decode a state that has a custom codec, even after a run that did not open it', async () => {
    const { store, job, backend } = await runningJob();
    backend.value('custom', { codec: jsonCodec }).set('ada', 5); // As MessagePack, these bytes are 53.
    backend.value('reused', { codec: jsonCodec }).set('ada', 5);
    await job.checkpoint([backend]);
    const next = await testBackend({ store });
    next.drop('reused');
    next.value('reused').set('ada', 5);
    await job.checkpoint([next]);

    expectFailure(await keygroups(['get', store, 'custom', 'ada']), 1, 'custom codec; pass --raw');
    expectFailure(await keygroups(['export', store]), 1, 'custom codec; pass --raw');
    expect((await json(['export', store, '--state', 'custom', '--raw'])).value).toEqual({
      $bytes: btoa('5'),
    });
    expect((await json(['get', store, 'reused', 'ada'])).value).toBe(5);
  });

  it('hide expired rows only when told the time', async () => {
    const { store, job, backend } = await runningJob({}, { now: () => 1000 });
    backend.list('seen', { ttlMs: 10 }).push('ada', 'brief');
    backend.list('seen', { ttlMs: 99 }).push('ada', 'lasting');
    await job.checkpoint([backend]);

    const all = await keygroups(['get', store, 'seen', 'ada']);
    expect(all).toEqual({
      code: 0,
      stdout: '["brief","lasting"]\n',
      stderr: expect.stringContaining('--now'),
    });
    expect((await json(['export', store, '--now', '1010'])).value).toEqual(['lasting']);
    expect(await keygroups(['export', store, '--now', 'now'])).toEqual({ code: 0, stdout: '', stderr: '' });
  });

  it('ask for the operator only when the state does not settle it', async () => {
    const {
      store,
      job,
      backend: left,
    } = await runningJob({ operators: ['left', 'right'] }, { operator: 'left' });
    const right = await testBackend({ store, operator: 'right' });
    left.value('both').set('ada', 'l');
    right.value('both').set('ada', 'r');
    right.value('own').set('ada', 'o');
    await job.checkpoint([left, right]);

    expect((await json(['get', store, 'own', 'ada'])).value).toBe('o');
    expect((await json(['export', store, '--operator', 'left'])).value).toBe('l');
    expectFailure(await keygroups(['get', store, 'both', 'ada']), 2, 'choose one with --operator');
    expectFailure(
      await keygroups(['export', store, '--operator', 'lfet']),
      2,
      'choose one of "left", "right"',
    );
  });
});

describe('export', () => {
  it('keeps neighbouring keys apart, each with its own deadlines, however long its list', async () => {
    const { store, job, backend } = await runningJob({ keyGroups: 1 }, { now: () => 1000 });
    const long = Array.from({ length: 10_005 }, (_, index) => index);
    for (const key of [1, 1n, Uint8Array.of(1), Uint8Array.of(2)]) backend.list('l').pushAll(key, ['a', 'b']);
    backend.list('l', { ttlMs: 5 }).push(1, 'gone');
    backend.list('l', { ttlMs: 10 }).push(1n, 'c');
    backend.list('l').pushAll('long', long);
    backend.list('l', { ttlMs: 5 }).push('long', 'gone');
    backend.list('l', { ttlMs: 10 }).push('long', 'last');
    await job.checkpoint([backend]);

    const lines = parseLines((await keygroups(['export', store, '--now', '1005'])).stdout);
    expect(lines.map(({ key, value, expiresAt }) => [key, value, expiresAt])).toEqual([
      [1, ['a', 'b'], undefined],
      [{ $bigint: '1' }, ['a', 'b', 'c'], [null, null, 1010]],
      ['long', [...long, 'last'], [...long.map(() => null), 1010]],
      [{ $bytes: 'AQ==' }, ['a', 'b'], undefined],
      [{ $bytes: 'Ag==' }, ['a', 'b'], undefined],
    ]);
  });

  it('asks for --raw when a value is too deep for JSON text', async () => {
    const { store, job, backend } = await runningJob();
    backend.value('s').set('deep', JSON.parse('['.repeat(50_000) + ']'.repeat(50_000)));
    await job.checkpoint([backend]);
    expectFailure(await keygroups(['export', store]), 1, /state "s" cannot be printed .* pass --raw/);
    expect(await json(['export', store, '--raw'])).toMatchObject({ key: 'deep', raw: true });
  });

  it('prints each key once after a rescale, and no stray', async () => {
    const { store, job, backend } = await runningJob();
    const keys = Array.from({ length: 500 }, (_, key) => key);
    for (const key of keys) backend.value('s').set(key, 'old');
    await job.checkpoint([backend]);
    const subtasks = await Promise.all(
      [0, 1, 2].map((index) => testBackend({ store, range: rangeOf(index, 3) })),
    );
    for (const key of keys) subtasks[subtaskOf(key, 3)]!.value('s').set(key, 'new');
    await job.checkpoint(subtasks);

    const lines = parseLines((await keygroups(['export', store])).stdout);
    expect(lines.sort((a, b) => a.key - b.key)).toEqual(
      keys.map((key) => ({ state: 's', key, value: 'new' })),
    );
  });
});

describe('get', () => {
  it('reads only some blocks of a table', async () => {
    const { store, job, backend } = await runningJob({ keyGroups: 1 });
    for (let key = 0; key < 3000; key++) backend.value('s').set(key, key === 7 ? 'found' : randomBytes(3000));
    await backend.compact();
    const objects = [...objectsOf(parseCheckpoint(await job.checkpoint([backend])).handles).keys()];
    const table = objects
      .map((name) => join(store, name))
      .sort((a, b) => statSync(b).size - statSync(a).size)[0]!;
    const bytes = readFileSync(table);
    writeFileSync(table, bytes.fill(0, bytes.length >> 3, bytes.length - (bytes.length >> 3)));

    const get = (key: string) => keygroups(['get', store, 's', key, '--key-type', 'number']);
    expect(await get('7')).toEqual({ code: 0, stdout: '"found"\n', stderr: '' });
    expect(await get('1500')).toMatchObject({ code: 3, stdout: '' });
  });

  it("needs only the key's shard", async () => {
    const { store, job, backend } = await runningJob({}, { shards: 4 });
    for (let index = 0; index < 100; index++) backend.value('s').set(`key ${index}`, index);
    const { shards } = parseCheckpoint(await job.checkpoint([backend])).handles[0]!;
    const others = shards.toSpliced(Math.floor(keyGroupOf('key 7') / 32), 1);
    for (const name of objectsOf([{ shards: others }]).keys()) rmSync(join(store, name));

    expect((await keygroups(['get', store, 's', 'key 7'])).stdout).toBe('7\n');
    expect(await keygroups(['export', store])).toMatchObject({
      code: 3,
      stderr: expect.stringMatching(/is missing .*keygroups verify/),
    });
  });
});
