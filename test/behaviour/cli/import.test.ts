import { existsSync, readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { LineParser, readLines } from '../../../src/cli/commands/import.js';
import { taggedJson, parseJson, untagged } from '../../../src/cli/tagged-json.js';
import { parseCheckpoint } from '../../../src/format/checkpoint.js';
import { objectsOf } from '../../../src/format/handle.js';
import { openJob, readCheckpoint } from 'keygroups';
import { tempDir } from '../../support/temp-dir.js';
import { expectEveryKind, writeEveryKind } from './every-kind.js';
import {
  contentsOf,
  expectFailure,
  flipByte,
  json,
  keygroups,
  type Outcome,
  runningJob,
  type RunOptions,
  testBackend,
} from '../../support/cli.js';

const GOOD = '{"state":"s","key":"é","value":1}';

function importText(
  store: string,
  text: string,
  args: string[] = [],
  env?: RunOptions['env'],
): Promise<Outcome> {
  return keygroups(['import', store, '-', ...args], env && { env }, text);
}

/** The keys of the rows, with the input cut into chunks of this size. */
async function keysIn(text: string | Buffer, chunkBytes: number): Promise<unknown[]> {
  async function* chunks(bytes = Buffer.from(text)): AsyncGenerator<Buffer> {
    for (let at = 0; at < bytes.length; at += chunkBytes) yield bytes.subarray(at, at + chunkBytes);
  }
  const parser = new LineParser();
  const keys: unknown[] = [];
  await readLines(chunks(), 'input', (line) => {
    for (const { key } of parser.parse(line).rows) keys.push(key);
  });
  return keys;
}

describe('import', () => {
  it.each([true, false])('gets back all that export printed (raw: %s)', async (raw) => {
    const { store, job, backend } = await runningJob({}, { now: () => 1000 });
    writeEveryKind(backend, raw);
    await job.checkpoint([backend]);
    const [file, to] = [join(tempDir(), 'state.jsonl'), join(tempDir(), 'new')];
    writeFileSync(file, (await keygroups(['export', store, ...(raw ? ['--raw'] : [])])).stdout);

    await json(['import', to, file, '--key-groups', '7', '--offset', 'a/0=5', '--offset', 'b=x=1']);
    expect(await readCheckpoint(to)).toMatchObject({ keyGroups: 7, offsets: { 'a/0': '5', b: 'x=1' } });
    const [before, after] = await Promise.all([store, to].map((each) => json(['inspect', each])));
    expect(after.operators[0].states).toEqual(before.operators[0].states);
    await expectEveryKind(to, raw);
  });

  it('makes a store that a job goes on from', async () => {
    const store = join(tempDir(), 'new');
    const list = (items: string): string => `{"state":"l","kind":"list","key":1,"value":${items}}`;
    const text = [GOOD, list('[1,2]'), GOOD.replace('1', '2'), list('[3]')].join('\n');
    expect((await importText(store, text, ['--operator', 'join'])).stdout).toContain('4 lines');
    const job = await openJob({ store });
    await job.checkpoint([await testBackend({ store, operator: 'join' })]);
    await job.close();
    const backend = await testBackend({ store, operator: 'join' });
    expect([backend.value('s').get('é'), ...backend.list('l').values(1)]).toEqual([2, 1, 2, 3]);
  });

  it('leaves nothing behind when it fails, and never touches a store that exists', async () => {
    const [store, env] = [join(tempDir(), 'new'), { TMPDIR: tempDir() }];
    const timer = '{"state":"t","kind":"timers","key":1,"value":1.5}';
    expectFailure(await importText(store, `${GOOD}\n\n${timer}\n`, [], env), 2, /line 3 of stdin: A timer/);
    expectFailure(await importText(store, '\n', [], env), 2, 'stdin is empty');
    expectFailure(await keygroups(['import', store, `${store}.jsonl`], { env }), 1, 'does not exist');
    expect([existsSync(store), readdirSync(env.TMPDIR)]).toEqual([false, []]);

    const running = await runningJob();
    const before = contentsOf(running.store);
    expectFailure(await importText(running.store, GOOD), 2, 'not an empty store');
    expect(contentsOf(running.store)).toEqual(before);
  });

  it('reads the empty cells of a saved table as absent', async () => {
    const store = join(tempDir(), 'new');
    const cells =
      '"kind":null,"expiresAt":null,"raw":null,"customCodec":null,"codecIds":null,"partition":null';
    const lines = [
      `{"state":"s","key":1.0,"value":null,${cells}}`,
      '{"state":"s","key":2,"value":2,"kind":"","expiresAt":"","raw":false,"customCodec":false,"codecIds":[]}',
      '{"state":"s","key":3,"value":3}',
    ];
    expect(await importText(store, lines.join('\n'))).toMatchObject({ code: 0, stderr: '' });
    const state = (await testBackend({ store })).value('s');
    expect([1, 2, 3].map((key) => state.get(key))).toEqual([null, 2, 3]);
  });

  it('keeps a number that is written with all its digits', async () => {
    const store = join(tempDir(), 'new');
    const numbers =
      '[9007199254740992.0,9223372036854775808,0.10000000000000001,1.500000000000000000,1E+300,5e-324,0e999]';
    await importText(store, `{"state":"s","key":1,"value":${numbers}}`);
    expect((await testBackend({ store })).value('s').get(1)).toEqual(JSON.parse(numbers));
  });

  it.each([
    ...[
      '9007199254740993.0',
      '9.007199254740993e15',
      '-1234567890123456.78',
      '12345678901234567200',
      '1e-400',
      '1e400',
    ].map((number) => [`{"state":"s","key":1,"value":[${number}]}`, 'does not fit a number']),
    ['state,key,value\ns,a,1', /CSV.*"state":"clicks"/],
    ['\uFEFF"state";"key";"value"\r\n', 'CSV'],
    ['state\tkey\tvalue', 'CSV'],
    ['<html>', 'not JSON Lines'],
    ['{"state": "s", "key": 1, "value": NaN}', '$number'],
  ])('refuses %j, and says why', async (text, message) => {
    expectFailure(await importText(join(tempDir(), 'new'), text as string), 2, message!);
  });

  it('refuses what an export printed before it failed', async () => {
    const { store, job, backend } = await runningJob();
    for (let key = 0; key < 100; key++) backend.value('v').set(key, key);
    const { handles } = parseCheckpoint(await job.checkpoint([backend]));
    const [last] = objectsOf([{ shards: handles[0]!.shards.slice(-1) }]).keys();
    flipByte(join(store, last!));
    const { code, stdout } = await keygroups(['export', store]);
    expect([code, stdout]).toEqual([3, expect.stringContaining('"state":"v"')]);
    expectFailure(await importText(join(tempDir(), 'new'), stdout), 2, 'export that wrote it failed');
  });

  it('takes a byte-order mark, CRLF, blank lines and no last newline', async () => {
    const text = `\uFEFF${GOOD}\r\n\r\n \t\n\n${GOOD}`;
    for (let chunkBytes = 1; chunkBytes < 100; chunkBytes++) {
      expect(await keysIn(text, chunkBytes)).toEqual(['é', 'é']);
      await expect(keysIn(`${text}\n?\n`, chunkBytes)).rejects.toThrow('line 6 of');
    }
  });

  it.each([
    [GOOD.slice(0, -1), 'Not JSON'],
    [`[${GOOD}]`, 'give JSON Lines'],
    [JSON.stringify(JSON.parse(GOOD), null, 2), 'jq -c'],
    [`${GOOD}\r${GOOD}`, 'CR alone'],
    [Buffer.from(GOOD, 'latin1'), 'not UTF-8'],
    [Buffer.from(GOOD, 'utf16le'), 'not UTF-8'],
    ['{"state":"s","key":1}', 'no "value"'],
    ['{"state":"s","key":1.5,"value":1}', 'A key must be'],
    ['{"state":"s","key":1,"value":9007199254740993}', 'does not fit a number'],
    ['{"state":"s","key":1,"value":1,"expiresat":5}', '"expiresat" is unknown'],
    ['{"state":"s","key":1,"value":1,"expiresAt":"5"}', 'give milliseconds'],
    ['{"state":"s","key":1,"value":[1],"kind":"list"}', 'another "kind"'],
    ['{"state":"n","key":1,"value":[1],"kind":"lst"}', '"kind" is "lst"'],
    ['{"state":"n","key":1,"value":[1],"kind":"list","expiresAt":[1,2]}', '2 deadlines for 1'],
    ['{"state":"n","key":1,"value":{"a":1},"kind":"map"}', 'give {"$map"'],
    ['{"state":"n","key":1,"value":1,"customCodec":true}', 'custom codec'],
    ['{"state":"n","key":1,"value":1,"codecIds":["a"]}', 'custom codec'],
    ['{"state":"s","key":1,"value":1,"raw":true}', 'A raw value'],
    ['{"state":"s","key":1,"value":{"$bytes":"a*b"}}', 'not a tag'],
    ['{"state":"s","key":1,"value":{"$date":"2030-02-30"}}', 'not a tag'],
    ['{"state":"s","key":1,"value":{"$Int8Array":[300]}}', 'not a tag'],
  ])('names the line and the fault of %s', async (line, fault) => {
    for (const chunkBytes of [1, 1000]) {
      const input = Buffer.concat([Buffer.from(`${GOOD}\n`), Buffer.from(line), Buffer.from(`\n${GOOD}`)]);
      const failure = keysIn(input, chunkBytes);
      await expect(failure).rejects.toThrow('line 2 of input');
      await expect(failure).rejects.toThrow(fault);
    }
  });

  it.each(['2030-01-31 12:00:00Z', '2030-01-31T13:00+0100', '2030-01-31 07:00:00.000000-05:00'])(
    'reads the time %s',
    (text) => expect(untagged({ $date: text })).toEqual(new Date('2030-01-31T12:00:00Z')),
  );

  it('reads every tag back', () => {
    const bytes = new Uint8Array([1, 255]);
    const values = [
      [undefined, NaN, -0, -Infinity, 2n ** 70n, 1e20, 2 ** 63, 1e300, '"12345678901234567890'],
      [bytes, Buffer.from(bytes), bytes.buffer, new DataView(bytes.buffer)],
      [new Float32Array([0.1, NaN]), new BigInt64Array([-1n]), new Date(1), new Date(8e15), new Date(NaN)],
      [new Map([[1n, new Set([null])]]), /a/gu, new TypeError('no', { cause: 1n })],
      [{ $object: { $date: 1n } }, { $a: 1, $b: 2 }, {}, { ['__proto__']: { at: new Date(1) }, b: null }],
    ];
    expect(untagged(parseJson(taggedJson(values)))).toStrictEqual(values);
  });
});
