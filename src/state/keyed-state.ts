// Value, map and list state as users see them, and the rows with a codec and a deadline that all three are made of.
import { checkFields, checkIterable, checkOneOf, type Fields, must } from '../base/options.js';
import { describe, invalid } from '../base/errors.js';
import { ignoreRejection } from '../base/user-code.js';
import { readKeyGroup } from '../format/key-encoding.js';
import type { Key } from '../format/key-groups.js';
import {
  copyScratch,
  deadlineOf,
  hasPassed,
  keyPrefixLength,
  NEVER,
  payloadAt,
  type Run,
  scratch,
  startingWith,
  type StateKeys,
} from '../format/rows.js';
import type { Keyspace } from '../rows/keyspace.js';
import { prefetch } from '../rows/prefetch.js';
import { copyOf } from '../rows/row-cache.js';
import { clearRuns, scanRun, scanState, SKIP } from '../rows/scan.js';
import type { Catalog } from './catalog.js';
import { StateCodec } from './codec.js';
import type { Expiry } from './expiry.js';
import type { StateRegistry } from './registry.js';
import type { ListState, MapState, StateOptions, ValueState } from './types.js';

const STATE_OPTIONS: Fields<StateOptions<unknown>> = { codec: true, ttlMs: true, ttlRefresh: true };
const TTL_REFRESHES = ['write', 'read'] as const;
/** With `reverse`, so that one range can serve `entries` and then `clear`. */
const RANGE_FIELDS = { start: true, end: true, reverse: true };

export function valueState<V, K extends Key>(rows: StateRows<V>): ValueState<V, K> {
  const { keys } = rows;
  return {
    get: (key) => rows.get(keys.write(key)),
    set: (key, value) => rows.set(key, undefined, value),
    update(key, change) {
      if (typeof change !== 'function') throw invalid(`update takes a function, not ${describe(change)}`);
      const value = change(rows.peek(keys.write(key)));
      if (value instanceof Promise) {
        ignoreRejection(value);
        throw invalid("update's function returned a promise; await the result first, then update");
      }
      rows.set(key, undefined, value);
      return value;
    },
    delete: (key) => rows.delete(keys.write(key)),
    entries: () => rows.entries(),
    prefetch: async (wanted) => prefetch(rows.keyspace, keys, checkIterable('The keys to prefetch', wanted)),
  };
}

export function mapState<F extends Key, V, K extends Key>(rows: StateRows<V>): MapState<F, V, K> {
  const { keys } = rows;
  return {
    get: (key, field) => rows.get(keys.writeRow(key, field)),
    set: (key, field, value) => rows.set(key, field, value),
    delete: (key, field) => rows.delete(keys.writeRow(key, field)),
    entries(key, range = {}) {
      const { start, end, reverse } = checkFields('range', range, RANGE_FIELDS);
      must(reverse === undefined || typeof reverse === 'boolean', 'reverse', reverse, 'a boolean');
      const run = keys.ofFields(key, start, end, reverse);
      return rows.scan<[F, V]>(run, (value, storedKey) => [keys.placeIn(storedKey) as F, value]);
    },
    clear(key, range = {}) {
      const { start, end } = checkFields('range', range, RANGE_FIELDS);
      rows.clear(keys.ofFields(key, start, end));
    },
    keys: () => rows.distinctKeys(),
  };
}

export function listState<V, K extends Key>(rows: StateRows<V>): ListState<V, K> {
  const { keys, codec, catalog } = rows;
  return {
    push(key, value) {
      const now = rows.timeOfWrite();
      const payload = codec.encode(value);
      rows.put(keys.writeRow(key, catalog.listSequence++), payload, now);
    },
    pushAll(key, values) {
      // A bad key or a closed backend is refused even when there are no values.
      rows.keyspace.assertUsable();
      keys.write(key);
      // All are encoded before any is written, so that a failure leaves the list as it was.
      const payloads = Array.from(checkIterable('The values to push', values), (value) =>
        Buffer.from(codec.encode(value)),
      );
      const now = rows.timeOfWrite();
      for (const payload of payloads) rows.put(keys.writeRow(key, catalog.listSequence++), payload, now);
    },
    values: (key) => rows.scan(keys.ofKey(key), (value) => value),
    clear: (key) => rows.clear(keys.ofKey(key)),
    keys: () => rows.distinctKeys(),
  };
}

