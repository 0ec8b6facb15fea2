// A restored shard's database over tables that hold only the blocks that were read. The fetch thread opens it and
// fills its holes, and the backend's thread owns it.
import { closeSync, ftruncateSync, linkSync, mkdirSync, openSync, rmSync, writeSync } from 'node:fs';
import { onAbort } from '../../base/abort.js';
import { backendClosed, hasCode, KeyGroupsError, messageOf } from '../../base/errors.js';
import { InFlight, inTaskGroup, type TaskGroup } from '../../base/task-group.js';
import { type Cut, fileIdsOf } from '../../files/cut.js';
import { BYTES, type Download, type Downloader } from '../../files/download.js';
import { readLocal } from '../../files/local-files.js';
import { missingObject } from '../../format/head.js';
import { successorOf } from '../../format/key-encoding.js';
import { type Borrowed, Database, type DatabaseLoan } from '../../rocksdb/database.js';
import { databaseFile, tailSizeOf, writeManifest } from '../../rocksdb/manifest.js';
import { type Hole, holeOf } from '../../rocksdb/table.js';
import type { DatabaseBudget } from '../../rocksdb/tuning.js';
import type { ByteRange } from '../../store/object-store.js';
import type { Reads } from '../engine.js';
import { indexLogs } from './index-logs.js';
import { LoggedRows, type LogIndex } from './layers.js';

const ROWS_PER_QUERY = 1024;
/**
 * A scan meets one hole after another, and starts again after each. So a fetch that continues an earlier one is four
 * times as long. A table remembers this many, since several scans may go through it at once.
 */
const MIN_READAHEAD_BYTES = 128 * 1024;
const MAX_READAHEAD_BYTES = 4 * 2 ** 20;
const FETCHES_REMEMBERED = 64;

export interface BasePlan {
  readonly loan: DatabaseLoan;
  readonly cut: Cut;
  readonly budget: DatabaseBudget;
}

/** A block to fetch before a read is tried again. */
export interface Repair extends Hole {
  /** Whether to take it from the whole file. That has a checksum, and a ranged reply has none. */
  readonly verified: boolean;
}

/**
 * Tells the holes that one read meets from damage. A block is damaged if it fails even as the whole file has it.
 * The function that it returns throws if an error has another cause than a hole.
 */
export function holeWatch(cut: Cut, location: string): (error: unknown) => Repair {
  const failuresOf = new Map<string, number>();
  return (error) => {
    const hole = holeOf(error);
    const table = cut.tables.find(({ number }) => number === hole?.table);
    if (!hole || !table) throw error;
    const id = `${hole.table} ${hole.start}`;
    const failures = (failuresOf.get(id) ?? 0) + 1;
    failuresOf.set(id, failures);
    if (failures < 3) return { ...hole, verified: failures === 2 };
    const what = `${table.file.copies[0]?.[0]?.object} in ${location}, or its local copy,`;
    const message = `${what} fails its checksum at byte ${hole.start}; restore again, or an earlier checkpoint`;
    throw new KeyGroupsError('CORRUPT', message, { cause: error });
  };
}

export class SparseShard {
  /** How many reads have met a hole. */
  misses = 0;
  readonly #plan: BasePlan;
  readonly #downloader: Downloader;
  readonly #tables = new Map<number, SparseTable>();
  readonly #released = new AbortController();
  readonly #uses = new InFlight();
  readonly #unlink: () => void;
  #opening: Promise<LogIndex> | undefined;
  #database: Borrowed | undefined;
  #rows: LoggedRows | undefined;

  constructor(plan: BasePlan, downloader: Downloader) {
    this.#plan = plan;
    this.#downloader = downloader;
    this.#unlink = onAbort(downloader.signal, () => this.#released.abort(downloader.signal.reason));
  }

