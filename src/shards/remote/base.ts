import { rm } from 'node:fs/promises';
import { hasCode } from '../../base/errors.js';
import type { StoredShard } from '../../format/handle.js';
import { Database } from '../../rocksdb/database.js';
import type { DatabaseBudget } from '../../rocksdb/tuning.js';
import type { Bounds, Reads, Rows } from '../engine.js';
import type { FetchClient } from './fetch-client.js';
import { HoleWatch } from './hole-watch.js';
import { LoggedRows, type LogIndex } from './logged-rows.js';
import type { Underlay } from './overlay.js';
import type { BasePlan } from './protocol.js';

/** What the bases of one restore share. */
export interface BaseHost {
  readonly client: FetchClient;
  /** Of the store. */
  readonly location: string;
  /** Throws if the restore has failed for good, or if a download has failed since that time. */
  assertSound(since?: number): void;
  /** A read failed. Returns the error to throw. */
  failed(error: unknown): unknown;
  /** A caller waits for a base to open. */
  opening(): void;
  /** A read held the event loop for this long. */
  blocked(durationMs: number): void;
}

/**
 * A shard as it was restored: its logs, over a database of tables that have holes. It is never written: a write
 * would lead to a compaction, and one that meets a hole stops all later writes. It opens when it is first read.
 */
export class Base implements Underlay {
  /** Whether a read found damage, which may be in a cached file. */
  damaged = false;
  readonly #host: BaseHost;
  readonly #db: Database;
  readonly #plan: BasePlan;
  /** Undefined until it is open. */
  #rows: LoggedRows | undefined;

  constructor(host: BaseHost, dir: string, shard: StoredShard, budget: DatabaseBudget) {
    this.#host = host;
    this.#db = Database.unopened(dir);
    this.#plan = { loan: this.#db.lend(), shard, budget };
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
    await rm(this.#db.path, { recursive: true, force: true }).catch(() => {});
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
          const hole = (watch ??= new HoleWatch(this.#plan.shard, host.location)).holeBehind(error);
          blockedAt ??= performance.now();
          host.client.block('fill', this.#db.path, hole);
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
