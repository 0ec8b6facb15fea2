import { closeSync, openSync, writeSync } from 'node:fs';
import type { Bounds } from '../../rocksdb/database.js';
import { frameRecord } from '../../rocksdb/record-log.js';
import { BatchEncoder } from '../../rocksdb/write-log.js';

/**
 * A write-ahead log that goes on where a restored shard ends. The restored files and this log are therefore
 * an ordinary shard, which RocksDB replays like any other.
 */
export class OverlayLog {
  readonly path: string;
  /** The number of the last write. */
  sequence: number;
  size = 0;
  readonly #batch = new BatchEncoder();
  #fd: number | undefined;

  constructor(path: string, sequence: number) {
    this.path = path;
    this.sequence = sequence;
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#batch.add(key, value);
  }

  deleteRange(bounds: Bounds): void {
    this.#batch.deleteRange(bounds);
  }

  /** Hands what was added to the system, as one record. */
  write(): void {
    const { count } = this.#batch;
    if (count === 0) return;
    const bytes = frameRecord(this.#batch.take(this.sequence + 1), this.size);
    this.#fd ??= openSync(this.path, 'wx');
    for (let done = 0; done < bytes.length;)
      done += writeSync(this.#fd, bytes, done, undefined, this.size + done);
    this.size += bytes.length;
    this.sequence += count;
  }

  close(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
  }
}
