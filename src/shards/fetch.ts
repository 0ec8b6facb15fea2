// The fetch step of a move: which files the cache lacks, a pin on them all, and how far their download has come.
import { cacheNameOf, distinctFiles, type FileCache } from '../files/cache.js';
import { BYTES, Downloader, type DownloadList, type WantedFile } from '../files/download.js';
import { kindOf, storedBytesOf, type StoredFile } from '../format/handle.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Meter } from './report.js';

/** A `Downloader`, on this thread or another. */
export interface Downloads {
  download(fileIds: readonly string[]): Promise<void>;
  close(): Promise<void>;
}

export class Fetch<D extends Downloads = Downloads> {
  readonly downloads: D;
  /** What all the files take in the store. */
  readonly bytesTotal: number;
  readonly #cache: FileCache;
  readonly #files: ReadonlyMap<string, StoredFile>;
  readonly #bytes = new Float64Array(new SharedArrayBuffer(8 * Object.keys(BYTES).length));
  readonly #advance: (bytes: number) => void;
  readonly #unpin: () => void;
  #bytesReported = 0;

  private constructor(
    cache: FileCache,
    wanted: readonly StoredFile[],
    meter: Meter,
    unpin: () => void,
    connect: (list: DownloadList) => D,
  ) {
    const files = wanted.map((file): WantedFile => {
      const name = cacheNameOf(file);
      const local = cache.isWhole(name) ? 'whole' : cache.has(name) ? 'unchecked' : 'missing';
      this.#bytes[local === 'whole' ? BYTES.reused : BYTES.remaining]! += storedBytesOf([file]);
      return { file, path: cache.add(name), local };
    });
    this.bytesTotal = storedBytesOf(wanted);
    this.#cache = cache;
    this.#files = new Map(wanted.map((file) => [file.id, file]));
    this.#advance = meter.progress('fetch', this.bytesTotal);
    this.#unpin = unpin;
    this.downloads = connect({ files, bytes: this.#bytes });
    meter.include(this);
  }

  /** Pins the files, and rids the cache of all that is not pinned. Nothing is downloaded before `arrived` asks. */
  static async begin<D extends Downloads>(
    cache: FileCache,
    files: readonly StoredFile[],
    meter: Meter,
    connect: (list: DownloadList) => D,
  ): Promise<Fetch<D>> {
    const wanted = distinctFiles(files);
    const unpin = cache.pin(() => wanted.map(cacheNameOf));
    await cache.prune(); // It also outwaits the deletion of a file that is about to be written again.
    return new Fetch(cache, wanted, meter, unpin, connect);
  }

  /** It reports its own progress. */
  static async onThisThread(
    cache: FileCache,
    files: readonly StoredFile[],
    meter: Meter,
    store: ObjectStore,
  ): Promise<Fetch> {
    const fetch: Fetch = await Fetch.begin(
      cache,
      files,
      meter,
      (list) => new Downloader(store, list, () => fetch.report()),
    );
    return fetch;
  }

  get bytesDownloaded(): number {
    return this.#bytes[BYTES.downloaded]!;
  }

  get bytesReused(): number {
    return this.#bytes[BYTES.reused]!;
  }

  get bytesRemaining(): number {
    return this.#bytes[BYTES.remaining]!;
  }

  /** Resolves when these files are in the cache, verified. After a failure it can be called again. */
  async arrived(fileIds: readonly string[]): Promise<void> {
    await this.downloads.download(fileIds);
    const tables = fileIds.map((id) => this.#files.get(id)!).filter((file) => kindOf(file) === 'sst');
    for (const name of tables.map(cacheNameOf)) if (!this.#cache.isWhole(name)) this.#cache.markWhole(name);
  }

  /** Tells `onProgress` of what has arrived since the last call, and returns whether anything has. */
  report(): boolean {
    const advanced = this.bytesTotal - this.bytesRemaining - this.#bytesReported;
    if (advanced <= 0) return false; // A retry starts a part again.
    this.#bytesReported += advanced;
    this.#advance(advanced);
    return true;
  }

  /** Ends the downloads, and gives up the pin. */
  async close(): Promise<void> {
    await this.downloads.close();
    this.#unpin();
  }
}
