import { checkIterable } from '../base/arguments.js';
import { type Run, startingWith } from '../rows/runs.js';
import { writeInteger } from '../format/key-encoding.js';
import type { Key } from '../format/key-groups.js';
import type { Rows } from './rows.js';
import { copyScratch, scratch } from './stored-key.js';
import type { ListState } from './types.js';

/**
 * An item's position comes from one counter that all of a backend's lists share, so a push need not read its
 * list's length. A restore continues from the highest counter among the handles that it takes keys from.
 * Otherwise, after a rescale, a new item could sort before an old one.
 */
export interface ListCounter {
  listSequence: number;
}

export class StoredLists<V, K extends Key> implements ListState<V, K> {
  readonly #rows: Rows<V>;
  readonly #counter: ListCounter;

  constructor(rows: Rows<V>, counter: ListCounter) {
    this.#rows = rows;
    this.#counter = counter;
  }

  push(key: K, value: V): void {
    const now = this.#rows.timeOfWrite();
    this.#append(key, this.#rows.encode(value), now);
  }

  pushAll(key: K, values: Iterable<V>): void {
    const rows = this.#rows;
    // A bad key or a closed backend is refused even when there are no values.
    rows.keyspace.assertUsable();
    rows.keys.write(key);
    // All are encoded before any is written, so that a failure leaves the list as it was.
    const payloads = Array.from(checkIterable('The values to push', values), (value) =>
      Buffer.from(rows.encode(value)),
    );
    const now = rows.timeOfWrite();
    for (const payload of payloads) this.#append(key, payload, now);
  }

  values(key: K): Iterable<V> {
    return this.#rows.scan(this.#run(key), (value) => value);
  }

  clear(key: K): void {
    this.#rows.clear(this.#run(key));
  }

  keys(): Iterable<K> {
    return this.#rows.distinctKeys();
  }

  #append(key: K, payload: Uint8Array, now: number): void {
    const rows = this.#rows;
    rows.put(writeInteger(scratch, rows.keys.write(key), this.#counter.listSequence++), payload, now);
  }

  #run(key: K): Run {
    return startingWith(copyScratch(this.#rows.keys.write(key)));
  }
}
