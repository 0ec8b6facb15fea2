// Value, map and list state as users see them, and the rows with a codec and a deadline that all three are made of.
import { checkIterable, checkOneOf, checkOptional } from '../base/arguments.js';
import { describe, invalid } from '../base/errors.js';
import { checkFields, type Fields } from '../base/options.js';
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
import { clearRuns, type Cursor, scanRun, scanState, SKIP } from '../rows/scan.js';
import type { Catalog } from './catalog.js';
import { StateCodec } from './codec.js';
import type { Expiry } from './expiry.js';
import type { FieldRange, ListState, MapState, StateOptions, ValueState } from './types.js';

const STATE_OPTIONS: Fields<StateOptions<unknown>> = { codec: true, ttlMs: true, ttlRefresh: true };
const TTL_REFRESHES = ['write', 'read'] as const;
/** With `reverse`, so that one range can serve `entries` and then `clear`. */
const RANGE_FIELDS = { start: true, end: true, reverse: true };

export class StoredValues<V, K extends Key> implements ValueState<V, K> {
  readonly #rows: StateRows<V>;

  constructor(rows: StateRows<V>) {
    this.#rows = rows;
  }

  get(key: K): V | undefined {
    return this.#rows.get(this.#rows.keys.write(key));
  }

  set(key: K, value: V): void {
    const rows = this.#rows;
    const now = rows.timeOfWrite();
    const payload = rows.codec.encode(value);
    rows.put(rows.keys.write(key), payload, now);
  }

