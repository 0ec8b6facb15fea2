import { expect, it, onTestFinished } from 'vitest';
import {
  assign,
  copyCheckpoint,
  fileChangelog,
  openBackend,
  openJob,
  planRestore,
  s3Store,
  warm,
} from 'keygroups';
import { tempDir } from '../../support/temp-dir.js';

async function running() {
  const store = tempDir();
  const job = await openJob({ store });
  const backend = await openBackend({ store, dir: tempDir(), shards: 1 });
  onTestFinished(() => job.close());
  onTestFinished(() => backend.close());
  return { store, job, backend, checkpoint: await job.checkpoint([backend]) };
}

it('refuses an unknown field in any options object, and names the nearest', async () => {
  const { store, job, backend, checkpoint } = await running();
  const dir = tempDir();
  const range = { start: 0, end: 1 };
  const credentials = { accessKeyId: 'a', secretAccessKey: 'b' };
  const codec = { encode: (text: string) => Buffer.from(text), decode: String };
  const calls: [wrong: string, right: string, call: (field: object) => unknown][] = [
    ['retains', 'retain', (field) => openJob({ store, ...field })],
    ['memory', 'memoryBytes', (field) => openBackend({ store, dir, ...field })],
    ['ends', 'end', (field) => openBackend({ store, dir, range: { ...range, ...field } })],
    ['form', 'from', (field) => warm({ store, dir, ...field })],
    ['shard', 'shards', (field) => planRestore(checkpoint, range, field)],
    ['ends', 'end', (field) => planRestore(checkpoint, { ...range, ...field })],
    ['keygroups', 'keyGroups', (field) => copyCheckpoint({ store, to: dir, ...field })],
    ['partition', 'partitions', (field) => fileChangelog(dir, field)],
    ['Prefix', 'prefix', (field) => s3Store({ bucket: 'b', ...field })],
    ['token', 'sessionToken', (field) => s3Store({ bucket: 'b', credentials: { ...credentials, ...field } })],
    ['offset', 'offsets', (field) => job.checkpoint([backend], field)],
    ['offset', 'offsets', (field) => backend.snapshot({ checkpointId: job.nextCheckpointId(), ...field })],
    ['ranges', 'range', (field) => backend.prepare({ range, ...field })],
    ['ends', 'end', (field) => backend.prepare({ range: [{ ...range, ...field }] })],
    ['form', 'from', (field) => backend.rescale({ range, from: checkpoint, ...field })],
    ['ends', 'end', (field) => backend.rescale({ range: [{ ...range, ...field }], from: checkpoint })],
    ['loads', 'load', (field) => assign({ parallelism: 1, ...field })],
    ['abortSignal', 'signal', (field) => backend.compact(field)],
    ['ttl', 'ttlMs', (field) => backend.value('v', field)],
    ['ttl', 'ttlMs', (field) => backend.map('m', field)],
    ['ttl', 'ttlMs', (field) => backend.list('l', field)],
    ['reversed', 'reverse', (field) => [...backend.map('m').entries(1, field)]],
    ['starts', 'start', (field) => backend.map('m').clear(1, field)],
  ];
  for (const [wrong, right, call] of calls) {
    await expect((async () => call({ [wrong]: 1 }))(), String(call)).rejects.toMatchObject({
      code: 'INVALID',
      message: expect.stringContaining(`"${wrong}"; did you mean "${right}"?`),
    });
  }
  expect(() => Reflect.apply(backend.timers.bind(backend), undefined, ['t', { ttlMs: 1 }])).toThrow(
    '"ttlMs"',
  );
  // A codec is the user's own object, and may have fields of its own.
  expect(() => backend.value('c', { codec: Object.assign({ schema: {} }, codec) })).not.toThrow();
});

it('takes one object for the calls that share their options', async () => {
  const { store, checkpoint } = await running();
  const options = { store, dir: tempDir(), keyGroups: 128, retain: 2, shards: 1, memoryBytes: 2 ** 24 };
  await warm(options);
  expect(planRestore(checkpoint, { start: 0, end: 128 }, options).shards).toHaveLength(1);
  await (await openBackend(options)).close();
  await (await openJob(options)).close();
});
