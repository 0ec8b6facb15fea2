// Key groups: ranges of them, and the hash that puts a key in one.
import { isUint8Array } from 'node:util/types';
import { checkInteger, checkFields } from '../base/options.js';
import { describe, invalid } from '../base/errors.js';

/** Key groups `[start, end)`. */
export interface KeyGroupRange {
  readonly start: number;
  readonly end: number;
}

/** One range, or any number of them. `[]` is no key group at all. */
export type Ranges = KeyGroupRange | readonly KeyGroupRange[];

export const DEFAULT_KEY_GROUPS = 128;
/** Of the job-wide grid of shards. */
export const DEFAULT_CELLS = 16;
export const MAX_KEY_GROUPS = 32768;

export function checkKeyGroups(keyGroups: unknown): number {
  return checkInteger('keyGroups', keyGroups, 1, MAX_KEY_GROUPS);
}

/** The key groups that a subtask owns, as in Flink. */
export function rangeOf(
  subtask: number,
  parallelism: number,
  keyGroups: number = DEFAULT_KEY_GROUPS,
): KeyGroupRange {
  checkInteger('parallelism', parallelism, 1, checkKeyGroups(keyGroups));
  checkInteger('subtask', subtask, 0, parallelism - 1);
  return {
    start: Math.ceil((subtask * keyGroups) / parallelism),
    end: Math.ceil(((subtask + 1) * keyGroups) / parallelism),
  };
}

/** Returns them sorted and joined, in a copy that the caller cannot change afterwards. */
export function checkRanges(ranges: Ranges, keyGroups: number): readonly KeyGroupRange[] {
  const checked = [ranges].flat().map((range) => {
    checkFields('range', range, { start: true, end: true });
    const start = checkInteger('range.start', range.start, 0, keyGroups - 1);
    return { start, end: checkInteger('range.end', range.end, start + 1, keyGroups) };
  });
  return Object.freeze(joinRanges(checked).map((range) => Object.freeze(range)));
}

/** The same key groups in as few ranges as can be, in order. The functions on lists of ranges take this form. */
export function joinRanges(ranges: readonly KeyGroupRange[]): KeyGroupRange[] {
  const joined: KeyGroupRange[] = [];
  for (const { start, end } of ranges.toSorted((a, b) => a.start - b.start)) {
    const touches = start <= (joined.at(-1)?.end ?? -1);
    joined.push(touches ? hull([joined.pop()!, { start, end }]) : { start, end });
  }
  return joined;
}

export function intersectAll(a: readonly KeyGroupRange[], b: readonly KeyGroupRange[]): KeyGroupRange[] {
  return a.flatMap((range) => b.flatMap((other) => intersect(range, other) ?? []));
}

/** What is left of `ranges` without `holes`. */
export function subtract(ranges: readonly KeyGroupRange[], holes: readonly KeyGroupRange[]): KeyGroupRange[] {
  const starts = [0, ...holes.map(({ end }) => end)];
  return intersectAll(
    ranges,
    starts.map((start, at) => ({ start, end: holes[at]?.start ?? Infinity })),
  );
}

export function isSame(a: readonly KeyGroupRange[], b: readonly KeyGroupRange[]): boolean {
  return (
    a.length === b.length && a.every(({ start, end }, at) => start === b[at]!.start && end === b[at]!.end)
  );
}

export function groupsOf(ranges: readonly KeyGroupRange[]): number[] {
  return ranges.flatMap((range) => Array.from({ length: widthOf(range) }, (_, at) => range.start + at));
}

export function groupsIn(ranges: readonly KeyGroupRange[]): number {
  return ranges.reduce((sum, range) => sum + widthOf(range), 0);
}

export function widthOf(range: KeyGroupRange): number {
  return range.end - range.start;
}

export function intersect(a: KeyGroupRange, b: KeyGroupRange): KeyGroupRange | undefined {
  const start = Math.max(a.start, b.start);
  const end = Math.min(a.end, b.end);
  return start < end ? { start, end } : undefined;
}

/** The smallest range that holds all of these. For none, it is `[0, 0)`. */
export function hull(ranges: readonly KeyGroupRange[]): KeyGroupRange {
  const first = ranges[0] ?? { start: 0, end: 0 };
  return ranges.reduce((a, b) => ({ start: Math.min(a.start, b.start), end: Math.max(a.end, b.end) }), first);
}

/** Cuts a range into `count` even parts, or into single key groups if it has fewer. */
export function split(range: KeyGroupRange, count: number): KeyGroupRange[] {
  const parts = Math.min(count, widthOf(range));
  return Array.from({ length: parts }, (_, index) => {
    const { start, end } = rangeOf(index, parts, widthOf(range));
    return { start: range.start + start, end: range.start + end };
  });
}

/** Says why the ranges do not cover `whole` exactly once, or returns undefined if they do. */
export function tilingFault(ranges: readonly KeyGroupRange[], whole: KeyGroupRange): string | undefined {
  let next = whole.start;
  for (const range of ranges.toSorted((a, b) => a.start - b.start)) {
    if (range.start > next) return `a gap at key groups ${formatRange({ start: next, end: range.start })}`;
    if (range.start < next) return `an overlap at key group ${range.start}`;
    next = range.end;
  }
  if (next < whole.end) return `a gap at key groups ${formatRange({ start: next, end: whole.end })}`;
  return next > whole.end ? `key groups beyond ${formatRange(whole)}` : undefined;
}

export function formatRange(ranges: Ranges): string {
  const parts = [ranges].flat().map(({ start, end }) => `[${start}, ${end})`);
  return parts.join(' ') || '[]';
}

// Flink's KeyGroupRangeAssignment: Java's hashCode, through one round of Murmur3, modulo the key groups.

/** Well-formed text, a safe integer, a signed 64-bit bigint, or bytes. `'1'`, `1` and `1n` are three keys. */
export type Key = string | number | bigint | Uint8Array;

export function keyGroupOf(key: Key, keyGroups: number = DEFAULT_KEY_GROUPS): number {
  return hashKey(key) % checkKeyGroups(keyGroups);
}

export function hasKey(ranges: readonly KeyGroupRange[], key: Key, keyGroups: number): boolean {
  const group = keyGroupOf(key, keyGroups);
  return ranges.some(({ start, end }) => start <= group && group < end);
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
    !isUint8Array(key) &&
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
