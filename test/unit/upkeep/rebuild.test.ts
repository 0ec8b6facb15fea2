import { readdirSync, statSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { type Backend, type Checkpoint, rangeOf } from 'keygroups';
import { keyspaceOf } from '../keyspace-of.js';
import { countRocksDB, intercept } from '../../support/intercepted-calls.js';
import {
  bytesUnder,
  type Contents,
  contentsOf,
  failure,
  patiently,
  recorded,
  Rig,
  rows,
  set,
} from '../../support/rig.js';

const memoryBytes = 2 ** 22;
const kept = rows(50, 'kept');
const doomed = Object.entries(rows(2000));

const removals: [string, (backend: Backend) => void, (backend: Backend) => void][] = [
  [
    'deleted',
    (backend) => doomed.forEach(([key, row]) => backend.value('x').set(key, row)),
    (backend) => doomed.forEach(([key]) => backend.value('x').delete(key)),
  ],
  [
    'dropped',
    (backend) => doomed.forEach(([key, row]) => backend.value('x').set(key, row)),
    (backend) => backend.drop('x'),
  ],
  [
    'cleared from one list',
    (backend) => doomed.forEach(([, row]) => backend.list('x').push('key', row)),
    (backend) => backend.list('x').clear('key'),
  ],
  [
    'overwritten by a small value',
    (backend) => backend.value('x').set('key', doomed.join()),
    (backend) => backend.value('x').set('key', 0),
  ],
];

describe.each(removals)('state that was %s', (_, write, remove) => {
  it.each(['in that life', 'after a restore'])('gives its space back %s', async (when) => {
    const rig = new Rig();
    const job = await rig.job({ retain: 1 });
    let dir = rig.dir();
    let backend = await rig.backend({ dir, memoryBytes });
    set(backend, kept);
    write(backend);
    const before = await job.checkpoint([backend]);
    remove(backend);
    await job.checkpoint([backend]);
    if (when === 'after a restore') backend = await rig.backend({ dir: (dir = rig.dir()), memoryBytes });

    await backend.idle();
    expect((await job.checkpoint([backend])).bytes).toBeLessThan(before.bytes / 10);
    await expect.poll(() => bytesUnder(dir), patiently).toBeLessThan(before.bytes / 4);
    expect(backend.stats()).toMatchObject({ rebuilds: 1, rebuilding: false, garbageBytes: 0 });
    expect(await rig.restore()).toEqual(kept);

    await backend.idle();
    expect((await job.checkpoint([backend])).bytesUploaded).toBe(0);
  });
});

it('rebuilds by itself, and says so', async () => {
  const rig = new Rig();
  const events = recorded('keygroups:rebuild');
  const backend = await rig.backend({ memoryBytes, upkeep: { periodMs: 20 } });
  removals[1]![1](backend);
  backend.drop('x');
  await (await rig.job()).checkpoint([backend]);
  await expect
    .poll(() => events, patiently)
    .toMatchObject([{ reason: 'garbage', range: { start: 0, end: 128 } }]);
  expect(backend.stats().bytesReclaimed).toBeGreaterThan(2_000_000);
});

it('goes on measuring after a scan that found nothing, however long the event loop was held during it', async () => {
  const backend = await new Rig().backend({ memoryBytes, upkeep: { periodMs: 20 } });
  set(backend, rows(600));
  expect(Object.keys(contentsOf(backend))).toHaveLength(600);
  // With every write done, only a scan hands the database to another thread.
  const loans = countRocksDB('db_get_handle');
  let hours = 0;
  const endJumps = intercept(performance, 'now', (now) => now() + 3_600_000 * hours++);
  await expect.poll(() => loans.calls, patiently).toBeGreaterThan(0);
  await backend.idle(); // It waits its turn behind the scan.
  endJumps();
  expect(backend.stats().rebuilds).toBe(0);
  backend.drop('v');
  await expect.poll(() => backend.stats().rebuilds, patiently).toBe(1);
});

it('measures a shard that is written all the time once in twelve periods, and a quiet one at once', async () => {
  let endPeriod: (() => void) | undefined;
  const periodMs = 123_456;
  intercept(globalThis, 'setTimeout', (real, callback, ms, ...args) => {
    if (ms === periodMs) endPeriod = callback;
    return real(callback, ms, ...args);
  });
  const upkeep = { periodMs, garbageShare: 1, minGarbageBytes: 1 };
  const backend = await new Rig().backend({ memoryBytes: 2 ** 26, upkeep });
  const periodsMeasured: number[] = [];
  for (let period = 1; period <= 28; period++) {
    set(backend, rows(period < 28 ? 100 : 1, period));
    keyspaceOf(backend).flush();
    const [end, { garbageBytes }] = [endPeriod!, backend.stats()];
    endPeriod = undefined;
    end();
    await expect.poll(() => endPeriod, patiently).toBeDefined();
    if (backend.stats().garbageBytes !== garbageBytes) periodsMeasured.push(period);
  }
  expect(periodsMeasured).toEqual([12, 24, 28]);
});

it('leaves a shard with little garbage alone, until it is told to compact', async () => {
  const rig = new Rig();
  const job = await rig.job();
  const backend = await rig.backend({ memoryBytes });
  const contents = { ...set(backend, rows(2000)), ...set(backend, rows(400, 1)) };
  await backend.idle();
  expect(backend.stats().rebuilds).toBe(0);
  await backend.compact();
  await job.checkpoint([backend]);
  await backend.compact();
  expect(backend.stats().rebuilds).toBe(1);
  expect((await job.checkpoint([backend])).bytesUploaded).toBe(0);
  expect(await rig.restore()).toEqual(contents);
});

it('keeps every write, cut and open scan that overlaps a rebuild', async () => {
  const rig = new Rig();
  const job = await rig.job({ retain: 1000 });
  const backend = await rig.backend({ memoryBytes });
  const model = set(backend, rows(600));
  const scanned = { ...model };
  const scan = backend.value<string, string>('v').entries()[Symbol.iterator]();
  const first = scan.next().value!;

  const cuts: [Promise<Checkpoint | void>, Contents][] = [];
  let done = false;
  const compacted = backend.compact().finally(() => (done = true));
  for (let turn = 0; !done; turn++) {
    Object.assign(model, set(backend, rows(3, turn, (turn * 7) % 600)));
    backend.value('v').delete(`key ${turn % 600}`);
    delete model[`key ${turn % 600}`];
    if (turn % 4 === 0) cuts.push([job.checkpoint([backend]).catch(() => {}), { ...model }]);
    await setTimeout(turn);
  }
  await compacted;

  expect(backend.stats().rebuilds).toBe(1);
  expect(contentsOf(backend)).toEqual(model);
  expect(Object.fromEntries([first, ...{ [Symbol.iterator]: () => scan }])).toEqual(scanned);
  for (const [cut, contents] of cuts.slice(-3)) {
    const checkpoint = await cut;
    if (checkpoint) expect(await rig.restore(checkpoint)).toEqual(contents);
  }
  await job.checkpoint([backend]);
  expect(await rig.restore()).toEqual(model);
});

it('joins the pieces of a cell, without the stale strays in their files', async () => {
  const rig = new Rig();
  const { job, backend: first } = await rig.start();
  set(first, rows(3000));
  await job.checkpoint([first]);
  // Each half deletes rows that the other half's files still hold.
  const halves = await Promise.all(
    [0, 1].map((half) => rig.backend({ range: rangeOf(half, 2), memoryBytes })),
  );
  for (const half of halves)
    for (const key of Object.keys(contentsOf(half)).slice(0, 100)) half.value('v').delete(key);
  const model = contentsOf(...halves);
  await job.checkpoint(halves);

  const whole = await rig.backend({ memoryBytes });
  expect(whole.stats().shards).toBe(2);
  const idle = whole.idle();
  for (let turn = 0; whole.stats().shards > 1; turn++) {
    Object.assign(model, set(whole, rows(4, turn, 3000 + (turn % 50))));
    await setTimeout(turn);
  }
  await idle;
  Object.assign(model, set(whole, rows(20, 'after', 4000)));
  expect(contentsOf(whole)).toEqual(model);
  await job.checkpoint([whole]);
  expect(await rig.restore()).toEqual(model);
});

it('stops at a signal or a close, and loses nothing', async () => {
  const rig = new Rig();
  const { job, backend, dir } = await rig.start();
  const contents = set(backend, rows(300));
  const stop = new AbortController();
  const aborted = backend.compact({ signal: stop.signal });
  await expect.poll(() => backend.stats().rebuilding, { interval: 1 }).toBe(true);
  stop.abort('enough');
  await expect(aborted).rejects.toBe('enough');
  await job.checkpoint([backend]);

  set(backend, { late: 'write' });
  const closed = expect(backend.compact()).rejects.toMatchObject(failure('CLOSED'));
  await backend.close();
  await closed;
  expect(await rig.restore(undefined, { dir })).toEqual(contents);
});

it('refuses to rebuild from a log that lost writes, which would hide the loss', async () => {
  const rig = new Rig();
  const dir = rig.dir();
  const backend = await rig.backend({ dir, memoryBytes });
  const contents = set(backend, rows(100));
  expect(contentsOf(backend)).toEqual(contents);
  const logs = readdirSync(dir, { recursive: true, encoding: 'utf8' }).filter((name) =>
    /shard-.*\.log$/.test(name),
  );
  truncateSync(join(dir, logs[0]!), statSync(join(dir, logs[0]!)).size >> 1);
  await expect(backend.compact()).rejects.toMatchObject(failure('CORRUPT'));
  expect(contentsOf(backend)).toEqual(contents);
});

it('keeps no huge value in a memtable', async () => {
  const backend = await new Rig().backend({ shards: 4, memoryBytes });
  for (let key = 0; key < 8; key++) backend.value('v').set(key, Buffer.alloc(4 * 2 ** 20, key));
  await expect.poll(() => backend.stats().memtableBytes, patiently).toBeLessThan(memoryBytes / 2);
  expect([...backend.value('v').entries()]).toHaveLength(8);
});
