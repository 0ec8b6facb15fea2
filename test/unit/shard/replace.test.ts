import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import type { Backend } from 'keygroups';
import { keyspaceOf } from '../keyspace-of.js';
import { replace } from '../../../src/shards/move.js';
import { interceptFsPromises } from '../../support/intercepted-calls.js';
import { contentsOf, Rig, rows, set } from '../../support/rig.js';

async function replacing(whileBuilding: (backend: Backend) => void) {
  const rig = new Rig();
  const backend = await rig.backend({ memoryBytes: 2 ** 24 });
  const keyspace = keyspaceOf(backend);
  const { shards } = keyspace;
  const progress = { done: false };
  const { signal } = new AbortController();
  const replaced = replace(shards, shards.all, { signal }).finally(() => (progress.done = true));
  whileBuilding(backend);
  keyspace.flush();
  return { rig, backend, progress, replaced };
}

it('applies puts, deletes, range deletes and huge values to the successor in order', async () => {
  const huge = 'x'.repeat(600_000);
  const { rig, backend, replaced } = await replacing((backend) => {
    const list = backend.list('l');
    list.pushAll('key', Array(5000).fill('cleared'));
    list.clear('key');
    list.push('key', 'kept');
    set(backend, rows(600));
    expect(Object.keys(contentsOf(backend))).toHaveLength(600);
    for (let key = 1; key < 600; key++) backend.value('v').delete(`key ${key}`);
    set(backend, { huge });
  });
  await replaced;
  await (await rig.job()).checkpoint([backend]);
  const restored = await rig.backend();
  expect(contentsOf(restored)).toEqual({ ...rows(1), huge });
  expect([...restored.list('l').values('key')]).toEqual(['kept']);
});

it('catches up with a writer that adds several slices in every turn', async () => {
  const versions = [rows(1000, 0), rows(1000, 1)];
  const { backend, progress, replaced } = await replacing((backend) => {
    for (const version of [...versions, ...versions]) set(backend, version);
  });
  const opened = { calls: 0 };
  interceptFsPromises('rm', (real, ...args) => real(...args).finally(() => opened.calls++)); // The last step of an open.
  let turns = 0;
  while (!opened.calls) await setImmediate();
  for (; !progress.done && turns < 20; await setImmediate()) set(backend, versions[turns++ % 2]!);
  await replaced;
  expect(turns).toBeLessThan(20);
  expect(contentsOf(backend)).toEqual(versions[(turns + 1) % 2]);
});
