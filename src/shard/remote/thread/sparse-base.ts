import { linkSync, mkdirSync, rmSync } from 'node:fs';
import { onAbort } from '../../../base/abort.js';
import { hasCode, KeyGroupsError, messageOf } from '../../../base/errors.js';
import { InFlight, inTaskGroup } from '../../../base/task-group.js';
import { filesOf, type StoredFile } from '../../../checkpoint/handle.js';
import { copyLogs, lacking } from '../../open-database.js';
import { successorOf } from '../../../key-groups/key-encoding.js';
import { Database } from '../../../rocksdb/database.js';
import { databaseFile, writeManifest } from '../../../rocksdb/files.js';
import type { Hole } from '../../../rocksdb/holes.js';
import { HoleWatch } from '../hole-watch.js';
import type { BasePlan } from '../protocol.js';
import type { Reads } from '../../engine.js';
import type { Download, Downloader } from './download.js';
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
  #opening: Promise<void> | undefined;
  #db: Borrowed | undefined;

  constructor(plan: BasePlan, downloader: Downloader, downloadOf: (file: StoredFile) => Download) {
    this.#plan = plan;
    this.#downloader = downloader;
    this.#downloadOf = downloadOf;
    this.#unlink = onAbort(downloader.signal, () => this.#released.abort(downloader.signal.reason));
  }

  /** If the store fails, the next call tries again. */
  open(): Promise<void> {
    return (this.#opening ??= this.#use(async () => {
      await this.#layOut().catch((error: unknown) => {
        this.#opening = undefined;
        throw error;
      });
      await this.#openDatabase();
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
    return this.#read((db) => db.get(key));
  }

  async scan({ gte, lt, rows: wanted = Infinity }: Reads['runs'][number]): Promise<void> {
    while (wanted > 0) {
      const limit = Math.min(wanted, ROWS_PER_QUERY);
      const { rows, finished } = await this.#read((db) => db.query({ gte, lt }, limit, false));
      if (finished) return;
      gte = successorOf(rows.at(-2)!);
      wanted -= rows.length / 2;
    }
  }

  async release(): Promise<void> {
    this.#unlink();
    this.#released.abort(new KeyGroupsError('CLOSED', 'The backend is closed; open a new one'));
    await this.#uses.settled();
    this.#closeTables();
  }

  async #use(work: () => Promise<void>): Promise<void> {
    this.#released.signal.throwIfAborted();
    return this.#uses.track(work());
  }

  async #read<T>(read: (db: Borrowed) => T): Promise<T> {
    const watch = new HoleWatch(this.#plan.shard, this.#downloader.store.location);
    for (;;) {
      this.#released.signal.throwIfAborted(); // Its owner may have closed the database.
      try {
        return read(this.#db!);
      } catch (error) {
        await this.fill(watch.holeBehind(error));
      }
    }
  }

  async #layOut(): Promise<void> {
    const { loan, shard } = this.#plan;
    this.#closeTables();
    rmSync(loan.path, { recursive: true, force: true });
    mkdirSync(loan.path);
    await inTaskGroup(this.#released.signal, async (group) => {
      const whole = (file: StoredFile): Promise<string> => this.#downloadOf(file).forOpening(group.signal);
      const tables = shard.tables.map((table) =>
        group.run(async () => {
          const download = this.#downloadOf(table);
          const path = databaseFile(loan.path, table.number, 'sst');
          if (download.hasArrived || download.tailSize === undefined)
            return linkSync(await whole(table), path);
          const sparse = new SparseTable(path, download, this.#downloader, this.#released.signal);
          this.#tables.set(table.number, sparse);
          await sparse.fetchTail(group.signal);
        }),
      );
      const logs = group.run(async () => {
        await Promise.all(shard.logs.map(whole));
        await copyLogs(loan.path, shard, (log) => this.#downloadOf(log).path);
      });
      await Promise.all([...tables, logs]);
    });
    writeManifest(loan.path, shard);
  }

  async #openDatabase(): Promise<void> {
    const { loan, shard, budget } = this.#plan;
    const db = await Database.openLent(loan, budget).catch((error: unknown) => {
      throw hasCode(error, 'CORRUPT') ? this.#damagedTail(error) : error;
    });
    if (db.sequence < shard.sequence) throw lacking(shard, { first: db.sequence + 1, last: shard.sequence });
    this.#db = db;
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
