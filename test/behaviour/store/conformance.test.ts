import { randomBytes } from 'node:crypto';
import { getEventListeners } from 'node:events';
import { createReadStream } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { directoryStore } from '../../../src/store/directory-store.js';
import { resolveStore } from '../../../src/store/location.js';
import { type ObjectStore, listAll, readObject } from '../../../src/store/object-store.js';
import { s3Store } from '../../../src/store/s3/s3-store.js';
import { gather, memoryStore } from '../../support/memory-store.js';
import { freshBucket, hasMinio, isSeaweedFs } from '../../support/minio.js';
import { tempDir } from '../../support/temp-dir.js';
import { bodyOf, calls, holds, MiB, namesIn, put, read } from '../../support/stores.js';

/** Makes an empty place, and returns a function that opens stores at or below it. */
type Place = () => Promise<(below?: string) => ObjectStore>;

const directory: Place = async () => {
  const root = join(tempDir(), 'new', 'café store');
  return (below = '') => directoryStore(join(root, below));
};
const s3: Place = async () => {
  const bucket = await freshBucket();
  return (below = '') => s3Store({ ...bucket, prefix: `new/café & store+/${below}` });
};
const wrapped: Place = async () => {
  const open = await directory();
  return (below) => resolveStore({ ...open(below) });
};
const memory: Place = async () => {
  const stores = new Map<string, ObjectStore>();
  return (below = '') => stores.get(below) ?? stores.set(below, memoryStore()).get(below)!;
};

describe("the simulation's store in memory", () => conforms(memory));
describe('a directory store', () => conforms(directory));
describe("a user's wrapper", () => conforms(wrapped));
describe.skipIf(!hasMinio)('an S3 store', () => conforms(s3));

describe('ranges of a directory store', () => readsRanges(directory));
describe.skipIf(!hasMinio)('ranges of an S3 store', () => readsRanges(s3));

function readsRanges(place: Place): void {
  it('gives the bytes that the object has in a range', async () => {
    const store = (await place())();
    const bytes = randomBytes(2 * MiB + 3);
    await put(store, 'data/a', bytes);
    const { length } = bytes;
    const edges = [0, 1, 4097, MiB + 4098, length - 1, length, length + 1];
    for (const start of edges) {
      for (const end of edges.filter((end) => end > start)) {
        for (const buffer of [undefined, new Uint8Array(300_000)]) {
          const found = await gather((await store.getRange!('data/a', { start, end }, { buffer }))!);
          expect(found.equals(bytes.subarray(start, end)), `${start} to ${end}`).toBe(true);
        }
      }
    }
    expect(await store.getRange!('data/b', { start: 0, end: 1 })).toBeUndefined();
  });

  it('heeds a signal', async () => {
    const store = (await place())();
    await put(store, 'data/a', Buffer.alloc(10));
    const signal = AbortSignal.abort('stop');
    await expect(store.getRange!('data/a', { start: 0, end: 1 }, { signal })).rejects.toBe('stop');
  });
}

