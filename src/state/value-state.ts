import { checkIterable } from '../base/arguments.js';
import { describe, invalid } from '../base/errors.js';
import { prefetch } from '../rows/prefetch.js';
import type { Key } from '../format/key-groups.js';
import type { Rows } from './rows.js';
import { copyScratch } from './stored-key.js';
import type { ValueState } from './types.js';

export class StoredValues<V, K extends Key> implements ValueState<V, K> {
  readonly #rows: Rows<V>;

  constructor(rows: Rows<V>) {
    this.#rows = rows;
  }

  get(key: K): V | undefined {
    return this.#rows.get(this.#rows.keys.write(key));
  }

  set(key: K, value: V): void {
    const rows = this.#rows;
    const now = rows.timeOfWrite();
    const payload = rows.encode(value);
    rows.put(rows.keys.write(key), payload, now);
  }

  update(key: K, change: (value: V | undefined) => V): V {
    if (typeof change !== 'function') throw invalid(`update takes a function, not ${describe(change)}`);
    const value = change(this.#rows.peek(this.#rows.keys.write(key)));
    // The default codec would store a promise as `{}`.
    if (value instanceof Promise)
      throw invalid("update's function returned a promise; await the result first, then update");
    this.set(key, value);
    return value;
  }

  delete(key: K): void {
    this.#rows.delete(this.#rows.keys.write(key));
  }

  entries(): Iterable<[K, V]> {
    return this.#rows.entries();
  }

  async prefetch(keys: Iterable<K>): Promise<void> {
    return prefetch(this.#rows.keyspace, this.#storedKeys(checkIterable('The keys to prefetch', keys)));
  }

  *#storedKeys(keys: Iterable<K>): Generator<Buffer> {
    for (const key of keys) yield copyScratch(this.#rows.keys.write(key));
  }
}
