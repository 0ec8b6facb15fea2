// The engine of a shard whose files are still in the store.
import { hasSubscribers } from 'node:diagnostics_channel';
import { join } from 'node:path';
import { publish } from '../../base/diagnostics.js';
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
import { removeFolder } from '../local-engine.js';
import { LoggedRows, type LogIndex, Overlay } from './layers.js';
import type { LazyRestore } from './lazy-restore.js';
import { type BasePlan, holeWatch } from './sparse-shard.js';

const MIN_LOG_LIMIT_BYTES = 256 * 1024;

/**
 * Reads go to the overlay, then to the base. Writes go to the overlay, and to a log that goes on where the restored
 * ones end. The restored files and that log are an ordinary shard, so a cut lists them, which also keeps them live.
 *
 * The base is the shard as it was restored: its logs, over a database of tables that have holes. It opens when it is
 * first read. It is never written: that would lead to a compaction, and one that meets a hole stops all later writes.
 */
export class RemoteEngine implements Engine {
  readonly isLocal = false;
  readonly budget: DatabaseBudget;
  readonly restored: Cut;
  lastCut: Cut;
  damaged = false;
  readonly #restore: LazyRestore;
  readonly #tables: Database;
  readonly #plan: BasePlan;
  readonly #overlay: Overlay;
  readonly #log: LogFile;
  readonly #iterators = new Set<RowIterator>();
  /** Undefined until it is open. */
  #base: LoggedRows | undefined;
  /** The share of the last load's reads that needed the store. */
  #missRate = 1;
  #logFile: LocalFile | undefined;
  #closed: Promise<void> | undefined;

  constructor(restore: LazyRestore, restored: Cut) {
    const dir = join(restore.layout.local.work, `remote-${nonce()}`);
    this.#restore = restore;
    this.budget = restore.layout.budgetOf(restored.range);
    this.lastCut = this.restored = restored;
    this.#tables = Database.unopened(dir);
    this.#plan = { loan: this.#tables.lend(), cut: structuredClone(restored), budget: this.budget };
    this.#overlay = new Overlay(() => restore.scratch(), {
      get: (key) => this.#readBase((base) => base.get(key)),
      query: (bounds, limit, values) => this.#readBase((base) => base.query(bounds, limit, values)),
    });
    this.#log = new LogFile(`${dir}-writes`, restored.sequence);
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
    this.#readBase(() => {}); // Once this engine is replaced, the cache may let go of the files that opening needs.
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
    this.#restore.assertSound(); // A checkpoint that lists a damaged file could never be restored.
    const { size, sequence } = this.#log;
    if (sequence === this.lastCut.sequence) return this.lastCut;
    const { range, tables, logs } = this.restored;
    const number = [...tables, ...logs].reduce((highest, file) => Math.max(highest, file.number), 0) + 1;
    const file = (this.#logFile ??= this.#linkLog());
    return (this.lastCut = { ...this.restored, sequence, logs: [...logs, { number, range, size, file }] });
  }

  /** A failure is left for the read that needs the base, which tries again. */
  openInBackground(): void {
    if (this.#base) return;
    this.#restore.client.call('open', this.#plan, false).then(
      (index) => this.#opened(index),
      () => {},
    );
  }

  async load(reads: Reads): Promise<void> {
    const { client } = this.#restore;
    const readsOfBase = this.#belowOverlay(reads);
    const count = Math.max(1, reads.keys.length + reads.runs.length);
    try {
      this.#restore.assertSound();
      await this.#restore.giveWay(this, count * this.#missRate);
      if (!this.#restore.isInUse(this)) return this.#restore.layout.assertOpen();
      if (!this.#base) this.#opened(await client.holding(client.call('open', this.#plan, true)));
      const misses = await client.holding(client.call('load', this.#tables.path, readsOfBase));
      this.#missRate = Math.min(1, misses / count);
    } catch (cause) {
      const error = this.#failed(cause);
      if (this.#restore.isInUse(this)) throw error; // Otherwise it was cut short because all the files are here.
      this.#restore.layout.assertOpen();
    }
  }

  loadBlocking(reads: Reads): void {
    this.#readBase(() => {}, this.#belowOverlay(reads));
  }

  arrived(): Promise<void> {
    return this.#restore.replaced(this);
  }

  assertDraining(since: number): void {
    this.#restore.assertSound(since);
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
    const { memtableBytes, bytesRemote } = this.#restore.shareOfEach();
    return {
      tableBytes: sumOfSizes(this.restored.tables),
      memtableBytes: memtableBytes + (this.#base?.index.bytes.length ?? 0),
      indexBytes: this.#base ? this.#tables.property('estimate-table-readers-mem') : 0,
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
    const { client } = this.#restore;
    // This only fails once the fetch thread has let go of every base.
    await client.holding(client.call('release', this.#tables.path)).catch(() => {});
    await this.#tables.close();
    await Promise.all([removeFolder(this.#tables.path), removeFolder(this.#log.path)]);
    await this.#restore.closed(this);
  }

  /** Blocks to open the base, and to fill each hole that the read meets. */
  #readBase<T>(read: (base: LoggedRows) => T, loadFirst?: Reads): T {
    const restore = this.#restore;
    restore.assertSound();
    let repairFor: ReturnType<typeof holeWatch> | undefined;
    let blockedAt: number | undefined;
    try {
      if (!this.#base || loadFirst) blockedAt = performance.now();
      if (!this.#base) restore.opening();
      const base = this.#base ?? this.#opened(restore.client.block('open', this.#plan, true));
      if (loadFirst) restore.client.block('load', this.#tables.path, loadFirst);
      for (;;) {
        try {
          return read(base);
        } catch (error) {
          const repair = (repairFor ??= holeWatch(this.#plan.cut, restore.location))(error);
          blockedAt ??= performance.now();
          restore.client.block('fill', this.#tables.path, repair);
        }
      }
    } catch (error) {
      throw this.#failed(error);
    } finally {
      if (blockedAt !== undefined) this.#blocked(performance.now() - blockedAt);
    }
  }

  #opened(index: LogIndex): LoggedRows {
    return (this.#base ??= new LoggedRows(index, this.#tables));
  }

  /** Returns the error to throw. */
  #failed(error: unknown): unknown {
    this.damaged ||= hasCode(error, 'CORRUPT');
    return this.#restore.readFailed(error);
  }

  /** Subscribers may use the backend, so they must not run in the middle of a read. */
  #blocked(durationMs: number): void {
    const { blocked, dir } = this.#restore.layout;
    blocked.blockingReads++;
    blocked.blockingReadMs += durationMs;
    if (hasSubscribers('keygroups:blocking-read'))
      queueMicrotask(() => publish('keygroups:blocking-read', { dir, durationMs }));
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
    if (this.needsDrain && !wasFull) this.#restore.hurry(fileIdsOf(this.restored));
  }

  #linkLog(): LocalFile {
    const id = nonce();
    try {
      this.#restore.layout.local.cache.link(this.#log.path, `${id}.log`);
    } catch (error) {
      throw hasCode(error, 'ENOENT')
        ? localDamage(`A local file is missing (${messageOf(error)})`, error)
        : error;
    }
    return { id, cacheName: `${id}.log`, copies: [] };
  }
}
