// A blocked event loop cannot run a proxy, so the faults that a synchronous read meets come from a thread.
import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { copyCheckpoint, s3Store } from 'keygroups';
import { resolveStore } from '../../../src/store/location.js';
import { faultyProxy } from '../../support/faulty-proxy.js';
import { freshBucket, hasMinio, minioEndpoint, minioEnv } from '../../support/minio.js';
import { contentsOf, failure, patiently, recorded } from '../../support/rig.js';
import { change, dump, keyOf, LazyRig, TIGHT, VALUES } from './support.js';

/** A rig on a filled bucket, which it reaches through `endpoint`. */
async function filledBucket(endpoint: string): Promise<LazyRig> {
  const { client, ...place } = await freshBucket();
  await copyCheckpoint({ store: (await LazyRig.filled()).raw, to: s3Store({ ...place, client }) });
  const { accessKeyId, secretAccessKey } = await client.config.credentials();
  return new LazyRig(
    s3Store({ ...place, endpoint, region: 'us-east-1', credentials: { accessKeyId, secretAccessKey } }),
  );
}

/** Passes connections on to MinIO, and drops all that they send while `silent[0]` is set. */
async function silenceableProxy(): Promise<{ endpoint: string; silent: Int32Array }> {
  const silent = new Int32Array(new SharedArrayBuffer(4));
  const script = `
    const { parentPort, workerData: { port, silent } } = require('node:worker_threads');
    const net = require('node:net');
    const server = net.createServer((client) => {
      const upstream = net.connect(port, '127.0.0.1').on('error', () => client.destroy());
      client.on('data', (bytes) => Atomics.load(silent, 0) || upstream.write(bytes));
      client.on('error', () => {}).on('close', () => upstream.destroy());
      upstream.pipe(client);
    });
    server.listen(0, '127.0.0.1', () => parentPort.postMessage(server.address().port));`;
  const worker = new Worker(script, {
    eval: true,
    workerData: { port: new URL(minioEndpoint).port, silent },
  });
  onTestFinished(() => worker.terminate().then(() => {}));
  return { endpoint: `http://127.0.0.1:${(await once(worker, 'message'))[0]}`, silent };
}

describe.skipIf(!hasMinio)('a lazy restore from S3', () => {
  it('fails a read and a wait when the store goes silent, and goes on when it is back', async () => {
    const { endpoint, silent } = await silenceableProxy();
    const rig = await filledBucket(endpoint);
    const job = await rig.job();
    const eager = await rig.backend();
    const { backend, arrive } = await rig.held({ ...TIGHT, lazyTuning: { patienceMs: 1000 } });
    await expect.poll(() => backend.value('v').prefetch([keyOf(1)]), patiently).toBeUndefined();

    Atomics.store(silent, 0, 1);
    const unavailable = failure('UNAVAILABLE');
    expect(() => contentsOf(backend)).toThrow(expect.objectContaining(unavailable));
    await expect(backend.ready(Object.keys(VALUES))).rejects.toMatchObject(unavailable);
    expect(backend.value('v').get(keyOf(1))).toBe(VALUES[keyOf(1)]);
    for (const side of [backend, eager])
      for (let key = 0; key < 800; key++) side.value('new').set(key, VALUES[keyOf(1)]);
    await Promise.all(
      [arrive(), backend.drain()].map((wait) => expect(wait).rejects.toMatchObject(unavailable)),
    );

    Atomics.store(silent, 0, 0);
    await expect.poll(() => backend.ready(), patiently).toBeUndefined();
    expect(change(backend, 0)).toEqual(change(eager, 0));
    await job.checkpoint([backend]);
    expect(dump(await rig.backend({ lazy: true }))).toEqual(dump(eager));
  });

  it('asks for ranges, reports its retries, and finds a block that was damaged on the way', async () => {
    const proxy = await faultyProxy(minioEndpoint);
    onTestFinished(() => proxy.close());
    const rig = await filledBucket(proxy.endpoint);
    const retries = recorded('keygroups:retry');
    const { backend } = await rig.held();
    proxy.inject({ kind: 'reply', status: 503, code: 'SlowDown' });
    await backend.value('v').prefetch([keyOf(1)]);
    expect(retries).toMatchObject([{ store: rig.raw.location, attempt: 1 }]);
    const tables = proxy.requests.filter(({ url }) => url.includes('.sst'));
    expect(tables.length).toBeGreaterThan(0);
    expect(tables.filter(({ headers }) => !headers.range)).toEqual([]);

    proxy.inject({ kind: 'corrupt' }, { match: /\.sst/, times: Infinity });
    const readEach = async (): Promise<void> => {
      for (const key of Object.keys(VALUES)) await backend.value('v').prefetch([key]);
    };
    await expect(readEach()).rejects.toMatchObject(failure('CORRUPT', 'data/'));
  });

  it('goes on using the environment that its store was first used in', async () => {
    const { url, ...place } = await freshBucket();
    await copyCheckpoint({ store: (await LazyRig.filled()).raw, to: s3Store(place) });
    onTestFinished(() => void vi.unstubAllEnvs());
    for (const [name, value] of Object.entries(minioEnv())) vi.stubEnv(name, value);
    const rig = new LazyRig(resolveStore(url));
    await rig.retained();
    vi.stubEnv('AWS_SECRET_ACCESS_KEY', 'of another store');
    expect(contentsOf((await rig.held()).backend)).toEqual(VALUES);
  });

  it("is eager with a caller's own client", async () => {
    const store = s3Store(await freshBucket());
    await copyCheckpoint({ store: (await LazyRig.filled()).raw, to: store });
    const backend = await new LazyRig(store).backend({ lazy: true });
    expect(backend.restored).toMatchObject({ lazy: false, eagerBecause: expect.stringContaining('client') });
  });
});
