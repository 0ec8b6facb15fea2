import { randomBytes } from 'node:crypto';
import { expect, it } from 'vitest';
import type { Checkpoint } from 'keygroups';
import type { LocalFile } from '../../../src/files/cut.js';
import { parseHandle } from '../../../src/format/handle.js';
import { storeCut } from '../../../src/files/snapshot.js';
import { failure, Rig, set } from '../../support/rig.js';

const shardOf = (checkpoint: Checkpoint) => parseHandle(checkpoint.handles[0]).shards[0]!;

it('compresses logs, and tables that are an increment but not those that are most of their shard', async () => {
  const compressedIn = async (cut: object): Promise<string[]> => {
    const compressed: string[] = [];
    const file = async (local: LocalFile, _size: number, _kind: string, mayCompress: boolean) => {
      if (mayCompress && local.copies.length === 0) compressed.push(local.id);
      return (local.copies.push([]), []);
    };
    await storeCut({ sequence: 0, tableSequence: 0, ...cut } as never, { file } as never);
    return compressed;
  };
  const fileOf = (id: string, size: number) => ({ size, file: { id, cacheName: id, copies: [] } });
  const tableOf = (id: string, size: number) => ({ ...fileOf(id, size), level: 0 });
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
