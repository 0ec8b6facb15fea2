// The rows that a backend keeps in memory: those that were read lately, and those that wait to be written.
import { randomInt } from 'node:crypto';
import { readKeyGroup } from '../format/key-encoding.js';
import type { Bounds } from '../shards/engine.js';
import { packedRowBytes, ROW_HEADER_BYTES } from '../shards/write-behind.js';

/** In place of a value's length: the key is known to have no value. */
export const ABSENT = -1;
/** In place of a value's length: the key's value is too large to cache or out of date, so ask RocksDB. */
export const UNKNOWN = -2;

/** A stored value at `[start, end)` of a buffer that the next call may overwrite. */
export interface Located {
  bytes: Buffer;
  start: number;
  end: number;
}

type KeyTest = (bytes: Buffer, keyAt: number, keyEnd: number) => boolean;

export function copyOf({ bytes, start, end }: Located): Buffer {
  const copy = Buffer.allocUnsafe(end - start);
  bytes.copy(copy, 0, start, end);
  return copy;
}

const MIN_TABLE_BYTES = 128 * 1024; // Holds the largest key beside the largest value that is cached.
const MAX_TABLE_BYTES = 2 ** 30;
/** Allocating tens of megabytes makes V8 collect its whole heap, which a backend's first read should not wait for. */
const FIRST_TABLE_BYTES = 4 * 2 ** 20;

/**
 * The read cache and the write buffer in one. It has two tables, and new rows go into the young one. When
 * that is full, the old table is emptied and the two swap roles, which starts a new generation. Reading a row
 * from the old table copies it to the young one, so rows that are in use stay.
 *
 * A row that waits to be written is "pending", and is always in the young table: before each swap,
 * `beforeForgetting` must write all such rows out.
 */
export class RowCache {
  /** A larger value is not kept. */
  readonly maxValueBytes: number;
  /** No row is larger, with its key and header. */
  readonly maxRowBytes: number;
  /** Counts the swaps. A row that is added in generation G is still there in G + 1, and may be gone in G + 2. */
  generation = 0;
  readonly #tableBytes: number;
  readonly #beforeForgetting: () => void;
  readonly #located: Located = { bytes: Buffer.alloc(0), start: 0, end: 0 };
  #young: RowTable | undefined;
  #old: RowTable | undefined;

  constructor(bytes: number, beforeForgetting: () => void) {
    this.#tableBytes = Math.min(MAX_TABLE_BYTES, Math.max(MIN_TABLE_BYTES, Math.floor(bytes / 2)));
    this.maxValueBytes = Math.min(2 ** 20, this.#tableBytes >> 4);
    this.maxRowBytes = this.maxValueBytes + MIN_TABLE_BYTES;
    this.#beforeForgetting = beforeForgetting;
  }

  get young(): RowTable {
    return (this.#young ??= new RowTable(
      Math.min(this.#tableBytes, this.#old ? Infinity : FIRST_TABLE_BYTES),
    ));
  }

  /** The value, null if the key is known to have none, or undefined if the cache cannot say. */
  get(key: Uint8Array, keyLength: number): Located | null | undefined {
    const hash = hashBytes(key, keyLength);
    const young = this.young;
    const slot = young.slotOf(key, keyLength, hash);
    const row = young.rowIn(slot);
    if (row !== 0) return this.#locate(young, row);

    const old = this.#old;
    const oldRow = old?.rowIn(old.slotOf(key, keyLength, hash));
    if (!old || !oldRow) return undefined;
    const length = old.valueLength(oldRow);
    if (young.hasRoom(keyLength, length)) {
      const copy = young.append(slot, key, keyLength, hash, length);
      const start = old.valueAt(oldRow);
      if (length > 0) old.bytes.copy(young.bytes, young.valueAt(copy), start, start + length);
    }
    return this.#locate(old, oldRow);
  }

  /**
   * A copy of the value that RocksDB holds for the key, ignoring any pending write. `read` fetches it on a miss, and
   * it is cached if there is room. Making room would write the pending rows in the middle of a scan's read.
   */
  getWritten(key: Buffer, read: (key: Buffer) => Buffer | undefined): Buffer | undefined {
    const young = this.young;
    const row = young.rowIn(young.slotOf(key, key.length, hashBytes(key, key.length)));
    if (row !== 0 && young.isPending(row)) return read(key);
    const cached = row === 0 ? this.get(key, key.length) : this.#locate(young, row);
    if (cached) return copyOf(cached);
    const value = read(key);
    if (value && young.hasRoom(key.length, value.length)) this.remember(key, key.length, value);
    return value;
  }

  /** Whether there is any row for the key, even one that only says that its value is too large to keep. */
  has(key: Uint8Array, keyLength: number): boolean {
    const hash = hashBytes(key, keyLength);
    const holds = (table: RowTable | undefined): boolean =>
      !!table?.rowIn(table.slotOf(key, keyLength, hash));
    return holds(this.#young) || holds(this.#old);
  }

  /**
   * Returns the key's row in `young`, with room for a value of this length, which the caller then writes. If
   * the key's present row is large enough it is reused, and stays pending if it was. A new row is not pending.
   */
  reserve(key: Uint8Array, keyLength: number, valueLength: number): number {
    const hash = hashBytes(key, keyLength);
    let table = this.young;
    let slot = table.slotOf(key, keyLength, hash);
    const row = table.rowIn(slot);
    if (row !== 0 && valueLength <= Math.max(0, table.valueLength(row))) {
      table.setValueLength(row, valueLength);
      return row;
    }
    if (!table.hasRoom(keyLength, valueLength)) {
      table = this.#age();
      slot = table.slotOf(key, keyLength, hash);
    }
    return table.append(slot, key, keyLength, hash, valueLength);
  }

  /** Caches a value that was read from RocksDB. The key must have no pending row, which this would overwrite. */
  remember(key: Uint8Array, keyLength: number, value: Uint8Array | undefined): void {
    const length = !value ? ABSENT : value.length > this.maxValueBytes ? UNKNOWN : value.length;
    const row = this.reserve(key, keyLength, length);
    if (length > 0) this.young.bytes.set(value!, this.young.valueAt(row));
  }

  /**
   * Call after range deletes, given by key group, when no row in them is pending. A hash table cannot find
   * keys by range, so it looks at every row.
   */
  cleared(ranges: ReadonlyMap<number, Bounds>): void {
    this.#overwrite(ABSENT, (bytes, keyAt, keyEnd) => {
      const range = ranges.get(readKeyGroup(bytes, keyAt));
      return range !== undefined && isWithin(range, bytes, keyAt, keyEnd);
    });
  }

