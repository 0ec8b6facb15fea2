// The rows that RocksDB holds. No other file knows their layout. All states share one key space:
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
// key-encoding.ts gives the form of keys, fields and integers. A row's value is one of
//
//   | 0 | payload |
//   | 1 | deadline: f64 BE | payload |
//
// The payload is what the state's codec made; a timer has none. Other first bytes are free for later use.
import { isName } from '../base/options.js';
import { asBuffer } from '../base/bytes.js';
import {
  keyGroupPrefix,
  MAX_ENCODED_KEY_BYTES,
  readInteger,
  readKey,
  readKeyGroup,
  skipKey,
  successorOf,
  writeInteger,
  writeKey,
} from './key-encoding.js';
import type { Key } from './key-groups.js';
import type { StateKind } from './types.js';

const KINDS = ['value', 'map', 'list', 'timers'] as const;
const INTEGER_BYTES = 8;

/** Every stored key is built here, to save allocating one. No user's code may run between building and use. */
export const scratch: Buffer = Buffer.allocUnsafeSlow(2 * MAX_ENCODED_KEY_BYTES + 512);

/** A copy of the first `length` bytes of `scratch`, for a key that must outlive the next one built. */
export function copyScratch(length: number): Buffer {
  const copy = Buffer.allocUnsafe(length);
  for (let at = 0; at < length; at++) copy[at] = scratch[at]!;
  return copy;
}

interface KeyOwner {
  /** The key's group. Throws INVALID for a key that the backend does not own. */
  groupOf(key: Key): number;
}

/** Builds and reads one state's stored keys. Each `write` method builds one in `scratch`, and returns its length. */
export class StateKeys {
  readonly name: string;
  readonly kind: StateKind;
  /** The offset in a stored key at which `rest`, in the diagram above, starts. */
  readonly restAt: number;
  /** The kind, name length and name. */
  readonly #tag: Buffer;
  readonly #owner: KeyOwner;

  constructor(name: string, kind: StateKind, owner: KeyOwner) {
    this.name = name;
    this.kind = kind;
    this.#tag = Buffer.from([KINDS.indexOf(kind) + 1, Buffer.byteLength(name), ...Buffer.from(name)]);
    this.restAt = 2 + this.#tag.length;
    this.#owner = owner;
  }

