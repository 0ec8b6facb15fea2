import assert from 'node:assert';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { KeyGroupsError } from '../base/errors.js';
import type { FileCache } from '../files/cache.js';
import type { Cut } from '../files/cut.js';
import { keyGroupPrefix, rangeBetween } from '../format/key-encoding.js';
import { intersect, type KeyGroupRange } from '../format/key-groups.js';
import type { Database } from '../rocksdb/database.js';
import { lacksCompression, madeAncient } from '../rocksdb/manifest.js';
import { type DatabaseBudget, writeBufferBytes } from '../rocksdb/tuning.js';
import { WritePressure } from '../rocksdb/write-pressure.js';
import { Cutter } from './cutter.js';
import type { Bounds, Engine, EngineStats, RowIterator, Rows } from './engine.js';
import { openDatabase } from './open-database.js';
import { bytesIn, type PackedRows } from './packed-rows.js';
import { WriteBehind } from './write-behind.js';

/** Where a backend's engines live. */
export interface Site {
  /** The folder that holds a folder for each database. */
  readonly work: string;
  readonly cache: FileCache;
  budgetOf(range: KeyGroupRange): DatabaseBudget;
}

/** An open holds one of libuv's four threads while it replays its logs; downloads need the others. */
export const CONCURRENT_OPENS = 3;
const COMPACTION_POLL_MS = 10;

let opened = 0;

/** A RocksDB database whose files are all on the local disk. */
export class LocalEngine implements Engine {
  readonly budget: DatabaseBudget;
  /** Whether it, or an engine before it, left the bulk of the rows uncompressed. */
  readonly isUncompressed: boolean;
  readonly #db: Database;
  readonly #behind: WriteBehind;
  /** Whether what it owns was written since the last cut. */
  #changed = false;
  readonly #cutter: Cutter;
  readonly #pressure: WritePressure;
  #batchBytes = 0;

  private constructor(db: Database, cache: FileCache, cut: Cut, budget: DatabaseBudget) {
    this.#db = db;
    this.#behind = new WriteBehind(db);
    this.budget = budget;
    this.isUncompressed =
      budget.uncompressed ?? lacksCompression(cut.tables, ({ file }) => cache.pathOf(file.cacheName));
    this.#cutter = new Cutter(db, cache, cut);
    this.#pressure = new WritePressure(db, writeBufferBytes(budget), keyGroupPrefix(cut.range.start));
  }

  /** The cut's files must be in the cache until this settles. */
  static async open(site: Site, cut: Cut, budget = site.budgetOf(cut.range)): Promise<LocalEngine> {
    const dir = join(site.work, `shard-${cut.range.start}-${opened++}`);
    let db: Database | undefined;
    try {
      db = await openDatabase(dir, cut, site.cache, budget);
      return new LocalEngine(db, site.cache, cut, budget);
    } catch (error) {
      await db?.close();
      await removeFolder(dir);
      throw error;
    }
  }

  /** Resolves once RocksDB has compacted the cut's files into one sorted run, which is then `lastCut`. */
  static async openCompacted(site: Site, cut: Cut, signal: AbortSignal): Promise<LocalEngine> {
    const budget = { ...site.budgetOf(cut.range), uncompressed: false };
    const engine = await LocalEngine.open(site, { ...cut, tables: cut.tables.map(madeAncient) }, budget);
    const { db } = engine;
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
      engine.cutLiveFiles();
      return engine;
    } catch (error) {
      await engine.close();
      throw error;
    }
  }

  /** With every write so far in it. */
  get db(): Database {
    this.#behind.settle();
    return this.#db;
  }

  get lastCut(): Cut {
    return this.#cutter.last;
  }

  get damaged(): boolean {
    return this.#db.damaged;
  }

  get needsDrain(): boolean {
    return this.#behind.isHeldUp || this.#pressure.needsDrain;
  }

  /** Whether compactions lag, though perhaps not yet enough to hold writes up. */
  get isBehind(): boolean {
    return this.#pressure.isBehind;
  }

  /** Keys and values written since it was opened. */
  get bytesWritten(): number {
    return this.#pressure.bytesWritten;
  }

  /** The bytes of rows, live or not and before compression, in its files or in those of its last cut. */
  storedBytes(): number {
    return this.#cutter.storedBytes();
  }

  get(key: Uint8Array): Buffer | undefined {
    return this.db.get(key);
  }

  query(bounds: Bounds, limit: number, values?: boolean): Rows {
    return this.db.query(bounds, limit, values);
  }

  iterator(bounds: Bounds, values?: boolean): RowIterator {
    return this.db.iterator(bounds, values);
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#db.add(key, value);
    this.#batchBytes += key.length + (value?.length ?? 0);
  }

  write(): void {
    const bytes = this.#batchBytes;
    this.#batchBytes = 0;
    this.#changed = true;
    this.db.write();
    this.#pressure.wrote(bytes);
  }

  writeBehind(rows: PackedRows): boolean {
    // A stall on the writer thread would hold up other shards' batches, and reads, and go unreported.
    if (this.#pressure.isCrowded || !this.#behind.offer(rows)) return false;
    this.#changed = true;
    this.#pressure.wrote(bytesIn(rows));
    return true;
  }

  settle(): void {
    this.#behind.settle();
  }

  deleteRange(bounds: Bounds): void {
    this.willWrite(rangeBetween(bounds.gte, bounds.lt));
    this.db.deleteRange(bounds);
    this.#pressure.wrote(bounds.gte.length + bounds.lt.length);
  }

  /** Announces writes to these key groups. Those to strays call for no new cut. */
  willWrite(range: KeyGroupRange): void {
    if (intersect(range, this.lastCut.range)) this.#changed = true;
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

  /** Gives back the disk that is reserved for coming writes, which a quiet shard can do without. */
  trim(): void {
    this.db.trimLogs();
  }

  stats(): EngineStats {
    const db = this.#db;
    return {
      tableBytes: db.property('live-sst-files-size'),
      memtableBytes: db.property('size-all-mem-tables'),
      indexBytes: db.property('estimate-table-readers-mem'),
      openIterators: db.openIterators,
    };
  }

  async close(): Promise<void> {
    try {
      this.#behind.wait();
    } catch {
      return; // Closing it under a stuck write would crash the process.
    }
    await this.#db.close();
    await removeFolder(this.#db.path);
  }
}

export function localEngineOf({ engine }: { readonly engine: Engine }): LocalEngine {
  assert(engine instanceof LocalEngine, 'the shard has all its files');
  return engine;
}

/** What stays is removed with the whole working folder, which reports a failure. */
function removeFolder(dir: string): Promise<void> {
  return rm(dir, { recursive: true, force: true }).catch(() => {});
}
