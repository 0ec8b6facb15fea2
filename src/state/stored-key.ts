// The keys that RocksDB holds. All states share one key space:
//
//   | key group: u16 BE | kind: u8 | name length: u8 | name: UTF-8 | rest |
//
//   kind 1, value    rest: | key |
//   kind 2, map      rest: | key | field |
//   kind 3, list     rest: | key | position: 8 bytes |
//   kind 4, timers   rest: | time: 8 bytes | key |
//
// The key group comes first, so that a range of key groups is one contiguous range of keys. The name is stored
// in full: a number in its place would differ between backends, and a rescale could not merge their rows.
// key-encoding.ts gives the form of keys, fields and integers.
import { describe, invalid } from '../base/errors.js';
import { KIND_BYTES, type Run, startingWith } from '../rows/runs.js';
import { keyGroupPrefix, MAX_ENCODED_KEY_BYTES, writeKey } from '../format/key-encoding.js';
import { formatRange, hashKey, type Key, type KeyGroupRange } from '../format/key-groups.js';
import type { StateKind } from '../format/types.js';

/** Every stored key is built here, to save allocating one. No user's code may run between building and use. */
export const scratch: Buffer = Buffer.allocUnsafeSlow(2 * MAX_ENCODED_KEY_BYTES + 512);

/** Builds one state's stored keys. */
export class StateKeys {
  /** The offset in a stored key at which `rest`, in the diagram above, starts. */
  readonly restAt: number;
  /** The kind, name length and name. */
  readonly #tag: Buffer;
  readonly #keyGroups: number;
  readonly #range: KeyGroupRange;

  constructor(name: string, kind: StateKind, keyGroups: number, range: KeyGroupRange) {
    this.#tag = Buffer.concat([Buffer.from([KIND_BYTES[kind], Buffer.byteLength(name)]), Buffer.from(name)]);
    this.restAt = 2 + this.#tag.length;
    this.#keyGroups = keyGroups;
    this.#range = range;
  }

  /**
   * Writes the stored key up to the end of `key` into `scratch`, leaving `gap` bytes before `key`, and
   * returns its length. Throws INVALID for a key that this backend does not own.
   */
  write(key: Key, gap = 0): number {
    const group = hashKey(key) % this.#keyGroups;
    if (group < this.#range.start || group >= this.#range.end) {
      throw invalid(
        `The key ${describe(key)} is in key group ${group}, outside this backend's ` +
          `${formatRange(this.#range)}; route keys with subtaskOf()`,
      );
    }
    const tag = this.#tag;
    scratch[0] = group >> 8;
    scratch[1] = group;
    for (let at = 0; at < tag.length; at++) scratch[2 + at] = tag[at]!;
    return writeKey(scratch, this.restAt + gap, key);
  }

  /** All of this state's keys in one key group. */
  inGroup(group: number): Run {
    return startingWith(Buffer.concat([keyGroupPrefix(group), this.#tag]));
  }
}

/** A copy of the first `length` bytes of `scratch`, for a key that must outlive the next one built. */
export function copyScratch(length: number): Buffer {
  const copy = Buffer.allocUnsafe(length);
  for (let at = 0; at < length; at++) copy[at] = scratch[at]!;
  return copy;
}
