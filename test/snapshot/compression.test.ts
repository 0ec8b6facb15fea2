import { randomBytes } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { expect, it } from 'vitest';
import { parseHandle } from '../../src/checkpoint/handle.js';
import type { Checkpoint } from '../../src/index.js';
import { FileCache } from '../../src/files/file-cache.js';
import { Upload } from '../../src/files/upload.js';
import { inTaskGroup } from '../../src/base/task-group.js';
import { failure, Rig, set } from '../support/rig.js';

const shardOf = (checkpoint: Checkpoint) => parseHandle(checkpoint.handles[0]).shards[0]!;

it('compresses logs, and tables that are an increment but not those that are most of their shard', async () => {
  const rig = new Rig();
  const cache = new FileCache(rig.dir());
  const fileOf = (id: string, size: number) => {
    writeFileSync(cache.add(id), Buffer.alloc(size));
    return { size, file: { id, cacheName: id, parts: [] } };
  };
  const tableOf = (id: string, size: number) => ({ ...fileOf(id, size), level: 0 });
  const compressedIn = async (cut: object): Promise<string[]> => {
    const { tables, logs } = await inTaskGroup(undefined, (group) =>
      new Upload(rig.store, cache, 1, undefined, group).shard(cut as never),
    );
    return [...tables, ...logs].filter(({ parts }) => parts[0]!.snappy).map(({ id }) => id);
  };
  const tables = [tableOf('first', 3000), tableOf('second', 1000)];
  expect(await compressedIn({ tables, logs: [fileOf('log', 1000)] })).toEqual(['log']);
  expect(await compressedIn({ tables: [...tables, tableOf('small', 1000)], logs: [] })).toEqual(['small']);
  expect(await compressedIn({ tables: [...tables, tableOf('large', 5000)], logs: [] })).toEqual([]);
});

it('stores what does not compress as it is', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  backend.value('random').set('a', randomBytes(10_000));
  expect(shardOf(await job.checkpoint([backend])).logs[0]!.parts[0]).not.toHaveProperty('snappy');
});

it('checks what an object decompresses to, and not only the object', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  set(backend, { a: 'x'.repeat(1000) });
  const checkpoint = await job.checkpoint([backend]);
  const { object, snappy } = shardOf(checkpoint).logs[0]!.parts[0]!;
  const altered = JSON.stringify(checkpoint).replace(`"crc32":${snappy!.crc32}`, '"crc32":1');
  await expect(rig.restore(JSON.parse(altered))).rejects.toMatchObject(failure('CORRUPT', object));
});
