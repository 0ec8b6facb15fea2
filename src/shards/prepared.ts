// What `prepare` leaves for a rescale: files in the cache, and engines that are open on them. Opening an engine replays
// its logs, which would be most of a moving key's wait. A prepared one only has to take the writes made since.
import { setImmediate } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import type { FileCache } from '../files/cache.js';
import { type Cut, fileIdsOf } from '../files/cut.js';
import { fillFromLocal } from '../files/local-files.js';
import { readRecords } from '../rocksdb/record-log.js';
import { gapIn, writesOf } from '../rocksdb/write-log.js';
import type { Fetch } from './fetch.js';
import { applyRecord, SLICE_BYTES } from './journal.js';
import type { LocalEngine } from './local-engine.js';

/** RocksDB replays more than this sooner, and off the event loop. */
const MAX_CATCH_UP_BYTES = 4 * 2 ** 20;

export class Prepared {
  /** Each with the cut whose rows it holds. */
  readonly engines = new Map<LocalEngine, Cut>();
  readonly #cache: FileCache;
  readonly #fetch: Fetch;

  constructor(cache: FileCache, fetch: Fetch) {
    this.#cache = cache;
    this.#fetch = fetch;
  }

  /** Hands over an engine that holds the cut's rows, if it has one on an earlier part of the same files. */
  async take(cut: Cut, signal: AbortSignal): Promise<LocalEngine | undefined> {
    const found = [...this.engines].find(([, held]) => leadsTo(held, cut));
    const records = found && (await this.#recordsBetween(found[1], cut));
    if (!records) return undefined;
    const [engine] = found;
    this.engines.delete(engine);
    try {
      let bytes = 0;
      for (const record of records) {
        applyRecord(record, engine, cut.range);
        if ((bytes += record.length) < SLICE_BYTES) continue;
        await setImmediate(undefined, { signal });
        bytes = 0;
      }
      return engine;
    } catch (error) {
      await engine.close();
      throw error;
    }
  }

  async close(): Promise<void> {
    await Promise.all(Array.from(this.engines.keys(), (engine) => engine.close()));
    await this.#fetch.close();
  }

  /** Undefined if they are too many, or if any is missing. Opening the cut anew then says what is wrong. */
  async #recordsBetween(held: Cut, cut: Cut): Promise<Buffer[] | undefined> {
    const records: Buffer[] = [];
    let total = 0;
    for (const [at, { file, size }] of cut.logs.entries()) {
      const start = held.logs[at]?.size ?? 0;
      if ((total += size - start) > MAX_CATCH_UP_BYTES) return undefined;
      const bytes = Buffer.allocUnsafe(size - start);
      if (!(await fillFromLocal(this.#cache.pathOf(file.cacheName), start, bytes))) return undefined;
      for (const record of readRecords(bytes, start).records) records.push(record);
    }
    const gap = gapIn({ tableSequence: held.sequence, sequence: cut.sequence }, records.flatMap(writesOf));
    return gap ? undefined : records;
  }
}

/** Whether `later` is `earlier` with more bytes at the end of its logs. So it is until the shard next flushes. */
function leadsTo(earlier: Cut, later: Cut): boolean {
  const logs = later.logs.slice(0, earlier.logs.length);
  return (
    isDeepStrictEqual([earlier.range, fileIdsOf(earlier)], [later.range, fileIdsOf({ ...later, logs })]) &&
    earlier.logs.every(({ size }, at) =>
      at < logs.length - 1 ? size === logs[at]!.size : size <= logs[at]!.size,
    )
  );
}
