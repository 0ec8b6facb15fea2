// A hash table of rows in one fixed block of memory. It costs the garbage collector nothing per row.
//
//   row:   | key length: i32 | value length: i32 | key | value | padding to 4 bytes |
//   slot:  | hash: i32 | row offset: i32, 0 if the slot is free |
//
// But for the flags in its key length, a row is laid out as in `PackedRows`.
import { packedRowBytes, ROW_HEADER_BYTES } from '../shards/write-behind.js';

/** In place of a value's length: the key is known to have no value. */
export const ABSENT = -1;
/** In place of a value's length: the key has a value that is too large to cache, so ask RocksDB. */
export const UNKNOWN = -2;

/** A flag in the key length: the row has yet to reach RocksDB. */
const PENDING = 1 << 30;
/** A flag in the key length: the key has been written since it entered this table, so it may be a hot one. */
const WRITTEN = 1 << 29;
/** A row is named by its offset, and offset 0 stands for no row. */
const FIRST_ROW = 4;

export class RowTable {
  readonly totalBytes: number;
  readonly bytes: Buffer;
  readonly #words: Int32Array;
  readonly #slots: Int32Array;
  readonly #maxRows: number;
  #rows = 0;
  #used = FIRST_ROW;

  constructor(totalBytes: number) {
    this.totalBytes = totalBytes;
    // An eighth to a quarter of the memory is slots, which are never more than 70% full.
    const slotCount = 2 ** Math.floor(Math.log2(totalBytes / 32));
    this.#slots = new Int32Array(2 * slotCount);
    this.#maxRows = Math.floor(0.7 * slotCount);
    this.bytes = Buffer.allocUnsafeSlow((totalBytes - 8 * slotCount) & ~3);
    this.#words = new Int32Array(this.bytes.buffer, 0, this.bytes.length >> 2);
  }

  /** The slot that holds the key, or the free one that would. */
  slotOf(key: Uint8Array, keyLength: number, hash: number): number {
    const slots = this.#slots;
    const bytes = this.bytes;
    const mask = slots.length - 2;
    for (let slot = (hash << 1) & mask; ; slot = (slot + 2) & mask) {
      const row = slots[slot + 1]!;
      if (row === 0) return slot;
      if (slots[slot] !== hash || this.keyLength(row) !== keyLength) continue;
      let at = 0;
      while (at < keyLength && bytes[row + ROW_HEADER_BYTES + at] === key[at]) at++;
      if (at === keyLength) return slot;
    }
  }

  /** The row that a slot points to, or 0 if it is free. */
  rowIn(slot: number): number {
    return this.#slots[slot + 1]!;
  }

  hasRoom(keyLength: number, valueLength: number): boolean {
    return (
      this.#rows < this.#maxRows && this.#used + packedRowBytes(keyLength, valueLength) <= this.bytes.length
    );
  }

  /** Adds a row and points the slot to it, replacing any earlier row of the key. The caller writes the value. */
  append(slot: number, key: Uint8Array, keyLength: number, hash: number, valueLength: number): number {
    const row = this.#used;
    const bytes = this.bytes;
    this.#used += packedRowBytes(keyLength, valueLength);
    const replaced = this.rowIn(slot);
    if (replaced === 0) this.#rows++;
    else this.clearPending(replaced);
    this.#words[row >> 2] = replaced === 0 ? keyLength : this.#words[replaced >> 2]!;
    this.setValueLength(row, valueLength);
    for (let at = 0; at < keyLength; at++) bytes[row + ROW_HEADER_BYTES + at] = key[at]!;
    this.#slots[slot] = hash;
    this.#slots[slot + 1] = row;
    return row;
  }

  keyAt(row: number): number {
    return row + ROW_HEADER_BYTES;
  }

  keyLength(row: number): number {
    return this.#words[row >> 2]! & (WRITTEN - 1);
  }

  valueAt(row: number): number {
    return row + ROW_HEADER_BYTES + this.keyLength(row);
  }

  valueLength(row: number): number {
    return this.#words[(row >> 2) + 1]!;
  }

  setValueLength(row: number, length: number): void {
    this.#words[(row >> 2) + 1] = length;
  }

  isPending(row: number): boolean {
    return (this.#words[row >> 2]! & PENDING) !== 0;
  }

  wasWritten(row: number): boolean {
    return (this.#words[row >> 2]! & WRITTEN) !== 0;
  }

  markPending(row: number): void {
    this.#words[row >> 2]! |= PENDING | WRITTEN;
  }

  clearPending(row: number): void {
    this.#words[row >> 2]! &= ~PENDING;
  }

  /** Copies a row to `packed`, which has room for it at `at`, and returns where it ends. */
  pack(row: number, packed: Int32Array, at: number): number {
    const words = this.#words;
    const keyLength = this.keyLength(row);
    const count = packedRowBytes(keyLength, this.valueLength(row)) >> 2;
    packed[at] = keyLength;
    for (let word = 1; word < count; word++) packed[at + word] = words[(row >> 2) + word]!;
    return at + count;
  }

  /** Visits the current row of every key. */
  forEachRow(visit: (row: number) => void): void {
    const slots = this.#slots;
    for (let slot = 0; this.#rows > 0 && slot < slots.length; slot += 2) {
      if (slots[slot + 1] !== 0) visit(slots[slot + 1]!);
    }
  }

  clear(): void {
    if (this.#rows > 0) this.#slots.fill(0);
    this.#rows = 0;
    this.#used = FIRST_ROW;
  }
}

/** Of the first `length` bytes. A secret `seed` stops anyone from picking keys that collide. */
export function hashBytes(seed: number, bytes: Uint8Array, length: number): number {
  let hash = seed;
  for (let at = 0; at < length; at++) {
    hash = Math.imul(hash ^ bytes[at]!, 0x9e3779b1);
    hash ^= hash >>> 15;
  }
  return hash;
}