  /** The tables open while the logs are indexed. If the store fails, the next call tries again. */
  open(): Promise<LogIndex> {
    return (this.#opening ??= this.#use(async () => {
      const [db, index] = await inTaskGroup(this.#released.signal, (group) =>
        Promise.all([group.run(() => this.#openTables(group)), group.run(() => this.#indexLogs(group))]),
      );
      this.#rows = new LoggedRows(index, db);
      return index;
    }).catch((error: unknown) => {
      this.#opening = undefined;
      throw error;
    }));
  }

  /** A table that was linked whole has no holes, so its block fails again and is found to be damaged. */
  fill(repair: Repair): Promise<void> {
    return this.#use(async () => {
      const table = this.#tables.get(repair.table);
      // A long scan is a reason to fetch the shard whole.
      if (table?.isScanned)
        for (const id of fileIdsOf(this.#plan.cut)) this.#downloader.of(id).hurry('hurried');

      await table?.fill(repair);
    });
  }

  get(key: Uint8Array): Promise<unknown> {
    return this.#read((rows) => rows.get(key));
  }

  async scan(run: Reads['runs'][number]): Promise<void> {
    const { lt } = run;
    for (let { gte, rows: wanted = Infinity } = run; wanted > 0;) {
      const limit = Math.min(wanted, ROWS_PER_QUERY);
      const { rows, finished } = await this.#read((all) => all.query({ gte, lt }, limit, false));
      if (finished) break;
      gte = successorOf(rows.at(-2)!);
      wanted -= rows.length / 2;
    }
    if (run.rows !== undefined) return;
    // A whole run may also be read backwards, which in each table ends on the row before it.
    const start = { gte: run.gte, lt: successorOf(run.gte), reverse: true };
    await this.#read((all) => all.query(start, 1, false));
  }

  async release(): Promise<void> {
    this.#unlink();
    this.#released.abort(backendClosed());
    await this.#uses.settled();
    this.#closeTables();
    this.#opening = this.#rows = undefined;
  }

  async #use<T>(work: () => Promise<T>): Promise<T> {
    this.#released.signal.throwIfAborted();
    return this.#uses.track(work());
  }

  async #read<T>(read: (rows: LoggedRows) => T): Promise<T> {
    const repairFor = holeWatch(this.#plan.cut, this.#downloader.store.location);
    for (;;) {
      this.#released.signal.throwIfAborted(); // Its owner may have closed the database.
      try {
        return read(this.#rows!);
      } catch (error) {
        await this.fill(repairFor(error));
        this.misses++;
      }
    }
  }

  async #indexLogs({ signal }: TaskGroup): Promise<LogIndex> {
    const { cut } = this.#plan;
    await Promise.all(cut.logs.map(({ file }) => this.#downloader.of(file.id).fetchUrgently(signal)));
    return indexLogs(cut, ({ file }) => this.#downloader.of(file.id).path);
  }

  /** A tail that RocksDB refuses may have been spoilt on its way. The whole files tell whether it was. */
  async #openTables(group: TaskGroup): Promise<Borrowed> {
    const { loan, budget } = this.#plan;
    for (let whole = false; !this.#database; whole = true) {
      await this.#layOut(group, whole);
      try {
        this.#database = await Database.openLent(loan, budget);
      } catch (error) {
        if (!hasCode(error, 'CORRUPT')) throw error;
        if (whole) throw this.#damagedTail(error);
      }
    }
    return this.#database;
  }

  async #layOut(group: TaskGroup, whole: boolean): Promise<void> {
    const { loan, cut } = this.#plan;
    this.#closeTables();
    rmSync(loan.path, { recursive: true, force: true });
    mkdirSync(loan.path);
    const tables = cut.tables.map((table) =>
      group.run(async () => {
        const download = this.#downloader.of(table.file.id);
        const path = databaseFile(loan.path, table.number, 'sst');
        // Only a table that is stored as one uncompressed object can be read in ranges.
        const { parts } = download.file;
        const tailSize = parts.length === 1 && !parts[0]!.snappy ? tailSizeOf(table) : undefined;
        if (whole || download.hasArrived || tailSize === undefined)
          return linkSync(await download.fetchUrgently(group.signal), path);
        const sparse = new SparseTable(path, download, this.#downloader, this.#released.signal);
        this.#tables.set(table.number, sparse);
        await sparse.copy({ start: Math.max(0, table.size - tailSize), end: table.size }, group.signal);
      }),
    );
    await Promise.all(tables);
    writeManifest(loan.path, { ...cut, logs: [] });
  }

  #damagedTail(error: unknown): unknown {
    const said = messageOf((error as Error).cause);
    const { loan, cut } = this.#plan;
    const table = cut.tables.find(({ number }) => said.includes(databaseFile(loan.path, number, 'sst')));
    const what = `${table?.file.copies[0]?.[0]?.object ?? 'A table'} in ${this.#downloader.store.location}`;
    return new KeyGroupsError('CORRUPT', `${what} does not open (${said}); restore an earlier checkpoint`);
  }

  #closeTables(): void {
    for (const table of this.#tables.values()) table.close();
    this.#tables.clear();
  }
}

/**
 * A shard's copy of a table, which holds only the blocks that were asked for. Nothing checks them but RocksDB,
 * as it reads each one. That is why this is never the file in the cache, which later restores trust.
 */
class SparseTable {
  readonly #download: Download;
  readonly #downloader: Downloader;
  /** A second name for the file, since a compaction in the database may delete the first. */
  readonly #path: string;
  readonly #signal: AbortSignal;
  /** By their first byte. */
  readonly #fetches = new Map<number, Promise<void>>();
  readonly #stopListening: () => void;
  /** A link to the whole file, once it has arrived. An open iterator may need it after the cache has let it go. */
  #whole: string | undefined;

