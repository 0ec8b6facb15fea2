import { AssertionError } from 'node:assert';
import { S3Client } from '@aws-sdk/client-s3';
import { fileChangelog, s3Store } from 'keygroups';
import { expect, it, onTestFinished, vi } from 'vitest';
import { type KafkaClient, runConsumer } from 'keygroups/kafka';
import { LocalBackend } from '../../../src/backend/backend.js';
import { typed } from '../../../src/base/errors.js';
import { FilePartition } from '../../../src/changelog/file/file-partition.js';
import { retrying } from '../../../src/kafka/outage.js';
import { readInBackground } from '../../../src/rocksdb/background-reads.js';
import { Database } from '../../../src/rocksdb/database.js';
import { SMALL_BUDGET } from '../../../src/rocksdb/tuning.js';
import { localEngineOf } from '../../../src/shards/local-engine.js';
import { ShardWorkers } from '../../../src/shards/workers.js';
import { coded } from '../../support/coded.js';
import { failure, recorded, Rig } from '../../support/rig.js';
import { tempDir } from '../../support/temp-dir.js';

const bugs = [
  new AssertionError({ message: 'no' }),
  new TypeError('no'),
  new RangeError('no'),
  new ReferenceError('no'),
];
const fetchFailed = (): Promise<never> => Promise.reject(new TypeError('fetch failed'));

it.each(bugs)('calls our own $name INTERNAL, and the Kafka runtime does not retry it', async (cause) => {
  const attempt = vi.fn(() => Promise.reject(cause));
  const task = { doing: 'work', where: 'here', outageTimeoutMs: Infinity };
  await expect(retrying(task, new AbortController().signal, attempt)).rejects.toMatchObject({
    ...failure('INTERNAL', 'report it'),
    cause,
  });
  expect(attempt).toHaveBeenCalledOnce();
});

it('does not call a lack of memory a bug', () => {
  const error = typed(new RangeError('Array buffer allocation failed'), 'work');
  expect(error).toMatchObject(failure('UNAVAILABLE', 'memoryBytes'));
});

it('is INTERNAL from a worker thread', async () => {
  const shard = LocalBackend.keyspaceOf(await new Rig().backend()).shards.of(0);
  const workers = new ShardWorkers(1);
  onTestFinished(() => workers.close());
  shard.add(Buffer.of(0, 0, 1), Buffer.of(1));
  shard.write();
  // Atomics throws a TypeError on this gate.
  const { db } = localEngineOf(shard);
  vi.spyOn(db, 'lend').mockReturnValue({ ...db.lend(), gate: new Float64Array(1) as never });
  const clipped = workers.clip(shard, { start: 0, end: 1 }, new AbortController().signal);
  await expect(clipped).rejects.toMatchObject(failure('INTERNAL'));
});

it('is INTERNAL when the binding refuses an argument, on a reader thread too', async () => {
  const db = await Database.open(tempDir(), SMALL_BUDGET, true);
  onTestFinished(() => db.close());
  expect(() => db.get(undefined as never)).toThrow(coded('INTERNAL'));
  vi.spyOn(db, 'lend').mockReturnValue({ ...db.lend(), handle: 1 as never });
  const reading = readInBackground(new Map([[db, [Buffer.of(1)]]]), 100, () => {});
  await expect(reading).rejects.toMatchObject(failure('INTERNAL'));
});

it('is INTERNAL for a TypeError in a changelog of our own', async () => {
  const rig = new Rig();
  await rig.job();
  const bounds = vi.spyOn(FilePartition.prototype, 'bounds').mockRejectedValue(new TypeError('no'));
  onTestFinished(() => bounds.mockRestore());
  await expect(rig.backend({ changelog: fileChangelog(tempDir()) })).rejects.toMatchObject(
    failure('INTERNAL'),
  );
});

it("retries a TypeError from the user's S3 client, but not one of ours", async () => {
  const client = new S3Client({
    endpoint: 'http://127.0.0.1:1',
    region: 'local',
    credentials: { accessKeyId: 'a', secretAccessKey: 'b' },
  });
  const send = vi.fn<() => Promise<void>>(fetchFailed);
  Object.assign(client, { send });
  const store = s3Store({ bucket: 'bucket', client, maxAttempts: 2 });
  await expect(store.get('data/name')).rejects.toMatchObject(failure('UNAVAILABLE', '2 attempts'));
  // The SDK never resolves to nothing, so our code does not expect it.
  send.mockClear().mockImplementation(async () => {});
  await expect(store.get('data/name')).rejects.toMatchObject(failure('INTERNAL'));
  expect(send).toHaveBeenCalledOnce();
});

it("is UNAVAILABLE for a TypeError from the user's store or changelog", async () => {
  const rig = new Rig();
  await rig.job();
  const changelog = { location: 'mine', connect: fetchFailed };
  await expect(rig.backend({ changelog })).rejects.toMatchObject(failure('UNAVAILABLE', 'fetch failed'));
  rig.store.intercept = fetchFailed;
  await expect(rig.backend()).rejects.toMatchObject(failure('UNAVAILABLE', 'fetch failed'));
});

it("retries a TypeError from the user's Kafka client", async () => {
  const rig = new Rig();
  const errors = recorded('keygroups:background-error');
  const stop = new AbortController();
  const join = (): Promise<never> => (errors.length === 2 && stop.abort(), fetchFailed());
  const connection = Object.freeze({ join, read: fetchFailed, bounds: fetchFailed, close: async () => {} });
  const client: KafkaClient = { connect: async () => connection };
  const [store, dir] = [rig.dir(), rig.dir()];
  await runConsumer({ client, group: 'g', topic: 't', store, dir, handler() {}, signal: stop.signal });
  expect(errors).toMatchObject([{ error: failure('UNAVAILABLE') }, { error: failure('UNAVAILABLE') }]);
});
