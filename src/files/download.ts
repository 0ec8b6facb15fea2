// Brings stored files into the local cache, and verifies every byte that it downloads or reuses. It is the only
// downloader: an eager restore runs it on the backend's thread, and a lazy one on the fetch thread.
import { constants } from 'node:fs';
import { open, stat, truncate } from 'node:fs/promises';
import { crc32 } from '@node-rs/crc32';
import pLimit from 'p-limit';
import { untilAborted } from '../base/abort.js';
import { CHUNK_BYTES, writeAt } from '../base/bytes.js';
import { backendClosed, hasCode } from '../base/errors.js';
import { InFlight } from '../base/task-group.js';
import { contentOf, kindOf, type StoredFile, type StoredPart } from '../format/handle.js';
import { readPart } from '../format/head.js';
import { DamagedObject, type ObjectStore } from '../store/object-store.js';
import { decompress, holdsPart, withChunk } from './local-files.js';

/**
 * How many parts download at once. Log parts and new tables are small and many, so their cost is round
 * trips. Together they are as many as the pool has chunks; more would lengthen each turn of the event loop.
 */
const LARGE_PARTS = 12;
const SMALL_PARTS = 20;
const SMALL_PART_BYTES = 3 * 2 ** 20;

/** `hurried` is for shards that a caller waits for, and `urgent` for what a read is blocked on. */
type FastLane = 'hurried' | 'urgent';

export interface WantedFile {
  readonly file: StoredFile;
  readonly path: string;
  /** What is at `path`: the verified file, something that has to be checked, or nothing. */
  readonly local: 'whole' | 'unchecked' | 'missing';
}

/** What is to be downloaded, as data that can be sent to another thread. */
export interface DownloadList {
  readonly files: readonly WantedFile[];
  /** Indexed by `BYTES`. It is shared memory, so that it is up to date for a caller that never yields. */
  readonly bytes: Float64Array;
}

/** Bytes that came from the store, that were found locally, and that are still to come. */
export const BYTES = { downloaded: 0, reused: 1, remaining: 2 } as const;

export class Downloader {
  readonly store: ObjectStore;
  readonly bytes: Float64Array;
  readonly lanes = {
    large: pLimit(LARGE_PARTS),
    small: pLimit(SMALL_PARTS),
    hurried: pLimit(LARGE_PARTS),
    urgent: pLimit(2 * SMALL_PARTS),
  };
  readonly running = new InFlight();
  /** Called when `bytes` may have changed. */
  readonly onBytes: () => void;
  readonly #files: ReadonlyMap<string, Download>;
  readonly #stop = new AbortController();

  constructor(store: ObjectStore, { files, bytes }: DownloadList, onBytes: () => void = () => {}) {
    this.store = store;
    this.bytes = bytes;
    this.onBytes = onBytes;
    this.#files = new Map(files.map((wanted) => [wanted.file.id, new Download(wanted, this)]));
  }

  get signal(): AbortSignal {
    return this.#stop.signal;
  }

  /** The files that have yet to arrive. */
  get missing(): StoredFile[] {
    return [...this.#files.values()].filter(({ hasArrived }) => !hasArrived).map(({ file }) => file);
  }

  of(fileId: string): Download {
    return this.#files.get(fileId)!;
  }

  /** Resolves when these files are in the cache. They queue behind those that were asked for earlier. */
  async download(fileIds: readonly string[]): Promise<void> {
    await Promise.all(fileIds.map((id) => this.of(id).fetch()));
    this.onBytes(); // Files that were whole from the start count too.
  }

  /** Resolves when no file is being written any more. */
  close(): Promise<void> {
    this.#stop.abort(backendClosed());
    return this.running.settled();
  }
}

/** One file's way into the cache. */
export class Download {
  readonly file: StoredFile;
  readonly path: string;
  hasArrived: boolean;
  readonly #downloader: Downloader;
  readonly #wasCached: boolean;
  readonly #partsDone = new Set<StoredPart>();
  /** Each starts a part that waits for its turn, and settles when that part has. */
  readonly #waiting = new Set<() => Promise<void>>();
  readonly #fastLanes = new Set<FastLane>();
  /** Aborted when the file is hurried, and so is no longer paused. */
  readonly #patience = new AbortController();
  readonly #listeners = new Set<() => void>();
  #attempt: Promise<void> | undefined;

  constructor({ file, path, local }: WantedFile, downloader: Downloader) {
    this.file = file;
    this.path = path;
    this.hasArrived = local === 'whole';
    this.#wasCached = local === 'unchecked';
    this.#downloader = downloader;
  }

