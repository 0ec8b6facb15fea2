import { readFileSync, renameSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import type { Checkpoint } from 'keygroups';
import { parseCheckpoint } from '../../../src/format/checkpoint.js';
import type { StoredTable } from '../../../src/format/handle.js';
import { tailSizeOf } from '../../../src/rocksdb/manifest.js';
import { interceptRocksDB } from '../../support/intercepted-calls.js';
import { cacheOf, contentsOf, failure, patiently, recorded, rows, set } from '../../support/rig.js';
import { dump, keyOf, KEYS, LazyRig, TIGHT, VALUES } from './support.js';

function largestTable(checkpoint: Checkpoint): StoredTable {
  const tables = parseCheckpoint(checkpoint).handles[0]!.shards.flatMap((shard) => shard.tables);
  return tables.reduce((largest, table) => (table.size > largest.size ? table : largest));
}

function flip(path: string, at: number): void {
  const bytes = readFileSync(path);
  bytes[at]! ^= 0x10;
  writeFileSync(path, bytes);
}

describe('a lazy restore', () => {
  it('serves no wrong value from a damaged table, and takes no more checkpoints', async () => {
    const rig = await LazyRig.filled();
    const job = await rig.job();
    const table = largestTable(rig.checkpoint);
    const { object } = table.parts[0]!;
    const tailAt = table.size - tailSizeOf(table)!;
    // Data blocks; then the filter, the index, the properties, the block of names and the footer.
    for (const at of [
      0,
      tailAt - 1,
      tailAt + 9,
      table.size - 1500,
      table.size - 500,
      table.size - 70,
      table.size - 45,
    ]) {
      flip(join(rig.raw.location, object), at);
      const { backend, arrive } = await rig.held();
      for (const [key, value] of Object.entries(VALUES)) {
        let found: unknown = value;
        try {
          found = backend.value('v').get(key);
        } catch (error) {
          expect(error, `byte ${at}`).toMatchObject(failure('CORRUPT', object));
          break;
        }
        if (found !== value) expect.fail(`${key} is wrong with byte ${at} damaged`);
      }
      await expect(arrive()).rejects.toMatchObject(failure('CORRUPT', object));
      await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('CORRUPT', object));
      await backend.close();
      flip(join(rig.raw.location, object), at);
    }
  });

  it('names the damage, and not a closed backend, to the writes that follow a read that found it', async () => {
    const rig = await LazyRig.filled();
    const { object } = largestTable(rig.checkpoint).parts[0]!;
    await rig.raw.delete([object]);
    const { backend } = await rig.held(TIGHT);
    expect(() => contentsOf(backend)).toThrow(expect.objectContaining(failure('CORRUPT', object)));
    for (const call of [
      () => (set(backend, rows(400, 1)), contentsOf(backend)),
      () => backend.value('v').get('key 9'),
    ])
      expect(call).toThrow(expect.objectContaining(failure('CORRUPT', object)));
  });

  it('finds an object that is missing or cut short, and tells that from a checkpoint that expired', async () => {
    const rig = await LazyRig.filled();
    const { object } = largestTable(rig.checkpoint).parts[0]!;
    const whole = await rig.read(object);
    for (const spoil of [() => rig.write(object, whole.subarray(0, -1)), () => rig.raw.delete([object])]) {
      await spoil();
      const { backend } = await rig.held();
      await expect(backend.ready(Object.keys(VALUES))).rejects.toMatchObject(failure('CORRUPT', object));
    }
    await rig.write(object, whole);

    const events = recorded('keygroups:arrival');
    const { backend, arrive } = await rig.held();
    const job = await rig.job({ retain: 1 });
    await job.checkpoint([await rig.backend({ from: null })]);
    await job.collect();
    expect(() => contentsOf(backend)).toThrow(
      expect.objectContaining(failure('NOT_FOUND', 'no longer retains')),
    );
    await expect(arrive()).rejects.toMatchObject(failure('NOT_FOUND'));
    expect(events.at(-1)).toMatchObject({ error: failure('NOT_FOUND') });
  });

  it('downloads again a cached table that was damaged, and never trusts one that is partly there', async () => {
    const rig = await LazyRig.filled();
    const dir = rig.dir();
    const stopped = await rig.held({ dir });
    expect(stopped.backend.value('v').get(keyOf(1))).toBe(VALUES[keyOf(1)]);
    await stopped.backend.close();
    expect(await rig.restore(undefined, { dir, shards: 2 })).toEqual(VALUES);

    for (const path of cacheOf(dir, 'sst')) flip(path, 100);
    const { backend, arrive } = await rig.held({ dir });
    expect(contentsOf(backend)).toEqual(VALUES);
    await arrive();
    expect(contentsOf(backend)).toEqual(VALUES);
  });

  it('takes no checkpoint without the writes that its overlay could not open for', async () => {
    const rig = await LazyRig.filled();
    const job = await rig.job();
    // A file is in the way of the overlay's folder, until the first write has failed.
    let obstacle = '';
    interceptRocksDB('db_init', (real, dir: string | bigint) => {
      if (typeof dir === 'string' && dir.includes('overlay-')) writeFileSync((obstacle = dir), '');
      return real(dir);
    });
    const { backend } = await rig.held();
    const refused = failure('INVALID', 'overlay');
    expect(() => set(backend, rows(KEYS, 'lost'))).toThrow(expect.objectContaining(refused));
    rmSync(obstacle);
    await expect(job.checkpoint([backend])).rejects.toMatchObject(refused);
  });

  it('asks for a drain once its overlay is full, and takes all that is written regardless', async () => {
    const rig = await LazyRig.filled();
    const job = await rig.job();
    const { backend, arrive } = await rig.held(TIGHT);
    set(backend, rows(100, 1));
    expect(backend.needsDrain).toBe(false);
    for (const round of [2, 3]) set(backend, rows(KEYS, round));
    expect(backend.needsDrain).toBe(true);
    await job.checkpoint([backend]);

    const drained = backend.drain().then(() => backend.stats().shardsRemote);
    await arrive();
    expect(await drained).toBe(0);
    expect(contentsOf(backend)).toEqual(rows(KEYS, 3));
    expect(await rig.restore(undefined, { shards: 2 })).toEqual(rows(KEYS, 3));
  });

  it('stops on close and on its signal, which has no effect once all is local', async () => {
    const rig = await LazyRig.filled();
    const dir = rig.dir();
    const closed = await rig.held({ dir });
    const waits = Promise.allSettled([closed.backend.ready(), closed.backend.ready(Object.keys(VALUES))]);
    await closed.backend.close();
    expect(await waits).toMatchObject([{ reason: failure('CLOSED') }, { reason: failure('CLOSED') }]);

    const early = new AbortController();
    const aborted = await rig.held({ dir, signal: early.signal });
    const waiting = aborted.backend.ready();
    early.abort('stop');
    await expect(waiting).rejects.toBe('stop');
    await expect(async () => aborted.backend.value('v').get(keyOf(1))).rejects.toBe('stop');
    await aborted.backend.close();

    const late = new AbortController();
    const { backend, arrive } = await rig.held({ dir, signal: late.signal });
    await arrive();
    late.abort('stop');
    await backend.ready();
    expect(contentsOf(backend)).toEqual(VALUES);
  });

  it('gives a typed error while its directory store cannot be read, and goes on afterwards', async () => {
    const rig = await LazyRig.filled();
    const expected = dump(await rig.backend());
    const errors = recorded('keygroups:background-error');
    const { backend, arrive } = await rig.held();
    // A link that leads to itself fails every read, and one rename puts it right.
    const data = join(rig.raw.location, 'data');
    renameSync(data, `${data}-away`);
    symlinkSync(data, data);
    symlinkSync(`${data}-away`, `${data}-back`);
    expect(() => dump(backend)).toThrow(expect.objectContaining({ name: 'KeyGroupsError' }));
    await expect(arrive()).rejects.toMatchObject({ name: 'KeyGroupsError' });
    expect(errors[0]).toMatchObject({ task: 'arrive' });

    renameSync(`${data}-back`, data);
    // A read may still join a download that began before.
    await expect.poll(() => dump(backend), patiently).toBe(expected);
    await expect.poll(() => backend.stats().shardsRemote, patiently).toBe(0);
    expect(dump(backend)).toEqual(expected);
  });
});