  /** The stored key of a value, or the start of those of a map or a list. */
  write(key: Key): number {
    return writeKey(scratch, this.writePrefix(this.#owner.groupOf(key)), key);
  }

  /** The stored key of any row. `place` is a map's field, an item's position or a timer's time. */
  writeRow(key: Key, place: Key | undefined): number {
    switch (this.kind) {
      case 'value':
        return this.write(key);
      case 'map':
        return writeKey(scratch, this.write(key), place!);
      case 'list':
        return writeInteger(scratch, this.write(key), place as number);
      case 'timers':
        this.writePrefix(this.#owner.groupOf(key));
        return writeKey(scratch, writeInteger(scratch, this.restAt, place as number), key);
    }
  }

  keyIn(storedKey: Buffer): Key {
    return readKey(storedKey, this.restAt + (this.kind === 'timers' ? INTEGER_BYTES : 0));
  }

  placeIn(storedKey: Buffer): Key | undefined {
    if (this.kind === 'map') return readKey(storedKey, skipKey(storedKey, this.restAt));
    if (this.kind === 'list') return positionIn(storedKey);
    return this.kind === 'timers' ? readInteger(storedKey, this.restAt) : undefined;
  }

  /** All of this state's rows in one key group. */
  inGroup(group: number): Run {
    return startingWith(Buffer.concat([keyGroupPrefix(group), this.#tag]));
  }

  /** The run that holds a key's rows. Timers are in order of time, so a key's are anywhere in its group. */
  ofKey(key: Key): Run {
    if (this.kind === 'timers') return this.inGroup(this.#owner.groupOf(key));
    return startingWith(copyScratch(this.write(key)));
  }

  /** The part of a key's map from the field `start` up to, and without, `end`. */
  ofFields(key: Key, start: Key | undefined, end: Key | undefined, reverse = false): Run {
    const { prefix, gte, lt } = this.ofKey(key);
    const at = (field: Key): Buffer => copyScratch(writeKey(scratch, prefix.length, field));
    return {
      prefix,
      gte: start === undefined ? gte : at(start),
      lt: end === undefined ? lt : at(end),
      reverse,
    };
  }

  /** What all of this state's stored keys in one key group start with. */
  writePrefix(group: number): number {
    const tag = this.#tag;
    scratch[0] = group >> 8;
    scratch[1] = group;
    for (let at = 0; at < tag.length; at++) scratch[2 + at] = tag[at]!;
    return this.restAt;
  }
}

/** The state that a stored key belongs to. Undefined if the bytes are no stored key. */
export function stateOf(storedKey: Uint8Array): { name: string; kind: StateKind } | undefined {
  const kind = kindOf(storedKey);
  const restAt = statePrefixLength(storedKey);
  const name = asBuffer(storedKey).toString('utf8', 4, restAt);
  const hasRest = storedKey.length > restAt + (kind === 'list' ? INTEGER_BYTES : 0);
  return kind && isName(name) && hasRest ? { name, kind } : undefined;
}

/** Whether a stored key belongs to the same state as a prefix, in whichever key group. */
export function isOfState(prefix: Buffer, storedKey: Uint8Array): boolean {
  for (let at = 2; at < prefix.length; at++) if (prefix[at] !== storedKey[at]) return false;
  return true;
}

/** The position of a list's item. */
export function positionIn(storedKey: Uint8Array): number {
  return readInteger(asBuffer(storedKey), storedKey.length - INTEGER_BYTES);
}

/** The stored key of the item at a position of the list with this prefix. */
export function itemAt(prefix: Buffer, position: number): Buffer {
  const storedKey = Buffer.concat([prefix], prefix.length + INTEGER_BYTES);
  writeInteger(storedKey, prefix.length, position);
  return storedKey;
}

/** The bytes of a key from `start` on, as a character for each. Such strings sort as the bytes do. */
export function textOf(storedKey: Uint8Array, start = 0): string {
  return asBuffer(storedKey).toString('latin1', start);
}

function kindOf(storedKey: Uint8Array): StateKind | undefined {
  return KINDS[storedKey[2]! - 1];
}

// A run is the rows whose stored keys share a prefix. Every scan reads runs, of one of two sorts:
//
//   | key group | kind | name length | name |          one state's rows in one key group
//   | key group | kind | name length | name | key |    one key's map or list

/** A run, or the part of it in `[gte, lt)`. */
export interface Run {
  readonly prefix: Buffer;
  readonly gte: Buffer;
  readonly lt: Buffer;
  readonly reverse?: boolean | undefined;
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

export function groupOfRun({ prefix }: Run): number {
  return readKeyGroup(prefix);
}

type Bounds = { readonly gte: Uint8Array; readonly lt: Uint8Array };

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
  const kind = kindOf(storedKey);
  return kind === 'map' || kind === 'list' ? skipKey(storedKey, statePrefixLength(storedKey)) : undefined;
}

/** Two keys that no row has, just below and just above all of this row's state in its key group. */
export function keysAround(storedKey: Uint8Array, lengthBelow: number): [below: Buffer, above: Buffer] {
  const prefix = storedKey.subarray(0, statePrefixLength(storedKey));
  return [Buffer.concat([prefix], lengthBelow), Buffer.concat([prefix, Uint8Array.of(0xff)])];
}

/** Whether a run's prefix is that of one key's list. */
export function isList(prefix: Uint8Array): boolean {
  return kindOf(prefix) === 'list' && prefix.length > statePrefixLength(prefix);
}

// A row's value.

/** The largest payload that is accepted. */
export const MAX_VALUE_BYTES = 64 * 2 ** 20;

/** The deadline of a value that does not expire. */
export const NEVER = Infinity;

export function storedLength(payload: Uint8Array, deadline: number): number {
  return (deadline === NEVER ? 1 : 9) + payload.length;
}

export function writeValue(target: Buffer, at: number, payload: Uint8Array, deadline: number): void {
  if (deadline === NEVER) {
    target[at] = 0;
    target.set(payload, at + 1);
  } else {
    target[at] = 1;
    target.set(payload, target.writeDoubleBE(deadline, at + 1));
  }
}

export function deadlineOf(source: Uint8Array, at: number): number {
  return source[at] === 0 ? NEVER : asBuffer(source).readDoubleBE(at + 1);
}

export function payloadAt(source: Buffer, at: number): number {
  return at + (source[at] === 0 ? 1 : 9);
}

export function hasPassed(deadline: number, now: number): boolean {
  return deadline <= now && deadline !== NEVER;
}
