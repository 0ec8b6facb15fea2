import { checkObject } from '../base/arguments.js';
import type { Key } from '../key-groups/hash.js';
import { writeKey } from '../key-groups/key-encoding.js';
import type { Rows } from './rows.js';
import { scanRun } from './scan.js';
import { copyScratch, scratch, startingWith } from './stored-key.js';
import type { MapState } from './types.js';

export class StoredMaps<F extends Key, V, K extends Key> implements MapState<F, V, K> {
  readonly #rows: Rows<V>;

  constructor(rows: Rows<V>) {
    this.#rows = rows;
  }

  get(key: K, field: F): V | undefined {
    return this.#rows.get(this.#write(key, field));
  }

  set(key: K, field: F, value: V): void {
    const rows = this.#rows;
    const now = rows.timeOfWrite();
    const payload = rows.encode(value);
    rows.put(this.#write(key, field), payload, now);
  }

  delete(key: K, field: F): void {
    this.#rows.keyspace.delete(scratch, this.#write(key, field));
  }

  entries(key: K, range: { start?: F | undefined; end?: F | undefined } = {}): Iterable<[F, V]> {
    const rows = this.#rows;
    const { start, end } = checkObject('range', range);
    const fieldAt = rows.keys.write(key);
    const all = startingWith(copyScratch(fieldAt));
    const bounds = {
      gte: start === undefined ? all.gte : copyScratch(writeKey(scratch, fieldAt, start)),
      lt: end === undefined ? all.lt : copyScratch(writeKey(scratch, fieldAt, end)),
    };
    return scanRun(rows.keyspace, bounds, (cursor) => rows.takeEntry<F>(cursor, fieldAt));
  }

  clear(key: K): void {
    this.#rows.keyspace.deleteRun(startingWith(copyScratch(this.#rows.keys.write(key))));
  }

  keys(): Iterable<K> {
    return this.#rows.distinctKeys();
  }

  #write(key: K, field: F): number {
    return writeKey(scratch, this.#rows.keys.write(key), field);
  }
}
