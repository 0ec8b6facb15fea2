import { checkFields } from '../base/options.js';
import { checkInteger } from '../base/arguments.js';

/** Key groups `[start, end)`. */
export interface KeyGroupRange {
  readonly start: number;
  readonly end: number;
}

export const DEFAULT_KEY_GROUPS = 128;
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

/** Returns a copy that the caller cannot change afterwards. */
export function checkRange(range: KeyGroupRange, keyGroups: number): KeyGroupRange {
  checkFields('range', range, { start: true, end: true });
  const start = checkInteger('range.start', range.start, 0, keyGroups - 1);
  return Object.freeze({ start, end: checkInteger('range.end', range.end, start + 1, keyGroups) });
}

export function widthOf(range: KeyGroupRange): number {
  return range.end - range.start;
}

export function intersect(a: KeyGroupRange, b: KeyGroupRange): KeyGroupRange | undefined {
  const start = Math.max(a.start, b.start);
  const end = Math.min(a.end, b.end);
  return start < end ? { start, end } : undefined;
}

/** The smallest range that holds all of these. */
export function hull(ranges: readonly KeyGroupRange[]): KeyGroupRange {
  return ranges.reduce((a, b) => ({ start: Math.min(a.start, b.start), end: Math.max(a.end, b.end) }));
}

/** The parts of `range` below and above `hole`. */
export function subtract(range: KeyGroupRange, hole: KeyGroupRange): KeyGroupRange[] {
  return [
    { start: range.start, end: Math.min(range.end, hole.start) },
    { start: Math.max(range.start, hole.end), end: range.end },
  ].filter((part) => part.start < part.end);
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

export function formatRange(range: KeyGroupRange): string {
  return `[${range.start}, ${range.end})`;
}
