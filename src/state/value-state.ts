import { describe, invalid } from '../base/errors.js';
import type { Key } from '../key-groups/hash.js';
import { prefetch } from '../buffer/prefetch.js';
import type { Rows } from './rows.js';
import { scanState } from './scan.js';
import { copyScratch, scratch } from './stored-key.js';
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

  delete(key: K): void {
    this.#rows.keyspace.delete(scratch, this.#rows.keys.write(key));
  }

  entries(): Iterable<[K, V]> {
    const rows = this.#rows;
    return scanState(rows.keyspace, rows.keys, (cursor) => rows.takeEntry<K>(cursor, rows.keys.restAt));
  }

  async prefetch(keys: Iterable<K>): Promise<void> {
    if (typeof keys !== 'object' || typeof keys?.[Symbol.iterator] !== 'function') {
      throw invalid(`prefetch takes an array or other iterable of keys, not ${describe(keys)}`);
    }
    return prefetch(this.#rows.keyspace, this.#storedKeys(keys));
  }

  *#storedKeys(keys: Iterable<K>): Generator<Buffer> {
    for (const key of keys) yield copyScratch(this.#rows.keys.write(key));
  }
}
