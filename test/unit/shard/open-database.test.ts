import { rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it, onTestFinished } from 'vitest';
import { FileCache } from '../../../src/files/cache.js';
import { emptyCut } from '../../../src/files/cut.js';
import { frameRecord } from '../../../src/rocksdb/record-log.js';
import { SMALL_BUDGET } from '../../../src/rocksdb/tuning.js';
import { openDatabase } from '../../../src/shards/local-engine.js';
import { interceptFsPromises } from '../../support/intercepted-calls.js';
import { failure } from '../../support/rig.js';
import { tempDir } from '../../support/temp-dir.js';

/** One batch, which puts a value of 16 KiB or more under the key `sequence`. It takes 18 bytes more than that. */
function logOf(sequence: number, valueBytes = 20_000): Buffer {
  const batch = Buffer.alloc(18 + valueBytes, sequence);
  batch.writeBigUInt64LE(BigInt(sequence));
  batch.writeUInt32LE(1, 8);
  batch.set([1, 1, sequence, valueBytes | 128, (valueBytes >> 7) | 128, valueBytes >> 14], 12);
  return frameRecord(batch);
}

/** Opens three logs of one write each, and resolves to the lengths of the values. */
async function replay(logs: Buffer[], beforeLastCopy = (_joined: string) => {}) {
  const [cache, dir] = [new FileCache(tempDir()), join(tempDir(), 'shard')];
  const range = { start: 0, end: 1 };
  const files = logs.map((log, at) => {
    writeFileSync(cache.pathOf(`${at}.log`), log);
    return {
      number: 4 + at,
      range,
      size: log.length,
      file: { id: `${at}`, cacheName: `${at}.log`, copies: [] },
    };
  });
  let copies = 0;
  interceptFsPromises('writeFile', (real, path: string, ...rest) => {
    if (path.startsWith(dir) && ++copies === logs.length) beforeLastCopy(path);
    return real(path, ...rest);
  });
  const db = await openDatabase(dir, { ...emptyCut(range), sequence: 3, logs: files }, cache, SMALL_BUDGET);
  onTestFinished(() => db.close());
  return [1, 2, 3].map((key) => db.get(Buffer.of(key))?.length);
}

it.each([-8, -7, -6, -1, 0, 1])('replays logs that end %i bytes past the end of a block', async (past) => {
  const bytes = 32_768 - 7 - 18 + past;
  expect(await replay([1, 2, 3].map((write) => logOf(write, bytes)))).toEqual([bytes, bytes, bytes]);
});

it.each([3, 100, 32_768 - 20_025, 40_000])(
  'replays on past a batch that was torn after %i bytes',
  async (bytes) => {
    const torn = frameRecord(Buffer.alloc(70_000, 9), logOf(1).length).subarray(0, bytes);
    const logs = [1, 2, 3].map((write) => Buffer.concat([logOf(write), torn]));
    expect(await replay(logs)).toEqual([20_000, 20_000, 20_000]);
  },
);

it.each([
  ['removed', (path: string) => rmSync(path)],
  ['cut back to its first log', (path: string) => truncateSync(path, logOf(1).length)],
])('refuses a copy that is %s while it is being made', async (_, harm) => {
  await expect(replay([logOf(1), logOf(2), logOf(3)], harm)).rejects.toMatchObject(
    failure('CORRUPT', 'damaged'),
  );
});
