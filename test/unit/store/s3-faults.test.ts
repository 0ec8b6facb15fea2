import { createHash, randomBytes } from 'node:crypto';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { setTimeout as sleep } from 'node:timers/promises';
import { ListMultipartUploadsCommand } from '@aws-sdk/client-s3';
import { describe, expect, it, onTestFinished } from 'vitest';
import type { DiagnosticEvents } from '../../../src/base/diagnostics.js';
import { s3Store } from '../../../src/store/s3/s3-store.js';
import type { S3StoreOptions } from '../../../src/store/s3/client.js';
import { faultyProxy, type Fault } from '../../support/faulty-proxy.js';
import { gather } from '../../support/memory-store.js';
import { freshBucket, hasMinio, isSeaweedFs, minioClient, minioEndpoint } from '../../support/minio.js';
import { calls, holds, MiB, namesIn, put, read } from '../../support/stores.js';

const slowDown: Fault = { kind: 'reply', status: 503, code: 'SlowDown' };
const lostReply: Fault = { kind: 'reset', when: 'after' };
const silence: Fault = { kind: 'stall', when: 'before' };

/** No other test file uses it. */
const PREFIX = 'jobs/faults';

/** `store` goes through the proxy, and `direct` reaches the same objects without it. */
async function setUp(options: Partial<S3StoreOptions> = {}) {
  const place = await freshBucket(PREFIX);
  const proxy = await faultyProxy(minioEndpoint);
  onTestFinished(() => proxy.close());
  const store = s3Store({ ...place, client: minioClient({ endpoint: proxy.endpoint }), ...options });

  const retries: DiagnosticEvents['keygroups:retry'][] = [];
  const record = (event: unknown): void => void retries.push(event as (typeof retries)[number]);
  subscribe('keygroups:retry', record);
  onTestFinished(() => void unsubscribe('keygroups:retry', record));

  // MinIO also lists the uploads of other buckets, in which other test files are at work.
  const unfinishedUploads = async () => {
    const { Uploads = [] } = await place.client.send(
      new ListMultipartUploadsCommand({ Bucket: place.bucket }),
    );
    return Uploads.filter(({ Key }) => Key!.startsWith(place.prefix));
  };
  return { store, direct: s3Store(place), proxy, retries, place, unfinishedUploads };
}

