import { linkSync, mkdirSync } from 'node:fs';
import { rm, truncate, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { KeyGroupsError } from '../base/errors.js';
import type { FileCache } from '../files/cache.js';
import type { Cut } from '../files/cut.js';
import { damaged, readLocal, withChunk, writesInLog } from '../files/read-local.js';
import { sumOfSizes } from '../format/handle.js';
import { formatRange } from '../format/key-groups.js';
import { Database } from '../rocksdb/database.js';
import { databaseFile, writeManifest } from '../rocksdb/manifest.js';
import { paddingAfter } from '../rocksdb/record-log.js';
import { type DatabaseBudget, overflows, replayBudget } from '../rocksdb/tuning.js';
import { gapIn, LogReader, type Writes } from '../rocksdb/write-log.js';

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

// The copy of a cut's logs that RocksDB replays. It must be a copy: RocksDB truncates it, and a cached log may run
// on past its cut. It is one file, since RocksDB would not notice that one of several had gone.

export interface JoinedLog {
  /** Call once RocksDB has replayed it, and says that this was the last write. Throws if it may have missed any. */
  checkReplay(sequence: number): Promise<void>;
}

/** Puts the cut's logs into the folder of a database that is yet to be opened. It refuses a cut that lacks writes. */
export async function joinLogs(dir: string, cut: Cut, cache: FileCache): Promise<JoinedLog> {
  // RocksDB deletes the name that it knows the file by.
  const path = join(dir, 'joined-logs');
  const logged: Writes[] = [];
  const spans: { start: number; size: number }[] = [];
  let length = 0;
  for (const { file, size } of cut.logs) {
    const padding = paddingAfter(length);
    const reader = await appendLog(path, padding, cache.pathOf(file.cacheName), size);
    logged.push(...reader.writes);
    spans.push({ start: length + padding.length, size: reader.wholeUntil });
    length += padding.length + reader.wholeUntil;
    // A write that failed can leave half a batch, at which the replay would end.
    if (!reader.isWhole) await truncate(path, length);
  }
  const gap = gapIn(cut, logged);
  if (gap) throw lacking(cut, gap);
  if (cut.logs[0]) linkSync(path, databaseFile(dir, cut.logs[0].number, 'log'));

  return {
    // Without complaint, RocksDB stops at a damaged record, and skips a zeroed one.
    async checkReplay(sequence) {
      const intact: Writes[] = [];
      for (const { start, size } of spans) intact.push(...(await writesInLog(path, start, size)));
      if (sequence < cut.sequence || gapIn(cut, intact)) throw damaged(path);
      await rm(path, { force: true });
    },
  };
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
