// However a process or thread ends, and whatever its backend is doing then, it ends cleanly and in silence.
import { cpSync } from 'node:fs';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { Cluster, noise } from '../../support/cluster.js';
import { runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

let template: string;

// One shard of many keys, so that restoring a part of it leaves a long clip to do.
beforeAll(async () => {
  const root = await mkdtemp(join(tmpdir(), 'keygroups-'));
  const cluster = new Cluster(root, { shards: 1 });
  const state = (await cluster.restart(1))[0]!.value('v');
  for (let key = 0; key < 100_000; key++) state.set(key, noise(key, 8));
  await cluster.checkpoint();
  await cluster.close();
  template = cluster.store;
  return () => rm(root, { recursive: true, force: true });
});

/** What a backend can be busy with. Each leaves `backend` open and its work unfinished. */
const ACTIVITIES = {
  compacting: `
    const backend = await open({ from: null, shards: 2, memoryBytes: 2 ** 18 });
    const state = backend.value('v', { ttlMs: 1e9 });
    for (let key = 0; key < 20_000; key++) state.set(key, key.toString(36).repeat(50));`,
  clipping: `
    const backend = await open({ range: { start: 0, end: 1 } });
    const before = backend.stats().memtableBytes;
    backend.idle();
    while (backend.stats().clipping && backend.stats().memtableBytes === before) await new Promise(setImmediate);`,
  arriving: `
    const backend = await open({ lazy: true });
    backend.value('v').set(1, backend.value('v').get(2));
    backend.ready(Array.from({ length: 3000 }, (_, key) => 30 * key)).catch(() => {});
    await new Promise((resolve) => setTimeout(resolve, 20));`,
  'prefetching, iterating and uploading': `
    const backend = await open({});
    const state = backend.value('v');
    await state.prefetch(Array.from({ length: 4000 }, (_, key) => -key)); // Starts a reader thread.
    state.entries()[Symbol.iterator]().next();
    state.set(1, 1);
    backend.snapshot({ checkpointId: 2e9 }).catch(() => {});
    for (let round = 0; round < 20; round++) {
      state.prefetch(Array.from({ length: 4000 }, (_, key) => 4000 * round + key)).catch(() => {});
    }`,
};

const MERGING = `
  await new Promise((resolve) => {
    const onProgress = ({ phase }) => phase === 'merge' && resolve();
    open({ strategy: 'copy', shards: 2, workers: 2, onProgress });
  });`;

function prelude(): string {
  const root = tempDir();
  const place = { store: join(root, 'store'), dir: join(root, 'state') };
  cpSync(template, place.store, { recursive: true });
  const entry = new URL('../../../dist/src/index.js', import.meta.url);
  return `
    const { openBackend } = await import(${JSON.stringify(entry)});
    const open = (options) => openBackend({ ...${JSON.stringify(place)}, ...options });`;
}

async function expectCleanEnd(script: string): Promise<void> {
  expect(await runNode(['--input-type=module', '-e', script])).toEqual({
    status: 0,
    stdout: 'done\n',
    stderr: '',
  });
}

/** Ends a worker thread in the middle of `activity`, then uses its directory from the main thread. */
function inTerminatedWorker(activity: string): string {
  const shared = prelude();
  const inWorker = `${shared} ${activity}
    (await import('node:worker_threads')).parentPort.postMessage('busy');
    setInterval(() => {}, 1000);`;
  return `${shared}
    const { Worker } = await import('node:worker_threads');
    const worker = new Worker(${JSON.stringify(inWorker)}, { eval: true });
    await new Promise((resolve) => worker.once('message', resolve));
    await worker.terminate();
    await (await open({ from: null })).close();
    console.log('done');`;
}

describe.each(Object.entries(ACTIVITIES))('a backend that is %s', (_, activity) => {
  it.each([
    ['is closed', `await backend.close(); console.log('done');`],
    ['is left open at the end of the program', `console.log('done');`],
    ['meets process.exit()', `console.log('done'); process.exit();`],
  ])('%s', (_, ending) => expectCleanEnd(prelude() + activity + ending));

  it('is in a worker thread that is terminated', () => expectCleanEnd(inTerminatedWorker(activity)));
});

describe('a restore that is merging', () => {
  it('meets process.exit()', () =>
    expectCleanEnd(`${prelude()} ${MERGING} console.log('done'); process.exit();`));

  it('is in a worker thread that is terminated', () => expectCleanEnd(inTerminatedWorker(MERGING)));
});

it('survives the collection of a backend and an iterator that were never closed', async () => {
  const script = `${prelude()}
    let backend = await open({});
    backend.value('v').entries();
    const collect = async () => (gc(), await new Promise(setImmediate));
    while (backend.stats().openIterators > 0) await collect();
    backend.value('v').entries();
    const dropped = new WeakRef(backend);
    backend = undefined;
    do await new Promise(setImmediate), await collect(); while (dropped.deref());
    await collect();
    console.log('done');`;
  expect(await runNode(['--expose-gc', '--input-type=module', '-e', script])).toEqual({
    status: 0,
    stdout: 'done\n',
    stderr: '',
  });
});
