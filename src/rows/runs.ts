// A run is the rows whose stored keys share a prefix. Every scan reads runs, of one of two sorts:
//
//   | key group | kind | name length | name |          one state's rows in one key group
//   | key group | kind | name length | name | key |    one key's map or list
//
// state/stored-key.ts gives the whole of a stored key.
import { skipKey, successorOf } from '../format/key-encoding.js';
import type { StateKind } from '../format/types.js';
import type { Bounds } from '../shards/engine.js';

export const KIND_BYTES: Record<StateKind, number> = { value: 1, map: 2, list: 3, timers: 4 };

/** A run, or the part of it that is within the bounds. */
export interface Run extends Bounds {
  readonly prefix: Buffer;
  readonly gte: Buffer;
  readonly lt: Buffer;
}

export function startingWith(prefix: Buffer): Run {
  // A prefix ends in a name or a key, and neither ends in 0xff, so the last byte cannot overflow.
  const lt = Buffer.from(prefix);
  lt[lt.length - 1]!++;
  return { prefix, gte: prefix, lt, reverse: false };
}

/** The part of `run` that a read has yet to reach when it has returned `storedKey`. */
export function restAfter({ prefix, gte, lt, reverse }: Run, storedKey: Buffer): Run {
  return reverse
    ? { prefix, gte, lt: storedKey, reverse }
    : { prefix, gte: successorOf(storedKey), lt, reverse };
}

export function isEmpty({ gte, lt }: Bounds): boolean {
  return Buffer.compare(gte, lt) >= 0;
}

export function contains({ gte, lt }: Bounds, storedKey: Uint8Array): boolean {
  return Buffer.compare(gte, storedKey) <= 0 && Buffer.compare(storedKey, lt) < 0;
}

export function overlap(a: Bounds, b: Bounds): boolean {
  return Buffer.compare(a.gte, b.lt) < 0 && Buffer.compare(b.gte, a.lt) < 0;
}

/** The length of the prefix that a row shares with the rest of its state in its key group. */
export function statePrefixLength(storedKey: Uint8Array): number {
  return 4 + storedKey[3]!;
}

/** The length of the prefix that a row shares with the rest of its map or list, if it is in one. */
export function keyPrefixLength(storedKey: Uint8Array): number | undefined {
  const kind = storedKey[2];
  if (kind !== KIND_BYTES.map && kind !== KIND_BYTES.list) return undefined;
  return skipKey(storedKey, statePrefixLength(storedKey));
}

/** Whether a run's prefix is that of one key's list. */
export function isList(prefix: Uint8Array): boolean {
  return prefix[2] === KIND_BYTES.list && prefix.length > statePrefixLength(prefix);
}
