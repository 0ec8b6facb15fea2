import { randomBytes } from 'node:crypto';
import { expect, it } from 'vitest';
import type { Checkpoint } from 'keygroups';
import { parseHandle } from '../../../src/format/handle.js';
import { failure, patiently, Rig, rows, set } from '../../support/rig.js';

const shardOf = (checkpoint: Checkpoint) => parseHandle(checkpoint.handles[0]).shards[0]!;

it('compresses logs, and tables that are an increment but not those that are most of their shard', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const compressible = (count: number, first: number) => {
    const contents = Object.entries(rows(count, 0, first));
    set(backend, Object.fromEntries(contents.map(([key, value]) => [key, value.slice(0, 40)])));
  };
  const isCompressed = (file: { parts: object[] }) => file.parts.every((part) => 'snappy' in part);
  compressible(20_000, 0);
  await backend.compact();
  set(backend, { a: 'x'.repeat(1000) });
  const whole = shardOf(await job.checkpoint([backend]));
  expect(whole.tables.map(isCompressed)).toEqual(whole.tables.map(() => false));
  expect(whole.logs.filter(({ size }) => size > 0).map(isCompressed)).toEqual([true]);

  const { tableBytes } = backend.stats();
  let first = 20_000;
  const grow = () => (compressible(100, (first += 100)), backend.stats().tableBytes);
  await expect.poll(grow, patiently).not.toBe(tableBytes);
  const added = shardOf(await job.checkpoint([backend])).tables.filter(({ id }) =>
    whole.tables.every((old) => old.id !== id),
  );
  expect(added.map(isCompressed)).toContain(true);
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
