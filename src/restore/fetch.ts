import { constants } from 'node:fs';
import { open, stat, truncate } from 'node:fs/promises';
import pLimit from 'p-limit';
import { contentOf, kindOf, storedBytesOf, type StoredFile, type StoredPart } from '../checkpoint/handle.js';
import { cacheNameOf, distinctFiles, planCache } from '../files/cache-plan.js';
import type { FileCache } from '../files/file-cache.js';
import { holdsPart } from '../files/read-local.js';
import type { ObjectStore } from '../store/object-store.js';
import type { TaskGroup } from '../base/task-group.js';
import { download } from '../files/download.js';
import type { Meter } from './meter.js';

/** With the small ones, as many as the pool has chunks. More would also lengthen each turn of the event loop. */
const CONCURRENT_LARGE_PARTS = 12;
/** Log parts and new tables are small and many, so their cost is round trips. */
const CONCURRENT_SMALL_PARTS = 20;
const SMALL_PART_BYTES = 3 * 2 ** 20;

/** Brings files into the local cache, and verifies every byte that it downloads or reuses. */
export class Fetch {
  readonly #store: ObjectStore;
  readonly #cache: FileCache;
  readonly #group: TaskGroup;
  readonly #meter: Meter;
  readonly #limits = { large: pLimit(CONCURRENT_LARGE_PARTS), small: pLimit(CONCURRENT_SMALL_PARTS) };
  readonly #files = new Map<string, Promise<void>>();
  #advance: (bytes: number) => void = () => {};

  constructor(store: ObjectStore, cache: FileCache, group: TaskGroup, meter: Meter) {
    this.#store = store;
    this.#cache = cache;
    this.#group = group;
    this.#meter = meter;
  }

  /** Empties the cache of everything else, and starts on these files in order. */
  async start(wanted: readonly StoredFile[], cleanStart: boolean): Promise<void> {
    const plan = planCache(this.#cache.names, wanted, cleanStart);
    await this.#cache.delete(plan.delete);
    const kept = new Set(plan.keep);
    const files = distinctFiles(wanted);
    this.#advance = this.#meter.progress('fetch', storedBytesOf(files));
    for (const file of files) {
      const fetch = (): Promise<void> => this.#meter.time('fetch', () => this.#file(file, kept.has(file)));
      this.#files.set(file.id, this.#group.run(fetch));
    }
  }

  /** Resolves when these files, which were among those wanted, are in the cache. */
  async arrived(files: readonly StoredFile[]): Promise<void> {
    await Promise.all(files.map((file) => this.#files.get(file.id)!));
  }

  async #file(file: StoredFile, cached: boolean): Promise<void> {
    const name = cacheNameOf(file);
    if (this.#cache.isWhole(name)) return this.#reused(storedBytesOf([file]));
    const path = this.#cache.add(name);
    let end = 0;
    const parts = file.parts.map((part) => {
      const start = end;
      end += contentOf(part).size;
      const limit = this.#limits[contentOf(part).size > SMALL_PART_BYTES ? 'large' : 'small'];
      return this.#group.run(() => limit(() => this.#part(part, path, start, cached)));
    });
    const failure = (await Promise.allSettled(parts)).find((result) => result.status === 'rejected');
    if (failure && !cached) await this.#cache.delete([name]);
    if (failure) throw failure.reason;
    if (kindOf(file) === 'log') return;
    // The checksums say nothing of bytes after the end, and RocksDB refuses a table that has any.
    if (cached && (await stat(path)).size > file.size) await truncate(path, file.size);
    this.#cache.markWhole(name);
  }

  async #part(part: StoredPart, path: string, start: number, cached: boolean): Promise<void> {
    const { signal } = this.#group;
    signal.throwIfAborted();
    if (cached && (await holdsPart(path, start, part, signal))) return this.#reused(part.size);
    // Nothing is truncated: the file's other parts may be there already, or on their way.
    const file = await open(path, constants.O_WRONLY | constants.O_CREAT);
    try {
      await download({
        store: this.#store,
        part,
        file,
        start,
        signal,
        onBytes: (bytes) => this.#downloaded(bytes),
      });
    } finally {
      await file.close();
    }
  }

  #downloaded(bytes: number): void {
    this.#meter.bytesDownloaded += bytes;
    this.#advance(bytes);
  }

  #reused(bytes: number): void {
    this.#meter.bytesReused += bytes;
    this.#advance(bytes);
  }
}
