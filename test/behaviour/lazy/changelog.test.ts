import { expect, it } from 'vitest';
import { makeFileLog, Rig } from '../../support/changelog/rig.js';
import { patiently, rows } from '../../support/rig.js';

it('replays a changelog over a snapshot that is still in the store, and trims it', async () => {
  const rig = new Rig((await makeFileLog(2)).changelog);
  const small = { memoryBytes: 2 ** 16 };
  const first = (await rig.start(small)).write(rows(400));
  await expect.poll(() => first.backend.stats().tableBytes, patiently).toBeGreaterThan(0);
  await first.snapshot();
  await first.write({ 'key 1': 'light', 'key 2': undefined }).light();
  await first.write({ 'key 3': 'never committed', 'key 1': undefined }).flush();
  const expected: Record<string, string> = { ...rows(400), 'key 1': 'light' };
  delete expected['key 2'];

  const lazyTuning = { beforeArrival: () => new Promise(() => {}) };
  const second = await rig.start({ ...small, lazy: true, lazyTuning });
  expect(second.backend.restored).toMatchObject({
    lazy: true,
    changelog: { recordsReplayed: 2, recordsTrimmed: 2 },
  });
  expect(second.backend.stats()).toMatchObject({ shardsRemote: 1, blockingReads: 0 });
  expect(second.values()).toEqual(expected);
  await second.write({ 'key 4': 'snapshot' }).snapshot();
  await second.write({ 'key 5': 'light again' }).light();
  Object.assign(expected, { 'key 4': 'snapshot', 'key 5': 'light again' });
  expect((await rig.peek()).values).toEqual(expected);
});
