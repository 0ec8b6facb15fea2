// Keys and map fields as bytes. No encoding is a prefix of another, and they sort as their keys do.
//
//   integer  | 0x10 | i64 BE, sign bit flipped | 0 for a number, 1 for a bigint |
//   string   | 0x20 | UTF-8, escaped | 0x00 |
//   bytes    | 0x30 | bytes, escaped | 0x00 |
//
// Escaping writes 0x00 as 01 01 and 0x01 as 01 02, so that 0x00 only ever ends a key.
import { invalid } from '../base/errors.js';
import { checkKey, type Key, type KeyGroupRange } from './key-groups.js';

/** Of a key or a map field, before escaping. */
export const MAX_KEY_BYTES = 16 * 1024;
export const MAX_ENCODED_KEY_BYTES = 2 * MAX_KEY_BYTES + 2;

const INTEGER = 0x10;
const STRING = 0x20;
const BYTES = 0x30;

/** The first stored key of a key group, and the end of the one before. Every stored key starts so. */
export function keyGroupPrefix(keyGroup: number): Buffer {
  return Buffer.from([keyGroup >> 8, keyGroup & 0xff]);
}

export function readKeyGroup(storedKey: Uint8Array, at = 0): number {
  return (storedKey[at]! << 8) | storedKey[at + 1]!;
}

/** Writes a key at `at`, where there is room for the largest, and returns where it ends. */
export function writeKey(target: Buffer, at: number, key: Key): number {
  if (typeof key === 'string') return writeString(target, at, key);
  checkKey(key);
  if (typeof key === 'object') return writeEscaped(target, at, BYTES, key);
  target[at] = INTEGER;
  if (typeof key === 'number') writeInteger(target, at + 1, key);
  else target.writeBigUInt64BE(key + 2n ** 63n, at + 1);
  target[at + 9] = typeof key === 'number' ? 0 : 1;
  return at + 10;
}

function writeString(target: Buffer, at: number, key: string): number {
  if (key.length > MAX_KEY_BYTES) throw tooLong(key.length);
  let end = at + 1;
  for (let index = 0; index < key.length; index++) {
    const unit = key.charCodeAt(index);
    if (unit < 2 || unit > 0x7f) {
      checkKey(key);
      return writeEscaped(target, at, STRING, Buffer.from(key));
    }
    target[end++] = unit;
  }
  target[at] = STRING;
  target[end] = 0;
  return end + 1;
}

function writeEscaped(target: Buffer, at: number, tag: number, bytes: Uint8Array): number {
  if (bytes.length > MAX_KEY_BYTES) throw tooLong(bytes.length);
  target[at++] = tag;
  for (const byte of bytes) {
    if (byte < 2) target[at++] = 1;
    target[at++] = byte < 2 ? byte + 1 : byte;
  }
  target[at] = 0;
  return at + 1;
}

function tooLong(bytes: number): Error {
  return invalid(`A key or field of ${bytes} bytes is over the limit of ${MAX_KEY_BYTES}; use a hash of it`);
}

/** Where the key that starts at `at` ends. */
export function skipKey(source: Uint8Array, at: number): number {
  if (source[at] === INTEGER) return at + 10;
  let end = at + 1;
  while (source[end]) end++;
  return end + 1;
}

export function readKey(source: Buffer, at: number): Key {
  if (source[at] === INTEGER) {
    return source[at + 9] === 0 ? readInteger(source, at + 1) : source.readBigUInt64BE(at + 1) - 2n ** 63n;
  }
  let end = at + 1;
  while (source[end]! > 1) end++;
  if (source[at] === STRING && source[end] === 0) return source.toString('utf8', at + 1, end);

  end = skipKey(source, at) - 1;
  const bytes = new Uint8Array(end - at - 1);
  let length = 0;
  for (let index = at + 1; index < end; index++) {
    bytes[length++] = source[index] === 1 ? source[++index]! - 1 : source[index]!;
  }
  return source[at] === STRING ? Buffer.from(bytes.buffer, 0, length).toString() : bytes.slice(0, length);
}

/** A safe integer in 8 bytes that sort numerically. */
export function writeInteger(target: Buffer, at: number, value: number): number {
  target.writeInt32BE(Math.floor(value / 2 ** 32) ^ 0x80000000, at);
  return target.writeInt32BE(value | 0, at + 4);
}

export function readInteger(source: Buffer, at: number): number {
  return (source.readInt32BE(at) ^ 0x80000000) * 2 ** 32 + source.readUInt32BE(at + 4);
}

/** The lowest key above this one. */
export function successorOf(storedKey: Uint8Array): Buffer {
  return Buffer.concat([storedKey], storedKey.length + 1);
}

/** The bounds that hold every key of these key groups. */
export function boundsOf(range: KeyGroupRange): { gte: Uint8Array; lt: Uint8Array } {
  return { gte: keyGroupPrefix(range.start), lt: keyGroupPrefix(range.end) };
}

/** The key groups that a run of keys reaches into. A bare prefix is no key: as `last`, it is left out. */
export function rangeBetween(first: Uint8Array, last: Uint8Array): KeyGroupRange {
  const end = readKeyGroup(last) + (last.length > 2 ? 1 : 0);
  return { start: Math.min(readKeyGroup(first), end - 1), end };
}
