import { AssertionError } from 'node:assert';
import { S3Client } from '@aws-sdk/client-s3';
import { fileChangelog, s3Store } from 'keygroups';
import { expect, it, vi } from 'vitest';
import { type KafkaClient, runConsumer } from 'keygroups/kafka';
import { shortageRemedy, typed } from '../../../src/base/errors.js';
import { retrying } from '../../../src/kafka/outage.js';
import { coded } from '../../support/coded.js';
import { interceptFsPromises, interceptRocksDB } from '../../support/intercepted-calls.js';
import { failure, recorded, Rig, rows, set } from '../../support/rig.js';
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

/** Other threads get a number where the binding wants a bigint. */
const lendBadHandles = (): unknown => interceptRocksDB('db_get_handle', () => 1);

it('is INTERNAL from a worker thread', async () => {
  const backend = await new Rig().backend();
  set(backend, rows(2000));
  expect([...backend.value('v').entries()]).toHaveLength(2000);
  lendBadHandles();
  await expect(backend.idle()).rejects.toMatchObject(failure('INTERNAL'));
});

it('is INTERNAL when the binding refuses an argument, on a reader thread too', async () => {
  const state = (await new Rig().backend()).value('v');
  interceptRocksDB('db_get_many_sync', (real, db) => real(db, [undefined]));
  expect(() => state.get('key')).toThrow(coded('INTERNAL'));
  lendBadHandles();
  const keys = Array.from({ length: 200 }, (_, key) => key);
  await expect(state.prefetch(keys)).rejects.toMatchObject(failure('INTERNAL'));
});

it('is INTERNAL for a TypeError in a changelog of our own', async () => {
  const rig = new Rig();
  await rig.job();
  interceptFsPromises('readdir', (real, path: string, ...rest) =>
    path.includes('batches-') ? Promise.reject(new TypeError('no')) : real(path, ...rest),
  );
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
  const fail = (): Promise<never> => (errors.length === 2 && stop.abort(), fetchFailed());
  const methods = [
    'join',
    'offsetAt',
    'read',
    'bounds',
    'append',
    'describe',
    'partitionCount',
    'topicId',
    'memberCount',
    'producer',
    'createTopic',
  ];
  const failing = Object.fromEntries(methods.map((name) => [name, fail]));
  const connection = Object.freeze({ ...failing, close: async () => {} });
  const client = { connect: async () => connection } as unknown as KafkaClient;
  const [store, dir] = [rig.dir(), rig.dir()];
  await runConsumer({ client, group: 'g', topic: 't', store, dir, handler() {}, signal: stop.signal });
  expect(errors).toMatchObject([{ error: failure('UNAVAILABLE') }, { error: failure('UNAVAILABLE') }]);
});

it("takes RocksDB's complaint about direct I/O for the limit on open files", () => {
  const error = new Error('Invalid argument: Direct I/O is not supported by the specified DB.');
  expect(shortageRemedy(error)).toContain('ulimit -n');
});
