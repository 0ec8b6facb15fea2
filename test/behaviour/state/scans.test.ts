// Scans against a model, over few enough rows that indexes are made, shortened and dropped, and with
// iterators left open across writes.
import fc from 'fast-check';
import type { Backend, MapState } from 'keygroups';
import { expect, it } from 'vitest';
import { emptyBackend } from '../../support/cluster.js';

const SEED = Number(process.env['SEED'] ?? 1);
const STEPS = Number(process.env['STEPS'] ?? 2500);

type Entry = [number, number];

/** An iterator, and what it has yet to yield. */
interface Open {
  readonly iterator: Iterator<unknown>;
  readonly expected: unknown[];
}

class History {
  readonly #backend: Backend;
  readonly #map: MapState<number, number, number>;
  readonly #model = [0, 1, 2].map(() => new Map<number, number>());
  readonly #random: (below: number) => number;
  readonly #fields: number;
  readonly #open: Open[] = [];
  /** The keys in the order that `keys()` gives them. */
  readonly #order: number[];
  #version = 0;

  constructor(backend: Backend, fields: number) {
    const numbers = fc.sample(fc.noBias(fc.nat()), { seed: SEED, numRuns: 99_991 });
    let at = 0;
    this.#random = (below) => numbers[at++ % numbers.length]! % below;
    this.#backend = backend;
    this.#fields = fields;
    this.#map = backend.map('m');
    // These states' rows lie before and after the map's in every key group.
    for (const key of this.#model.keys()) for (const name of ['l', 'n']) backend.map(name).set(key, 0, 0);
    this.#order = [...backend.map<number, number, number>('l').keys()];
  }

  step(): void {
    const random = this.#random;
    const key = random(3);
    const rows = this.#model[key]!;
    const range = random(2) ? {} : { start: random(this.#fields), end: random(2 * this.#fields) };
    const choice = random(100);
    if (choice < 45) {
      for (let count = 1 + random(20); count > 0; count--) {
        const field = random(this.#fields);
        if (choice < 30) this.#map.set(key, field, ++this.#version);
        else this.#map.delete(key, field);
        if (choice < 30) rows.set(field, this.#version);
        else rows.delete(field);
      }
    } else if (choice < 47) {
      this.#map.clear(key, range);
      for (const [field] of within(rows, range)) rows.delete(field);
    } else if (choice < 72) {
      const reverse = random(2) === 0;
      const expected = reverse ? within(rows, range).reverse() : within(rows, range);
      this.#start(this.#map.entries(key, { ...range, reverse }), expected);
    } else if (choice < 77) {
      this.#start(
        this.#map.keys(),
        this.#order.filter((other) => this.#model[other]!.size > 0),
      );
    } else if (choice === 77 && random(10) === 0) {
      this.#backend.drop('m');
      for (const dropped of this.#model) dropped.clear();
    } else if (this.#open.length > 0) {
      this.#advance(this.#open.splice(random(this.#open.length), 1)[0]!);
    }
  }

  finish(): void {
    for (const open of this.#open.splice(0)) take(open, Infinity);
  }

  #start(items: Iterable<unknown>, expected: unknown[]): void {
    this.#advance({ iterator: items[Symbol.iterator](), expected });
  }

  #advance(open: Open): void {
    const choice = this.#random(5);
    if (choice === 0) return take(open, Infinity);
    take(open, this.#random(choice === 1 ? 2 : 50));
    if (choice === 1 || this.#open.length > 40) open.iterator.return!();
    else this.#open.push(open);
  }
}

function within(rows: Map<number, number>, { start = -Infinity, end = Infinity }): Entry[] {
  return [...rows].filter(([field]) => field >= start && field < end).sort(([a], [b]) => a - b);
}

function take({ iterator, expected }: Open, count: number): void {
  const taken: unknown[] = [];
  for (let next; taken.length < count && !(next = iterator.next()).done;) taken.push(next.value);
  expect(JSON.stringify(taken)).toBe(JSON.stringify(expected.splice(0, count)));
}

it.each([
  { fields: 50, keyGroups: 1, memoryBytes: 2 ** 24 },
  { fields: 400, keyGroups: 8, memoryBytes: 2 ** 24, writeBackRows: 100 },
  { fields: 400, keyGroups: 8, memoryBytes: 2 ** 17 },
])('every scan shows the state as it was at its call, with %o', async ({ fields, ...options }) => {
  const backend = await emptyBackend({ shards: 1, ...options });
  const history = new History(backend, fields);
  for (let step = 1; step <= STEPS; step++) {
    history.step();
    if (step % 1300 === 0) await backend.compact(); // Open scans go on in the database that replaces theirs.
  }
  history.finish();
  expect(backend.stats().openIterators).toBe(0);
});
