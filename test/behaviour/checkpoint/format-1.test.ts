// Every later release must pass these on the stored bytes as they are.
import { cpSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { expect, it } from 'vitest';
import {
  type Backend,
  type BackendOptions,
  directoryStore,
  rangeOf,
  readCheckpoint,
  subtaskOf,
} from 'keygroups';
import { parseHandle } from '../../../src/format/handle.js';
import * as written from '../../fixtures/format-1/contents.js';
import { Rig } from '../../support/rig.js';

const { KEYS, KEY_GROUPS, FIELDS, WRITTEN_AT, TTL_MS } = written;
const fixture = fileURLToPath(new URL('../../fixtures/format-1/store', import.meta.url));

function open(rig: Rig, parallelism: number, options: Partial<BackendOptions> = {}): Promise<Backend[]> {
  const now = (): number => WRITTEN_AT + TTL_MS - 1;
  return Promise.all(
    Array.from({ length: parallelism }, (_, subtask) =>
      rig.backend({ now, ...options, range: rangeOf(subtask, parallelism, KEY_GROUPS) }),
    ),
  );
}

function expectContents(backends: Backend[], items = ['first', 'second', 'third']): void {
  for (const [index, key] of KEYS.entries()) {
    const backend = backends[subtaskOf(key, backends.length, KEY_GROUPS)]!;
    expect(backend.value('rich').get(key)).toEqual(written.richValue(index));
    expect(backend.value('expiring').get(key)).toBe(index);
    expect([...backend.map('map').entries(key)]).toEqual(FIELDS.map((field) => [field, index]));
    expect([...backend.list('list').values(key)]).toEqual(items);
  }
  const bulk = new Map(backends.flatMap((backend) => [...backend.value('bulk').entries()]));
  const kept = Array.from({ length: written.BULK_ROWS }, (_, key) => key).filter(
    (key) => !written.isDeleted(key),
  );
  expect(bulk).toEqual(new Map(kept.map((key) => [key, written.bulkValue(key)])));
  const timers = backends.flatMap((backend) => [...backend.timers('timers').due(Infinity)]);
  expect(timers.sort((a, b) => a.time - b.time)).toEqual(
    KEYS.map((key, index) => ({ key, time: index - 3 })),
  );
  expect(backends[0]!.states().map(({ name }) => name)).toEqual([
    'bulk',
    'expiring',
    'list',
    'map',
    'rich',
    'timers',
  ]);
  expect(backends.flatMap((backend) => [...backend.value('dropped').entries()])).toEqual([]);
}

it('has offsets, meta, two operators, tables with strays, logs of several parts, and both kinds of part', async () => {
  const checkpoint = (await readCheckpoint(fixture))!;
  expect(checkpoint).toMatchObject({ id: 1_000_000_004, keyGroups: KEY_GROUPS, offsets: written.OFFSETS });
  expect(checkpoint.handles).toMatchObject(
    ['default', 'default', 'other'].map((operator) => ({ operator, meta: { after: 'third' } })),
  );
  const { range, tables, logs } = parseHandle(checkpoint.handles[0]).shards[0]!;
  expect(tables.some((table) => table.range.end > range.end)).toBe(true);
  expect(logs.some(({ parts }) => parts.length > 1)).toBe(true);
  const { parts } = parseHandle(checkpoint.handles[2]).shards[0]!.logs[0]!;
  expect(parts.map((part) => 'snappy' in part)).toEqual([true, false]);
});

it.each([
  [1, 'auto'],
  [2, 'auto'],
  [3, 'merge'],
  [2, 'copy'],
] as const)('restores at parallelism %i under %s', async (parallelism, strategy) => {
  const backends = await open(new Rig(directoryStore(fixture)), parallelism, { strategy });
  expect(backends[0]!.restored.checkpoint?.offsets).toEqual(written.OFFSETS);
  expectContents(backends);
});

it.each([1, 3])('restores lazily at parallelism %i', async (parallelism) => {
  const lazyTuning = { beforeArrival: () => new Promise(() => {}) };
  const store = fixture;
  const backends = await open(new Rig(directoryStore(store)), parallelism, { store, lazy: true, lazyTuning });
  expect(backends.map((backend) => backend.restored.lazy)).not.toContain(false);
  expectContents(backends);
});

it('keeps its deadlines, its other operator and its older checkpoint', async () => {
  const rig = new Rig(directoryStore(fixture));
  const late = await rig.backend({ now: () => WRITTEN_AT + TTL_MS });
  expect([...late.value('expiring').entries(), ...late.map('map').entries('ada')]).toEqual([]);
  const other = (await rig.backend({ operator: 'other' })).value('rich', { codec: written.utf8 });
  expect(KEYS.map((key) => other.get(key))).toEqual(KEYS.map((_, index) => `other ${index}`));
  expectContents(await open(rig, 2, { from: await readCheckpoint(fixture, 1_000_000_003) }), [
    'first',
    'second',
  ]);
});

it('is continued by a new job', async () => {
  const rig = new Rig('directory');
  cpSync(fixture, rig.raw.location, { recursive: true });
  const job = await rig.job({ retain: 1 });
  const backends = await open(rig, 2);
  for (const key of KEYS) backends[subtaskOf(key, 2, KEY_GROUPS)]!.list('list').push(key, 'fourth');
  const checkpoint = await job.checkpoint([...backends, await rig.backend({ operator: 'other' })]);
  await job.collect();
  expect(checkpoint).toMatchObject({ id: 2_000_000_001, offsets: written.OFFSETS });
  expect(await rig.garbage()).toEqual([]);
  expectContents(await open(rig, 1), ['first', 'second', 'third', 'fourth']);
});
