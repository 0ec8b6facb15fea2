import { closeSync, openSync, readSync, unlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { nonce } from '../checkpoint/names.js';
import type { Bounds, Engine } from './engine.js';
import { applyEntries, DELETE, DELETE_RANGE, entryBytes, PUT, writeEntry } from './entries.js';

/** A slice takes about 10 ms to apply. */
const SLICE_BYTES = 256 * 1024;

/**
 * The writes that shards take while their successor is being built. It holds one slice in memory, and those
 * before it in a file. Its failures never reach the writer.
 */
export class Journal {
  readonly #fd: number;
  /** The sizes of the slices in the file that are yet to be applied. */
  readonly #slices: number[] = [];
  #readAt = 0;
  #buffer = Buffer.allocUnsafeSlow(SLICE_BYTES);
  #used = 0;
  #successor: Engine | undefined;
  #failure: { readonly error: unknown } | undefined;

  /** The file has no name, so nothing else can harm it, and a crash leaves nothing. */
  constructor(dir: string) {
    const path = join(dir, `journal-${nonce()}`);
    this.#fd = openSync(path, 'ax+');
    unlinkSync(path);
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#append(value ? PUT : DELETE, key, value);
  }

  deleteRange({ gte, lt }: Bounds): void {
    this.#append(DELETE_RANGE, gte, lt);
  }

  /** Applies the oldest slice. Returns true if the successor now has every write. */
  catchUp(successor: Engine): boolean {
    if (this.#failure) throw this.#failure.error;
    this.#successor = successor;
    if (this.#applyFromFile(successor)) return false;
    applyEntries(this.#buffer.subarray(0, this.#used), successor);
    this.#used = 0;
    return true;
  }

  close(): void {
    closeSync(this.#fd);
  }

  #append(kind: number, first: Uint8Array, second: Uint8Array | undefined): void {
    if (this.#failure) return;
    const size = entryBytes(first, second);
    try {
      if (this.#used + size > this.#buffer.length) this.#makeRoom(size);
    } catch (error) {
      this.#failure = { error };
      return;
    }
    writeEntry(this.#buffer, this.#used, kind, first, second);
    this.#used += size;
  }

  #makeRoom(size: number): void {
    writeFileSync(this.#fd, this.#buffer.subarray(0, this.#used));
    this.#slices.push(this.#used);
    this.#used = 0;
    const wanted = Math.max(SLICE_BYTES, size);
    if (this.#buffer.length !== wanted) this.#buffer = Buffer.allocUnsafeSlow(wanted);
    // Two slices leave for each that arrives, so the successor catches up with a writer that never pauses.
    if (this.#successor && this.#applyFromFile(this.#successor)) this.#applyFromFile(this.#successor);
  }

  #applyFromFile(successor: Engine): boolean {
    const size = this.#slices.shift();
    if (size === undefined) return false;
    const slice = Buffer.allocUnsafe(size);
    if (readSync(this.#fd, slice, 0, size, this.#readAt) < size) throw new Error('The journal was cut short');
    this.#readAt += size;
    applyEntries(slice, successor);
    return true;
  }
}
