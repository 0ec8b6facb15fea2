// Writes and reads write-ahead logs in RocksDB's format (db/write_batch.cc). RocksDB numbers writes one by one, and
// each record is a batch of them. Keys and values are each led by a varint length:
//
//   | number of its first write: u64 LE | count of writes: u32 LE | the writes |
//
//   put: | 1 | key | value |      delete: | 0 | key |      delete a range: | 15 | first key | end |
import { closeSync, openSync, readSync, writeSync } from 'node:fs';
import { asBuffer } from '../base/bytes.js';
import { internal } from '../base/errors.js';
import type { Bounds } from './database.js';
import { frameRecord, readFragments, readRecords, VarintReader } from './record-log.js';

const HEADER_BYTES = 12;
const DELETE = 0;
const PUT = 1;
const DELETE_RANGE = 15;
const MAX_VARINT_BYTES = 5;
const INITIAL_BYTES = 16 * 1024;

/** A log that we write ourselves. RocksDB replays it like one of its own. A deleted range counts as one write. */
export class LogFile {
  readonly path: string;
  /** The number of the last write that is in the file. */
  sequence: number;
  size = 0;
  #fd: number | undefined;
  #bytes = Buffer.allocUnsafeSlow(INITIAL_BYTES);
  #end = HEADER_BYTES;
  #count = 0;

  /** The first write makes the file. */
  constructor(path: string, sequence: number) {
    this.path = path;
    this.sequence = sequence;
  }

  get unwrittenBytes(): number {
    return this.#end - HEADER_BYTES;
  }

