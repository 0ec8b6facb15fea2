import { randomUUID } from 'node:crypto';
import { rmSync, writeFileSync } from 'node:fs';
import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { crc32 } from '@node-rs/crc32';
import { hasCode, KeyGroupsError, typed } from '../../base/errors.js';
import { decodeRecords } from '../records.js';
import type { ChangelogRecord } from '../types.js';

/** How far memory may go over its budget while the disk refuses spills. */
const RESERVE_BYTES = 16 * 2 ** 20;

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
  /** The size of all parcels, in memory and in files. */
  bytes = 0;
  readonly #dir: string;
  readonly #memoryBytes: number;
  readonly #report: (error: unknown) => void;
  #bytesInMemory = 0;
  #diskFailing = false;

  /** Files left in `dir` are its owner's to delete. `report` hears of a lost file, and of a disk that starts to fail. */
  constructor(dir: string, memoryBytes: number, report: (error: unknown) => void) {
    this.#dir = dir;
    this.#memoryBytes = memoryBytes;
    this.#report = report;
  }

  /** True from half of the memory on, so that a caller who stops then causes no spill, which would block. */
  get needsDrain(): boolean {
    return this.bytes > this.#memoryBytes / 2;
  }

  /** Copies the bytes. Undefined if neither memory nor the disk has room for them. */
  put(encoded: Buffer): Parcel | undefined {
    const size = encoded.length;
    const excess = this.#bytesInMemory + size - this.#memoryBytes;
    const path = excess > 0 ? this.#spill(encoded) : undefined;
    if (!path && excess > RESERVE_BYTES) return undefined;
    const held = path ?? Buffer.from(encoded);
    if (!path) this.#bytesInMemory += size;
    this.bytes += size;
    return { held, size, crc32: crc32(encoded) };
  }

  /** Undefined if the parcel's file is gone or damaged. */
  async recordsOf({ held, size, crc32: expected }: Parcel): Promise<ChangelogRecord[] | undefined> {
    if (typeof held !== 'string') return decodeRecords(held, 0)!;
    let cause: unknown;
    try {
      const encoded = await readFile(held);
      if (encoded.length === size && crc32(encoded) === expected) return decodeRecords(encoded, 0)!;
    } catch (error) {
      if (hasCode(error, 'EMFILE', 'ENFILE', 'ENOMEM')) throw error; // The file may be fine.
      cause = error;
    }
    const message = `The local file ${held} is missing or damaged; take a checkpoint that is not light`;
    this.#report(new KeyGroupsError('CORRUPT', message, { cause }));
    return undefined;
  }

  async remove({ held, size }: Parcel): Promise<void> {
    this.bytes -= size;
    if (typeof held === 'string')
      await rm(held).catch(() => {}); // What stays goes when the backend closes.
    else this.#bytesInMemory -= size;
  }

  #spill(encoded: Buffer): string | undefined {
    const path = join(this.#dir, `${randomUUID()}.unsent`);
    try {
      writeFileSync(path, encoded);
      this.#diskFailing = false;
      return path;
    } catch (cause) {
      if (!this.#diskFailing) this.#report(typed(cause, `keep unsent changes in ${this.#dir}`));
      this.#diskFailing = true;
    }
    try {
      rmSync(path, { force: true });
    } catch {
      // What stays goes when the backend closes.
    }
    return undefined;
  }
}
