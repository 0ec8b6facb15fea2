import { closeSync, ftruncateSync, linkSync, openSync, writeSync } from 'node:fs';
import { KeyGroupsError } from '../../../base/errors.js';
import { readLocal } from '../../../files/read-local.js';
import { missingObject } from '../../../format/head.js';
import type { ByteRange } from '../../../store/object-store.js';
import { TALLY } from '../protocol.js';
import type { Download, Downloader } from './download.js';

/** A scan meets one hole after another, so each fetch that continues the last one is twice as long. */
const MIN_READAHEAD_BYTES = 64 * 1024;
const MAX_READAHEAD_BYTES = 4 * 2 ** 20;

/**
 * A base's copy of a table, which holds only the blocks that were asked for. Nothing checks them but RocksDB,
 * as it reads each one. That is why this is never the file in the cache, which later restores trust.
 */
export class SparseTable {
  readonly #download: Download;
  readonly #downloader: Downloader;
  /** A second name for the file, since a compaction in the base may delete the first. */
  readonly #path: string;
  readonly #signal: AbortSignal;
  /** By their first byte. */
  readonly #fetches = new Map<number, Promise<void>>();
  readonly #stopListening: () => void;
  /** A link to the whole file, once it has arrived. An open iterator may need it after the cache has let it go. */
  #whole: string | undefined;
  #last: ByteRange | undefined;
  #readahead = 0;

  constructor(path: string, download: Download, downloader: Downloader, signal: AbortSignal) {
    this.#download = download;
    this.#downloader = downloader;
    this.#path = `${path}-sparse`;
    this.#signal = signal;
    withFile(this.#path, 'wx', (fd) => ftruncateSync(fd, download.file.size));
    linkSync(this.#path, path);
    this.#stopListening = download.onArrival(() => {
      if (!this.#whole) linkSync(download.path, `${path}-whole`);
      this.#whole = `${path}-whole`;
    });
  }

  /** Whether a long scan is going through it. */
  get isScanned(): boolean {
    return this.#readahead === MAX_READAHEAD_BYTES;
  }

  fetchTail(signal: AbortSignal): Promise<void> {
    const { file, tailSize } = this.#download;
    return this.#copy({ start: Math.max(0, file.size - tailSize!), end: file.size }, signal);
  }

  fill({ start, end }: ByteRange): Promise<void> {
    let fetch = this.#fetches.get(start);
    if (fetch) return fetch;
    const last = this.#last;
    const forward = last && start <= last.end && end > last.end;
    const backward = last && end >= last.start && start < last.start;
    const doubled = Math.min(MAX_READAHEAD_BYTES, Math.max(MIN_READAHEAD_BYTES, 2 * this.#readahead));
    this.#readahead = forward || backward ? doubled : 0;
    this.#last = {
      start: Math.max(0, start - (backward ? this.#readahead : 0)),
      end: Math.min(this.#download.file.size, end + (forward ? this.#readahead : 0)),
    };
    fetch = this.#copy(this.#last, this.#signal).finally(() => this.#fetches.delete(start));
    this.#fetches.set(start, fetch);
    return fetch;
  }

  close(): void {
    this.#stopListening();
  }

  async #copy(range: ByteRange, signal: AbortSignal): Promise<void> {
    const { store, tally } = this.#downloader;
    const { object, size } = this.#download.file.parts[0]!;
    const whole = this.#whole;
    const chunks = whole
      ? readLocal(whole, range.start, range.end - range.start)
      : await store.getRange(object, range, { signal });
    if (!chunks) throw missingObject(store, object);
    let position = range.start;
    for await (const chunk of chunks) {
      withFile(this.#path, 'r+', (fd) => {
        for (let done = 0; done < chunk.length;)
          done += writeSync(fd, chunk, done, undefined, position + done);
      });
      position += chunk.length;
      if (!whole) tally[TALLY.blocks]! += chunk.length;
    }
    if (position === range.end) return;
    const message = `${object} in ${store.location} has less than its ${size} bytes; restore an earlier checkpoint`;
    throw new KeyGroupsError('CORRUPT', message);
  }
}

function withFile(path: string, flags: string, use: (fd: number) => void): void {
  const fd = openSync(path, flags);
  try {
    use(fd);
  } finally {
    closeSync(fd);
  }
}
