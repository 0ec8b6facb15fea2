// The engine of a shard whose files are all on the local disk: a RocksDB database, and how one is opened from a cut.
import { linkSync, mkdirSync } from 'node:fs';
import { rm, truncate, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { KeyGroupsError } from '../base/errors.js';
import type { FileCache } from '../files/cache.js';
import type { Cut } from '../files/cut.js';
import { damaged, readLocal, withChunk, writesInLog } from '../files/local-files.js';
import { sumOfSizes } from '../format/handle.js';
import { keyGroupPrefix, rangeBetween } from '../format/key-encoding.js';
import { intersect, type KeyGroupRange, formatRange } from '../format/key-groups.js';
import { Database } from '../rocksdb/database.js';
import { madeAncient, databaseFile, writeManifest } from '../rocksdb/manifest.js';
import { paddingAfter } from '../rocksdb/record-log.js';
import { type DatabaseBudget, writeBufferBytes, overflows, replayBudget } from '../rocksdb/tuning.js';
import { gapIn, LogReader, type Writes } from '../rocksdb/write-log.js';
import { WritePressure } from '../rocksdb/write-pressure.js';
import type { LocalDirectory } from '../files/local-directory.js';
import type { BackgroundReads } from '../rocksdb/background-reads.js';
import { type Loop, loopOverRows } from './workers.js';
import { Cutter } from './cutter.js';
import type { Bounds, Engine, EngineStats, RowIterator, Rows } from './engine.js';
import { bytesIn, type PackedRows, WriteBehind } from './write-behind.js';

/** An open holds one of libuv's four threads while it replays its logs; downloads need the others. */
export const CONCURRENT_OPENS = 3;
const COMPACTION_POLL_MS = 10;

let opened = 0;

export class LocalEngine implements Engine {
  readonly isLocal = true;
  readonly budget: DatabaseBudget;
  readonly #unsettled: Database;
  readonly #behind: WriteBehind;
  /** Whether what it owns was written since the last cut. */
  #changed = false;
  readonly #cutter: Cutter;
  readonly #pressure: WritePressure;
  #batchBytes = 0;

  private constructor(db: Database, cache: FileCache, cut: Cut, budget: DatabaseBudget) {
    this.#unsettled = db;
    this.#behind = new WriteBehind(db);
    this.budget = budget;
    this.#cutter = new Cutter(db, cache, cut);
    this.#pressure = new WritePressure(db, writeBufferBytes(budget), keyGroupPrefix(cut.range.start));
  }

  /** The cut's files must be in the cache until this settles. */
  static async open(local: LocalDirectory, cut: Cut, budget: DatabaseBudget): Promise<LocalEngine> {
    const dir = join(local.work, `shard-${cut.range.start}-${opened++}`);
    let db: Database | undefined;
    try {
      db = await openDatabase(dir, cut, local.cache, budget);
      return new LocalEngine(db, local.cache, cut, budget);
    } catch (error) {
      await db?.close();
      await removeFolder(dir);
      throw error;
    }
  }

  /** Resolves once RocksDB has compacted the cut's files into one sorted run. That is then its last cut, and pinned. */
  static async openCompacted(
    local: LocalDirectory,
    cut: Cut,
    budget: DatabaseBudget,
    signal: AbortSignal,
    pinned: Cut[],
  ): Promise<LocalEngine> {
    const engine = await LocalEngine.open(local, { ...cut, tables: cut.tables.map(madeAncient) }, budget);
    const db = engine.#db;
    try {
      // In this order, since a compaction stops being pending only once it runs.
      while (db.property('compaction-pending') > 0 || db.property('num-running-compactions') > 0) {
        if (db.property('background-errors') > 0) break;
        await setTimeout(COMPACTION_POLL_MS, undefined, { signal });
      }
      if (db.property('background-errors') > 0) {
        db.write(); // A database that has stopped says why.
        throw new KeyGroupsError('UNAVAILABLE', `A compaction failed in ${db.path}; check the local disk`);
      }
      await db.trimManifest();
      pinned.push(engine.cutLiveFiles());
      return engine;
    } catch (error) {
      await engine.close();
      throw error;
    }
  }

  /** With every write so far in it. */
  get #db(): Database {
    this.#behind.settle();
    return this.#unsettled;
  }

  get lastCut(): Cut {
    return this.#cutter.last;
  }

  get damaged(): boolean {
    return this.#unsettled.damaged;
  }

  get needsDrain(): boolean {
    return this.#behind.isHeldUp || this.#pressure.needsDrain;
  }

  get bytesWritten(): number {
    return this.#pressure.bytesWritten;
  }

  storedBytes(): number {
    return this.#cutter.storedBytes();
  }

  get(key: Uint8Array): Buffer | undefined {
    return this.#db.get(key);
  }

  query(bounds: Bounds, limit: number, values?: boolean): Rows {
    return this.#db.query(bounds, limit, values);
  }

  iterator(bounds: Bounds, values?: boolean): RowIterator {
    return this.#db.iterator(bounds, values);
  }

  async readAhead(keys: readonly Buffer[], reads: BackgroundReads): Promise<void> {
    reads.add(this.#db, keys);
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#unsettled.add(key, value);
    this.#batchBytes += key.length + (value?.length ?? 0);
  }

  write(): void {
    const bytes = this.#batchBytes;
    this.#batchBytes = 0;
    this.#changed = true;
    this.#db.write();
    this.#pressure.wrote(bytes);
  }

  writeBehind(rows: PackedRows, slots: number): boolean {
    // A stall on the writer thread would hold up other shards' batches, and reads, and go unreported.
    if (this.#pressure.isCrowded || !this.#behind.offer(rows, slots)) return false;
    this.#changed = true;
    this.#pressure.wrote(bytesIn(rows));
    return true;
  }

  settle(): void {
    this.#behind.settle();
  }

  deleteRange(bounds: Bounds): void {
    this.#willWrite(rangeBetween(bounds.gte, bounds.lt));
    this.#db.deleteRange(bounds);
    this.#pressure.wrote(bounds.gte.length + bounds.lt.length);
  }

  cut(): Cut {
    this.#behind.settle();
    if (this.#changed) this.#cutter.cut();
    this.#changed = false;
    return this.lastCut;
  }

  /** Like `cut`, but names the files that the database has now, however new to the store they are. */
  cutLiveFiles(): Cut {
    this.#cutter.forgetBase();
    this.#changed = true;
    return this.cut();
  }

  // It has nothing to wait for in the store.
  async load(): Promise<void> {}
  loadBlocking(): void {}
  async arrived(): Promise<void> {}
  assertDraining(): void {}

  clip(range: KeyGroupRange, loop: Loop): Promise<number> {
    this.#willWrite(range);
    return loopOverRows('clip', this.#db, this.#db, range, loop);
  }

  /** Copies in the rows that the source was opened for. Resolves to their number. */
  merge(source: LocalEngine, loop: Loop): Promise<number> {
    const { range } = source.lastCut;
    this.#willWrite(range);
    return loopOverRows('merge', source.#db, this.#db, range, loop);
  }

  liveBytes(range: KeyGroupRange, loop: Loop): Promise<number> {
    return loopOverRows('measure', this.#db, this.#db, range, loop);
  }

  trim(): void {
    this.#db.trimLogs();
  }

  stats(): EngineStats {
    const db = this.#unsettled;
    return {
      tableBytes: db.property('live-sst-files-size'),
      memtableBytes: db.property('size-all-mem-tables'),
      indexBytes: db.property('estimate-table-readers-mem'),
      openIterators: db.openIterators,
      bytesRemote: 0,
    };
  }

  async close(): Promise<void> {
    try {
      this.#behind.wait();
    } catch {
      return; // Closing it under a stuck write would crash the process.
    }
    await this.#unsettled.close();
    await removeFolder(this.#unsettled.path);
  }

  /** Announces writes to these key groups. Those to strays call for no new cut. */
  #willWrite(range: KeyGroupRange): void {
    if (intersect(range, this.lastCut.range)) this.#changed = true;
  }
}

/** What stays is removed with the whole working folder, which reports a failure. */
export function removeFolder(dir: string): Promise<void> {
  return rm(dir, { recursive: true, force: true }).catch(() => {});
}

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
  // A replay flushes each time the memtable is full, and many small tables would hold writes up.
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

interface JoinedLog {
  /** Call once RocksDB has replayed it, and says that this was the last write. Throws if it may have missed any. */
  checkReplay(sequence: number): Promise<void>;
}

/** Puts the cut's logs into the folder of a database that is yet to be opened. It refuses a cut that lacks writes. */
async function joinLogs(dir: string, cut: Cut, cache: FileCache): Promise<JoinedLog> {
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
