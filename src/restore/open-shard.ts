import { linkSync, mkdirSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import type { StoredShard } from '../checkpoint/handle.js';
import { KeyGroupsError } from '../base/errors.js';
import { formatRange } from '../key-groups/range.js';
import { Database } from '../rocksdb/database.js';
import { databaseFile, writeManifest } from '../rocksdb/files.js';
import type { DatabaseBudget } from '../rocksdb/tuning.js';
import { gapIn, LogReader, type Writes } from '../rocksdb/write-log.js';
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
  const logged: Writes[] = [];
  for (const log of shard.logs)
    logged.push(
      ...(await copyLog(cache.pathOf(cacheNameOf(log)), log.size, databaseFile(dir, log.number, 'log'))),
    );
  const gap = gapIn(shard, logged);
  if (gap) throw lacking(shard, gap);
  writeManifest(dir, shard);
  const db = await Database.open(dir, budget, false);
  // RocksDB drops the rest of a log whose copy was damaged, without complaint.
  if (db.sequence >= shard.sequence) return db;
  const dropped = { first: db.sequence + 1, last: shard.sequence };
  await db.close();
  throw lacking(shard, dropped);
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

function lacking(shard: StoredShard, { first, last }: Writes): KeyGroupsError {
  return new KeyGroupsError(
    'CORRUPT',
    `The logs of shard ${formatRange(shard.range)} lack writes ${first} to ${last}; restore an earlier checkpoint`,
  );
}
