import { readKeyGroup } from '../key-groups/key-encoding.js';
import type { Bounds } from '../shard/engine.js';
import { Cursor } from './cursor.js';
import type { Keyspace } from '../buffer/keyspace.js';
import type { StateKeys } from './stored-key.js';

export const SKIP: unique symbol = Symbol('skip');

/** Turns the cursor's row into an item, or into SKIP, and moves the cursor forward. */
export type Step<T> = (cursor: Cursor) => T | typeof SKIP;

/** The items in a run of keys within one key group, as they are now. */
export function scanRun<T>(keyspace: Keyspace, bounds: Bounds, step: Step<T>): Iterable<T> {
  const shard = keyspace.settled(bounds.gte);
  const empty = Buffer.compare(bounds.gte, bounds.lt) >= 0;
  return new Scan(keyspace, empty ? [] : [new Cursor(shard, bounds, 32)], step);
}

/** The items of one state over every owned key group, as they are now. */
export function scanState<T>(keyspace: Keyspace, keys: StateKeys, step: Step<T>): Iterable<T> {
  keyspace.flush();
  const cursors: Cursor[] = [];
  try {
    for (const shard of keyspace.shards.all) {
      const { range } = shard;
      const bounds = { gte: keys.inGroup(range.start).gte, lt: keys.inGroup(range.end - 1).lt };
      cursors.push(new Cursor(shard, bounds, 8));
    }
  } catch (error) {
    closeAll(cursors);
    throw error;
  }
  return new Scan(keyspace, cursors, (cursor) => {
    const side = keys.compare(cursor.key);
    if (side === 0) return step(cursor);
    cursor.seek(keys.inGroup(readKeyGroup(cursor.key) + (side < 0 ? 0 : 1)).gte);
    return SKIP;
  });
}

function closeAll(cursors: Cursor[]): void {
  for (const cursor of cursors.splice(0)) cursor.close();
}

/** Releases the iterators of a scan that was dropped without being finished or broken off. */
const abandoned = new FinalizationRegistry(closeAll);

class Scan<T> implements IterableIterator<T> {
  readonly #keyspace: Keyspace;
  readonly #cursors: Cursor[];
  readonly #step: Step<T>;

  constructor(keyspace: Keyspace, cursors: Cursor[], step: Step<T>) {
    this.#keyspace = keyspace;
    this.#cursors = cursors;
    this.#step = step;
    if (cursors.some((cursor) => cursor.holdsIterator)) abandoned.register(this, cursors);
  }

  [Symbol.iterator](): this {
    return this;
  }

  next(): IteratorResult<T> {
    try {
      for (let cursor; (cursor = this.#cursors[0]); this.#cursors.shift()) {
        this.#keyspace.assertUsable();
        while (cursor.load()) {
          const value = this.#step(cursor);
          if (value !== SKIP) return { done: false, value };
        }
      }
    } catch (error) {
      closeAll(this.#cursors);
      throw error;
    }
    return { done: true, value: undefined };
  }

  return(): IteratorResult<T> {
    closeAll(this.#cursors);
    return { done: true, value: undefined };
  }
}
