// What the state should hold, in plain Maps. It shares no code with the engine.
import type { Key, StateKind } from 'keygroups';

/** Names that are prefixes of each other, within a kind and across kinds. */
export const NAMES = {
  value: ['a', 'a\0'],
  map: ['ab', 'a\u0001'],
  list: ['abc', 'a '],
  timers: ['abcd', 'é'],
} as const satisfies Record<StateKind, readonly string[]>;

const STRINGS = ['', '\0', '\u0001', 'a', 'a\0', 'ab', '1', '\uffff', '😀'];
const INTEGERS = [0, 1, -1, 2 ** 31, Number.MIN_SAFE_INTEGER, 1n, -(2n ** 63n), 2n ** 63n - 1n];
const BYTES = [[], [0], [1], [1, 1], [97], [255], [255, 255]].map((bytes) => new Uint8Array(bytes));
const AWKWARD_KEYS: Key[] = [...STRINGS, ...INTEGERS, ...BYTES];
export const AWKWARD_COUNT = AWKWARD_KEYS.length;

/** Keys and fields go by number: the awkward ones first, then as many of each type as are wanted. */
export function keyAt(index: number): Key {
  const types = [`key ${index}`, -index, BigInt(index), new Uint8Array([index >> 8, index, 0])];
  return AWKWARD_KEYS[index] ?? types[index % types.length]!;
}

export function show(key: Key): string {
  return `${typeof key} ${String(key)}`;
}

/** Integers by value, then strings by code point, then bytes. */
export function compareKeys(a: Key, b: Key): number {
  const rank = (key: Key): number => (typeof key === 'string' ? 1 : typeof key === 'object' ? 2 : 0);
  if (rank(a) !== rank(b)) return rank(a) - rank(b);
  if (rank(a) > 0) return Buffer.compare(Buffer.from(a as string), Buffer.from(b as string));
  return a < b ? -1 : a > b ? 1 : Number(typeof a === 'bigint') - Number(typeof b === 'bigint');
}

export interface Cell {
  readonly value: string;
  readonly deadline: number;
}

/** By key, then by slot: 0 for a value, a map's field, a list item's serial number, a timer's time. */
type Contents = Map<number, Map<number, Cell>>;

export class Model {
  readonly #states = new Map<string, Contents>();

  get names(): string[] {
    return [...this.#states.keys()].sort();
  }

  open(name: string): Contents {
    if (!this.#states.has(name)) this.#states.set(name, new Map());
    return this.#states.get(name)!;
  }

  slots(name: string, key: number): Map<number, Cell> {
    const contents = this.open(name);
    if (!contents.has(key)) contents.set(key, new Map());
    return contents.get(key)!;
  }

  /** In the order in which the slots were first filled. */
  live(name: string, key: number, now: number): [slot: number, value: string][] {
    return [...this.slots(name, key)]
      .filter(([, cell]) => cell.deadline > now)
      .map(([slot, cell]) => [slot, cell.value]);
  }

  drop(name: string): void {
    this.#states.delete(name);
  }

  copy(): Model {
    const copy = new Model();
    for (const [name, contents] of this.#states) {
      copy.#states.set(name, new Map([...contents].map(([key, slots]) => [key, new Map(slots)])));
    }
    return copy;
  }
}
