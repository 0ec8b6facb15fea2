import { linkSync, mkdirSync, statSync, truncateSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { KeyGroupsError } from '../base/errors.js';
import { sumOfSizes } from '../checkpoint/handle.js';
import { formatRange } from '../key-groups/range.js';
import { Database } from '../rocksdb/database.js';
import { databaseFile, writeManifest } from '../rocksdb/files.js';
import { paddingAfter } from '../rocksdb/record-log.js';
import { type DatabaseBudget, overflows, replayBudget } from '../rocksdb/tuning.js';
import { gapIn, LogReader, type Writes } from '../rocksdb/write-log.js';
import { damaged } from '../files/check-local.js';
import { withChunk } from '../files/chunk-pool.js';
import type { FileCache } from '../files/file-cache.js';
import { localDamage } from '../files/local-file.js';
import { readLocal } from '../files/read-local.js';
import type { Cut } from './cut.js';

/** Opens, in a new folder, a database made of a cut's files. It refuses a cut that lacks writes. */
export async function openDatabase(
  dir: string,
  cut: Cut,
  cache: FileCache,
  budget: DatabaseBudget,
): Promise<Database> {
  mkdirSync(dir);
  for (const table of cut.tables) {
    linkSync(cache.pathOf(table.file.cacheName), databaseFile(dir, table.number, 'sst'));
  }
  await joinLogs(dir, cut, cache);
  writeManifest(dir, cut);
  // A replay flushes each time the memtable is full, and dozens of small tables would stop all writes.
  const logBytes = sumOfSizes(cut.logs);
  if (overflows(budget, logBytes)) await (await Database.open(dir, replayBudget(logBytes), false)).close();
  const db = await Database.open(dir, budget, false);
  // RocksDB drops the rest of a log whose copy was damaged, without complaint.
  if (db.sequence >= cut.sequence) return db;
  await db.close();
  throw localDamage(`The log in ${dir} was damaged before it was replayed`);
}

/**
 * Logs are copied: RocksDB truncates them, and a cached one may run on past its cut. They all go into one file,
 * so that harm to the copy always costs the last write. The loss of an earlier file would leave no trace.
 */
async function joinLogs(dir: string, cut: Cut, cache: FileCache): Promise<void> {
  const logged: Writes[] = [];
  let length = 0;
  for (const { file, size } of cut.logs) {
    const joined = databaseFile(dir, cut.logs[0]!.number, 'log');
    const padding = paddingAfter(length);
    const { writes, wholeUntil } = await appendLog(joined, padding, cache.pathOf(file.cacheName), size);
    logged.push(...writes);
    length += padding.length + wholeUntil;
    const found = statSync(joined, { throwIfNoEntry: false })?.size ?? 0;
    if (found < length) throw damaged(joined);
    // A write that failed can leave half a batch, at which the replay would end.
    if (found > length) truncateSync(joined, length);
  }
  const gap = gapIn(cut, logged);
  if (gap) throw lacking(cut, gap);
}

async function appendLog(to: string, padding: Buffer, from: string, size: number): Promise<LogReader> {
  const reader = new LogReader(0);
  async function* pieces(buffer: Buffer): AsyncGenerator<Uint8Array> {
    yield padding;
    for await (const piece of readLocal(from, 0, size, buffer)) {
      reader.read(piece);
      yield piece;
    }
  }
  await withChunk((buffer) => writeFile(to, pieces(buffer), { flag: 'a' }));
  return reader;
}

export function lacking(cut: Pick<Cut, 'range'>, { first, last }: Writes): KeyGroupsError {
  return new KeyGroupsError(
    'CORRUPT',
    `The logs of shard ${formatRange(cut.range)} lack writes ${first} to ${last}; restore an earlier checkpoint`,
  );
}
