import { execFile } from 'node:child_process';
import { homedir } from 'node:os';
import { join, resolve } from 'node:path';
import { promisify } from 'node:util';
import { afterEach, describe, expect, it, vi } from 'vitest';
import { directoryStore } from '../../../src/store/directory-store.js';
import { resolveStore } from '../../../src/store/location.js';
import type { ObjectStore } from '../../../src/store/object-store.js';
import { environmentAccess, type S3StoreOptions } from '../../../src/store/s3/client.js';
import { s3Store } from '../../../src/store/s3/s3-store.js';
import { freshBucket, hasMinio, minioEndpoint, minioEnv } from '../../support/minio.js';
import { tempDir } from '../../support/temp-dir.js';
import { calls, read } from '../../support/stores.js';

const refusal = (cause: string): unknown =>
  expect.objectContaining({ code: 'INVALID', message: expect.stringContaining(cause) });

describe('locations', () => {
  it.each([
    ['/var/my café/', '/var/my café'],
    ['//var//a%20b', '/var/a%20b'],
    ['checkpoints', resolve('checkpoints')],
    ['./s3://x', resolve('s3:/x')],
    ['run:1', resolve('run:1')],
    ['~', homedir()],
    ['~/jobs', join(homedir(), 'jobs')],
    ['file:///var/my%20caf%C3%A9/', '/var/my café'],
    ['FILE://localhost/var/my café', '/var/my café'],
    ['file:/var/100%/#1?', '/var/100%/#1?'],
    ['s3://bucket', 's3://bucket'],
    ['S3://bucket/', 's3://bucket'],
    ['s3a://bucket//jobs/./my café//', 's3://bucket/jobs/my café'],
    ['s3n://bucket/a%20b?#:@', 's3://bucket/a%20b?#:@'],
  ])('takes %j for %j', (typed, location) => {
    expect(resolveStore(typed).location).toBe(location);
  });

  it.each<[unknown, string]>([
    ['', 'empty'],
    ['gs://bucket/x', 'unknown scheme "gs"'],
    ['https://example.com/bucket', 'unknown scheme "https"'],
    ['s3:/bucket', 'malformed'],
    ['s3:bucket', 'malformed'],
    ['s3//bucket', 'malformed'],
    [' s3://bucket', 'malformed'],
    ['s3:///jobs', 'names no bucket'],
    ['s3://my bucket', 'not a bucket name'],
    ['s3://bucket/a/../b', 'not a prefix'],
    ['s3://id:se/cret@bucket', 'holds credentials'],
    ['file://relative/path', 'three slashes'],
    ['a\0b', 'not a path'],
    [undefined, 'undefined'],
    [new URL('file:///var'), 'href'],
    [{ get() {}, put() {} }, 'lacks create, list, delete'],
  ])('refuses %j', (location, cause) => {
    expect(() => resolveStore(location as string)).toThrow(refusal(cause));
  });

  it.each<[object, string]>([
    [{ bucket: 's3://bucket' }, 'not a bucket name'],
    [{ prefix: 1 }, 'not a prefix'],
    [{ client: {} }, 'S3Client'],
    [{ endpoint: '127.0.0.1:9000' }, 'endpoint'],
    [{ region: '' }, 'region'],
    [{ credentials: () => ({}) }, 'pass a client'],
    [{ credentials: { accessKeyId: 'key' } }, 'secretAccessKey'],
    [{ client: { send() {} }, region: 'eu-west-1' }, 'leave out either'],
    [{ maxAttempts: 0 }, 'maxAttempts'],
    [{ stallTimeoutMs: Infinity }, 'stallTimeoutMs'],
  ])('refuses the S3 options %o', (options, cause) => {
    expect(() => s3Store({ bucket: 'bucket', ...options } as S3StoreOptions)).toThrow(refusal(cause));
  });
});

