import type { LimitFunction } from 'p-limit';
import { untilAborted } from '../../../base/abort.js';
import type { InFlight } from '../../../base/task-group.js';
import { fetchFile, laneOf } from '../../../files/fetch-file.js';
import type { StoredFile, StoredPart } from '../../../format/handle.js';
import { tailSizeOf } from '../../../rocksdb/manifest.js';
import type { ObjectStore } from '../../../store/object-store.js';
import { TALLY, type WantedFile } from '../protocol.js';
import { wayClear } from './right-of-way.js';

/** `hurried` is for shards that a caller waits for, and `opening` for what a base cannot open without. */
type FastLane = 'hurried' | 'opening';

export interface Downloader {
  readonly store: Required<Omit<ObjectStore, 'children'>>;
  readonly lanes: Record<'large' | 'small' | FastLane, LimitFunction>;
  /** Downloads in progress. */
  readonly running: InFlight;
  readonly tally: Float64Array;
  readonly signal: AbortSignal;
}

/** One file's way into the cache. */
export class Download {
  readonly file: StoredFile;
  readonly path: string;
  /** For a table that can be read in ranges, the bytes that opening it needs. Other files are needed whole. */
  readonly tailSize: number | undefined;
  readonly #downloader: Downloader;
  /** Each starts a part that waits for its turn, and settles when that part has. */
  readonly #waiting = new Set<() => Promise<void>>();
  readonly #fastLanes = new Set<FastLane>();
  readonly #listeners = new Set<() => void>();
  #local: WantedFile['local'];
  #attempt: Promise<void> | undefined;

  constructor({ file, path, local }: WantedFile, downloader: Downloader) {
    const [part, ...others] = file.parts;
    const isPlain = 'metadata' in file && part && !part.snappy && others.length === 0;
    this.file = file;
    this.path = path;
    this.tailSize = isPlain ? tailSizeOf(file) : undefined;
    this.#local = local;
    this.#downloader = downloader;
  }

  get hasArrived(): boolean {
    return this.#local === 'whole';
  }

  /** Resolves when the file is in the cache, verified. After a failure, the next call tries again. */
  async fetch(): Promise<void> {
    if (this.hasArrived) return;
    const { running, signal } = this.#downloader;
    signal.throwIfAborted();
    await (this.#attempt ??= running.track(this.#fetch()).finally(() => (this.#attempt = undefined)));
  }

  /** Resolves to its path, ahead of all other downloads. The signal ends the wait but not the download. */
  async forOpening(signal: AbortSignal): Promise<string> {
    this.hurry('opening');
    await untilAborted(this.fetch(), signal);
    return this.path;
  }

  /** Its parts also queue in this lane, now or once it is fetched, and each takes the first turn that comes. */
  hurry(lane: FastLane): void {
    if (this.#fastLanes.has(lane)) return;
    this.#fastLanes.add(lane);
    for (const start of this.#waiting) void this.#downloader.lanes[lane](start);
  }

  /** The listener runs before any `fetch` resolves. Returns the function that removes it. */
  onArrival(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  async #fetch(): Promise<void> {
    const { store, tally, signal } = this.#downloader;
    let done = 0;
    const count = (kind: 'downloaded' | 'reused') => (bytes: number) => {
      done += bytes;
      tally[TALLY[kind]]! += bytes;
      tally[TALLY.remote]! -= bytes;
    };
    try {
      await fetchFile({
        store: this.tailSize === undefined ? store : givingWay(store, signal),
        file: this.file,
        path: this.path,
        cached: this.#local === 'unchecked',
        signal,
        inTurn: (part, work) => this.#inTurn(part, work),
        onDownloaded: count('downloaded'),
        onReused: count('reused'),
      });
      for (const listener of this.#listeners) listener();
    } catch (error) {
      tally[TALLY.remote]! += done;
      throw error;
    }
    this.#local = 'whole';
  }

  #inTurn(part: StoredPart, work: () => Promise<void>): Promise<void> {
    const { lanes, signal } = this.#downloader;
    return new Promise((resolve, reject) => {
      const start = async (): Promise<void> => {
        if (this.#waiting.delete(start)) await work().then(resolve, reject);
      };
      this.#waiting.add(start);
      for (const lane of this.#fastLanes) void lanes[lane](start);
      void lanes[laneOf(part)](async () => {
        await untilAborted(wayClear(), signal).catch(() => {});
        await start();
      });
    });
  }
}

/** Only for tables that are read in ranges. A base may be waiting for any other file. */
function givingWay(store: ObjectStore, signal: AbortSignal): ObjectStore {
  async function* pausing(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    for await (const chunk of chunks) {
      yield chunk;
      await untilAborted(wayClear(), signal);
    }
  }
  return { ...store, get: (name, options) => store.get(name, options).then((body) => body && pausing(body)) };
}