  /** Resolves when the file is in the cache, verified. After a failure, the next call fetches the rest. */
  async fetch(): Promise<void> {
    if (this.hasArrived) return;
    const { running, signal } = this.#downloader;
    signal.throwIfAborted();
    await (this.#attempt ??= running.track(this.#fetch()).finally(() => (this.#attempt = undefined)));
  }

  /** Resolves to its path, ahead of all other downloads. The signal ends the wait but not the download. */
  async fetchUrgently(signal: AbortSignal): Promise<string> {
    this.hurry('urgent');
    await untilAborted(this.fetch(), signal);
    return this.path;
  }

  /** Its parts also queue in this lane, now or once it is fetched, and each takes the first turn that comes. */
  hurry(lane: FastLane): void {
    if (this.#fastLanes.has(lane)) return;
    this.#fastLanes.add(lane);
    this.#patience.abort();
    for (const start of this.#waiting) void this.#downloader.lanes[lane](start);
  }

  /** The listener runs before any `fetch` resolves. Returns the function that removes it. */
  onArrival(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /** It settles only when every part has. */
  async #fetch(): Promise<void> {
    const { file, path } = this;
    let end = 0;
    const parts = file.parts.flatMap((part) => {
      const start = end;
      end += contentOf(part).size;
      return this.#partsDone.has(part) ? [] : [this.#inTurn(part, () => this.#fetchPart(part, start))];
    });
    const failure = (await Promise.allSettled(parts)).find((result) => result.status === 'rejected');
    if (failure) throw failure.reason;
    // The checksums say nothing of bytes after the end, and RocksDB refuses a table that has any.
    if (this.#wasCached && kindOf(file) === 'sst' && (await stat(path)).size > file.size)
      await truncate(path, file.size);
    for (const listener of this.#listeners) listener();
    this.hasArrived = true;
  }

  #inTurn(part: StoredPart, work: () => Promise<void>): Promise<void> {
    const { lanes } = this.#downloader;
    return new Promise((resolve, reject) => {
      const start = async (): Promise<void> => {
        if (this.#waiting.delete(start)) await work().then(resolve, reject);
      };
      this.#waiting.add(start);
      for (const lane of this.#fastLanes) void lanes[lane](start);
      const lane = contentOf(part).size > SMALL_PART_BYTES ? lanes.large : lanes.small;
      void lane(() => this.#giveWay().then(start, start));
    });
  }

  async #giveWay(): Promise<void> {
    if (!pause) return;
    const resumed = untilAborted(pause, this.#patience.signal).catch(() => {});
    await untilAborted(resumed, this.#downloader.signal);
  }

  async #fetchPart(part: StoredPart, start: number): Promise<void> {
    const { signal } = this.#downloader;
    signal.throwIfAborted();
    if (this.#wasCached && (await holdsPart(this.path, start, part, signal)))
      this.#count('reused', part.size);
    else {
      // A reply can be spoilt on its way, so the object is called damaged only when two were.
      await this.#download(part, start).catch((error: unknown) => {
        if (!hasCode(error, 'CORRUPT')) throw error;
        return this.#download(part, start);
      });
    }
    this.#partsDone.add(part);
  }

  /** If this throws, some of the bytes may be in the file, and wrong. */
  async #download(part: StoredPart, start: number): Promise<void> {
    const { store, signal, bytes } = this.#downloader;
    // Nothing is truncated: the file's other parts may be there already, or on their way.
    const file = await open(this.path, constants.O_WRONLY | constants.O_CREAT);
    let written = 0;
    const write = async (content: Uint8Array, storedBytes = content.length): Promise<void> => {
      await writeAt(file, start + written, content);
      written += storedBytes;
      this.#count('downloaded', storedBytes);
      await this.#giveWay();
    };
    try {
      if (part.snappy) await write(await readCompressed(store, part, signal), part.size);
      else await withChunk((chunk) => copyPart(store, part, signal, chunk, write));
    } catch (error) {
      bytes[BYTES.remaining]! += written;
      throw error;
    } finally {
      await file.close();
    }
  }

  #count(kind: 'downloaded' | 'reused', amount: number): void {
    const { bytes, onBytes } = this.#downloader;
    bytes[BYTES[kind]]! += amount;
    bytes[BYTES.remaining]! -= amount;
    onBytes();
  }
}

/** Large chunks are written as they are. Small ones, as a socket gives them, are gathered first. */
async function copyPart(
  store: ObjectStore,
  part: StoredPart,
  signal: AbortSignal,
  scratch: Buffer,
  write: (bytes: Uint8Array) => Promise<void>,
): Promise<void> {
  const [buffer, staging] = [scratch.subarray(0, CHUNK_BYTES / 2), scratch.subarray(CHUNK_BYTES / 2)];
  let staged = 0;
  for await (const chunk of readPart(store, part, { buffer, signal })) {
    const large = chunk.length >= staging.length / 4;
    if (staged > 0 && (large || staged + chunk.length > staging.length)) {
      await write(staging.subarray(0, staged));
      staged = 0;
    }
    if (large) await write(chunk);
    else {
      staging.set(chunk, staged);
      staged += chunk.length;
    }
  }
  if (staged > 0) await write(staging.subarray(0, staged));
}

async function readCompressed(store: ObjectStore, part: StoredPart, signal: AbortSignal): Promise<Buffer> {
  let bytes: Buffer | undefined;
  let gathered: Buffer | undefined;
  let size = 0;
  for await (const chunk of readPart(store, part, { buffer: Buffer.allocUnsafe(part.size), signal })) {
    // An object that comes in one chunk needs no copy.
    if (chunk.length < part.size) (gathered ??= Buffer.allocUnsafe(part.size)).set(chunk, size);
    size += chunk.length;
    if (size === part.size) bytes ??= await decompress(gathered ?? chunk);
  }
  if (bytes && bytes.length === part.snappy?.size && crc32(bytes) === part.snappy.crc32) return bytes;
  throw new DamagedObject(`${part.object} in ${store.location}`, 'does not hold what its handle says');
}

// Whole-file downloads can take all the CPU and bandwidth there is, so they pause while a read waits. That
// holds across the restores of a thread: subtasks that open one after another would slow each other down.

/** The store that one restore waits for may be silent while that of another is not. */
const MAX_PAUSE_MS = 5000;

let pausers = 0;
let pause: Promise<void> | undefined;
let resume: (() => void) | undefined;

/** Resolves when background work may go on. */
export async function downloadsResumed(): Promise<void> {
  await pause;
}

/** Pauses this thread's downloads, but for hurried ones, until `work` has settled. */
export function pauseDownloadsFor(work: Promise<unknown>): void {
  if (pausers++ === 0) pause = new Promise((resolve) => (resume = resolve));
  void untilAborted(work, AbortSignal.timeout(MAX_PAUSE_MS))
    .catch(() => {})
    .then(() => {
      if (--pausers > 0) return;
      pause = undefined;
      resume?.();
    });
}
