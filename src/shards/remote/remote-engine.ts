import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, messageOf, typed } from '../../base/errors.js';
import { cutOf, localDamage, type Cut, type LocalFile } from '../../files/cut.js';
import { filesOf, type StoredShard, sumOfSizes } from '../../format/handle.js';
import type { KeyGroupRange } from '../../format/key-groups.js';
import { nonce } from '../../format/objects.js';
import type { Bounds, Engine, EngineStats, Reads, Remote, RowIterator, Rows } from '../engine.js';
import type { Site } from '../local-engine.js';
import { Base, type BaseHost } from './base.js';
import { OverlayLog } from './overlay-log.js';
import { Overlay } from './overlay.js';
import type { Scratch } from './scratch.js';

const MIN_LOG_LIMIT_BYTES = 256 * 1024;

/** What the remote engines of one restore share. */
export interface RemoteHost extends BaseHost {
  readonly site: Site;
  readonly scratch: Scratch;
  /** Each engine's share of its memtables. */
  readonly scratchBytesEach: number;
  /** Moves the engine's files to the front of the queue. */
  hurry(engine: RemoteEngine): void;
  /** Resolves once the engine has been replaced. */
  arrived(engine: RemoteEngine): Promise<void>;
  closed(engine: RemoteEngine): Promise<void>;
}

/**
 * Serves a shard whose files are still in the store. Reads go to the overlay, then to the base. Writes go to
 * the overlay, and to a log that lets a cut list the restored files as they are, which also keeps them live.
 */
export class RemoteEngine implements Engine, Remote {
  readonly stored: StoredShard;
  readonly base: Base;
  lastCut: Cut;
  /** Cleared when it has been replaced. Iterators may still use it. */
  remote: Remote | undefined = this;
  readonly #host: RemoteHost;
  readonly #restored: Cut;
  readonly #overlay: Overlay;
  readonly #log: OverlayLog;
  /** As much as a local shard keeps in its logs, since the next restore has to replay it all. */
  readonly #logLimit: number;
  readonly #iterators = new Set<RowIterator>();
  #logFile: LocalFile | undefined;
  #closed: Promise<void> | undefined;

  constructor(host: RemoteHost, stored: StoredShard, range: KeyGroupRange) {
    const { site } = host;
    const budget = site.budgetOf(range);
    const dir = join(site.work, `remote-${range.start}`);
    this.#host = host;
    this.stored = stored;
    this.base = new Base(host, dir, stored, budget);
    this.#overlay = new Overlay(() => host.scratch.db, this.base);
    this.#log = new OverlayLog(`${dir}-writes`, stored.sequence);
    this.#logLimit = Math.max(MIN_LOG_LIMIT_BYTES, budget.memtableBytes);
    this.lastCut = this.#restored = cutOf(stored, range);
    for (const { file } of [...this.lastCut.tables, ...this.lastCut.logs])
      file.arrived = () => this.arrived();
  }

  get damaged(): boolean {
    return this.base.damaged;
  }

  get needsDrain(): boolean {
    return this.#log.size > this.#logLimit;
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

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#overlay.add(key, value);
    this.#log.add(key, value);
  }

  write(): void {
    this.#writeLog();
    this.#overlay.write();
  }

  deleteRange(bounds: Bounds): void {
    if (Buffer.compare(bounds.gte, bounds.lt) >= 0) return; // RocksDB would refuse to replay it.
    this.#log.deleteRange(bounds);
    this.#writeLog();
    this.#overlay.deleteRange(bounds);
  }

  cut(): Cut {
    this.#host.assertSound(); // A checkpoint that lists a damaged file would push out ones that restore.
    const { size, sequence } = this.#log;
    if (sequence === this.lastCut.sequence) return this.lastCut;
    const { range, logs } = this.#restored;
    const number = filesOf([this.stored]).reduce((highest, file) => Math.max(highest, file.number), 0) + 1;
    const file = (this.#logFile ??= this.#linkLog());
    return (this.lastCut = { ...this.#restored, sequence, logs: [...logs, { number, range, size, file }] });
  }

  stats(): EngineStats {
    return {
      tableBytes: sumOfSizes(this.stored.tables),
      memtableBytes: this.#host.scratchBytesEach + this.base.loggedBytes,
      indexBytes: this.base.indexBytes,
      openIterators: this.#iterators.size,
    };
  }

  async load(reads: Reads): Promise<void> {
    await this.base.load(this.#belowOverlay(reads)).catch((error: unknown) => {
      if (this.remote) throw error; // Otherwise it was cut short because all the files are here.
    });
  }

  loadBlocking(reads: Reads): void {
    this.base.loadBlocking(this.#belowOverlay(reads));
  }

  arrived(): Promise<void> {
    return this.#host.arrived(this);
  }

  assertDraining(since: number): void {
    this.#host.assertSound(since);
  }

  /** Call when its successor has taken over. */
  replaced(): void {
    this.remote = undefined;
    for (const { file } of [...this.#restored.tables, ...this.#restored.logs]) file.arrived = undefined;
  }

  close(): Promise<void> {
    return (this.#closed ??= this.#close());
  }

  async #close(): Promise<void> {
    for (const iterator of this.#iterators) iterator.close();
    this.#log.close();
    await Promise.all([this.base.close(), rm(this.#log.path, { force: true }).catch(() => {})]);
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
    if (this.needsDrain && !wasFull) this.#host.hurry(this);
  }

  #linkLog(): LocalFile {
    const id = nonce();
    try {
      this.#host.site.cache.link(this.#log.path, `${id}.log`);
    } catch (error) {
      throw hasCode(error, 'ENOENT')
        ? localDamage(`A local file is missing (${messageOf(error)})`, error)
        : error;
    }
    return { id, cacheName: `${id}.log`, copies: [] };
  }
}
