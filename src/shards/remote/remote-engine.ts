// The engine of a shard whose files are still in the store.
import { join } from 'node:path';
import { hasCode, messageOf, typed } from '../../base/errors.js';
import { type Cut, fileIdsOf, localDamage, type LocalFile } from '../../files/cut.js';
import { sumOfSizes } from '../../format/handle.js';
import { boundsOf } from '../../format/key-encoding.js';
import type { KeyGroupRange } from '../../format/key-groups.js';
import { nonce } from '../../format/objects.js';
import { Database } from '../../rocksdb/database.js';
import type { DatabaseBudget } from '../../rocksdb/tuning.js';
import { LogFile } from '../../rocksdb/write-log.js';
import type { Bounds, Engine, EngineStats, Reads, RowIterator, Rows } from '../engine.js';
import type { Layout } from '../layout.js';
import { removeFolder } from '../local-engine.js';
import type { BasePlan, FetchClient } from './fetch-client.js';
import { LoggedRows, type LogIndex, Overlay, type Readable } from './layers.js';
import { HoleWatch } from './sparse-shard.js';

const MIN_LOG_LIMIT_BYTES = 256 * 1024;

/** The lazy restore that an engine is part of. */
export interface RemoteHost {
  readonly layout: Layout;
  readonly client: FetchClient;
  /** Of the store. */
  readonly location: string;
  /** The database of the overlays. The first use may block until it is open. */
  scratch(): Database;
  /** Each engine's share of what the restore has in memory, and has yet to download. */
  shareOfEach(): Pick<EngineStats, 'memtableBytes' | 'bytesRemote'>;
  /** Throws if the restore has failed for good, or if a download has failed since that time. */
  assertSound(since?: number): void;
  /** A read failed. Returns the error to throw. */
  failed(error: unknown): unknown;
  /** A caller waits for a base to open. */
  opening(): void;
  /** A read held the event loop for this long. */
  blocked(durationMs: number): void;
  /** Moves these files to the front of the queue. */
  hurry(fileIds: readonly string[]): void;
  isInUse(engine: RemoteEngine): boolean;
  /** Resolves once no shard uses the engine. */
  replaced(engine: RemoteEngine): Promise<void>;
  closed(engine: RemoteEngine): Promise<void>;
}

/**
 * Reads go to the overlay, then to the base. Writes go to the overlay, and to a log that goes on where the restored
 * ones end. The restored files and that log are an ordinary shard, so a cut lists them, which also keeps them live.
 */
export class RemoteEngine implements Engine {
  readonly isLocal = false;
  readonly budget: DatabaseBudget;
  readonly restored: Cut;
  readonly base: Base;
  lastCut: Cut;
  readonly #host: RemoteHost;
  readonly #overlay: Overlay;
  readonly #log: LogFile;
  readonly #iterators = new Set<RowIterator>();
  #logFile: LocalFile | undefined;
  #closed: Promise<void> | undefined;

  constructor(host: RemoteHost, restored: Cut) {
    const dir = join(host.layout.local.work, `remote-${nonce()}`);
    this.#host = host;
    this.budget = host.layout.budgetOf(restored.range);
    this.lastCut = this.restored = restored;
    this.base = new Base(host, dir, structuredClone(restored), this.budget);
    this.#overlay = new Overlay(() => host.scratch(), this.base);
    this.#log = new LogFile(`${dir}-writes`, restored.sequence);
  }

  get damaged(): boolean {
    return this.base.damaged;
  }

  /** It takes as much as a local shard keeps in its logs, since the next restore has to replay it all. */
  get needsDrain(): boolean {
    return this.#log.size > Math.max(MIN_LOG_LIMIT_BYTES, this.budget.memtableBytes);
  }

  get bytesWritten(): number {
    return this.#log.size;
  }

  get(key: Uint8Array): Buffer | undefined {
    return this.#overlay.get(key);
  }

  query(bounds: Bounds, limit: number, values = true): Rows {
    return this.#overlay.query(bounds, limit, values);
  }

