// Records end to end, as they are buffered, checksummed and kept in a file changelog:
//
//   | key length: u32 BE | value length: i32 BE, -1 for a tombstone | key | value |
import { crc32 } from '@node-rs/crc32';
import { readKeyGroup } from '../format/key-encoding.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import type { ChangelogRecord } from './types.js';

const LENGTHS_BYTES = 8;

export function encodedLength(key: Uint8Array, value: Uint8Array | undefined): number {
  return LENGTHS_BYTES + key.length + (value?.length ?? 0);
}

/** Returns where the record ends. */
function writeRecord(target: Buffer, at: number, key: Uint8Array, value: Uint8Array | undefined): number {
  target.writeUInt32BE(key.length, at);
  target.writeInt32BE(value ? value.length : -1, at + 4);
  target.set(key, at + LENGTHS_BYTES);
  if (value) target.set(value, at + LENGTHS_BYTES + key.length);
  return at + encodedLength(key, value);
}

/** Leaves the first `headerBytes` of the buffer for the caller to fill. */
export function encodeRecords(records: readonly ChangelogRecord[], headerBytes = 0): Buffer {
  const length = records.reduce((sum, { key, value }) => sum + encodedLength(key, value), headerBytes);
  const bytes = Buffer.allocUnsafe(length);
  records.reduce((at, { key, value }) => writeRecord(bytes, at, key, value), headerBytes);
  return bytes;
}

/** Keys and values are views of `bytes`. Undefined if the lengths do not add up. */
export function decodeRecords(
  bytes: Buffer,
  timestamp: number,
): (ChangelogRecord & { timestamp: number })[] | undefined {
  const { buffer, byteOffset } = bytes;
  const records = [];
  for (let at = 0; at < bytes.length;) {
    if (at + LENGTHS_BYTES > bytes.length) return undefined;
    const keyLength = bytes.readUInt32BE(at);
    const valueLength = bytes.readInt32BE(at + 4);
    const keyAt = byteOffset + at + LENGTHS_BYTES;
    at += LENGTHS_BYTES + keyLength + Math.max(0, valueLength);
    if (at > bytes.length) return undefined;
    const value = valueLength < 0 ? undefined : new Uint8Array(buffer, keyAt + keyLength, valueLength);
    records.push({ key: new Uint8Array(buffer, keyAt, keyLength), value, timestamp });
  }
  return records;
}

/** The CRC-32 of the encoded records. `earlier` is that of the records before them. */
export function checksumOf(records: readonly ChangelogRecord[], earlier: number): number {
  return records.length > 0 ? crc32(encodeRecords(records), earlier) : earlier;
}

export function isIn(range: KeyGroupRange, { key }: ChangelogRecord): boolean {
  const keyGroup = key.length < 2 ? -1 : readKeyGroup(key);
  return keyGroup >= range.start && keyGroup < range.end;
}

/** What a changelog may add to each record. */
const RECORD_OVERHEAD_BYTES = 64;

/** The encoded records of a partition's next append. Its buffer grows on demand, and is used again. */
export class OpenBatch {
  bytes = 0;
  readonly #limitBytes: number;
  #buffer = Buffer.alloc(0);
  #records = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  fits(key: Uint8Array, value: Uint8Array | undefined): boolean {
    const overhead = (this.#records + 1) * RECORD_OVERHEAD_BYTES;
    return this.bytes + encodedLength(key, value) + overhead <= this.#limitBytes;
  }

  /** Also takes a record that does not fit, since one over the limit has to be sent alone. */
  add(key: Uint8Array, value: Uint8Array | undefined): void {
    const needed = this.bytes + encodedLength(key, value);
    if (needed > this.#buffer.length) {
      const grown = Buffer.allocUnsafeSlow(Math.max(needed, Math.min(2 * needed, this.#limitBytes)));
      this.#buffer.copy(grown, 0, 0, this.bytes);
      this.#buffer = grown;
    }
    this.bytes = writeRecord(this.#buffer, this.bytes, key, value);
    this.#records++;
  }

  /** Empties the batch. The returned bytes are valid until the next `add`. */
  take(): Buffer {
    const encoded = this.#buffer.subarray(0, this.bytes);
    this.bytes = this.#records = 0;
    if (this.#buffer.length > this.#limitBytes) this.#buffer = Buffer.alloc(0);
    return encoded;
  }
}
