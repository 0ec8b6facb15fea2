import { rm } from 'node:fs/promises';
import { Database } from '../../rocksdb/database.js';
import type { DatabaseBudget } from '../../rocksdb/tuning.js';
import type { FetchClient } from './fetch-client.js';

/**
 * The database that holds the overlays of all a backend's remote shards. The fetch thread opens it, so that the
 * first read does not wait for its syncs, and an early write still can.
 */
export class Scratch {
  readonly #client: FetchClient;
  readonly #db: Database;
  readonly #budget: DatabaseBudget;
  #isOpen = false;

  constructor(client: FetchClient, dir: string, budget: DatabaseBudget) {
    this.#client = client;
    this.#db = Database.unopened(dir);
    this.#budget = budget;
    client.call('openScratch', this.#db.lend(), budget, false).then(
      () => (this.#isOpen = true),
      () => {}, // The first write hears of it.
    );
  }

  get db(): Database {
    if (!this.#isOpen) this.#client.block('openScratch', this.#db.lend(), this.#budget, true);
    this.#isOpen = true;
    return this.#db;
  }

  get memtableBytes(): number {
    return this.#isOpen ? this.#db.property('size-all-mem-tables') : 0;
  }

  /** Call once the client is closed. */
  async close(): Promise<void> {
    await this.#db.close();
    await rm(this.#db.path, { recursive: true, force: true }).catch(() => {});
  }
}
