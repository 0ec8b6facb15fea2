import { linkSync, mkdirSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { KeyGroupsError } from '../base/errors.js';
import { sumOfSizes } from '../checkpoint/handle.js';
import { formatRange } from '../key-groups/range.js';
import { Database } from '../rocksdb/database.js';
import { databaseFile, writeManifest } from '../rocksdb/files.js';
import { type DatabaseBudget, overflows, replayBudget } from '../rocksdb/tuning.js';
import { gapIn, LogReader, type Writes } from '../rocksdb/write-log.js';
import { withChunk } from '../files/chunk-pool.js';
import type { FileCache } from '../files/file-cache.js';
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
  await copyLogs(dir, cut, cache);
  writeManifest(dir, cut);
  // A replay flushes each time the memtable is full, and dozens of small tables would stop all writes.
  const logBytes = sumOfSizes(cut.logs);
  if (overflows(budget, logBytes)) await (await Database.open(dir, replayBudget(logBytes), false)).close();
  const db = await Database.open(dir, budget, false);
  // RocksDB drops the rest of a log whose copy was damaged, without complaint.
  if (db.sequence >= cut.sequence) return db;
  const dropped = { first: db.sequence + 1, last: cut.sequence };
  await db.close();
  throw lacking(cut, dropped);
}

/** Logs are copied: RocksDB truncates them, and a cached one may run on past its cut. */
async function copyLogs(dir: string, cut: Cut, cache: FileCache): Promise<void> {
  const logged: Writes[] = [];
  for (const { file, size, number } of cut.logs)
    logged.push(...(await copyLog(cache.pathOf(file.cacheName), size, databaseFile(dir, number, 'log'))));
  const gap = gapIn(cut, logged);
  if (gap) throw lacking(cut, gap);
}

/** Resolves to the writes that it copied. */
async function copyLog(from: string, size: number, to: string): Promise<Writes[]> {
  const reader = new LogReader(0);
  async function* pieces(buffer: Buffer): AsyncGenerator<Uint8Array> {
    for await (const piece of readLocal(from, 0, size, buffer)) {
      reader.read(piece);
      yield piece;
    }
  }
  await withChunk((buffer) => writeFile(to, pieces(buffer)));
  return reader.writes;
}

export function lacking(cut: Pick<Cut, 'range'>, { first, last }: Writes): KeyGroupsError {
  return new KeyGroupsError(
    'CORRUPT',
    `The logs of shard ${formatRange(cut.range)} lack writes ${first} to ${last}; restore an earlier checkpoint`,
  );
}
