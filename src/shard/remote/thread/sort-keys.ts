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
