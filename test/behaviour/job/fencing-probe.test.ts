import { describe, expect, it, onTestFinished } from 'vitest';
import { type ObjectStore, openJob, s3Store } from 'keygroups';
import { failing, hold, intercepted } from '../../support/intercepted-store.js';
import { memoryStore, unguardedMemoryStore } from '../../support/memory-store.js';
import { freshBucket, hasMinio } from '../../support/minio.js';
import { failure, Rig, set } from '../../support/rig.js';

type Create = (objects: Map<string, Buffer>, name: string, bytes: Buffer) => Promise<boolean>;

const brokenCreates: Record<string, Create> = {
  overwrites: async (objects, name, bytes) => Boolean(objects.set(name, bytes)),
  'overwrites, but says that the name was taken': async (objects, name, bytes) => {
    const isNew = !objects.has(name);
    objects.set(name, bytes);
    return isNew;
  },
  'looks first and writes afterwards': async (objects, name, bytes) => {
    if (objects.has(name)) return false;
    await new Promise(setImmediate);
    return Boolean(objects.set(name, bytes));
  },
  'keeps the first object, but always claims success': async (objects, name, bytes) =>
    Boolean(objects.set(name, objects.get(name) ?? bytes)),
  'deletes and then creates': async (objects, name, bytes) => {
    objects.delete(name);
    await new Promise(setImmediate);
    return !objects.has(name) && Boolean(objects.set(name, bytes));
  },
  'never succeeds': async () => false,
};

const refused = { status: 'rejected', reason: failure('UNSUPPORTED', 'cannot fence') };

describe.each(Object.entries(brokenCreates))('a store whose create %s', (_, create) => {
  const broken = (objects: Map<string, Buffer>): ObjectStore => ({
    ...unguardedMemoryStore(objects),
    create: (name, bytes) => create(objects, name, Buffer.from(bytes)),
  });

  it('refuses two jobs that open at once, and stays empty', async () => {
    const objects = new Map<string, Buffer>();
    const store = broken(objects);
    expect(await Promise.allSettled([openJob({ store }), openJob({ store })])).toMatchObject([
      refused,
      refused,
    ]);
    expect([...objects.keys()]).toEqual([]);
  });

  it('keeps its objects, and the job that runs on them', async () => {
    const objects = new Map<string, Buffer>();
    const rig = new Rig(memoryStore(objects));
    const { job, backend } = await rig.start();
    set(backend, { a: '1' });
    await job.checkpoint([backend]);
    await job.collect();
    const before = new Map(objects);
    await expect(openJob({ store: broken(objects) })).rejects.toMatchObject(refused.reason);
    expect(objects).toEqual(before);
    await job.checkpoint([backend]);
    expect(await rig.restore()).toEqual({ a: '1' });
  });
});

it.skipIf(!hasMinio)('refuses S3 when If-None-Match does not reach the server', async () => {
  const place = await freshBucket();
  place.client.middlewareStack.add(
    (next) => (args) => next({ ...args, input: { ...args.input, IfNoneMatch: undefined } }),
    { step: 'initialize' },
  );
  const rig = new Rig(s3Store(place));
  expect(await Promise.allSettled([rig.job(), rig.job()])).toMatchObject([refused, refused]);
  expect(await rig.names('heads', 'epochs', 'checkpoints', 'data')).toEqual([]);
});

it.each(['fails', 'hangs'])(
  'opens when deleting the probe %s, and ignores it from then on',
  async (fault) => {
    const rig = new Rig();
    const store = intercepted(rig.raw, fault === 'fails' ? failing(/^delete/) : undefined);
    const held = fault === 'hangs' ? hold(store, /^delete/) : undefined;
    onTestFinished(() => held?.release());
    await rig.job({ store });
    expect(await rig.names('epochs')).toEqual(['epochs/0000000000000001', expect.stringContaining('probe')]);
    const { job, backend } = await rig.start();
    set(backend, { a: '1' });
    expect((await job.checkpoint([backend])).id).toBe(2_000_000_001);
    expect(await rig.restore()).toEqual({ a: '1' });
  },
);

it('reports a probe that fails as an outage, and leaves nothing', async () => {
  const rig = new Rig();
  rig.store.intercept = failing(/^create/, 'after');
  await expect(rig.job()).rejects.toMatchObject(failure('UNAVAILABLE'));
  expect(await rig.names('heads', 'epochs')).toEqual([]);
});
