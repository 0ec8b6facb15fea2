// The changelog's part in back-pressure is tested in test/behaviour/changelog/failures.test.ts.
import { setTimeout } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { coded } from '../../support/coded.js';
import { ABOUT_TO_STALL, countRocksDB, reportedProperties } from '../../support/intercepted-calls.js';
import { Rig, rows, set } from '../../support/rig.js';

async function behind() {
  const reported = reportedProperties({ 'num-files-at-level0': 0, 'num-immutable-mem-table': 0 });
  const reads = countRocksDB('db_get_property');
  const backend = await new Rig().backend({ shards: 2, memoryBytes: 2 ** 23 });
  const state = backend.value('v');
  const writeUntilBehind = (from: number): boolean => {
    for (let key = from; key < from + 10_000 && !backend.needsDrain; key++) state.set(key, 'x'.repeat(100));
    return backend.needsDrain;
  };
  expect(writeUntilBehind(0)).toBe(false);
  const propertiesRead = reads.calls;
  Object.assign(reported, ABOUT_TO_STALL);
  expect(writeUntilBehind(10_000)).toBe(true);
  return { backend, reported, propertiesRead };
}

it('waits until compaction has caught up, and seldom asks RocksDB before it is behind', async () => {
  const { backend, reported, propertiesRead } = await behind();
  expect(propertiesRead).toBeLessThan(200);
  const drained = backend.drain();
  expect(await Promise.race([drained, setTimeout(50, 'waiting')])).toBe('waiting');
  reported['num-files-at-level0'] = 2;
  await drained;
  expect(backend.needsDrain).toBe(false);
});

it('rejects once RocksDB has given up, and needsDrain leads the caller to that error', async () => {
  const { backend, reported } = await behind();
  const drained = backend.drain();
  reported['background-errors'] = 1;
  await expect(drained).rejects.toThrow(coded('UNAVAILABLE', /reopen the backend/));
  expect(backend.needsDrain).toBe(true);
});

it('asks for no drain before anything is written, however much a restore has left to compact', async () => {
  reportedProperties({ ...ABOUT_TO_STALL });
  const backend = await new Rig().backend();
  expect(backend.needsDrain).toBe(false);
  set(backend, rows(200));
  expect(backend.needsDrain).toBe(true);
});
