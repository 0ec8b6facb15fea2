import { cacheNameOf, distinctFiles, planCache } from '../../files/cache-plan.js';
import type { FileCache } from '../../files/cache.js';
import { kindOf, type StoredFile, storedBytesOf } from '../../format/handle.js';
import type { StoreRecipe } from '../../store/object-store.js';
import { FetchClient } from './fetch-client.js';
import { TALLY, type WantedFile } from './protocol.js';

export interface RemoteFilesRequest {
  readonly recipe: StoreRecipe;
  readonly cache: FileCache;
  readonly wanted: readonly StoredFile[];
  readonly cleanStart: boolean;
  readonly patienceMs: number;
}

/** The files of a lazy restore, which the fetch thread brings into the cache. */
export class RemoteFiles {
  readonly client: FetchClient;
  /** What they all take in the store. */
  readonly bytes: number;
  readonly #cache: FileCache;
  readonly #tally = new Float64Array(new SharedArrayBuffer(8 * Object.keys(TALLY).length));

  private constructor({ recipe, cache, wanted, patienceMs }: RemoteFilesRequest) {
    const present = new Set(cache.names);
    const files = distinctFiles(wanted).map((file): WantedFile => {
      const name = cacheNameOf(file);
      const local = cache.isWhole(name) ? 'whole' : present.has(name) ? 'unchecked' : 'missing';
      this.#tally[local === 'whole' ? TALLY.reused : TALLY.remote]! += storedBytesOf([file]);
      return { file, path: cache.add(name), local };
    });
    this.bytes = this.bytesReused + this.bytesRemote;
    this.#cache = cache;
    this.client = new FetchClient({ recipe, files, patienceMs, tally: this.#tally });
  }

  /** Empties the cache of everything else. Nothing is fetched yet. */
  static async open(request: RemoteFilesRequest): Promise<RemoteFiles> {
    const { cache, wanted, cleanStart } = request;
    await cache.delete(planCache(cache.names, wanted, cleanStart).delete);
    return new RemoteFiles(request);
  }

  /** Whole files and single blocks together. */
  get bytesDownloaded(): number {
    return this.#tally[TALLY.downloaded]! + this.#tally[TALLY.blocks]!;
  }

  get bytesReused(): number {
    return this.#tally[TALLY.reused]!;
  }

  get bytesRemote(): number {
    return this.#tally[TALLY.remote]!;
  }

  /** Resolves when these files are in the cache, verified. They queue behind those that were asked for earlier. */
  async fetch(files: readonly StoredFile[]): Promise<void> {
    await this.client.call('download', idsOf(files));
    for (const name of files.filter((file) => kindOf(file) === 'sst').map(cacheNameOf)) {
      if (!this.#cache.isWhole(name)) this.#cache.markWhole(name);
    }
  }

  hurry(files: readonly StoredFile[]): void {
    this.client.call('hurry', idsOf(files)).catch(() => {}); // Whoever fetches them hears of the failure.
  }
}

function idsOf(files: readonly StoredFile[]): string[] {
  return files.map(({ id }) => id);
}
