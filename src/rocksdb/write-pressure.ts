// Keeps a database's memtables within their budget, and sees a write stall coming. A stall would block
// the event loop.
import { KeyGroupsError } from '../base/errors.js';
import type { Database } from './database.js';

/** RocksDB slows writes at 5 unflushed memtables, and at 20 sorted runs. Up to 6 runs are below level 0. */
const CROWDED_MEMTABLES = 4;
const CROWDED_LEVEL_0 = 11;
/** Ordinary batches are smaller than this, whatever the budget. */
const MIN_LARGE_BATCH_BYTES = 384 * 1024;

export class WritePressure {
  /** Keys and values written since the database was opened. */
  bytesWritten = 0;
  readonly #db: Database;
  readonly #bufferBytes: number;
  /** No state's key starts with a zero after the key group. */
  readonly #fillerKey: Uint8Array;
  #checkedAt = -Infinity;
  #crowded = false;

  constructor(db: Database, bufferBytes: number, ownedPrefix: Uint8Array) {
    this.#db = db;
    this.#bufferBytes = bufferBytes;
    this.#fillerKey = Buffer.concat([ownedPrefix, Buffer.of(0)]);
  }

  /** Whether flushes or compactions are so far behind that RocksDB will soon hold writes up. */
  get isCrowded(): boolean {
    if (!this.#crowded && this.bytesWritten - this.#checkedAt < this.#bufferBytes / 4) return false;
    const db = this.#db;
    this.#checkedAt = this.bytesWritten;
    this.#crowded =
      db.property('num-immutable-mem-table') >= CROWDED_MEMTABLES ||
      db.property('num-files-at-level0') >= CROWDED_LEVEL_0;
    return this.#crowded;
  }

  /** Like `isCrowded`, but throws if waiting cannot help. */
  get needsDrain(): boolean {
    // What a restore left to compact is no reason to wait, until writes are about to add to it.
    if (this.bytesWritten < this.#bufferBytes / 2) return false;
    const db = this.#db;
    if (!this.isCrowded || db.property('background-errors') === 0) return this.#crowded;
    if (db.property('num-running-flushes') + db.property('num-running-compactions') > 0) return true;
    const remedy = 'check the local disk, then reopen the backend from its last checkpoint';
    throw new KeyGroupsError('UNAVAILABLE', `RocksDB cannot flush or compact in ${db.path}; ${remedy}`);
  }

  /** Call after each batch. */
  wrote(bytes: number): void {
    this.bytesWritten += bytes;
    if (bytes > Math.max(MIN_LARGE_BATCH_BYTES, 2 * this.#bufferBytes)) this.#flush();
  }

  /**
   * A memtable takes a batch of any size, and is flushed only once a second one is full and written to. On a
   * quiet shard a huge value would stay in memory for ever. The binding cannot flush, so fill that second one.
   */
  #flush(): void {
    this.#db.add(this.#fillerKey, Buffer.alloc(Math.ceil(1.25 * this.#bufferBytes)));
    this.#db.add(this.#fillerKey, undefined);
    this.#db.write();
    this.#db.add(this.#fillerKey, undefined);
    this.#db.write();
    this.#db.releaseBatch();
  }
}