function conforms(place: Place): void {
  const empty = async (): Promise<ObjectStore> => (await place())();

  it('starts empty', async () => {
    const store = await empty();
    expect(await store.get('heads/1')).toBeUndefined();
    expect(await listAll(store, 'heads')).toEqual([]);
    await expect(store.delete(['heads/1'])).resolves.toBeUndefined();
    await expect(store.delete([])).resolves.toBeUndefined();
  });

  it.each([0, 1, 8 * MiB, 16 * MiB + 1])('returns an object of %i bytes', async (size) => {
    const store = await empty();
    const bytes = randomBytes(size);
    await put(store, 'data/a', bytes);
    expect(await holds(store, 'data/a', bytes)).toBe(true);
    expect(await listAll(store, 'data')).toEqual([{ name: 'data/a', size }]);
  });

  it('replaces an object on put, and keeps it on create', async () => {
    const store = await empty();
    expect(await store.create('data/a', Buffer.from('the first'))).toBe(true);
    await put(store, 'data/a', Buffer.from('second'));
    expect(await store.create('data/a', Buffer.from('third'))).toBe(false);
    expect(String(await read(store, 'data/a'))).toBe('second');
  });

  it('lets exactly one of many racing creates win', async () => {
    const open = await place();
    for (const name of ['epochs/1', 'epochs/2', 'epochs/3']) {
      const won = await Promise.all(Array.from({ length: 8 }, (_, i) => open().create(name, Buffer.of(i))));
      expect(won.filter(Boolean)).toHaveLength(1);
      expect(await read(open(), name)).toEqual(Buffer.of(won.indexOf(true)));
    }
  });

  it('lists and deletes more objects than one request holds', async () => {
    const store = await empty();
    const names = Array.from({ length: 1010 }, (_, i) => `data/${i}`).sort();
    for (let i = 0; i < names.length; i += 32) {
      await Promise.all(names.slice(i, i + 32).map((name) => put(store, name, Buffer.of(1))));
    }
    expect(await namesIn(store, 'data')).toEqual(names);
    await store.delete([...names.slice(1), 'data/gone']);
    expect(await namesIn(store, 'data')).toEqual(names.slice(0, 1));
  });

  it('does not see similar folders, or a store nested in it', async () => {
    const open = await place();
    await open().create('data/outer', Buffer.of(1));
    await open().create('data2/other', Buffer.of(1));
    await open('data').create('heads/inner', Buffer.of(2));
    expect(await namesIn(open(), 'data')).toEqual(['data/outer']);
    // SeaweedFS serves a folder as an empty object. No object of ours has the name of a folder.
    expect(await read(open(), 'data/heads')).toEqual(isSeaweedFs && place === s3 ? Buffer.of() : undefined);
    expect(await namesIn(open('data'), 'heads')).toEqual(['heads/inner']);
  });

  it('copies an object through a scratch buffer', async () => {
    const store = await empty();
    const bytes = randomBytes(MiB + 3);
    await put(store, 'data/a', bytes);
    const body = await store.get('data/a', { buffer: new Uint8Array(4096) });
    await store.put('data/b', body!, { size: bytes.length });
    expect(await holds(store, 'data/b', bytes)).toBe(true);
  });

  it('refuses names that could leave the store', async () => {
    const store = await empty();
    const refusal = { code: 'INVALID' };
    for (const name of ['', 'a', '../a', 'a/..', './a', '/a/b', 'a//b', 'a/b/c', 'a/b\\c', 'a/b\n', 'a/\0']) {
      await expect(store.get(name)).rejects.toMatchObject(refusal);
      await expect(store.create(name, Buffer.of(1))).rejects.toMatchObject(refusal);
      await expect(put(store, name, Buffer.of(1))).rejects.toMatchObject(refusal);
      await expect(store.delete([name])).rejects.toMatchObject(refusal);
    }
    for (const folder of ['', '..', 'a/b'])
      await expect(listAll(store, folder)).rejects.toMatchObject(refusal);
  });

  it.each([
    [10, 9],
    [10, 11],
    [0, 1],
    [9 * MiB, 9 * MiB - 1],
    [9 * MiB, 9 * MiB + 1],
  ])('stores nothing when %i bytes are promised and %i arrive', async (size, actual) => {
    const store = await empty();
    const body = bodyOf(Buffer.alloc(actual), size || 1);
    await expect(store.put('data/a', body, { size })).rejects.toMatchObject({ code: 'INVALID' });
    expect(await namesIn(store, 'data')).toEqual([]);
  });

  it.each([10, 9 * MiB])('stores nothing when a body throws after all its %i bytes', async (size) => {
    const store = await empty();
    const cause = new Error('bad sector');
    async function* body(): AsyncGenerator<Uint8Array> {
      yield Buffer.alloc(size);
      throw cause;
    }
    await expect(store.put('data/a', body(), { size })).rejects.toMatchObject({ code: 'UNAVAILABLE', cause });
    expect(await namesIn(store, 'data')).toEqual([]);
  });

  it.each([10, 9 * MiB])(
    'keeps what was there during a put of %i bytes, and after it fails',
    async (size) => {
      const store = await empty();
      const earlier = randomBytes(100);
      await put(store, 'data/a', earlier);
      const seen: boolean[] = [];
      for (const ending of ['throws', 'is short', 'is aborted']) {
        const controller = new AbortController();
        async function* body(): AsyncGenerator<Uint8Array> {
          yield Buffer.alloc(size - 1);
          seen.push(await holds(store, 'data/a', earlier));
          if (ending === 'throws') throw new Error('bad sector');
          if (ending === 'is aborted') controller.abort(new Error('stop'));
        }
        const putting = store.put('data/a', body(), { size, signal: controller.signal });
        await expect(putting).rejects.toThrow(/bad sector|exact size|stop/);
        seen.push(await holds(store, 'data/a', earlier));
      }
      expect(seen).toEqual(Array.from({ length: 6 }, () => true));
    },
  );

  it.each([10, 9 * MiB])('keeps a put of %i bytes when a slower one of that name fails', async (size) => {
    const store = await empty();
    const bytes = randomBytes(size);
    async function* slower(): AsyncGenerator<Uint8Array> {
      yield Buffer.alloc(1);
      await put(store, 'data/a', bytes);
      yield Buffer.alloc(size - 2);
    }
    await expect(store.put('data/a', slower(), { size })).rejects.toMatchObject({ code: 'INVALID' });
    expect(await holds(store, 'data/a', bytes)).toBe(true);
  });

  it('reports a stream that fails before it is read', async () => {
    const store = await empty();
    const putting = store.put('data/a', createReadStream(join(tempDir(), 'missing')), { size: 1 });
    await expect(putting).rejects.toMatchObject({ name: 'KeyGroupsError', cause: { code: 'ENOENT' } });
  });

  it('rejects every call with the reason of an aborted signal', async () => {
    const store = await empty();
    const reason = new Error('stop');
    for (const call of Object.values(calls))
      await expect(call(store, AbortSignal.abort(reason))).rejects.toBe(reason);
    expect(await namesIn(store, 'heads')).toEqual([]);
  });

  it.each([10, 9 * MiB])('aborts a put of %i bytes whose body hangs', async (size) => {
    const store = await empty();
    const controller = new AbortController();
    async function* body(): AsyncGenerator<Uint8Array> {
      yield Buffer.alloc(size - 1);
      controller.abort('stop');
      await new Promise(() => {});
    }
    await expect(store.put('data/a', body(), { size, signal: controller.signal })).rejects.toBe('stop');
  });

  it('aborts a get between chunks', async () => {
    const store = await empty();
    await put(store, 'data/a', randomBytes(3 * MiB));
    const controller = new AbortController();
    const chunks = (await store.get('data/a', { signal: controller.signal }))![Symbol.asyncIterator]();
    await chunks.next();
    controller.abort('stop');
    await expect(chunks.next()).rejects.toBe('stop');
  });

  it('puts one listener on a shared signal, and takes it off again', async () => {
    const store = await empty();
    const { signal } = new AbortController();
    for (const call of Object.values(calls)) await call(store, signal);
    await put(store, 'data/a', Buffer.of(1), signal);
    const bodies = await Promise.all(Array.from({ length: 20 }, () => store.get('data/a', { signal })));
    expect(getEventListeners(signal, 'abort')).toHaveLength(1);
    for (const body of bodies) await body![Symbol.asyncIterator]().return!();
    await expect.poll(() => getEventListeners(signal, 'abort')).toHaveLength(0);
  });

  it('calls an object above its limit corrupt', async () => {
    const store = await empty();
    await store.create('heads/1', Buffer.alloc(11));
    expect(await readObject(store, 'heads/1', { maxBytes: 11 })).toHaveLength(11);
    await expect(readObject(store, 'heads/1', { maxBytes: 10 })).rejects.toMatchObject({
      code: 'CORRUPT',
      message: expect.stringContaining('heads/1'),
    });
  });
}