describe.skipIf(!hasMinio)('an S3 store', () => {
  describe.each(Object.entries(calls))('on %s', (method, call) => {
    it.each<Fault>([slowDown, { kind: 'reset', when: 'before' }, lostReply, silence])(
      'retries after %o',
      async (fault) => {
        const { store, proxy, retries } = await setUp(fault === silence ? { stallTimeoutMs: 300 } : {});
        proxy.inject(fault);
        expect(await call(store)).not.toBe(false);
        expect(retries[0]).toMatchObject({ store: store.location, attempt: 1, error: expect.any(Error) });
      },
    );

    it("sends exactly maxAttempts requests, whatever the client's own setting", async () => {
      const { store, proxy, retries } = await setUp({ maxAttempts: 3 });
      proxy.inject(slowDown, { times: Infinity });
      await expect(call(store)).rejects.toMatchObject({ code: 'UNAVAILABLE', cause: { name: 'SlowDown' } });
      expect(proxy.requests).toHaveLength(3);
      expect(retries[1]!.delayMs).toBeGreaterThanOrEqual(retries[0]!.delayMs);
    });

    it.each([
      [307, 'TemporaryRedirect', 'AWS_REGION'],
      [400, 'ExpiredToken', 'session token'],
    ])('retries %i %s, and blames the settings if it lasts', async (status, code, remedy) => {
      const { store, proxy } = await setUp({ maxAttempts: 2 });
      proxy.inject({ kind: 'reply', status, code }, { times: 3 });
      const message = expect.stringContaining(remedy);
      await expect(call(store)).rejects.toMatchObject({ code: 'INVALID', message });
      expect(await call(store)).not.toBe(false);
    });

    // SeaweedFS makes the bucket when an administrator writes to a missing one.
    it.skipIf(isSeaweedFs && /create|put/.test(method))('reports a missing bucket', async () => {
      const store = s3Store({ bucket: 'no-such-bucket', client: minioClient() });
      const message = expect.stringContaining('no-such-bucket');
      await expect(call(store)).rejects.toMatchObject({ code: 'NOT_FOUND', message });
    });

    it('reports wrong credentials', async () => {
      const client = minioClient({ credentials: { accessKeyId: 'nobody', secretAccessKey: 'wrong' } });
      const { store, retries } = await setUp({ client });
      const message = expect.stringContaining('credentials');
      await expect(call(store)).rejects.toMatchObject({ code: 'INVALID', message });
      expect(retries).toEqual([]);
    });

    it('frees the socket when aborted', async () => {
      const { store, proxy } = await setUp();
      proxy.inject(silence);
      const controller = new AbortController();
      const calling = call(store, controller.signal);
      await expect.poll(() => proxy.busy(), { timeout: 20_000 }).toBe(1);
      controller.abort('stop');
      await expect(calling).rejects.toBe('stop');
      await expect.poll(() => proxy.busy(), { timeout: 20_000 }).toBe(0);
    });
  });

  it("leaves the client's own retries in place for its other users", async () => {
    const { proxy, place } = await setUp();
    const client = minioClient({ endpoint: proxy.endpoint, cacheMiddleware: true });
    await calls.list!(s3Store({ ...place, client }));
    proxy.inject(slowDown);
    const { $metadata } = await client.send(new ListMultipartUploadsCommand({ Bucket: place.bucket }));
    expect($metadata.attempts).toBe(2);
  });

  describe('creating', () => {
    it('recognises its own write after a lost reply', async () => {
      const { store, proxy } = await setUp();
      proxy.inject(lostReply);
      expect(await store.create('heads/1', Buffer.from('ours'))).toBe(true);
      expect(proxy.requests.map(({ method }) => method)).toEqual(['PUT', 'PUT', 'GET']);
    });

    it.each(['them', 'our', 'ours too'])('does not take %j for its own write', async (theirs) => {
      const { store, direct, proxy } = await setUp();
      await direct.create('heads/1', Buffer.from(theirs));
      proxy.inject(lostReply);
      expect(await store.create('heads/1', Buffer.from('ours'))).toBe(false);
    });

    it('retries a conflict', async () => {
      const { store, direct, proxy } = await setUp();
      proxy.inject({ kind: 'reply', status: 409, code: 'ConditionalRequestConflict' });
      expect(await store.create('heads/1', Buffer.from('ours'))).toBe(true);
      expect(String(await read(direct, 'heads/1'))).toBe('ours');
    });
  });

  describe('downloading', () => {
    const bytes = randomBytes(MiB);
    async function withObject(options?: Partial<S3StoreOptions>) {
      const context = await setUp(options);
      await put(context.direct, 'data/a', bytes);
      return context;
    }

    it.each(['reset', 'stall'] as const)('resumes by range after each %s in mid-body', async (kind) => {
      const { store, proxy } = await withObject({ maxAttempts: 3, stallTimeoutMs: 500 });
      proxy.inject({ kind, afterBytes: 100_000 }, { times: 4 });
      expect(await holds(store, 'data/a', bytes)).toBe(true);
      expect(proxy.requests.at(-1)!.headers.range).toMatch(/^bytes=[1-9]\d*-$/);
    });

    it('resumes a ranged read within its range', async () => {
      const { store, proxy } = await withObject();
      proxy.inject({ kind: 'reset', afterBytes: 100_000 }, { times: 2 });
      const found = await gather((await store.getRange!('data/a', { start: 7, end: 300_000 }))!);
      expect(found.equals(bytes.subarray(7, 300_000))).toBe(true);
      expect(proxy.requests).toHaveLength(3);
    });

    describe('many ranges of one object', () => {
      async function withOwnClient(options?: Partial<S3StoreOptions>) {
        const { proxy, place, direct } = await withObject();
        const { accessKeyId, secretAccessKey } = await place.client.config.credentials();
        const settings = { endpoint: proxy.endpoint, credentials: { accessKeyId, secretAccessKey } };
        const store = s3Store({ ...place, client: undefined, ...settings, ...options });
        if (options?.prefix) await put(s3Store({ ...place, ...options }), 'data/a', bytes);
        async function readsAt(start: number): Promise<boolean | undefined> {
          const chunks = await store.getRange!('data/a', { start, end: start + 10 });
          return chunks && (await gather(chunks)).equals(bytes.subarray(start, start + 10));
        }
        expect(await readsAt(0)).toBe(true);
        return { proxy, store, direct, readsAt };
      }

      it('go round the SDK once it has made one, and the server takes their signatures', async () => {
        const { proxy, readsAt } = await withOwnClient();
        expect(await Promise.all([100, 200].map(readsAt))).toEqual([true, true]);
        expect(
          proxy.requests.map(({ headers }) => 'amz-sdk-request' in headers || 'user-agent' in headers),
        ).toEqual([true, false, false]);
      });

      it('are signed rightly under a prefix that has to be escaped', async () => {
        const prefix = `${PREFIX}/a b+c%41?d#é(*)!'&=`;
        const { proxy, store, readsAt } = await withOwnClient({ prefix });
        expect(await readsAt(100)).toBe(true);
        expect(proxy.requests).toHaveLength(2);
        await store.delete(['data/a']);
      });

      it('go back to the SDK when they are refused, and see a deletion', async () => {
        const { proxy, direct, readsAt } = await withOwnClient({ maxAttempts: 1 });
        proxy.inject({ kind: 'reply', status: 400, code: 'ExpiredToken' });
        expect(await readsAt(100)).toBe(true);
        await direct.delete(['data/a']);
        expect(await readsAt(100)).toBeUndefined();
      });

      it.each([slowDown, silence])('heed maxAttempts and stallTimeoutMs after %o', async (fault) => {
        const { proxy, readsAt } = await withOwnClient({ maxAttempts: 2, stallTimeoutMs: 1000 });
        proxy.inject(fault, { times: Infinity });
        await expect(readsAt(100)).rejects.toMatchObject({ code: 'UNAVAILABLE' });
        expect(proxy.requests).toHaveLength(1 + 2);
      });
    });

    it('does not take a whole object for the range that it asked for', async () => {
      const { store, proxy } = await withObject({ maxAttempts: 1 });
      proxy.inject({ kind: 'reply', status: 200, body: 'all of it' });
      const reading = store.getRange!('data/a', { start: 4, end: 6 });
      await expect(reading).rejects.toMatchObject({ code: 'UNAVAILABLE' });
    });

    it('gives up on a transfer that never advances', async () => {
      const { store, proxy } = await withObject({ maxAttempts: 2 });
      proxy.inject({ kind: 'reset', afterBytes: 0 }, { times: Infinity });
      await expect(read(store, 'data/a')).rejects.toMatchObject({ code: 'UNAVAILABLE' });
      expect(proxy.requests).toHaveLength(2);
    });

    // SeaweedFS sends no checksum. Our own is checked above the store.
    it.skipIf(isSeaweedFs)("reports a body that fails the SDK's checksum", async () => {
      const { store, proxy } = await withObject();
      proxy.inject({ kind: 'corrupt' });
      await expect(read(store, 'data/a')).rejects.toMatchObject({ code: 'CORRUPT' });
    });

    it('survives a reset in a body that nobody is reading yet', async () => {
      const { store, proxy } = await withObject();
      proxy.inject({ kind: 'reset', afterBytes: 1000 });
      const body = await store.get('data/a');
      await sleep(100);
      await store.put('data/b', body!, { size: bytes.length });
      expect(await holds(store, 'data/b', bytes)).toBe(true);
    });

    it('does not take a slow reader for a stall', async () => {
      const { store, retries } = await withObject({ stallTimeoutMs: 1000 });
      let size = 0;
      for await (const chunk of (await store.get('data/a'))!) {
        if (size === 0) await sleep(1200);
        size += chunk.length;
      }
      expect({ size, retries }).toEqual({ size: bytes.length, retries: [] });
    });

    it.each([
      ['replaced', 'UNAVAILABLE'],
      ['deleted', 'NOT_FOUND'],
    ])('never splices an object that was %s meanwhile', async (change, code) => {
      const { store, direct, proxy } = await withObject({ stallTimeoutMs: 500 });
      proxy.inject({ kind: 'stall', afterBytes: 1000 });
      const body = await store.get('data/a');
      await (change === 'deleted' ? direct.delete(['data/a']) : put(direct, 'data/a', randomBytes(MiB)));
      await expect(direct.put('data/b', body!, { size: MiB })).rejects.toMatchObject({ code });
    });

    it('frees the sockets of bodies that are broken off, unstarted or aborted', async () => {
      const { store, proxy } = await withObject();
      proxy.inject({ kind: 'stall', afterBytes: 1000 }, { times: Infinity });
      // The client has 50 sockets, so a leak of any one kind blocks this loop.
      for (let i = 0; i < 3 * 51; i++) {
        const controller = new AbortController();
        const chunks = (await store.get('data/a', { signal: controller.signal }))![Symbol.asyncIterator]();
        if (i % 3 === 0) await chunks.next();
        if (i % 3 === 1) controller.abort();
        else await chunks.return!();
      }
      await expect.poll(() => proxy.busy(), { timeout: 20_000 }).toBe(0);
    });

    it.each<Fault>([
      { kind: 'reply', status: 403, code: 'AccessDenied' },
      { kind: 'reply', status: 404, body: '' },
    ])('does not take %o for a missing object', async (fault) => {
      const { store, proxy } = await setUp();
      proxy.inject(fault);
      await expect(store.get('heads/1')).rejects.toMatchObject({ code: 'INVALID' });
    });
  });

  describe('listing and deleting', () => {
    it.each<Fault>([
      { kind: 'reply', status: 200, body: '<html><body>Welcome</body></html>' },
      { kind: 'reply', status: 200, body: '' },
      { kind: 'reset', afterBytes: 50 },
      { kind: 'stall', afterBytes: 50 },
    ])('does not take %o for an empty folder', async (fault) => {
      const { store, direct, proxy } = await setUp({ stallTimeoutMs: 500 });
      await direct.create('heads/1', Buffer.of(1));
      proxy.inject(fault);
      expect(await namesIn(store, 'heads')).toEqual(['heads/1']);
    });

    function failureOn(key: string, code: string): Fault {
      const error = `<Error><Key>${PREFIX}/${key}</Key><Code>${code}</Code></Error>`;
      return { kind: 'reply', status: 200, body: `<DeleteResult>${error}</DeleteResult>` };
    }

    it('deletes again the keys that failed inside a 200', async () => {
      const { store, direct, proxy } = await setUp();
      await direct.create('data/b', Buffer.of(1));
      proxy.inject(failureOn('data/b', 'InternalError'));
      await store.delete(['data/a', 'data/b']);
      expect(await namesIn(direct, 'data')).toEqual([]);
    });

    it.each(['WHEN_SUPPORTED', 'WHEN_REQUIRED'] as const)(
      'sends the Content-MD5 that older servers need to delete, with checksums %s',
      async (requestChecksumCalculation) => {
        const { direct, proxy, place } = await setUp();
        await direct.create('data/a', Buffer.of(1));
        const client = minioClient({ endpoint: proxy.endpoint, requestChecksumCalculation });
        let body = '';
        client.middlewareStack.add(
          (next) => (args) => {
            body = (args.request as { body: string }).body;
            return next(args);
          },
          { step: 'finalizeRequest' },
        );
        await s3Store({ ...place, client }).delete(['data/a']);
        expect(proxy.requests[0]!.headers['content-md5']).toBe(
          createHash('md5').update(body).digest('base64'),
        );
        expect(await namesIn(direct, 'data')).toEqual([]);
      },
    );

    it('names a key that it may not delete', async () => {
      const { store, proxy } = await setUp();
      proxy.inject(failureOn('data/b', 'AccessDenied'));
      const message = expect.stringMatching(/data\/b.*denied/);
      await expect(store.delete(['data/b'])).rejects.toMatchObject({ code: 'INVALID', message });
    });
  });

  describe('uploading in parts', () => {
    const bytes = randomBytes(17 * MiB);
    const secondPart = /partNumber=2/;
    const completion = /^POST .*uploadId=/;

    it('sends only the failed part again', async () => {
      const { store, direct, proxy } = await setUp();
      proxy.inject(lostReply, { match: secondPart });
      await put(store, 'data/a', bytes);
      expect(
        proxy.requests
          .flatMap(({ url }) => /partNumber=(\d)/.exec(url)?.[1] ?? [])
          .sort()
          .join(''),
      ).toBe('1223');
      expect(await holds(direct, 'data/a', bytes)).toBe(true);
    });

    it('recognises its own completion after a lost reply', async () => {
      const { store, direct, proxy } = await setUp();
      proxy.inject(lostReply, { match: completion });
      await put(store, 'data/a', bytes);
      expect(await holds(direct, 'data/a', bytes)).toBe(true);
    });

    it('does not take an older object for its own completion', async () => {
      const { store, direct, proxy } = await setUp();
      await put(direct, 'data/a', bytes);
      proxy.inject({ kind: 'reply', status: 404, code: 'NoSuchUpload' }, { match: completion });
      await expect(put(store, 'data/a', bytes)).rejects.toMatchObject({ code: 'UNAVAILABLE' });
    });

    it('discards the parts of a failed upload, and stays usable', async () => {
      const { store, direct, proxy, unfinishedUploads } = await setUp({ maxAttempts: 2 });
      proxy.inject(slowDown, { match: secondPart, times: 2 });
      await expect(put(store, 'data/a', bytes)).rejects.toMatchObject({ code: 'UNAVAILABLE' });
      expect(await unfinishedUploads()).toEqual([]);
      await put(store, 'data/b', bytes);
      expect(await namesIn(direct, 'data')).toEqual(['data/b']);
    });

    it('holds 64 MiB of parts however many puts run, and lets go of all on abort', async () => {
      const { store, proxy, unfinishedUploads } = await setUp();
      proxy.inject(silence, { match: /partNumber/, times: Infinity });
      let bytesRead = 0;
      async function* body(): AsyncGenerator<Uint8Array> {
        for (let i = 0; i < 64; i++) {
          bytesRead += MiB;
          yield bytes.subarray(0, MiB);
        }
      }
      const controller = new AbortController();
      const options = { size: 64 * MiB, signal: controller.signal };
      const puts = Promise.allSettled(
        Array.from({ length: 16 }, (_, i) => store.put(`data/${i}`, body(), options)),
      );
      const progress = () => [proxy.requests.length, proxy.busy()];
      await expect.poll(progress, { timeout: 60_000 }).toEqual([16 + 8, 8]);
      controller.abort('stop');
      expect(await puts).toEqual(Array.from({ length: 16 }, () => ({ status: 'rejected', reason: 'stop' })));
      expect(bytesRead).toBe(64 * MiB);
      expect(await unfinishedUploads()).toEqual([]);
      await expect.poll(() => proxy.busy(), { timeout: 20_000 }).toBe(0);
      proxy.heal();
      await put(store, 'data/after', bytes);
    });

    it('sends no checksums when the client turns them off', async () => {
      const { direct, proxy, place } = await setUp();
      const client = minioClient({ endpoint: proxy.endpoint, requestChecksumCalculation: 'WHEN_REQUIRED' });
      await put(s3Store({ ...place, client }), 'data/a', bytes);
      expect(proxy.requests.flatMap(({ headers }) => Object.keys(headers)).join()).not.toContain('checksum');
      expect(await holds(direct, 'data/a', bytes)).toBe(true);
    });

    it.each([1, 8, 17])('reports wrong credentials and a missing bucket for %i MiB', async (size) => {
      const { place } = await setUp();
      const part = bytes.subarray(0, size * MiB);
      const client = minioClient({ credentials: { accessKeyId: 'nobody', secretAccessKey: 'wrong' } });
      await expect(put(s3Store({ ...place, client }), 'data/a', part)).rejects.toMatchObject({
        code: 'INVALID',
      });
      if (isSeaweedFs) return; // It would make the bucket.
      const missing = s3Store({ ...place, bucket: 'no-such-bucket' });
      await expect(put(missing, 'data/a', part)).rejects.toMatchObject({ code: 'NOT_FOUND' });
    });
  });
});
