import { randomBytes } from 'node:crypto';
import { closeSync, openSync, readdirSync, rmSync, statSync, truncateSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { verify } from '../../../src/admin/verify.js';
import { parseCheckpoint } from '../../../src/format/checkpoint.js';
import { MAX_COMPRESSED_PART_BYTES } from '../../../src/format/handle.js';
import { checkpointName, encodeRecord } from '../../../src/format/objects.js';
import { isTableSound } from '../../../src/rocksdb/table.js';
import { interceptRocksDB } from '../../support/intercepted-calls.js';
import { cacheOf, contentsOf, failure, fill, Rig, rows, set } from '../../support/rig.js';

function filesIn(dir: string, kind: string): string[] {
  const names = readdirSync(dir, { recursive: true, encoding: 'utf8' });
  return names
    .filter((name) => name.includes('shard-') && name.endsWith(kind))
    .map((name) => join(dir, name));
}

function overwrite(path: string, bytes: Buffer, at = statSync(path).size - bytes.length - 100): void {
  const fd = openSync(path, 'r+');
  writeSync(fd, bytes, 0, bytes.length, at);
  closeSync(fd);
}

const harms: [string, (path: string) => void][] = [
  ['removed', (path) => rmSync(path)],
  ['emptied', (path) => truncateSync(path, 0)],
  ['cut in half', (path) => truncateSync(path, statSync(path).size >> 1)],
  ['partly zeroed', (path) => overwrite(path, Buffer.alloc(2000))],
  ['zeroed in its first page', (path) => overwrite(path, Buffer.alloc(4096), 0)],
  ['altered', (path) => overwrite(path, Buffer.from('altered'))],
];

/** Commits a shard with three logs, since each life adds one to those that it restored. */
async function threeLogs(rig: Rig) {
  const job = await rig.job();
  const contents = {};
  let checkpoint;
  for (const key of ['a', 'b', 'c']) {
    const backend = await rig.backend({ from: checkpoint });
    Object.assign(contents, set(backend, { [key]: key.repeat(5000) }));
    checkpoint = await job.checkpoint([backend]);
    await backend.close();
  }
  return { job, checkpoint, contents };
}

/** Harms the oldest log of the next shard to be opened, after it was copied and checked. */
function harmBeforeReplay(harm: (path: string) => void): void {
  const end = interceptRocksDB('db_init', (real, dir: string | bigint) => {
    if (typeof dir === 'string' && dir.includes('shard-')) {
      end();
      const logs = readdirSync(dir).filter((name) => name.endsWith('.log'));
      harm(join(dir, logs.sort()[0]!));
    }
    return real(dir);
  });
}

describe.each(harms)('a local file that is %s', (_, harm) => {
  it('fails the commit if it is a log, and the last checkpoint stays', async () => {
    const rig = new Rig();
    const [job, dir] = [await rig.job({ retain: 1 }), rig.dir()];
    const backend = await rig.backend({ dir, memoryBytes: 2 ** 22 });
    const first = set(backend, rows(10));
    await job.checkpoint([backend]);
    // Until RocksDB has begun a log that no snapshot holds a link to.
    const [linked] = filesIn(dir, '.log');
    const unlinked = () => filesIn(dir, '.log').find((log) => log !== linked && statSync(log).size > 20_000);
    for (let at = 10; !unlinked(); at += 20) set(backend, rows(20, 0, at));
    harm(unlinked()!);

    await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('CORRUPT', 'reopen the backend'));
    await job.collect();
    expect(await rig.restore()).toEqual(first);
  });

  it('fails the commit if it is a table, and the last checkpoint stays', async () => {
    const rig = new Rig();
    const [job, dir] = [await rig.job({ retain: 1 }), rig.dir()];
    const backend = await rig.backend({ dir, memoryBytes: 2 ** 22 });
    const first = set(backend, rows(10));
    await job.checkpoint([backend]);
    for (let at = 10; backend.stats().tableBytes === 0; at += 20) {
      set(backend, rows(20, 0, at));
      await new Promise((resolve) => setTimeout(resolve, 1));
    }
    harm(filesIn(dir, '.sst').sort()[0]!);

    await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('CORRUPT', 'reopen the backend'));
    await job.collect();
    expect(await rig.restore()).toEqual(first);
  });

  it('fails a restore if it is a log that is about to be replayed', async () => {
    const rig = new Rig();
    const { contents } = await threeLogs(rig);
    harmBeforeReplay(harm);
    await expect(rig.restore()).rejects.toMatchObject(failure('CORRUPT', 'reopen the backend'));
    expect(await rig.restore()).toEqual(contents);
  });

  it('fails a rebuild if it is a log that is about to be replayed, and the shard stays whole', async () => {
    const rig = new Rig();
    const { job, contents } = await threeLogs(rig);
    const backend = await rig.backend();
    harmBeforeReplay(harm);
    const outcome = await backend.compact().catch((error: unknown) => error);
    expect(contentsOf(backend)).toEqual(contents);
    expect(outcome).toMatchObject(failure('CORRUPT'));
    expect(await rig.restore(await job.checkpoint([backend]))).toEqual(contents);
  });
});

