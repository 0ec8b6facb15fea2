// The writes that shards take while their successor is being built. Each entry is
//
//   | kind: u8 | length: u32 LE | length: u32 LE | key | value |    or, for a range, its two bounds
import { closeSync, openSync, readSync, unlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { nonce } from '../format/objects.js';
import type { Bounds, Engine } from './engine.js';

/** A slice takes about 10 ms to apply. */
const SLICE_BYTES = 256 * 1024;
const HEADER_BYTES = 9;
const [PUT, DELETE, DELETE_RANGE] = [0, 1, 2];
const NOTHING = new Uint8Array();

/** Holds one slice in memory, and those before it in a file. Its failures never reach the writer. */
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
    this.#append(value ? PUT : DELETE, key, value ?? NOTHING);
  }

  deleteRange({ gte, lt }: Bounds): void {
    this.#append(DELETE_RANGE, gte, lt);
  }

  /** Applies the oldest slice. Returns true if the successor now has every write. */
  catchUp(successor: Engine): boolean {
    if (this.#failure) throw this.#failure.error;
    this.#successor = successor;
    if (this.#applyFromFile(successor)) return false;
    apply(this.#buffer.subarray(0, this.#used), successor);
    this.#used = 0;
    return true;
  }

  close(): void {
    closeSync(this.#fd);
  }

  #append(kind: number, first: Uint8Array, second: Uint8Array): void {
    if (this.#failure) return;
    const size = HEADER_BYTES + first.length + second.length;
    try {
      if (this.#used + size > this.#buffer.length) this.#makeRoom(size);
    } catch (error) {
      this.#failure = { error };
      return;
    }
    const buffer = this.#buffer;
    const at = this.#used;
    buffer[at] = kind;
    buffer.writeUInt32LE(first.length, at + 1);
    buffer.writeUInt32LE(second.length, at + 5);
    buffer.set(first, at + HEADER_BYTES);
    buffer.set(second, at + HEADER_BYTES + first.length);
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
    apply(slice, successor);
    return true;
  }
}

function apply(slice: Buffer, engine: Engine): void {
  if (slice.length === 0) return;
  for (let at = 0; at < slice.length;) {
    const kind = slice[at];
    const [firstLength, secondLength] = [slice.readUInt32LE(at + 1), slice.readUInt32LE(at + 5)];
    const first = slice.subarray((at += HEADER_BYTES), (at += firstLength));
    const second = slice.subarray(at, (at += secondLength));
    if (kind !== DELETE_RANGE) engine.add(first, kind === PUT ? second : undefined);
    else {
      engine.write();
      engine.deleteRange({ gte: first, lt: second });
    }
  }
  engine.write();
}
