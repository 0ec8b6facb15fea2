import pLimit from 'p-limit';
import type { TaskGroup } from '../base/task-group.js';
import { cacheNameOf, distinctFiles, planCache } from '../files/cache-plan.js';
import type { FileCache } from '../files/cache.js';
import { fetchFile, laneOf, LANES } from '../files/fetch-file.js';
import { kindOf, storedBytesOf, type StoredFile } from '../format/handle.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Meter } from './report.js';

/** Brings files into the local cache, and verifies every byte that it downloads or reuses. */
export class Fetch {
  readonly #bytes = { bytesDownloaded: 0, bytesReused: 0 };
  readonly #store: ObjectStore;
  readonly #cache: FileCache;
  readonly #group: TaskGroup;
  readonly #meter: Meter;
  readonly #limits = { large: pLimit(LANES.large), small: pLimit(LANES.small) };
  readonly #files = new Map<string, Promise<void>>();
  #advance: (bytes: number) => void = () => {};

  constructor(store: ObjectStore, cache: FileCache, group: TaskGroup, meter: Meter) {
    this.#store = store;
    this.#cache = cache;
    this.#group = group;
    this.#meter = meter;
    meter.include(this.#bytes);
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
    await fetchFile({
      store: this.#store,
      file,
      path: this.#cache.add(name),
      cached,
      signal: this.#group.signal,
      inTurn: (part, work) => this.#group.run(() => this.#limits[laneOf(part)](work)),
      onDownloaded: (bytes) => this.#downloaded(bytes),
      onReused: (bytes) => this.#reused(bytes),
    }).catch(async (error: unknown) => {
      if (!cached) await this.#cache.delete([name]);
      throw error;
    });
    if (kindOf(file) === 'sst') this.#cache.markWhole(name);
  }

  #downloaded(bytes: number): void {
    this.#bytes.bytesDownloaded += bytes;
    this.#advance(bytes);
  }

  #reused(bytes: number): void {
    this.#bytes.bytesReused += bytes;
    this.#advance(bytes);
  }
}