  /** Without a value, a delete. */
  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#add(value ? PUT : DELETE, key, value);
  }

  deleteRange({ gte, lt }: Bounds): void {
    this.#add(DELETE_RANGE, gte, lt);
  }

  /** Hands what was added to the system, as one record. Returns false if there was nothing. */
  write(): boolean {
    const count = this.#count;
    if (count === 0) return false;
    const record = this.#bytes.subarray(0, this.#end);
    record.writeBigUInt64LE(BigInt(this.sequence + 1), 0);
    record.writeUInt32LE(count, 8);
    this.#count = 0;
    this.#end = HEADER_BYTES;
    if (record.length > 2 ** 20) this.#bytes = Buffer.allocUnsafeSlow(INITIAL_BYTES);

    const framed = frameRecord(record, this.size);
    this.#fd ??= openSync(this.path, 'wx+');
    for (let done = 0; done < framed.length;)
      done += writeSync(this.#fd, framed, done, undefined, this.size + done);
    this.size += framed.length;
    this.sequence += count;
    return true;
  }

  /** The record that one `write` put at `[start, end)` of the file. */
  read(start: number, end: number): Buffer {
    const framed = Buffer.allocUnsafe(end - start);
    const [record] = readRecords(
      framed.subarray(0, readSync(this.#fd!, framed, 0, framed.length, start)),
      start,
    ).records;
    if (!record) throw new Error(`${this.path} was cut short`);
    return record;
  }

  close(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
  }

  #add(type: number, first: Uint8Array, second: Uint8Array | undefined): void {
    const needed = this.#end + 1 + 2 * MAX_VARINT_BYTES + first.length + (second?.length ?? 0);
    if (needed > this.#bytes.length) {
      const larger = Buffer.allocUnsafeSlow(Math.max(needed, 2 * this.#bytes.length));
      this.#bytes.copy(larger, 0, 0, this.#end);
      this.#bytes = larger;
    }
    this.#bytes[this.#end++] = type;
    this.#addSlice(first);
    if (second) this.#addSlice(second);
    this.#count++;
  }

  #addSlice(slice: Uint8Array): void {
    let { length } = slice;
    for (; length > 0x7f; length >>>= 7) this.#bytes[this.#end++] = length | 0x80;
    this.#bytes[this.#end++] = length;
    this.#bytes.set(slice, this.#end);
    this.#end += slice.length;
  }
}

/** Where the parts of one write lie among the records in `bytes`. It makes no object for a write. */
export class WriteCursor {
  kind: 'put' | 'delete' | 'deleteRange' = 'put';
  keyAt = 0;
  keyEnd = 0;
  /** The value, or the end of a deleted range, lies in `[valueAt, end)`. */
  valueAt = 0;
  end = 0;
  readonly #reader: VarintReader;
  readonly #bytes: Buffer;

  constructor(bytes: Buffer) {
    this.#bytes = bytes;
    this.#reader = new VarintReader(bytes);
  }

  /** Adds the offsets of the writes in the record at `[start, end)`. */
  listInto(offsets: number[], start: number, end: number): void {
    for (let at = start + HEADER_BYTES; at < end; at = this.moveTo(at).end) offsets.push(at);
  }

  moveTo(at: number): this {
    const reader = this.#reader;
    const type = this.#bytes[at];
    if (type !== PUT && type !== DELETE && type !== DELETE_RANGE)
      throw internal(`RocksDB logged a write of the unknown type ${type}`);
    this.kind = type === PUT ? 'put' : type === DELETE ? 'delete' : 'deleteRange';
    reader.at = at + 1;
    const keyLength = reader.varint();
    this.keyAt = reader.at;
    this.keyEnd = reader.at += keyLength;
    const valueLength = type === DELETE ? 0 : reader.varint();
    this.valueAt = reader.at;
    this.end = reader.at + valueLength;
    return this;
  }
}

// RocksDB replays whatever logs it is given, and says nothing of writes that are missing between them. So we check.

/** Writes by their sequence numbers, both included. */
export interface Writes {
  readonly first: number;
  readonly last: number;
}

/** Reads a log piece by piece, up to its first damaged record. */
export class LogReader {
  /** The unbroken runs of writes that it has read. */
  readonly writes: Writes[] = [];
  /** Where in the log the last whole batch ends. */
  wholeUntil: number;
  #offset: number;
  #unread = Buffer.alloc(0);
  /** The first bytes of a batch whose last fragment is yet to come. */
  #batch: Buffer | undefined;
  #damaged = false;

  /** `offset` is where in the log the first piece starts, which is between two records. */
  constructor(offset: number) {
    this.#offset = this.wholeUntil = offset;
  }

  /** Whether the pieces so far are whole records and nothing else. */
  get isWhole(): boolean {
    return !this.#damaged && !this.#batch && this.#unread.length === 0;
  }

  read(piece: Uint8Array): void {
    if (this.#damaged) return;
    const view = asBuffer(piece);
    const bytes = this.#unread.length > 0 ? Buffer.concat([this.#unread, view]) : view;
    const { end, damaged } = readFragments(bytes, this.#offset, (payload, endsRecord, after) => {
      let batch = payload.subarray(0, HEADER_BYTES);
      if (this.#batch || !endsRecord)
        batch = Buffer.concat([this.#batch ?? Buffer.alloc(0), batch]).subarray(0, HEADER_BYTES);
      this.#batch = endsRecord ? undefined : batch;
      if (!endsRecord) return;
      this.wholeUntil = this.#offset + after;
      for (const writes of writesOf(batch)) this.#add(writes);
    });
    this.#damaged = damaged;
    this.#offset += end;
    this.#unread = Buffer.from(bytes.subarray(end));
  }

  #add({ first, last }: Writes): void {
    if (this.writes.at(-1)?.last === first - 1) first = this.writes.pop()!.first;
    this.writes.push({ first, last });
  }
}

/** The writes of the batch that starts with these bytes. An empty batch has none. */
export function writesOf(batch: Buffer): [Writes] | [] {
  if (batch.length < HEADER_BYTES) return [];
  const first = batch.readUIntLE(0, 6) + batch.readUInt16LE(6) * 2 ** 48;
  const count = batch.readUInt32LE(8);
  return count > 0 ? [{ first, last: first + count - 1 }] : [];
}

/**
 * The first writes that a shard lacks, if any. Its tables hold those up to `tableSequence`, so its logs,
 * oldest first, must hold every one from there to `sequence`.
 */
export function gapIn(
  shard: { readonly tableSequence: number; readonly sequence: number },
  logged: readonly Writes[],
): Writes | undefined {
  let reached = shard.tableSequence;
  for (const { first, last } of logged) {
    if (first > reached + 1) return { first: reached + 1, last: first - 1 };
    reached = Math.max(reached, last);
  }
  return reached < shard.sequence ? { first: reached + 1, last: shard.sequence } : undefined;
}
