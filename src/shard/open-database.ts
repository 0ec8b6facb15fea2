import { linkSync, mkdirSync } from 'node:fs';
import { sumOfSizes } from '../checkpoint/handle.js';
import type { FileCache } from '../files/file-cache.js';
import { Database } from '../rocksdb/database.js';
import { databaseFile, writeManifest } from '../rocksdb/files.js';
import { type DatabaseBudget, overflows, replayBudget } from '../rocksdb/tuning.js';
import type { Cut } from './cut.js';
import { joinLogs } from './joined-log.js';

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
  const log = await joinLogs(dir, cut, cache);
  writeManifest(dir, cut);
  // A replay flushes each time the memtable is full, and dozens of small tables would stop all writes.
  const logBytes = sumOfSizes(cut.logs);
  if (overflows(budget, logBytes)) await (await Database.open(dir, replayBudget(logBytes), false)).close();
  const db = await Database.open(dir, budget, false);
  try {
    await log.checkReplay(db.sequence);
    return db;
  } catch (error) {
    await db.close();
    throw error;
  }
}
