import { checkOptional } from '../base/arguments.js';
import { checkFields } from '../base/options.js';
import { type Run, startingWith } from '../rows/runs.js';
import { readKey, writeKey } from '../format/key-encoding.js';
import type { Key } from '../format/key-groups.js';
import type { Rows } from './rows.js';
import { copyScratch, scratch } from './stored-key.js';
import type { FieldRange, MapState } from './types.js';

/** With `reverse`, so that one range can serve `entries` and then `clear`. */
const RANGE_FIELDS = { start: true, end: true, reverse: true };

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
    this.#rows.delete(this.#write(key, field));
  }

  entries(key: K, range: FieldRange<F> & { reverse?: boolean | undefined } = {}): Iterable<[F, V]> {
    const { start, end, reverse } = checkFields('range', range, RANGE_FIELDS);
    checkOptional('reverse', reverse, 'boolean');
    const fieldAt = this.#rows.keys.write(key);
    const { prefix, gte, lt } = fieldRun(fieldAt, start, end);
    return this.#rows.scan({ prefix, gte, lt, reverse }, (value, storedKey) => [
      readKey(storedKey, fieldAt) as F,
      value,
    ]);
  }

  clear(key: K, range: FieldRange<F> = {}): void {
    const { start, end } = checkFields('range', range, RANGE_FIELDS);
    this.#rows.clear(fieldRun(this.#rows.keys.write(key), start, end));
  }

  keys(): Iterable<K> {
    return this.#rows.distinctKeys();
  }

  #write(key: K, field: F): number {
    return writeKey(scratch, this.#rows.keys.write(key), field);
  }
}

/** The stored keys of a range of fields, in the map whose key ends at `fieldAt` in `scratch`. */
function fieldRun(fieldAt: number, start: Key | undefined, end: Key | undefined): Run {
  const all = startingWith(copyScratch(fieldAt));
  return {
    prefix: all.prefix,
    gte: start === undefined ? all.gte : copyScratch(writeKey(scratch, fieldAt, start)),
    lt: end === undefined ? all.lt : copyScratch(writeKey(scratch, fieldAt, end)),
  };
}