  /** The latest last. */
  readonly #fetched: (ByteRange & { readonly readahead: number })[] = [];

  constructor(path: string, download: Download, downloader: Downloader, signal: AbortSignal) {
    this.#download = download;
    this.#downloader = downloader;
    this.#path = `${path}-sparse`;
    this.#signal = signal;
    withFile(this.#path, 'wx', (fd) => ftruncateSync(fd, download.file.size));
    linkSync(this.#path, path);
    this.#stopListening = download.onArrival(() => {
      if (!this.#whole) linkSync(download.path, `${path}-whole`);
      this.#whole = `${path}-whole`;
    });
  }

  /** Whether a long scan is going through it. */
  get isScanned(): boolean {
    return this.#fetched.at(-1)?.readahead === MAX_READAHEAD_BYTES;
  }

  async fill(repair: Repair): Promise<void> {
    if (!repair.verified) return this.#fetchAround(repair);
    await this.#download.fetchUrgently(this.#signal);
    await this.copy(repair, this.#signal);
  }

  close(): void {
    this.#stopListening();
  }

  /** A reply that is short or wrong leaves the block failing its checksum, and the read asks again. */
  async copy(range: ByteRange, signal: AbortSignal): Promise<void> {
    const { store, bytes } = this.#downloader;
    const { object } = this.#download.file.parts[0]!;
    const whole = this.#whole;
    const chunks = whole
      ? readLocal(whole, range.start, range.end - range.start)
      : await store.getRange!(object, range, { signal });
    if (!chunks) throw missingObject(store, object);
    let position = range.start;
    for await (const chunk of chunks) {
      // A reply that is late must not overwrite a block that was mended from the whole file meanwhile.
      if (this.#whole !== whole) return this.copy(range, signal);
      const length = Math.min(chunk.length, range.end - position);
      withFile(this.#path, 'r+', (fd) => {
        for (let done = 0; done < length;) done += writeSync(fd, chunk, done, length - done, position + done);
      });
      position += length;
      if (!whole) bytes[BYTES.downloaded]! += chunk.length;
    }
  }

  #fetchAround({ start, end }: ByteRange): Promise<void> {
    let fetch = this.#fetches.get(start);
    if (fetch) return fetch;
    const before = this.#fetched.findLast((range) => start <= range.end && end > range.end);
    const after = this.#fetched.findLast((range) => end >= range.start && start < range.start);
    const continued = before ?? after;
    const readahead = continued
      ? Math.min(MAX_READAHEAD_BYTES, Math.max(MIN_READAHEAD_BYTES, 4 * continued.readahead))
      : 0;
    const range = before
      ? { start, end: Math.min(this.#download.file.size, end + readahead) }
      : { start: Math.max(0, start - readahead), end };
    if (this.#fetched.push({ ...range, readahead }) > FETCHES_REMEMBERED) this.#fetched.shift();
    fetch = this.copy(range, this.#signal).finally(() => this.#fetches.delete(start));
    this.#fetches.set(start, fetch);
    return fetch;
  }
}

function withFile(path: string, flags: string, use: (fd: number) => void): void {
  const fd = openSync(path, flags);
  try {
    use(fd);
  } finally {
    closeSync(fd);
  }
}
