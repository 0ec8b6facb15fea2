import { linkSync, mkdirSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import type { StoredShard } from '../checkpoint/handle.js';
import { KeyGroupsError } from '../base/errors.js';
import { formatRange } from '../key-groups/range.js';
import { Database } from '../rocksdb/database.js';
import { databaseFile, writeManifest } from '../rocksdb/files.js';
import type { DatabaseBudget } from '../rocksdb/tuning.js';
import { cacheNameOf } from '../files/cache-plan.js';
import { withChunk } from '../files/chunk-pool.js';
import type { FileCache } from '../files/file-cache.js';
import { readLocal } from '../files/read-local.js';

/** Opens, in a new folder, a database made of a stored shard's files, which are in the cache. */
export async function openShard(
  dir: string,
  shard: StoredShard,
  cache: FileCache,
  budget: DatabaseBudget,
): Promise<Database> {
  mkdirSync(dir);
  for (const table of shard.tables) {
    linkSync(cache.pathOf(cacheNameOf(table)), databaseFile(dir, table.number, 'sst'));
  }
  // Logs are copied: RocksDB truncates them, and a cached one may run on past its cut.
  for (const log of shard.logs) {
    const cached = cache.pathOf(cacheNameOf(log));
    await withChunk((chunk) =>
      writeFile(databaseFile(dir, log.number, 'log'), readLocal(cached, 0, log.size, chunk)),
    );
  }
  writeManifest(dir, shard);
  const db = await Database.open(dir, budget, false);
  // RocksDB opens a damaged log without complaint, and drops the rest of it.
  if (db.sequence >= shard.sequence) return db;
  const message = `The logs of shard ${formatRange(shard.range)} end at write ${db.sequence} of ${shard.sequence}`;
  await db.close();
  throw new KeyGroupsError('CORRUPT', `${message}; restore an earlier checkpoint`);
}
