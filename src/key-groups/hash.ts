// Flink's KeyGroupRangeAssignment: Java's hashCode, through one round of Murmur3, modulo the key groups.
import { checkInteger } from '../base/arguments.js';
import { describe, invalid } from '../base/errors.js';
import { checkKeyGroups, DEFAULT_KEY_GROUPS } from './range.js';

/** Well-formed text, a safe integer, a signed 64-bit bigint, or bytes. `'1'`, `1` and `1n` are three keys. */
export type Key = string | number | bigint | Uint8Array;

export function keyGroupOf(key: Key, keyGroups: number = DEFAULT_KEY_GROUPS): number {
  return hashKey(key) % checkKeyGroups(keyGroups);
}

/** The subtask whose `rangeOf` holds the key. */
export function subtaskOf(key: Key, parallelism: number, keyGroups: number = DEFAULT_KEY_GROUPS): number {
  const keyGroup = keyGroupOf(key, keyGroups);
  return Math.floor((keyGroup * checkInteger('parallelism', parallelism, 1, keyGroups)) / keyGroups);
}

/** A non-negative 31-bit hash. Throws INVALID for what is not a key. */
export function hashKey(key: Key): number {
  if (typeof key === 'string') return murmur(hashString(key));
  checkKey(key);
  if (typeof key === 'number') return murmur((key | 0) === key ? key : key ^ Math.floor(key / 2 ** 32));
  if (typeof key === 'bigint') return murmur(Number(BigInt.asIntN(32, key ^ (key >> 32n))));
  let hash = 1;
  for (const byte of key) hash = (Math.imul(hash, 31) + ((byte << 24) >> 24)) | 0;
  return murmur(hash);
}

export function checkKey(key: unknown): asserts key is Key {
  if (typeof key === 'string') {
    if (/\p{Surrogate}/u.test(key)) {
      throw invalid(`The key ${describe(key)} holds half of a surrogate pair; call toWellFormed() on it`);
    }
  } else if (
    !Number.isSafeInteger(key) &&
    !(key instanceof Uint8Array) &&
    !(typeof key === 'bigint' && BigInt.asIntN(64, key) === key)
  ) {
    throw invalid(
      `A key must be a string, a safe integer, a 64-bit bigint or a Uint8Array, not ${describe(key)}`,
    );
  }
}

function hashString(key: string): number {
  let hash = 0;
  let bits = 0;
  for (let at = 0; at < key.length; at++) {
    const unit = key.charCodeAt(at);
    bits |= unit;
    hash = (Math.imul(hash, 31) + unit) | 0;
  }
  if (bits >= 0xd800) checkKey(key);
  return hash;
}

function murmur(hashCode: number): number {
  let code = Math.imul(hashCode, 0xcc9e2d51);
  code = Math.imul((code << 15) | (code >>> 17), 0x1b873593);
  code = (Math.imul((code << 13) | (code >>> 19), 5) + 0xe6546b64) ^ 4;
  code = Math.imul(code ^ (code >>> 16), 0x85ebca6b);
  code = Math.imul(code ^ (code >>> 13), 0xc2b2ae35);
  code ^= code >>> 16;
  return code >= 0 ? code : -code & 0x7fffffff; // Flink maps Integer.MIN_VALUE to 0.
}