it('fails the commit if a table is altered while it goes up again, into another store', async () => {
  const [source, rig] = [new Rig(), new Rig()];
  const writer = await source.backend({ memoryBytes: 2 ** 28 });
  // Too large to be read into memory before its upload begins.
  writer.value('v').set('key', randomBytes(MAX_COMPRESSED_PART_BYTES + 1));
  await writer.compact();
  const from = await (await source.job()).checkpoint([writer]);

  const dir = rig.dir();
  const put: typeof rig.raw.put = (name, ...rest) => {
    if (name.endsWith('.sst')) overwrite(cacheOf(dir, '.sst')[0]!, Buffer.from('altered'), 1000);
    return rig.raw.put(name, ...rest);
  };
  const job = await rig.job();
  const backend = await rig.backend({ dir, from, fromStore: source.raw, store: { ...rig.raw, put } });
  await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('CORRUPT', 'reopen the backend'));
  expect(await rig.retained()).toEqual([]);
});

it('notices a change to any byte of a table', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  await fill(backend);
  const { parts } = parseCheckpoint(await job.checkpoint([backend])).handles[0]!.shards[0]!.tables[0]!;
  const table = await rig.read(parts[0]!.object);
  const isSound = () =>
    isTableSound(table.length, async (at, size) => Buffer.from(table.subarray(at, at + size)));
  expect(await isSound()).toBe(true);
  for (let at = table.length - 1; at >= 0; at -= at > table.length - 200 ? 1 : 211) {
    table[at]! ^= 1;
    expect(await isSound(), `byte ${at}`).toBe(false);
    table[at]! ^= 1;
  }
});

it.each(['first', 'middle', 'last'])('refuses a stored checkpoint that lacks its %s log', async (which) => {
  const rig = new Rig();
  const { checkpoint } = await threeLogs(rig);
  const options = { signal: new AbortController().signal };
  expect(await verify(rig.store, undefined, options)).toMatchObject({ ok: true });

  const record = parseCheckpoint(checkpoint);
  const { logs } = record.handles[0]!.shards[0]!;
  expect(logs).toHaveLength(3);
  logs.splice(['first', 'middle', 'last'].indexOf(which), 1);
  await rig.write(checkpointName(record.id), encodeRecord(record));

  await expect(rig.restore()).rejects.toMatchObject(failure('CORRUPT', 'lack writes'));
  expect((await verify(rig.store, undefined, options)).damage).toEqual([
    {
      object: checkpointName(record.id),
      fault: expect.stringMatching(/^lacks writes/),
      checkpoints: [record.id],
    },
  ]);
});
