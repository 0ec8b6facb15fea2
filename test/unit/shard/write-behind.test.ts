import { execFile } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { setTimeout } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { describe, expect, it, vi } from 'vitest';
import type { Backend } from 'keygroups';
import { keyspaceOf } from '../keyspace-of.js';
import { STARTED, USUAL_SLOTS } from '../../../src/shards/write-behind.js';
import { ABOUT_TO_STALL, intercept, reportedProperties } from '../../support/intercepted-calls.js';
import { failure, patiently, Rig } from '../../support/rig.js';
import { runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

const script = fileURLToPath(new URL('../../support/write-behind.js', import.meta.url));

/** Whether these are the counters on which the writer thread is woken, once for each batch. */
const wakesWriter = (counters: Int32Array): boolean => counters.length > STARTED;

/** Starts the writer thread, and returns how many batches it has been given since. */
async function watchThread(): Promise<() => number> {
  let batches = 0;
  intercept(Atomics, 'notify', (notify, counters: Int32Array, ...rest) => {
    if (wakesWriter(counters)) batches++;
    return notify(counters, ...rest);
  });
  const sent = (): number => batches;
  const state = (await new Rig().backend()).value('v');
  await vi.waitUntil(() => {
    for (let key = 0; key < 20_000; key++) state.set(key, key);
    return sent() > 0;
  }, patiently);
  state.entries()[Symbol.iterator]().next(); // A scan waits for the thread.
  batches = 0;
  return sent;
}

/** Lets the thread fall asleep, and keeps it so until the result is called. */
async function holdThread(): Promise<() => void> {
  await setTimeout(100);
  const wakings: (() => void)[] = [];
  const end = intercept(Atomics, 'notify', (notify, counters: Int32Array, ...rest) =>
    wakesWriter(counters) ? wakings.push(() => notify(counters, ...rest)) : notify(counters, ...rest),
  );
  return () => {
    end();
    for (const wake of wakings) wake();
  };
}

/** Rows of four bytes of key and four of value. */
function packed(count: number, value: number): Int32Array {
  return Int32Array.from(
    Array.from({ length: count }, (_, key) => [4, 4, (9 << 16) | (key << 24), value]).flat(),
  );
}

describe.skipIf(availableParallelism() < 2)('the writer thread', () => {
  it('shows reads, scans, checkpoints and rebuilds every write that it was given, in order', async () => {
    const KEYS = 9000;
    const [rig, sent] = [new Rig(), await watchThread()];
    const job = await rig.job();
    // The row cache is too small to hide a read that overtakes its write.
    const backend = await rig.backend({ shards: 2, memoryBytes: 2 ** 20 });
    const valueOf = (key: number, round: number) =>
      key % 7 === round ? undefined : key % 997 === 0 ? `${round}`.repeat(40_000) : `${key} ${round}`;
    const contentsOf = (backend: Backend) => Object.fromEntries(backend.value<string, number>('v').entries());
    const state = backend.value('v');
    for (let round = 0; round < 3; round++) {
      const compacted = round === 1 && backend.compact();
      const written: Record<number, string> = {};
      for (let key = 0; key < KEYS; key++) {
        const value = valueOf(key, round);
        if (value) state.set(key, (written[key] = value));
        else state.delete(key);
        if (key % 1500 === 1499) expect(state.get(key - 1400)).toBe(valueOf(key - 1400, round));
      }
      const checkpoint = job.checkpoint([backend]);
      expect(contentsOf(backend)).toEqual(written);
      await compacted;
      expect(contentsOf(backend)).toEqual(written);
      expect(contentsOf(await rig.backend({ from: await checkpoint }))).toEqual(written);
    }
    expect(sent()).toBeGreaterThan(3);
  });

  it('has written a batch before a read, a write or a cut that follows at once', async () => {
    const sent = await watchThread();
    const shard = keyspaceOf(await new Rig().backend({ memoryBytes: 2 ** 26 })).shards.of(0);
    const last = Buffer.of(0, 0, 9, 199);
    for (let round = 0; round < 100; round++) {
      shard.writePacked(packed(200, 1), USUAL_SLOTS);
      expect(shard.get(last)![0]).toBe(1);
      shard.writePacked(packed(200, 2), USUAL_SLOTS);
      shard.writePacked(packed(200, 3), 0);
      expect(shard.get(last)![0]).toBe(3);
      shard.writePacked(packed(200, 4), USUAL_SLOTS);
      expect(shard.cut().sequence).toBe(800 * (round + 1));
    }
    expect(sent()).toBe(300);
  });

  it('takes batches of the largest rows that fit, and leaves larger ones to the event loop', async () => {
    const sent = await watchThread();
    const backend = await new Rig().backend({ shards: 1, memoryBytes: 2 ** 26 });
    const sizes = [0, 32_768, 65_400, 65_536, 32_700, 500_000, 500_000, 600_000];
    const valueOf = (key: number) => Buffer.alloc(sizes[key % sizes.length]!, key);
    for (let key = 0; key < 40; key++) backend.value('v').set(key, valueOf(key));
    const read = [...backend.value<Buffer, number>('v').entries()];
    expect(read.filter(([key, value]) => value.equals(valueOf(key)))).toHaveLength(40);
    expect(sent()).toBeGreaterThan(0);
  });

  it('turns needsDrain on while it is held up, and the writer goes on without blocking', async () => {
    await watchThread();
    const backend = await new Rig().backend({ shards: 1, memoryBytes: 2 ** 26 });
    const wake = await holdThread();
    let written = 0;
    while (!backend.needsDrain && written < 6000) backend.value('v').set(written++, 'a value');
    const drained = backend.drain();
    const first = await Promise.race([drained, setTimeout(50, 'still waiting')]);
    wake();
    await drained;
    expect([written, first, backend.needsDrain]).toEqual([2048, 'still waiting', false]);
    expect([...backend.value('v').entries()]).toHaveLength(written);
  });

  it('takes the batch of one shard while it is held up by those of another', async () => {
    const sent = await watchThread();
    const { shards } = keyspaceOf(await new Rig().backend({ shards: 2, memoryBytes: 2 ** 26 }));
    const wake = await holdThread();
    for (let batch = 0; batch < 8; batch++) shards.all[0]!.writePacked(packed(1, 7), USUAL_SLOTS);
    shards.all[1]!.writePacked(packed(1, 7), USUAL_SLOTS);
    const { needsDrain } = shards.all[1]!.engine;
    wake();
    expect([sent(), needsDrain]).toEqual([9, true]);
  });

  it('gets nothing from a shard that is about to stall', async () => {
    const sent = await watchThread();
    const shard = keyspaceOf(await new Rig().backend()).shards.of(0);
    reportedProperties({ ...ABOUT_TO_STALL });
    shard.writePacked(packed(1, 7), USUAL_SLOTS);
    expect([sent(), shard.get(Buffer.of(0, 0, 9, 0))![0]]).toEqual([0, 7]);
  });

  it('fails every later read, checkpoint and rebuild of a shard whose batch it could not write', async () => {
    await watchThread();
    const { job, backend } = await new Rig().start();
    keyspaceOf(backend)
      .shards.of(0)
      .writePacked(Int32Array.of(2 ** 30, 0), USUAL_SLOTS);
    expect(() => backend.value('v').get('key')).toThrow(expect.objectContaining(failure('INTERNAL')));
    await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('INTERNAL'));
    expect(() => backend.value('v').set('key', 1)).toThrow(expect.objectContaining(failure('INTERNAL')));
    await expect(backend.compact()).rejects.toMatchObject(failure('INTERNAL'));
  });

  it('reports a disk that refuses its write, and the last checkpoint still restores', async () => {
    const limited = ['-c', 'ulimit -f 2048 && exec "$@"', 'sh', process.execPath, script, 'fail', tempDir()];
    const { stdout } = await promisify(execFile)('sh', limited, { timeout: 60_000 });
    expect(JSON.parse(stdout)).toMatchObject({
      code: 'UNAVAILABLE',
      namesPath: true,
      checkpoint: 'UNAVAILABLE',
      restored: 10,
    });
  });

  it('is given up on once if it sticks, and the reopened backend writes without it', async () => {
    const { status, stdout, stderr } = await runNode([script, 'stick', tempDir()]);
    expect([status, stderr]).toEqual([0, '']);
    expect(JSON.parse(stdout)).toEqual({
      code: 'UNAVAILABLE',
      message: 'A background write is stuck; check the local disk',
      checkpoint: 'UNAVAILABLE',
      restored: 20_000,
      afterwards: 100_000,
      longWaits: 1,
    });
  });

  it.each(['close', 'exit', 'return', 'terminate'])(
    'lets the process end cleanly by %s while it writes',
    async (ending) => {
      expect(await runNode([script, ending, tempDir()])).toEqual({ status: 0, stdout: '', stderr: '' });
    },
  );
});
