import type { Cut } from '../../files/cut.js';
import { damaged, fillFromLocal } from '../../files/local-files.js';
import { sumOfSizes } from '../../format/handle.js';
import { readFragments } from '../../rocksdb/record-log.js';
import { gapIn, WriteCursor, writesOf, type Writes } from '../../rocksdb/write-log.js';
import { lacking } from '../local-engine.js';
import { ClearedRuns, type LogIndex } from './layers.js';

/** Reads a shard's logs into shared memory, and sorts what they leave standing. It refuses logs that lack writes. */
export async function indexLogs(shard: Cut, pathOf: (log: Cut['logs'][number]) => string): Promise<LogIndex> {
  const bytes = Buffer.from(new SharedArrayBuffer(sumOfSizes(shard.logs)));
  const cursor = new WriteCursor(bytes);
  const offsets: number[] = [];
  const logged: Writes[] = [];
  let used = 0;
  for (const log of shard.logs) {
    const framed = bytes.subarray(used, used + log.size);
    if (!(await fillFromLocal(pathOf(log), 0, framed))) throw damaged(pathOf(log));
    // Each fragment moves down over the headers before it, which joins the fragments of a record.
    let recordAt = used;
    readFragments(framed, 0, (payload, endsRecord) => {
      used += payload.copy(bytes, used);
      if (!endsRecord) return;
      logged.push(...writesOf(bytes.subarray(recordAt, used)));
      cursor.listInto(offsets, recordAt, used);
      recordAt = used;
    });
  }
  const gap = gapIn(shard, logged);
  if (gap) throw lacking(shard, gap);
  return { bytes, ...lastWrites(bytes, offsets) };
}

/** Goes from the newest write back, so that it knows the ranges that were deleted after each. */
function lastWrites(bytes: Buffer, offsets: readonly number[]): Omit<LogIndex, 'bytes'> {
  const cursor = new WriteCursor(bytes);
  const standing = { offsets: [] as number[], starts: [] as number[], ends: [] as number[] };
  let cleared = new ClearedRuns();
  for (let at = offsets.length - 1; at >= 0; at--) {
    const { kind, keyAt, keyEnd, valueAt, end } = cursor.moveTo(offsets[at]!);
    if (kind === 'deleteRange') {
      cleared = cleared.with({ gte: bytes.subarray(keyAt, keyEnd), lt: bytes.subarray(valueAt, end) });
    } else if (cleared.runs.length === 0 || !cleared.has(bytes.subarray(keyAt, keyEnd))) {
      standing.offsets.push(offsets[at]!);
      standing.starts.push(keyAt);
      standing.ends.push(keyEnd);
    }
  }
  const rows = sortKeys(bytes, standing.starts, standing.ends).map((index) => standing.offsets[index]!);
  return { rows, cleared: cleared.runs };
}

/** Three bytes make a digit. Each counts as its value plus one, and as zero past the key's end. */
const DIGIT_BYTES = 3;
const BYTE_BITS = 9;
const SUPERSEDED = 2 ** 32 - 1;

/**
 * Sorts the keys at `[starts[i], ends[i])` of `bytes`, and returns their indexes. Of equal keys, only the first is kept.
 *
 * A first read waits for this. Sorting by a few bytes at a time, as numbers, leaves the comparing to native code.
 */
export function sortKeys(bytes: Uint8Array, starts: readonly number[], ends: readonly number[]): Uint32Array {
  const entries = new BigUint64Array(starts.length);
  // An entry's low word is an index, and its high word the current digit of that key.
  const words = new Uint32Array(entries.buffer);
  for (let at = 0; at < starts.length; at++) words[2 * at] = at;

  const ties = [{ from: 0, to: starts.length, depth: 0 }];
  for (let tie; (tie = ties.pop());) {
    const { from, to, depth } = tie;
    let differ = false;
    for (let at = from; at < to; at++) {
      const index = words[2 * at]!;
      words[2 * at + 1] = digitAt(bytes, starts[index]! + depth, ends[index]!);
      differ ||= words[2 * at + 1] !== words[2 * from + 1];
    }
    if (differ) entries.subarray(from, to).sort();
    for (let first = from, next; first < to; first = next) {
      const digit = words[2 * first + 1]!;
      for (next = first + 1; next < to && words[2 * next + 1] === digit;) next++;
      const hasEnded = digit % 2 ** BYTE_BITS === 0;
      if (hasEnded) for (let at = first + 1; at < next; at++) words[2 * at] = SUPERSEDED;
      else if (next - first > 1) ties.push({ from: first, to: next, depth: depth + DIGIT_BYTES });
    }
  }
  let kept = 0;
  for (let at = 0; at < words.length; at += 2) if (words[at] !== SUPERSEDED) words[kept++] = words[at]!;
  return words.subarray(0, kept);
}

function digitAt(bytes: Uint8Array, start: number, end: number): number {
  let digit = 0;
  for (let at = start; at < start + DIGIT_BYTES; at++)
    digit = (digit << BYTE_BITS) | (at < end ? bytes[at]! + 1 : 0);
  return digit;
}
