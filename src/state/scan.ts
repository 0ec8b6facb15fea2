import { Cursor } from '../rows/cursor.js';
import type { Keyspace } from '../rows/keyspace.js';
import type { Run } from '../rows/runs.js';
import type { StateKeys } from './stored-key.js';

export const SKIP: unique symbol = Symbol('skip');

/** Turns the cursor's row into an item, or into SKIP, and moves the cursor forward. */
export type Step<T> = (cursor: Cursor) => T | typeof SKIP;

/** The items in one run, as they are now. */
export function scanRun<T>(keyspace: Keyspace, run: Run, step: Step<T>): Iterable<T> {
  return new Scan(keyspace, [new Cursor(keyspace.scansOf(run.prefix), run)], step);
}

/**
 * The items of one state over every owned key group, as they are now. Each key group is read by itself, so
 * the scan never steps through the rows or tombstones of the states that lie between.
 */
export function scanState<T>(keyspace: Keyspace, keys: StateKeys, step: Step<T>): Iterable<T> {
  const cursors = keyspace
    .allScans()
    .map((scans) => new Cursor(scans, keys.inGroup(scans.range.start), scans.range.end - 1));
  return new Scan(keyspace, cursors, step);
}

function closeAll(cursors: Cursor[]): void {
  for (const cursor of cursors.splice(0)) cursor.close();
}

/** Closes the cursors of a scan that was dropped without being finished or broken off. */
const abandoned = new FinalizationRegistry(closeAll);

class Scan<T> implements IterableIterator<T> {
  readonly #keyspace: Keyspace;
  readonly #cursors: Cursor[];
  readonly #step: Step<T>;
  readonly #registered: boolean;

  constructor(keyspace: Keyspace, cursors: Cursor[], step: Step<T>) {
    this.#keyspace = keyspace;
    this.#cursors = cursors;
    this.#step = step;
    this.#registered = cursors.some((cursor) => cursor.isOpen);
    if (this.#registered) abandoned.register(this, cursors, this);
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
      this.return();
      this.#keyspace.failed(error);
    }
    return this.return();
  }

  return(): IteratorResult<T> {
    closeAll(this.#cursors);
    // The registry only lets go between turns of the event loop, so a long loop of scans would fill memory.
    if (this.#registered) abandoned.unregister(this);
    return { done: true, value: undefined };
  }
}