  iterator(bounds: Bounds, values = true): RowIterator {
    this.base.open(); // Once this engine is replaced, the cache may let go of the files that opening needs.
    const rows = this.#overlay.iterator(bounds, values);
    const close = (): void => {
      this.#iterators.delete(iterator);
      rows.close();
    };
    const iterator = { ...rows, close };
    this.#iterators.add(iterator);
    return iterator;
  }

  /** Its rows are in two databases, so only the blocks are fetched. The reads then do not wait. */
  readAhead(keys: readonly Buffer[]): Promise<void> {
    return this.load({ keys, runs: [] });
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#overlay.add(key, value);
    this.#log.add(key, value);
  }

  write(): void {
    this.#writeLog();
    this.#overlay.write();
  }

  writeBehind(): boolean {
    return false;
  }

  settle(): void {}

  deleteRange(bounds: Bounds): void {
    if (Buffer.compare(bounds.gte, bounds.lt) >= 0) return; // RocksDB would refuse to replay it.
    this.#log.deleteRange(bounds);
    this.#writeLog();
    this.#overlay.deleteRange(bounds);
  }

  cut(): Cut {
    this.#host.assertSound(); // A checkpoint that lists a damaged file could never be restored.
    const { size, sequence } = this.#log;
    if (sequence === this.lastCut.sequence) return this.lastCut;
    const { range, tables, logs } = this.restored;
    const number = [...tables, ...logs].reduce((highest, file) => Math.max(highest, file.number), 0) + 1;
    const file = (this.#logFile ??= this.#linkLog());
    return (this.lastCut = { ...this.restored, sequence, logs: [...logs, { number, range, size, file }] });
  }

  async load(reads: Reads): Promise<void> {
    await this.base.load(this.#belowOverlay(reads)).catch((error: unknown) => {
      if (this.#host.isInUse(this)) throw error; // Otherwise it was cut short because all the files are here.
    });
  }

  loadBlocking(reads: Reads): void {
    this.base.loadBlocking(this.#belowOverlay(reads));
  }

  arrived(): Promise<void> {
    return this.#host.replaced(this);
  }

  assertDraining(since: number): void {
    this.#host.assertSound(since);
  }

  /** Visiting the keys would fetch them all. */
  async clip(range: KeyGroupRange): Promise<number> {
    this.deleteRange(boundsOf(range));
    return 0;
  }

  storedBytes(): number {
    return sumOfSizes([...this.restored.tables, ...this.restored.logs, this.#log]);
  }

  /** No garbage can be seen from here. */
  async liveBytes(): Promise<number> {
    return this.storedBytes();
  }

  /** Its log reserves no disk. */
  trim(): void {}

  stats(): EngineStats {
    const { memtableBytes, bytesRemote } = this.#host.shareOfEach();
    return {
      tableBytes: sumOfSizes(this.restored.tables),
      memtableBytes: memtableBytes + this.base.loggedBytes,
      indexBytes: this.base.indexBytes,
      openIterators: this.#iterators.size,
      bytesRemote,
    };
  }

  close(): Promise<void> {
    return (this.#closed ??= this.#close());
  }

  async #close(): Promise<void> {
    for (const iterator of this.#iterators) iterator.close();
    this.#log.close();
    await Promise.all([this.base.close(), removeFolder(this.#log.path)]);
    await this.#host.closed(this);
  }

  /** A read of a run's first rows goes further into the base by those that were deleted, such as timers that fired. */
  #belowOverlay({ keys, runs }: Reads): Reads {
    const widened = runs.map((run) =>
      run.rows === undefined ? run : { ...run, rows: run.rows + this.#overlay.deletesAmong(run, run.rows) },
    );
    return { keys, runs: widened };
  }

  #writeLog(): void {
    const wasFull = this.needsDrain;
    try {
      this.#log.write();
    } catch (error) {
      throw typed(error, `write to ${this.#log.path}`);
    }
    if (this.needsDrain && !wasFull) this.#host.hurry(fileIdsOf(this.restored));
  }

  #linkLog(): LocalFile {
    const id = nonce();
    try {
      this.#host.layout.local.cache.link(this.#log.path, `${id}.log`);
    } catch (error) {
      throw hasCode(error, 'ENOENT')
        ? localDamage(`A local file is missing (${messageOf(error)})`, error)
        : error;
    }
    return { id, cacheName: `${id}.log`, copies: [] };
  }
}

/**
 * A shard as it was restored: its logs, over a database of tables that have holes. It is never written: a write
 * would lead to a compaction, and one that meets a hole stops all later writes. It opens when it is first read.
 */
class Base implements Readable {
  /** Whether a read found damage, which may be in a cached file. */
  damaged = false;
  readonly #host: RemoteHost;
  readonly #db: Database;
  readonly #plan: BasePlan;
  /** Undefined until it is open. */
  #rows: LoggedRows | undefined;

  constructor(host: RemoteHost, dir: string, cut: Cut, budget: DatabaseBudget) {
    this.#host = host;
    this.#db = Database.unopened(dir);
    this.#plan = { loan: this.#db.lend(), cut, budget };
  }

  get indexBytes(): number {
    return this.#rows ? this.#db.property('estimate-table-readers-mem') : 0;
  }

  get loggedBytes(): number {
    return this.#rows?.index.bytes.length ?? 0;
  }

  get(key: Uint8Array): Buffer | undefined {
    return this.#read((rows) => rows.get(key));
  }

  query(bounds: Bounds, limit: number, values: boolean): Rows {
    return this.#read((rows) => rows.query(bounds, limit, values));
  }

  /** Blocks until it is open. */
  open(): void {
    this.#read(() => {});
  }

  /** A failure is left for the read that needs the base, which tries again. */
  openInBackground(): void {
    if (this.#rows) return;
    this.#host.client.call('open', this.#plan, false).then(
      (index) => this.#opened(index),
      () => {},
    );
  }

  /** Afterwards these reads meet no hole. */
  async load(reads: Reads): Promise<void> {
    const { client } = this.#host;
    this.#host.assertSound();
    try {
      if (!this.#rows) this.#opened(await client.holding(client.call('open', this.#plan, true)));
      await client.holding(client.call('load', this.#db.path, reads));
    } catch (error) {
      throw this.#failed(error);
    }
  }

  /** Like `load`, in one wait instead of one for each block. */
  loadBlocking(reads: Reads): void {
    this.#read(() => {}, reads);
  }

  async close(): Promise<void> {
    const { client } = this.#host;
    // This only fails once the fetch thread has let go of every base.
    await client.holding(client.call('release', this.#db.path)).catch(() => {});
    await this.#db.close();
    await removeFolder(this.#db.path);
  }

  #read<T>(read: (rows: LoggedRows) => T, loadFirst?: Reads): T {
    const host = this.#host;
    host.assertSound();
    let watch: HoleWatch | undefined;
    let blockedAt: number | undefined;
    try {
      if (!this.#rows || loadFirst) blockedAt = performance.now();
      if (!this.#rows) host.opening();
      const rows = this.#rows ?? this.#opened(host.client.block('open', this.#plan, true));
      if (loadFirst) host.client.block('load', this.#db.path, loadFirst);
      for (;;) {
        try {
          return read(rows);
        } catch (error) {
          const repair = (watch ??= new HoleWatch(this.#plan.cut, host.location)).repairFor(error);
          blockedAt ??= performance.now();
          host.client.block('fill', this.#db.path, repair);
        }
      }
    } catch (error) {
      throw this.#failed(error);
    } finally {
      if (blockedAt !== undefined) host.blocked(performance.now() - blockedAt);
    }
  }

  #opened(index: LogIndex): LoggedRows {
    return (this.#rows ??= new LoggedRows(index, this.#db));
  }

  #failed(error: unknown): unknown {
    this.damaged ||= hasCode(error, 'CORRUPT');
    return this.#host.failed(error);
  }
}