  /** Call when the rows of some key groups have changed elsewhere, and none of them is pending. */
  forget(isStale: (keyGroup: number) => boolean): void {
    this.#overwrite(UNKNOWN, (bytes, keyAt) => isStale(readKeyGroup(bytes, keyAt)));
  }

  #overwrite(length: number, applies: KeyTest): void {
    for (const table of [this.#young, this.#old]) table?.overwrite(length, applies);
    // A prefetch that is in flight may have read rows that are now gone. This makes it drop what it read.
    this.generation += 2;
  }

  /** Gives the memory back, pending rows included. */
  release(): void {
    this.#young = this.#old = undefined;
    this.#located.bytes = Buffer.alloc(0);
  }

  #age(): RowTable {
    this.#beforeForgetting();
    const spare = this.#old?.totalBytes === this.#tableBytes ? this.#old : undefined;
    spare?.clear();
    [this.#young, this.#old] = [spare, this.#young];
    this.generation++;
    return this.young;
  }

  #locate(table: RowTable, row: number): Located | null | undefined {
    const length = table.valueLength(row);
    if (length < 0) return length === ABSENT ? null : undefined;
    const located = this.#located;
    located.bytes = table.bytes;
    located.start = table.valueAt(row);
    located.end = located.start + length;
    return located;
  }
}

function isWithin({ gte, lt }: Bounds, bytes: Buffer, start: number, end: number): boolean {
  return (
    bytes.compare(gte, 0, gte.length, start, end) >= 0 && bytes.compare(lt, 0, lt.length, start, end) < 0
  );
}

/** A flag in the key length: the row has yet to reach RocksDB. */
const PENDING = 1 << 30;
/** A flag in the key length: the key has been written since it entered this table, so it may be a hot one. */
const WRITTEN = 1 << 29;
/** A row is named by its offset, and offset 0 stands for no row. */
const FIRST_ROW = 4;

/**
 * A hash table of rows in one fixed block of memory. It costs the garbage collector nothing per row.
 *
 *   row:   | key length: i32 | value length: i32 | key | value | padding to 4 bytes |
 *   slot:  | hash: i32 | row offset: i32, 0 if the slot is free |
 *
 * But for the flags in its key length, a row is laid out as in `PackedRows`.
 */
class RowTable {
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

  /** Gives this value length to the current row of every key that passes the test. */
  overwrite(length: number, applies: KeyTest): void {
    for (let slot = 0; this.#rows > 0 && slot < this.#slots.length; slot += 2) {
      const row = this.rowIn(slot);
      if (row === 0) continue;
      if (applies(this.bytes, row + ROW_HEADER_BYTES, this.valueAt(row))) this.setValueLength(row, length);
    }
  }

  clear(): void {
    if (this.#rows > 0) this.#slots.fill(0);
    this.#rows = 0;
    this.#used = FIRST_ROW;
  }
}

/** It is secret, which stops anyone from picking keys that collide. */
const SEED = randomInt(2 ** 31);

/** Of the first `length` bytes. */
export function hashBytes(bytes: Uint8Array, length: number): number {
  let hash = SEED;
  for (let at = 0; at < length; at++) {
    hash = Math.imul(hash ^ bytes[at]!, 0x9e3779b1);
    hash ^= hash >>> 15;
  }
  return hash;
}
