import { randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { crc32 } from '@node-rs/crc32';
import { KeyGroupsError } from '../base/errors.js';
import { decodeRecords } from './records.js';
import type { ChangelogRecord } from './types.js';

/** Encoded records that wait to be appended, in memory or in the file at `held`. */
export interface Parcel {
  readonly held: Buffer | string;
  readonly size: number;
  readonly crc32: number;
}

/**
 * Holds a backend's unsent batches. State is written synchronously, so a writer cannot be made to wait
 * for the log: beyond the memory budget batches go to local files, and it waits for the disk instead.
 */
export class Outbox {
  /** In memory and in files. */
  bytes = 0;
  readonly #dir: string;
  #freeMemoryBytes: number;

  /** Whoever owns `dir` empties it. */
  constructor(dir: string, memoryBytes: number) {
    this.#dir = dir;
    this.#freeMemoryBytes = memoryBytes;
  }

  /** Copies the bytes. */
  put(encoded: Buffer): Parcel {
    const size = encoded.length;
    const held =
      size <= this.#freeMemoryBytes ? Buffer.from(encoded) : join(this.#dir, `${randomUUID()}.unsent`);
    if (typeof held === 'string') writeFileSync(held, encoded);
    else this.#freeMemoryBytes -= size;
    this.bytes += size;
    return { held, size, crc32: crc32(encoded) };
  }

  async recordsOf({ held, crc32: expected }: Parcel): Promise<ChangelogRecord[]> {
    if (typeof held !== 'string') return decodeRecords(held, 0)!;
    const encoded = await readFile(held);
    if (crc32(encoded) === expected) return decodeRecords(encoded, 0)!;
    throw new KeyGroupsError(
      'CORRUPT',
      `The local file ${held} is damaged; reopen the backend from its last checkpoint`,
    );
  }

  async remove({ held, size }: Parcel): Promise<void> {
    this.bytes -= size;
    if (typeof held === 'string')
      await rm(held).catch(() => {}); // What stays goes when the backend closes.
    else this.#freeMemoryBytes += size;
  }
}