  update(key: K, change: (value: V | undefined) => V): V {
    if (typeof change !== 'function') throw invalid(`update takes a function, not ${describe(change)}`);
    const value = change(this.#rows.peek(this.#rows.keys.write(key)));
    if (value instanceof Promise) {
      ignoreRejection(value);
      throw invalid("update's function returned a promise; await the result first, then update");
    }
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

export class StoredMaps<F extends Key, V, K extends Key> implements MapState<F, V, K> {
  readonly #rows: StateRows<V>;

  constructor(rows: StateRows<V>) {
    this.#rows = rows;
  }

  get(key: K, field: F): V | undefined {
    return this.#rows.get(this.#rows.keys.writeRow(key, field));
  }

  set(key: K, field: F, value: V): void {
    const rows = this.#rows;
    const now = rows.timeOfWrite();
    const payload = rows.codec.encode(value);
    rows.put(rows.keys.writeRow(key, field), payload, now);
  }

  delete(key: K, field: F): void {
    this.#rows.delete(this.#rows.keys.writeRow(key, field));
  }

  entries(key: K, range: FieldRange<F> & { reverse?: boolean | undefined } = {}): Iterable<[F, V]> {
    const { start, end, reverse } = checkFields('range', range, RANGE_FIELDS);
    checkOptional('reverse', reverse, 'boolean');
    const { keys } = this.#rows;
    const run = keys.ofFields(key, start, end, reverse);
    return this.#rows.scan(run, (value, storedKey) => [keys.placeIn(storedKey) as F, value]);
  }

  clear(key: K, range: FieldRange<F> = {}): void {
    const { start, end } = checkFields('range', range, RANGE_FIELDS);
    this.#rows.clear(this.#rows.keys.ofFields(key, start, end));
  }

  keys(): Iterable<K> {
    return this.#rows.distinctKeys();
  }
}

export class StoredLists<V, K extends Key> implements ListState<V, K> {
  readonly #rows: StateRows<V>;
  readonly #catalog: Catalog;

  constructor(rows: StateRows<V>, catalog: Catalog) {
    this.#rows = rows;
    this.#catalog = catalog;
  }

  push(key: K, value: V): void {
    const now = this.#rows.timeOfWrite();
    this.#append(key, this.#rows.codec.encode(value), now);
  }

  pushAll(key: K, values: Iterable<V>): void {
    const rows = this.#rows;
    // A bad key or a closed backend is refused even when there are no values.
    rows.keyspace.assertUsable();
    rows.keys.write(key);
    // All are encoded before any is written, so that a failure leaves the list as it was.
    const payloads = Array.from(checkIterable('The values to push', values), (value) =>
      Buffer.from(rows.codec.encode(value)),
    );
    const now = rows.timeOfWrite();
    for (const payload of payloads) this.#append(key, payload, now);
  }

  values(key: K): Iterable<V> {
    return this.#rows.scan(this.#rows.keys.ofKey(key), (value) => value);
  }

  clear(key: K): void {
    this.#rows.clear(this.#rows.keys.ofKey(key));
  }

  keys(): Iterable<K> {
    return this.#rows.distinctKeys();
  }

  #append(key: K, payload: Uint8Array, now: number): void {
    this.#rows.put(this.#rows.keys.writeRow(key, this.#catalog.listSequence++), payload, now);
  }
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
  readonly #catalog: Catalog;
  readonly #expiry: Expiry;
  readonly #ttlMs: number | undefined;
  readonly #readRefreshes: boolean;
  /** The version of the catalog at the last check, and whether it then had this codec and this clock. */
  #checkedAt = -1;
  #isRecorded = false;

  constructor(
    keyspace: Keyspace,
    catalog: Catalog,
    expiry: Expiry,
    keys: StateKeys,
    options: StateOptions<V>,
  ) {
    // This runs for every message of a handler, which is too often for a schema.
    const { codec, ttlMs, ttlRefresh = 'write' } = checkFields('options', options, STATE_OPTIONS);
    if (ttlMs !== undefined && !(Number.isFinite(ttlMs) && ttlMs > 0)) {
      throw invalid(`ttlMs must be a finite number above 0, not ${describe(ttlMs)}`);
    }
    this.#readRefreshes = checkOneOf('ttlRefresh', ttlRefresh, TTL_REFRESHES) === 'read';
    if (this.#readRefreshes && ttlMs === undefined) throw invalid("ttlRefresh: 'read' needs a ttlMs");
    this.keyspace = keyspace;
    this.keys = keys;
    this.codec = new StateCodec(keys.name, codec);
    this.#catalog = catalog;
    this.#expiry = expiry;
    this.#ttlMs = ttlMs;
  }

  /** Call before decoding: another codec may have written to the state since this object was opened. */
  assertReadable(): void {
    if (this.#checkedAt !== this.#catalog.version) this.#check();
  }

  timeOfWrite(): number {
    if (this.#ttlMs === undefined) return 0;
    const now = this.#expiry.now();
    if (!Number.isFinite(now)) throw invalid(`now() returned ${now}, so a write under ttlMs has no deadline`);
    return now;
  }

  put(keyLength: number, payload: Uint8Array, now: number): void {
    const isPrepared = this.#isRecorded && this.#checkedAt === this.#catalog.version;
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
    const copy = Buffer.allocUnsafe(end - start);
    bytes.copy(copy, 0, start, end);
    return this.#isExpired(copy, 0) ? undefined : this.codec.decode(copy, payloadAt(copy, 0), copy.length);
  }

  /** An item for each live row of one key's map or list. Reaching a row counts as a `get` of it. */
  scan<T>(run: Run, item: (value: V, storedKey: Buffer) => T): Iterable<T> {
    this.assertReadable();
    return scanRun(this.keyspace, run, (cursor) => {
      const storedKey = cursor.key;
      const value = this.#take(cursor);
      if (value === SKIP) return SKIP;
      if (this.#readRefreshes) this.#refresh(storedKey);
      return item(value, storedKey);
    });
  }

  /** Every key of value state, with its value. It refreshes nothing, or a report would keep all alive. */
  entries<K extends Key>(): Iterable<[K, V]> {
    this.assertReadable();
    return scanState(this.keyspace, this.keys, (cursor) => {
      const storedKey = cursor.key;
      const value = this.#take(cursor);
      return value === SKIP ? SKIP : [this.keys.keyIn(storedKey) as K, value];
    });
  }

  /** Each key that has a live row, once. */
  distinctKeys<K extends Key>(): Iterable<K> {
    return scanState(this.keyspace, this.keys, (cursor) => {
      const storedKey = cursor.key;
      if (this.#isExpired(cursor.value, 0)) {
        cursor.next();
        return SKIP;
      }
      cursor.seek(startingWith(storedKey.subarray(0, keyPrefixLength(storedKey))).lt);
      return this.keys.keyIn(storedKey) as K;
    });
  }

  #check(): void {
    const stored = this.#catalog.get(this.keys.name);
    const isListed = stored?.kind === this.keys.kind;
    if (isListed) this.codec.assertReads(stored);
    this.#isRecorded =
      isListed &&
      this.codec.isRecordedIn(stored) &&
      (this.#ttlMs === undefined || this.#expiry.isRecordedIn(stored));
    this.#checkedAt = this.#catalog.version;
  }

  /**
   * Enters the codec and the clock in the catalog. A write does this and an opening does not, so a program that has
   * written nothing can be rolled back. Writing to a dropped state lists it anew.
   */
  #record(): void {
    this.keyspace.assertUsable();
    const stored = this.#catalog.list(this.keys.name, this.keys.kind);
    this.#catalog.add(this.codec.recordedIn(stored));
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

  /** The value of the cursor's row, or SKIP if it has expired. Moves the cursor on. */
  #take(cursor: Cursor): V | typeof SKIP {
    const bytes = cursor.value;
    cursor.next();
    return this.#isExpired(bytes, 0) ? SKIP : this.codec.decode(bytes, payloadAt(bytes, 0), bytes.length);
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

  #isExpired(bytes: Buffer, at: number): boolean {
    const deadline = deadlineOf(bytes, at);
    return deadline !== NEVER && hasPassed(deadline, this.#expiry.now());
  }
}
