// Every later release must pass these on the stored bytes as they are.
import { cpSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { expect, it } from 'vitest';
import { type Backend, type BackendOptions, rangeOf, subtaskOf } from 'keygroups';
import * as written from '../../fixtures/states-5703241/contents.js';
import { coded } from '../../support/coded.js';
import { Rig } from '../../support/rig.js';

const { KEYS, KEY_GROUPS, WRITTEN_AT, TTL_MS, json } = written;
const fixture = fileURLToPath(new URL('../../fixtures/states-5703241/store', import.meta.url));

function copyOfFixture(): Rig {
  const rig = new Rig('directory');
  cpSync(fixture, rig.raw.location, { recursive: true });
  return rig;
}

function open(rig: Rig, parallelism: number, options: Partial<BackendOptions> = {}): Promise<Backend[]> {
  const defaults = { store: rig.raw, now: () => WRITTEN_AT + TTL_MS - 1 };
  return Promise.all(
    Array.from({ length: parallelism }, (_, subtask) =>
      rig.backend({ ...defaults, ...options, range: rangeOf(subtask, parallelism, KEY_GROUPS) }),
    ),
  );
}

function expectContents(backends: Backend[]): void {
  for (const [index, key] of KEYS.entries()) {
    const backend = backends[subtaskOf(key, backends.length, KEY_GROUPS)]!;
    expect(backend.value('default').get(key)).toEqual(written.richValue(index));
    for (const codec of [json(), json('given later')])
      expect(backend.value('no id', { codec }).get(key)).toBe(index);
    expect([...backend.map('one id', { codec: json('v1') }).entries(key)]).toEqual([['field', index]]);
    expect([...backend.list('two ids', { codec: json('v2', ['v1']) }).values(key)]).toEqual([
      'first',
      'second',
    ]);
    expect(backend.value('moved', { codec: json('v1') }).get(key)).toBe(index);
    expect(backend.value('expiring').get(key)).toBe(index);
    expect([...backend.timers('timers').entries()]).toContainEqual({ key, time: index });
  }
}

it.each([
  [1, false],
  [3, false],
  [2, true],
])('restores whole at parallelism %i, with lazy %s', async (parallelism, lazy) => {
  const rig = copyOfFixture();
  expectContents(await open(rig, parallelism, { lazy }));
  const wall = await rig.backend({ operator: 'wall' });
  await wall.compact();
  expect(KEYS.map((key) => wall.value('expiring').get(key))).toEqual([...KEYS.keys()]);
});

it('keeps out the codecs that would misread it', async () => {
  const [backend] = await open(copyOfFixture(), 1);
  for (const use of [
    () => backend!.value('default', { codec: json('v1') }),
    () => backend!.value('no id'),
    () => backend!.map('one id', { codec: json() }),
    () => backend!.list('two ids', { codec: json('v1') }),
  ])
    expect(use).toThrow(coded('CODEC'));
});

it('is carried on whole by a job on the wall clock that opens none of it', async () => {
  const rig = copyOfFixture();
  const job = await rig.job({ operators: ['default', 'wall'] });
  const [backend] = await open(rig, 1, { now: undefined });
  await backend!.compact();
  await job.checkpoint([backend!, await rig.backend({ operator: 'wall' })]);
  expectContents(await open(rig, 2));
});

it("is swept by the job's own clock", async () => {
  const [backend] = await open(copyOfFixture(), 1, { now: () => WRITTEN_AT + TTL_MS });
  await backend!.compact();
  expect(backend!.stats().keysExpired).toBe(KEYS.length);
});
