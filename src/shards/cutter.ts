import { statSync } from 'node:fs';
import { hasCode, messageOf } from '../base/errors.js';
import type { FileCache } from '../files/cache.js';
import { localDamage, type Cut, type LocalFile } from '../files/cut.js';
import { sumOfSizes } from '../format/handle.js';
import { nonce } from '../format/objects.js';
import type { Database } from '../rocksdb/database.js';
import { databaseFile, LiveFileTracker, type LiveFiles } from '../rocksdb/manifest.js';

/** An attempt fails only if a compaction deletes a file between our listing it and our linking it. */
const ATTEMPTS = 100;
/** Limits on the restored logs that a cut carries on, since the next restore replays them again. */
const INHERITED_LOGS = 6;
const INHERITED_LOG_BYTES = 8 * 2 ** 20;

/** Files that hold every write made before the log `logNumber`. */
interface Base {
  readonly files: Pick<Cut, 'tableSequence' | 'tables' | 'logs'>;
  readonly logNumber: number;
  /** Of the rows in those files, before compression. */
  readonly rowBytes: number;
}

/** Makes cuts of an open database from outside it, since the binding cannot checkpoint one. */
export class Cutter {
  /** The latest cut, at first the one that the database was opened from. */
  last: Cut;
  readonly #db: Database;
  readonly #cache: FileCache;
  readonly #tracker: LiveFileTracker;
  #base: Base | undefined;
  #lastRowBytes: number;

  /** Call before anything is written to the database. */
  constructor(db: Database, cache: FileCache, openedFrom: Cut) {
    this.#db = db;
    this.#cache = cache;
    this.#tracker = new LiveFileTracker(db.path);
    this.last = openedFrom;
    const { tableSequence, tables, logs } = openedFrom;
    const { logNumber } = this.#tracker.list();
    // Opening has turned the logs into a table, without the rows that they overwrite or delete.
    const rowBytes = (this.#lastRowBytes = Math.max(db.tableRowBytes(), sumOfSizes(logs)));
    if (logs.length <= INHERITED_LOGS && sumOfSizes(logs) <= INHERITED_LOG_BYTES)
      this.#base = { files: { tableSequence, tables, logs }, logNumber, rowBytes };
  }

  /** Covers every write that was handed to RocksDB before this call, and none after it. */
  cut(): Cut {
    const cached = new Map(
      [...this.last.tables, ...this.last.logs].map(({ number, file }) => [number, file]),
    );
    return (this.last = this.#db.holdingWrites(() => {
      for (let attempt = 1; ; attempt++) {
        try {
          return this.#link(this.#tracker.list(), cached);
        } catch (error) {
          if (!hasCode(error, 'ENOENT')) throw error;
          if (attempt === ATTEMPTS) throw localDamage(`A local file is missing (${messageOf(error)})`, error);
        }
      }
    }));
  }

  /** Makes the next cut name the live tables, even if nothing was flushed. */
  forgetBase(): void {
    this.#base = undefined;
  }

  /** A cut can name files that a compaction has replaced, and then holds more than the database does. */
  storedBytes(): number {
    const logBytes = this.#tracker
      .list()
      .logs.map((number) => statSync(databaseFile(this.#db.path, number, 'log'), { throwIfNoEntry: false }))
      .reduce((sum, log) => sum + (log?.size ?? 0), 0);
    return Math.max(this.#lastRowBytes, this.#db.tableRowBytes() + logBytes);
  }

  /** `cached` holds, by number, the files that are in the cache already. */
  #link(live: LiveFiles, cached: Map<number, LocalFile>): Cut {
    const { range } = this.last;
    const linked = (number: number, kind: 'sst' | 'log'): LocalFile => {
      if (!cached.has(number)) {
        const id = nonce();
        this.#cache.link(databaseFile(this.#db.path, number, kind), `${id}.${kind}`);
        cached.set(number, { id, cacheName: `${id}.${kind}`, copies: [] });
      }
      return cached.get(number)!;
    };
    // Each write reaches the system before it returns, so a log's length is its cut.
    const logs = live.logs
      .map((number) => {
        const file = linked(number, 'log');
        return { number, range, file, size: statSync(this.#cache.pathOf(file.cacheName)).size };
      })
      .filter((log) => log.size > 0);

    // Until the next flush, the files of the base and the logs since say the same as the live tables, and
    // are in the store. So what a compaction writes meanwhile, as one often does after a restore, can wait.
    if (this.#base?.logNumber !== live.logNumber) {
      const tables = live.tables.map((table) => ({ ...table, file: linked(table.number, 'sst') }));
      this.#base = {
        files: { tableSequence: live.tableSequence, tables, logs: [] },
        logNumber: live.logNumber,
        rowBytes: this.#db.tableRowBytes(),
      };
    }
    const { files, rowBytes } = this.#base;
    this.#lastRowBytes = rowBytes + sumOfSizes(logs);
    return { range, sequence: this.#db.sequence, ...files, logs: [...files.logs, ...logs] };
  }
}
