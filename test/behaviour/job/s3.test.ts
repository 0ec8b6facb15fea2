// The whole engine over a MinIO that misbehaves. test/store covers each call on its own.
import { describe, expect, it, onTestFinished } from 'vitest';
import { openBackend, openJob, readCheckpoint, s3Store } from 'keygroups';
import { type Fault, faultyProxy } from '../../support/faulty-proxy.js';
import { freshBucket, hasMinio, isSeaweedFs, minioClient, minioEndpoint } from '../../support/minio.js';
import { failure, fill, patiently, recorded, Rig } from '../../support/rig.js';
import { tempDir } from '../../support/temp-dir.js';

async function behindProxy(options: { maxAttempts?: number; stallTimeoutMs?: number } = {}) {
  const place = await freshBucket();
  const proxy = await faultyProxy(minioEndpoint);
  onTestFinished(() => proxy.close());
  const store = s3Store({ ...place, client: minioClient({ endpoint: proxy.endpoint }), ...options });
  const rig = new Rig(s3Store(place));
  return { rig, proxy, store, job: await rig.job({ store }), backend: await rig.backend({ store }) };
}

describe.skipIf(!hasMinio)('on S3', () => {
  it('retries nothing while jobs open on a healthy server', async () => {
    const place = await freshBucket();
    const retries = recorded('keygroups:retry');
    const open = async (prefix: string) => (await openJob({ store: s3Store({ ...place, prefix }) })).close();
    await Promise.all(['a', 'b', 'c', 'd'].map(open));
    // SeaweedFS answers some racing creates with a 500 of its own, which it is right to retry.
    const needless = retries.filter(({ error }) => !(isSeaweedFs && error.name === 'InternalError'));
    expect(needless).toEqual([]);
  });

  it.each<Fault>([
    { kind: 'reply', status: 503, code: 'SlowDown' },
    { kind: 'reset', when: 'before' },
    { kind: 'reset', when: 'after' },
  ])('opens, commits and restores when each kind of request first meets %o', async (fault) => {
    const { rig, proxy, store, backend } = await behindProxy();
    const retries = recorded('keygroups:retry');
    const matches = [
      /^PUT .*epochs\/probe/,
      /^PUT .*epochs\/\d/,
      /^PUT .*\.sst/,
      /^PUT .*checkpoints/,
      /^PUT .*heads/,
      /^GET .*list-type/,
      /^GET .*\.sst/,
    ];
    for (const match of matches) proxy.inject(fault, { match });
    const contents = await fill(backend);
    const { id } = await (await rig.job({ store })).checkpoint([backend]);
    expect(id).toBe(2_000_000_001); // The epoch whose reply was lost is recognised as ours.
    expect(await rig.restore(undefined, { store })).toEqual(contents);
    expect(retries.length).toBeGreaterThanOrEqual(matches.length);
  });

  it.each(['reset', 'stall'] as const)('resumes a download after a %s halfway', async (kind) => {
    const { rig, proxy, store, job, backend } = await behindProxy({ stallTimeoutMs: 1000 });
    const contents = await fill(backend);
    await job.checkpoint([backend]);
    proxy.inject({ kind, afterBytes: 5000 }, { match: /^GET .*\.sst/ });
    expect(await rig.restore(undefined, { store })).toEqual(contents);
    expect(proxy.requests.some(({ headers }) => headers.range?.startsWith('bytes=5000-'))).toBe(true);
  });

  it('is UNAVAILABLE while retries run out, and commits once they do not', async () => {
    const { rig, proxy, job, backend } = await behindProxy({ maxAttempts: 2 });
    const contents = await fill(backend);
    proxy.inject({ kind: 'reply', status: 500, code: 'InternalError' }, { match: /^PUT/, times: Infinity });
    await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('UNAVAILABLE'));
    proxy.heal();
    await job.checkpoint([backend]);
    expect(await rig.restore()).toEqual(contents);
  });

  it('leaves no request open after a restore is aborted in mid-download', async () => {
    const { rig, proxy, store, job, backend } = await behindProxy();
    await fill(backend);
    await job.checkpoint([backend]);
    await job.close();
    proxy.inject({ kind: 'stall', afterBytes: 5000 }, { match: /^GET .*\.sst/, times: Infinity });
    const controller = new AbortController();
    const restore = rig.backend({ store, signal: controller.signal });
    await expect
      .poll(
        () => proxy.requests.some(({ method, url }) => method === 'GET' && url.includes('.sst')),
        patiently,
      )
      .toBe(true);
    controller.abort('stop');
    await expect(restore).rejects.toBe('stop');
    await expect.poll(() => proxy.busy(), { timeout: 10_000 }).toBe(0);
  });

  it('reports a missing bucket and wrong credentials, and never starts empty', async () => {
    const { bucket } = await freshBucket();
    const stranger = minioClient({ credentials: { accessKeyId: 'nobody', secretAccessKey: 'wrong' } });
    for (const [store, expected] of [
      [s3Store({ bucket: 'no-such-bucket', client: minioClient() }), failure('NOT_FOUND', 'no-such-bucket')],
      [s3Store({ bucket, client: stranger }), failure('INVALID', 'credentials')],
    ] as const) {
      await expect(openJob({ store })).rejects.toMatchObject(expected);
      await expect(openBackend({ store, dir: tempDir() })).rejects.toMatchObject(expected);
      await expect(readCheckpoint(store)).rejects.toMatchObject(expected);
    }
  });
});
