import { beforeAll, expect, it, onTestFinished, vi } from 'vitest';
import { LocalBackend } from '../../src/backend/backend.js';
import type { Backend } from '../../src/index.js';
import { WriteBehind } from '../../src/shard/write-behind.js';
import { failure, patiently, Rig } from '../support/rig.js';

const KEYS = 9000;

/** How many batches the writer thread has been sent since this call. */
function watchThread(): () => number {
  const send = vi.spyOn(WriteBehind.prototype, 'send');
  onTestFinished(() => send.mockRestore());
  return () => send.mock.results.filter(({ value }) => value).length;
}

beforeAll(async () => {
  const probe = new WriteBehind(undefined as never);
  const isStarted = (): boolean => {
    for (let batch = 0; batch < 1000; batch++) probe.offer();
    return probe.send();
  };
  await vi.waitUntil(isStarted, patiently);
});

it('shows reads, scans, cuts and rebuilds every write that the thread was given, in order', async () => {
  const rig = new Rig();
  const sent = watchThread();
  const job = await rig.job();
  // The row cache is too small to hide a read that overtakes its write.
  const backend = await rig.backend({ shards: 2, memoryBytes: 2 ** 20 });
  const valueOf = (key: number, round: number) =>
    key % 997 === 0 ? `${round}`.repeat(40_000) : `${key} ${round}`;
  const roundsIn = (backend: Backend, round: number) =>
    [...backend.value<string, number>('v').entries()].filter(([key, value]) => value === valueOf(key, round))
      .length;
  const state = backend.value('v');
  for (let round = 0; round < 3; round++) {
    const compacted = round === 1 && backend.compact();
    for (let key = 0; key < KEYS; key++) {
      state.set(key, valueOf(key, round));
      if (key % 1500 === 1499) expect(state.get(key - 1400)).toBe(valueOf(key - 1400, round));
    }
    const checkpoint = job.checkpoint([backend]);
    expect(roundsIn(backend, round)).toBe(KEYS);
    await compacted;
    expect(roundsIn(await rig.backend({ from: await checkpoint }), round)).toBe(KEYS);
  }
  expect(sent()).toBeGreaterThan(3);
});

it('has the rows in the database before a read that follows at once', async () => {
  const backend = await new Rig().backend({ memoryBytes: 2 ** 24 });
  const shard = LocalBackend.keyspaceOf(backend).shards.of(0);
  for (let round = 0; round < 200; round++) {
    shard.deferBatch();
    for (let key = 0; key < 200; key++) shard.add(Buffer.of(0, 0, 9, key), Buffer.of(round));
    shard.write();
    if (round % 2 === 0) expect(shard.get(Buffer.of(0, 0, 9, 199))).toEqual(Buffer.of(round));
    else expect(shard.cut().sequence).toBe(200 * (round + 1));
  }
});

it('fails every later read and cut once the thread has failed to write a batch', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const shard = LocalBackend.keyspaceOf(backend).shards.of(0);
  const entries = await import('../../src/shard/entries.js');
  // An entry whose lengths run past its slot.
  const spy = vi.spyOn(entries, 'writeEntry').mockImplementationOnce((slot) => void slot.fill(0xff, 0, 9));
  onTestFinished(() => spy.mockRestore());
  shard.deferBatch();
  shard.add(Buffer.of(0, 0, 9), Buffer.of(0, 0, 1));
  shard.write();
  expect(() => backend.value('v').get('key')).toThrow(expect.objectContaining(failure('INTERNAL')));
  await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('INTERNAL'));
});
