import { readlinkSync } from 'node:fs';
import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { Worker } from 'node:worker_threads';
import { describe, expect, it, onTestFinished } from 'vitest';
import { rangeOf, subtaskOf } from 'keygroups';
import { failing, hold, passThrough } from '../../support/intercepted-store.js';
import { failure, Rig, rows } from '../../support/rig.js';

/** A checkpoint of two halves, whose middle half is restored by opening, clipping and merging. */
async function halves() {
  const rig = new Rig();
  const job = await rig.job();
  const backends = [await rig.backend({ range: rangeOf(0, 2) }), await rig.backend({ range: rangeOf(1, 2) })];
  const contents = rows(600);
  for (const [key, value] of Object.entries(contents))
    backends[subtaskOf(key, 2)]!.value('v').set(key, value);
  const checkpoint = await job.checkpoint(backends);
  const dir = rig.dir();
  const options = { dir, range: { start: 32, end: 96 }, strategy: 'merge' } as const;

  const workers = new Set<Worker>();
  const started = (worker: Worker): void =>
    void workers.add(worker.once('exit', () => workers.delete(worker)));
  process.on('worker', started);
  onTestFinished(() => void process.off('worker', started));

  async function expectNothingLeft(): Promise<void> {
    expect(workers.size).toBe(0);
    expect(existsSync(join(dir, 'keygroups-local', 'work'))).toBe(false);
    expect(openFiles().filter((path) => path.startsWith(`${dir}/`))).toEqual([]);
    rig.store.intercept = passThrough;
    expect(await rig.restore(undefined, { dir, shards: 2 })).toEqual(contents);
  }
  return { rig, options, checkpoint, expectNothingLeft };
}

function openFiles(): string[] {
  if (process.platform !== 'linux') return [];
  return readdirSync('/proc/self/fd').flatMap((fd) => {
    try {
      return readlinkSync(`/proc/self/fd/${fd}`);
    } catch {
      return []; // The listing's own descriptor.
    }
  });
}

describe('a restore leaves no lock, worker, open file or database', () => {
  it.each([/^list heads/, /^get checkpoints/, /^get data/])(
    'when it is aborted while it waits to %s',
    async (call) => {
      const { rig, options, expectNothingLeft } = await halves();
      const [held, controller] = [hold(rig.store, call), new AbortController()];
      const restore = rig.backend({ ...options, signal: controller.signal });
      await held.reached;
      controller.abort('stop');
      await expect(restore).rejects.toBe('stop');
      await expectNothingLeft();
    },
  );

  it.each(['fetch', 'merge', 'open'])('when it is aborted in its %s phase', async (phase) => {
    const { rig, options, expectNothingLeft } = await halves();
    const controller = new AbortController();
    const restore = rig.backend({
      ...options,
      signal: controller.signal,
      onProgress: (progress) => (progress.phase === phase ? controller.abort('stop') : undefined),
    });
    await expect(restore).rejects.toBe('stop');
    await expectNothingLeft();
  });

  it('when it is aborted as a worker starts to clip', async () => {
    const { rig, options, expectNothingLeft } = await halves();
    const controller = new AbortController();
    process.once('worker', () => controller.abort('stop'));
    await expect(rig.backend({ ...options, signal: controller.signal })).rejects.toBe('stop');
    await expectNothingLeft();
  });

  it('when its handles disagree on the kind of a state', async () => {
    const { rig, options, checkpoint, expectNothingLeft } = await halves();
    const from = JSON.parse(JSON.stringify(checkpoint).replace('"kind":"value"', '"kind":"map"'));
    await expect(rig.backend({ ...options, from })).rejects.toMatchObject(failure('INVALID', 'map state'));
    await expectNothingLeft();
  });

  it('when a download fails', async () => {
    const { rig, options, expectNothingLeft } = await halves();
    const last = (await rig.names('data')).at(-1)!;
    rig.store.intercept = failing((call) => call === `get ${last}`);
    await expect(rig.backend(options)).rejects.toMatchObject(failure('UNAVAILABLE', last));
    await expectNothingLeft();
  });
});