describe("a user's store", () => {
  const cause = new Error('out of order');
  const failure = { name: 'KeyGroupsError', code: 'UNAVAILABLE', cause };
  const storeWith = (methods: object): ObjectStore =>
    resolveStore({ ...directoryStore(tempDir()), ...methods });

  it('has one guard, which a built-in store does not need', () => {
    const builtIn = directoryStore(tempDir());
    const wrapper = new Proxy(builtIn, {});
    const guard = resolveStore(wrapper);
    expect(resolveStore(builtIn)).toBe(builtIn);
    expect(guard).not.toBe(wrapper);
    expect(resolveStore(wrapper)).toBe(guard);
    expect(resolveStore(guard)).toBe(guard);
  });

  it.each(Object.entries(calls))('gives a code to what %s throws', async (method, call) => {
    function fail(): never {
      throw cause;
    }
    await expect(call(storeWith({ [method]: fail }))).rejects.toMatchObject(failure);
  });

  it('gives a code to a failure in mid-iteration', async () => {
    async function* failAfter(item: unknown): AsyncGenerator {
      yield item;
      throw cause;
    }
    const store = storeWith({
      get: () => failAfter(Buffer.of(1)),
      list: () => failAfter({ name: 'data/1', size: 1 }),
    });
    await expect(calls.get!(store)).rejects.toMatchObject(failure);
    await expect(calls.list!(store)).rejects.toMatchObject(failure);
  });

  it.each(Object.entries(calls))('aborts a %s that ignores the signal', async (method, call) => {
    const controller = new AbortController();
    function hang(): Promise<never> {
      setImmediate(() => controller.abort('stop'));
      return new Promise(() => {});
    }
    const hanging = method === 'list' ? () => ({ [Symbol.asyncIterator]: () => ({ next: hang }) }) : hang;
    await expect(call(storeWith({ [method]: hanging }), controller.signal)).rejects.toBe('stop');
  });

  it('releases a body that arrives after an abort', async () => {
    const controller = new AbortController();
    const release = vi.fn();
    async function get(): Promise<unknown> {
      controller.abort('stop');
      await new Promise(setImmediate);
      return { [Symbol.asyncIterator]: () => ({ return: release }) };
    }
    await expect(read(storeWith({ get }), 'data/1', controller.signal)).rejects.toBe('stop');
    await expect.poll(() => release).toHaveBeenCalledOnce();
  });

  it('refuses answers that break the contract', async () => {
    async function* list(): AsyncGenerator {
      yield { name: 'without-its-folder', size: 1 };
    }
    const store = storeWith({ create: async () => {}, get: async () => 'text', list });
    for (const method of ['create', 'get', 'list'])
      await expect(calls[method]!(store)).rejects.toEqual(refusal(method));
  });
});

describe.skipIf(!hasMinio)('an s3:// location', () => {
  afterEach(() => void vi.unstubAllEnvs());
  function useEnv(env: Record<string, string>): void {
    for (const [name, value] of Object.entries({ ...minioEnv(), ...env })) vi.stubEnv(name, value);
  }

  it('has one client for each environment', async () => {
    useEnv({});
    const client = await environmentAccess().client();
    expect(await environmentAccess().client()).toBe(client);
    useEnv({ AWS_REGION: 'eu-west-1' });
    expect(await environmentAccess().client()).not.toBe(client);
  });

  it('refuses an endpoint without a scheme', async () => {
    useEnv({ AWS_ENDPOINT_URL: new URL(minioEndpoint).host });
    await expect(calls.get!(resolveStore('s3://bucket'))).rejects.toEqual(refusal('AWS_ENDPOINT_URL'));
  });

  it.each(['AWS_ENDPOINT_URL', 'AWS_ENDPOINT_URL_S3'])(
    'needs only %s and credentials, prints nothing, and lets the process end',
    async (variable) => {
      const { url } = await freshBucket();
      const { AWS_ENDPOINT_URL: _endpoint, AWS_REGION: _region, ...rest } = minioEnv();
      // The SDK uses path style for an IP address by itself, but not for a host name.
      const env = { ...rest, HOME: tempDir(), [variable]: minioEndpoint.replace('127.0.0.1', 'localhost') };
      const script = `
        const { resolveStore } = await import('${new URL('../../../dist/src/store/location.js', import.meta.url).href}');
        const isSdkLoaded = () => Object.keys(require.cache).some((path) => path.includes('@aws-sdk'));
        const store = resolveStore('${url}');
        await resolveStore(process.env.HOME).get('heads/1');
        console.log(isSdkLoaded(), await store.create('heads/1', Buffer.of(1)), isSdkLoaded());
        console.log(process.getActiveResourcesInfo().filter((kind) => /TCP|Timeout/.test(kind)));`;
      const output = await promisify(execFile)(process.execPath, ['-e', `(async () => {${script}})()`], {
        env,
      });
      expect(output).toEqual({ stdout: 'false true true\n[]\n', stderr: '' });
    },
  );
});
