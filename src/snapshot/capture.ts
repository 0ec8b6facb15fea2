import { statSync } from 'node:fs';
import { type StoredFile, type StoredShard, sumOfSizes } from '../checkpoint/handle.js';
import { nonce } from '../checkpoint/names.js';
import { hasCode, messageOf } from '../base/errors.js';
import { databaseFile, LiveFileTracker, type LiveFiles } from '../rocksdb/files.js';
import type { Shard } from '../buffer/keyspace.js';
import { cacheNameOf } from '../files/cache-plan.js';
import type { FileCache } from '../files/file-cache.js';
import { localDamage, type LocalFile, writesIn } from '../files/local-file.js';

/** A file as one cut sees it: a log grows, and a table can change level. */
type InCut<T extends StoredFile> = Omit<T, 'id' | 'parts'> & { readonly file: LocalFile };

/** A shard at a barrier. Its files are in the cache, and not all need be in the store. */
export interface Cut extends Omit<StoredShard, 'tables' | 'logs'> {
  readonly tables: readonly InCut<StoredShard['tables'][number]>[];
  readonly logs: readonly InCut<StoredShard['logs'][number]>[];
}

/** A compaction has to end between two system calls to cost an attempt. */
const ATTEMPTS = 100;
/** Limits on the restored logs that a cut carries on, since the next restore replays them again. */
const INHERITED_LOGS = 6;
const INHERITED_LOG_BYTES = 8 * 2 ** 20;

/** Makes the cuts of one open shard. */
export class ShardCapture {
  /** The latest cut, at first the restored one. A shard that has not changed needs no other. */
  last: Cut;
  readonly #shard: Shard;
  readonly #cache: FileCache;
  readonly #tracker: LiveFileTracker;
  /** Files that hold every write made before the log `logNumber`: the restored ones, or a cut's tables. */
  #base:
    | { readonly files: Pick<Cut, 'tableSequence' | 'tables' | 'logs'>; readonly logNumber: number }
    | undefined;

  /** Call before anything is written to the database, which was opened from the files of `restored`. */
  constructor(shard: Shard, cache: FileCache, restored: StoredShard) {
    const local = <T extends StoredFile>(stored: T): InCut<T> => {
      const { id, parts, ...rest } = stored;
      return { ...rest, file: { id, copies: [parts], cacheName: cacheNameOf(stored) } };
    };
    this.#shard = shard;
    this.#cache = cache;
    this.#tracker = new LiveFileTracker(shard.db.path);
    this.last = {
      ...restored,
      range: shard.range,
      tables: restored.tables.map(local),
      logs: restored.logs.map(local),
    };
    // The restore has proved that these logs lead from the tables to the last write.
    const replayed = { first: restored.tableSequence + 1, last: restored.sequence };
    for (const part of restored.logs.flatMap((log) => log.parts)) writesIn.set(part, [replayed]);
    const { logNumber } = this.#tracker.list();
    const small = restored.logs.length <= INHERITED_LOGS && sumOfSizes(restored.logs) <= INHERITED_LOG_BYTES;
    const { tableSequence, tables, logs } = this.last;
    if (small) this.#base = { files: { tableSequence, tables, logs }, logNumber };
  }

  /** Covers every write that was handed to RocksDB before this call, and none after it. */
  cut(): Cut {
    if (!this.#shard.changed) return this.last;
    this.last = this.#shard.db.gate.hold(() => {
      const files = new Map(
        [...this.last.tables, ...this.last.logs].map(({ number, file }) => [number, file]),
      );
      for (let attempt = 1; ; attempt++) {
        try {
          return this.#link(this.#tracker.list(), files);
        } catch (error) {
          if (!hasCode(error, 'ENOENT')) throw error;
          if (attempt === ATTEMPTS) throw localDamage(`A local file is missing (${messageOf(error)})`, error);
        }
      }
    });
    this.#shard.changed = false;
    return this.last;
  }

  /** `files` holds, by number, those that are in the cache already. */
  #link(live: LiveFiles, files: Map<number, LocalFile>): Cut {
    const { db, range } = this.#shard;
    const cached = (number: number, kind: 'sst' | 'log'): LocalFile => {
      if (!files.has(number)) {
        const id = nonce();
        this.#cache.link(databaseFile(db.path, number, kind), `${id}.${kind}`);
        files.set(number, { id, cacheName: `${id}.${kind}`, copies: [] });
      }
      return files.get(number)!;
    };
    // Each write reaches the system before it returns, so a log's length is its cut.
    const logs = live.logs
      .map((number) => {
        const file = cached(number, 'log');
        return { number, range, file, size: statSync(this.#cache.pathOf(file.cacheName)).size };
      })
      .filter((log) => log.size > 0);

    // Until the next flush, the files of the base and the logs since say the same as the live tables, and
    // are in the store. So what a compaction writes meanwhile, as one often does after a restore, can wait.
    let base = this.#base;
    if (!base || live.logNumber !== base.logNumber) {
      const tables = live.tables.map((table) => ({ ...table, file: cached(table.number, 'sst') }));
      base = { files: { tableSequence: live.tableSequence, tables, logs: [] }, logNumber: live.logNumber };
    }
    this.#base = base;
    return { range, sequence: db.sequence, ...base.files, logs: [...base.files.logs, ...logs] };
  }
}

/** By cache name, the size of each file that the cuts need. */
export function filesIn(cuts: readonly Cut[]): Map<string, number> {
  const files = cuts.flatMap((cut) => [...cut.tables, ...cut.logs]);
  return new Map(files.map(({ file, size }) => [file.cacheName, size]));
}