/**
 * One state's rows, under the options that it was opened with. A method that takes a `keyLength` finds the stored
 * key in that many bytes of `scratch`.
 *
 * The codec and the clock are the user's code. They may use other state, which overwrites `scratch`. So a
 * write calls `timeOfWrite` and encodes first, and only then builds its key and calls `put`.
 */
export class StateRows<V> {
  readonly keyspace: Keyspace;
  readonly keys: StateKeys;
  readonly codec: StateCodec<V>;
  readonly catalog: Catalog;
  readonly #expiry: Expiry;
  readonly #ttlMs: number | undefined;
  readonly #readRefreshes: boolean;
  /** The version of the catalog at the last check, and whether it then had this codec and this clock. */
  #checkedAt = -1;
  #isRecorded = false;

  constructor({ keyspace, catalog, expiry }: StateRegistry, keys: StateKeys, options: StateOptions<V> = {}) {
    // This runs for every message of a handler, which is too often for a schema.
    const { codec, ttlMs, ttlRefresh = 'write' } = checkFields('options', options, STATE_OPTIONS);
    must(
      ttlMs === undefined || (Number.isFinite(ttlMs) && ttlMs > 0),
      'ttlMs',
      ttlMs,
      'a finite number above 0',
    );
    this.#readRefreshes = checkOneOf('ttlRefresh', ttlRefresh, TTL_REFRESHES) === 'read';
    if (this.#readRefreshes && ttlMs === undefined) throw invalid("ttlRefresh: 'read' needs a ttlMs");
    this.keyspace = keyspace;
    this.keys = keys;
    this.codec = new StateCodec(keys.name, codec);
    this.catalog = catalog;
    this.#expiry = expiry;
    this.#ttlMs = ttlMs;
  }

  /** Call before decoding: another codec may have written to the state since this object was opened. */
  assertReadable(): void {
    if (this.#checkedAt !== this.catalog.version) this.#check();
  }

  timeOfWrite(): number {
    if (this.#ttlMs === undefined) return 0;
    const now = this.#expiry.now();
    if (!Number.isFinite(now)) throw invalid(`now() returned ${now}, so a write under ttlMs has no deadline`);
    return now;
  }

  set(key: Key, field: Key | undefined, value: V): void {
    const now = this.timeOfWrite();
    const payload = this.codec.encode(value);
    this.put(this.keys.writeRow(key, field), payload, now);
  }

  put(keyLength: number, payload: Uint8Array, now: number): void {
    const isPrepared = this.#isRecorded && this.#checkedAt === this.catalog.version;
    if (!isPrepared || this.keyspace.supervisor) this.#prepareWrite(keyLength);
    if (this.#ttlMs === undefined) this.keyspace.put(scratch, keyLength, payload, NEVER);
    else this.#putExpiring(keyLength, payload, now);
  }

  delete(keyLength: number): void {
    this.keyspace.assertWritable(this.keys.name);
    this.keyspace.saveForUndo(this.keys.name, scratch, keyLength);
    this.keyspace.delete(scratch, keyLength);
  }

  clear(run: Run): void {
    this.keyspace.assertWritable(this.keys.name);
    clearRuns(this.keyspace, this.keys.name, [run]);
  }

  /** A caller's read of one row. It restarts the row's expiry if `ttlRefresh` says so. */
  get(keyLength: number): V | undefined {
    if (!this.#readRefreshes) return this.peek(keyLength);
    const storedKey = copyScratch(keyLength);
    const value = this.peek(keyLength);
    this.#refresh(storedKey);
    return value;
  }

  /** Like `get`, but it never writes. */
  peek(keyLength: number): V | undefined {
    this.assertReadable();
    const found = this.keyspace.get(scratch, keyLength);
    if (!found) return undefined;
    const { bytes, start, end } = found;
    if (deadlineOf(bytes, start) === NEVER) return this.codec.decode(bytes, payloadAt(bytes, start), end);
    // The clock may use state, which can overwrite the cached row.
    const value = this.#valueIn(copyOf(found));
    return value === SKIP ? undefined : value;
  }

  /** An item for each live row of one key's map or list. Reaching a row counts as a `get` of it. */
  scan<T>(run: Run, item: (value: V, storedKey: Buffer) => T): Iterable<T> {
    this.assertReadable();
    return scanRun(this.keyspace, run, (storedKey, storedValue) => {
      const value = this.#valueIn(storedValue);
      if (value === SKIP) return SKIP;
      if (this.#readRefreshes) this.#refresh(storedKey);
      return item(value, storedKey);
    });
  }

  /** Every key of value state, with its value. It refreshes nothing, or a report would keep all alive. */
  entries<K extends Key>(): Iterable<[K, V]> {
    this.assertReadable();
    return scanState(this.keyspace, this.keys, (storedKey, storedValue) => {
      const value = this.#valueIn(storedValue);
      return value === SKIP ? SKIP : [this.keys.keyIn(storedKey) as K, value];
    });
  }

  /** Each key that has a live row, once. */
  distinctKeys<K extends Key>(): Iterable<K> {
    return scanState(this.keyspace, this.keys, (storedKey, storedValue, cursor) => {
      if (this.#isExpired(storedValue)) return SKIP;
      cursor.seek(startingWith(storedKey.subarray(0, keyPrefixLength(storedKey))).lt);
      return this.keys.keyIn(storedKey) as K;
    });
  }

  #check(): void {
    const stored = this.catalog.get(this.keys.name);
    const isListed = stored?.kind === this.keys.kind;
    if (isListed) this.codec.assertReads(stored);
    this.#isRecorded =
      isListed &&
      this.codec.isRecordedIn(stored) &&
      (this.#ttlMs === undefined || this.#expiry.isRecordedIn(stored));
    this.#checkedAt = this.catalog.version;
  }

  /**
   * Enters the codec and the clock in the catalog. A write does this and an opening does not, so a program that has
   * written nothing can be rolled back. Writing to a dropped state lists it anew.
   */
  #record(): void {
    this.keyspace.assertUsable();
    const stored = this.catalog.list(this.keys.name, this.keys.kind);
    this.catalog.add(this.codec.recordedIn(stored));
    if (this.#ttlMs !== undefined) this.#expiry.recordClock(stored);
  }

  /** Apart from `put`, so that what every write runs is small enough for V8 to inline. */
  #prepareWrite(keyLength: number): void {
    this.keyspace.assertWritable(this.keys.name);
    this.assertReadable();
    if (!this.#isRecorded) this.#record();
    this.keyspace.saveForUndo(this.keys.name, scratch, keyLength);
  }

  #putExpiring(keyLength: number, payload: Uint8Array, now: number): void {
    const deadline = now + this.#ttlMs!;
    this.keyspace.put(scratch, keyLength, payload, deadline);
    this.#expiry.wrote(this.keys, readKeyGroup(scratch), keyLength + payload.length, deadline, now);
  }

  /** SKIP if it has expired. */
  #valueIn(bytes: Buffer): V | typeof SKIP {
    return this.#isExpired(bytes) ? SKIP : this.codec.decode(bytes, payloadAt(bytes, 0), bytes.length);
  }

  /**
   * Moves a live row's deadline out to `ttlMs` from now, and never closer. It reads the row again, because
   * an iterator shows an older copy, and writing that back would undo a later `set` or `delete`.
   */
  #refresh(storedKey: Buffer): void {
    if (this.keyspace.isReadOnly(this.keys.name)) return;
    const now = this.#expiry.now();
    const found = this.keyspace.get(storedKey, storedKey.length);
    if (!found) return;
    const { bytes, start, end } = found;
    const deadline = deadlineOf(bytes, start);
    if (hasPassed(deadline, now) || deadline >= now + this.#ttlMs!) return;
    const payload = Buffer.from(bytes.subarray(payloadAt(bytes, start), end));
    this.keyspace.saveForUndo(this.keys.name, storedKey, storedKey.length);
    // No codec is recorded, since the bytes are still those of the one that wrote them.
    this.#putExpiring(storedKey.copy(scratch), payload, now);
  }

  #isExpired(storedValue: Buffer): boolean {
    const deadline = deadlineOf(storedValue, 0);
    return deadline !== NEVER && hasPassed(deadline, this.#expiry.now());
  }
}
