import { linkSync, mkdirSync, rmSync } from 'node:fs';
import { onAbort } from '../../../base/abort.js';
import { backendClosed, hasCode, KeyGroupsError, messageOf } from '../../../base/errors.js';
import { InFlight, inTaskGroup, type TaskGroup } from '../../../base/task-group.js';
import { filesOf, type StoredFile } from '../../../format/handle.js';
import { successorOf } from '../../../format/key-encoding.js';
import { Database } from '../../../rocksdb/database.js';
import { databaseFile, writeManifest } from '../../../rocksdb/manifest.js';
import type { Hole } from '../../../rocksdb/table.js';
import type { Reads } from '../../engine.js';
import { HoleWatch } from '../hole-watch.js';
import { LoggedRows, type LogIndex } from '../logged-rows.js';
import type { BasePlan } from '../protocol.js';
import type { Download, Downloader } from './download.js';
import { indexLogs } from './index-logs.js';
import { SparseTable } from './sparse-table.js';

const ROWS_PER_QUERY = 1024;

type Borrowed = Omit<Database, 'close'>;

/** A restored shard's database over sparse tables, as the fetch thread sees it. The backend's thread owns it. */
export class SparseBase {
  readonly #plan: BasePlan;
  readonly #downloader: Downloader;
  readonly #downloadOf: (file: StoredFile) => Download;
  readonly #tables = new Map<number, SparseTable>();
  readonly #released = new AbortController();
  readonly #uses = new InFlight();
  readonly #unlink: () => void;
  #opening: Promise<LogIndex> | undefined;
  #database: Promise<Borrowed> | undefined;
  #rows: LoggedRows | undefined;

  constructor(plan: BasePlan, downloader: Downloader, downloadOf: (file: StoredFile) => Download) {
    this.#plan = plan;
    this.#downloader = downloader;
    this.#downloadOf = downloadOf;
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
  fill(hole: Hole): Promise<void> {
    return this.#use(async () => {
      const table = this.#tables.get(hole.table);
      const filled = table?.fill(hole);
      if (table?.isScanned)
        for (const file of filesOf([this.#plan.shard])) this.#downloadOf(file).hurry('hurried');
      await filled;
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
    const watch = new HoleWatch(this.#plan.shard, this.#downloader.store.location);
    for (;;) {
      this.#released.signal.throwIfAborted(); // Its owner may have closed the database.
      try {
        return read(this.#rows!);
      } catch (error) {
        await this.fill(watch.holeBehind(error));
      }
    }
  }

  async #indexLogs({ signal }: TaskGroup): Promise<LogIndex> {
    const { shard } = this.#plan;
    await Promise.all(shard.logs.map((log) => this.#downloadOf(log).forOpening(signal)));
    return indexLogs(shard, (log) => this.#downloadOf(log).path);
  }

  /** The loan can be opened only once, so a later attempt gets the same outcome. */
  async #openTables(group: TaskGroup): Promise<Borrowed> {
    const { loan, budget } = this.#plan;
    if (!this.#database) await this.#layOut(group);
    return (this.#database ??= Database.openLent(loan, budget).catch((error: unknown) => {
      throw hasCode(error, 'CORRUPT') ? this.#damagedTail(error) : error;
    }));
  }

  async #layOut(group: TaskGroup): Promise<void> {
    const { loan, shard } = this.#plan;
    this.#closeTables();
    rmSync(loan.path, { recursive: true, force: true });
    mkdirSync(loan.path);
    const tables = shard.tables.map((table) =>
      group.run(async () => {
        const download = this.#downloadOf(table);
        const path = databaseFile(loan.path, table.number, 'sst');
        if (download.hasArrived || download.tailSize === undefined)
          return linkSync(await download.forOpening(group.signal), path);
        const sparse = new SparseTable(path, download, this.#downloader, this.#released.signal);
        this.#tables.set(table.number, sparse);
        await sparse.fetchTail(group.signal);
      }),
    );
    await Promise.all(tables);
    writeManifest(loan.path, { ...shard, logs: [] });
  }

  #damagedTail(error: unknown): unknown {
    const said = messageOf((error as Error).cause);
    const { loan, shard } = this.#plan;
    const table = shard.tables.find(({ number }) => said.includes(databaseFile(loan.path, number, 'sst')));
    const what = `${table?.parts[0]?.object ?? 'A table'} in ${this.#downloader.store.location}`;
    return new KeyGroupsError('CORRUPT', `${what} does not open (${said}); restore an earlier checkpoint`);
  }

  #closeTables(): void {
    for (const table of this.#tables.values()) table.close();
    this.#tables.clear();
  }
}
