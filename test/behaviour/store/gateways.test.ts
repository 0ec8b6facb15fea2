// What stands between a job and S3 can spoil a reply. A sound checkpoint is still not CORRUPT, and no write is lost.
import { randomBytes } from 'node:crypto';
import { describe, expect, it, onTestFinished } from 'vitest';
import { listCheckpoints, openBackend, openJob, s3Store } from 'keygroups';
import { type Fault, faultyProxy } from '../../support/faulty-proxy.js';
import { freshBucket, hasMinio, minioClient, minioEndpoint } from '../../support/minio.js';
import { holds, MiB, put } from '../../support/stores.js';
import { tempDir } from '../../support/temp-dir.js';

const html = { 'content-type': 'text/html' };
const page: Fault = { kind: 'reply', status: 200, body: '<html>Back soon</html>', headers: html };
const cutShort: Fault = { kind: 'shorten', afterBytes: 20 };
const VALUES = Array.from({ length: 300 }, () => randomBytes(500).toString('hex'));

async function behindGateway() {
  const { client, bucket, prefix } = await freshBucket();
  const proxy = await faultyProxy(minioEndpoint);
  onTestFinished(() => proxy.close());
  const { accessKeyId, secretAccessKey } = await client.config.credentials();
  const credentials = { accessKeyId, secretAccessKey };
  const store = s3Store({ bucket, prefix, endpoint: proxy.endpoint, credentials });
  return { store, proxy, direct: s3Store({ bucket, prefix, client }) };
}

async function withCheckpoint() {
  const context = await behindGateway();
  const job = await openJob({ store: context.direct });
  const backend = await openBackend({ store: context.direct, dir: tempDir(), shards: 1 });
  VALUES.forEach((value, key) => backend.value('v').set(key, value));
  await backend.compact(); // So that there is a table to read ranges of.
  await job.checkpoint([backend]);
  await Promise.all([backend.close(), job.close()]);
  return context;
}

/** A lazy restore's whole files are held back during the `prefetch`, so that it reads by range. */
async function expectRestores(options) {
  let release!: () => void;
  const released = new Promise<void>((resolve) => (release = resolve));
  const backend = await openBackend({
    ...options,
    dir: tempDir(),
    lazyTuning: { beforeArrival: () => released },
  });
  onTestFinished(() => backend.close());
  const state = backend.value('v');
  await state.prefetch(VALUES.keys());
  release();
  await backend.ready();
  expect(VALUES.map((_, key) => state.get(key))).toEqual(VALUES);
}

describe.skipIf(!hasMinio)('behind a gateway', () => {
  it.each<[string, Fault]>([
    ['ends early without Content-Length', cutShort],
    ['is a page', page],
    ['is a page with an ETag', { ...page, headers: { ...html, etag: '"page"' } }],
    ['has no Content-Length', { kind: 'shorten', afterBytes: Infinity }],
  ])('a restore gets past a reply that %s', async (_, fault) => {
    const { store, proxy } = await withCheckpoint();
    for (const folder of ['heads', 'checkpoints', 'data'])
      proxy.inject(fault, { match: new RegExp(`^GET [^?]*/${folder}/`) });
    await expectRestores({ store });
  });

  it.each<[string, Fault]>([
    ['ends early without Content-Length', cutShort],
    ['is a page', page],
    ["has the whole object's checksum", { kind: 'headers', headers: { 'x-amz-checksum-crc32': 'AAAAAA==' } }],
  ])('a lazy restore gets past a range that %s', async (_, fault) => {
    const { store, proxy } = await withCheckpoint();
    proxy.inject(fault, { ranged: true, times: 2 });
    await expectRestores({ store, lazy: true });
    expect(proxy.requests.some(({ headers }) => headers.range)).toBe(true);
  });

  it.each([
    ['an object', 1, /^PUT/],
    ['the start of an upload', 9, /^POST .*uploads/],
    ['a part', 9, /partNumber=2/],
    ['the end of an upload', 9, /^POST .*uploadId=/],
  ])('a page is not taken for word that S3 has stored %s', async (_, size, match) => {
    const { store, direct, proxy } = await behindGateway();
    const bytes = randomBytes(size * MiB);
    proxy.inject(page, { match });
    await put(store, 'data/a', bytes);
    expect(await holds(direct, 'data/a', bytes)).toBe(true);
  });

  it('a commit that is answered with a page is sent again', async () => {
    const { store, direct, proxy } = await withCheckpoint();
    const job = await openJob({ store });
    const backend = await openBackend({ store, dir: tempDir() });
    proxy.inject(page, { match: /^PUT .*\/heads\// });
    const { id } = await job.checkpoint([backend]);
    await Promise.all([backend.close(), job.close()]);
    expect((await listCheckpoints(direct)).at(-1)!.id).toBe(id);
  });
});

describe.skipIf(!hasMinio)('a credential provider', () => {
  async function storeWhoseProviderFails(times: number) {
    const { client, bucket } = await freshBucket();
    async function credentials() {
      if (times-- <= 0) return client.config.credentials();
      throw Object.assign(new Error('TimeoutError'), { name: 'CredentialsProviderError' });
    }
    return s3Store({ bucket, client: minioClient({ credentials }), maxAttempts: 4 });
  }

  it('that times out is asked again', async () => {
    expect(await listCheckpoints(await storeWhoseProviderFails(2))).toEqual([]);
  });

  it('that keeps failing is blamed', async () => {
    await expect(listCheckpoints(await storeWhoseProviderFails(Infinity))).rejects.toMatchObject({
      code: 'INVALID',
      message: expect.stringContaining('no credentials'),
    });
  });
});
