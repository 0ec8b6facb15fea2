import { checkOneOf } from '../base/arguments.js';
import { describe, invalid } from '../base/errors.js';
import { clearRuns } from '../rows/clear.js';
import type { Cursor } from '../rows/cursor.js';
import type { Keyspace } from '../rows/keyspace.js';
import { type Run, startingWith } from '../rows/runs.js';
import { deadlineOf, NEVER, payloadAt } from '../rows/stored-value.js';
import type { StoredState } from '../format/handle.js';
import { readKey, readKeyGroup, skipKey } from '../format/key-encoding.js';
import type { Key } from '../format/key-groups.js';
import { StateCodec } from './codec.js';
import { hasPassed } from './expiry.js';
import type { NamedState } from './named-state.js';
import { scanRun, scanState, SKIP } from './scan.js';
import { copyScratch, scratch, type StateKeys } from './stored-key.js';
import type { StateOptions } from './types.js';

const TTL_REFRESHES = ['write', 'read'] as const;

/**
 * What value, map and list state share: rows with a codec and an expiry. A method that takes a `keyLength`
 * finds the stored key in that many bytes of `scratch`.
 *
 * The codec and the clock are the user's code. They may use other state, which overwrites `scratch`. So a
 * write calls `timeOfWrite` and `encode` first, and only then builds its key and calls `put`.
 */
export class Rows<V> {
  readonly keyspace: Keyspace;
  readonly keys: StateKeys;
  readonly #state: NamedState;
  readonly #codec: StateCodec<V>;
  readonly #ttlMs: number | undefined;
  readonly #readRefreshes: boolean;
  /** The state's record as it was when the codec was last checked against it and entered in it. */
  #claimed: StoredState | undefined;

  constructor(state: NamedState, { codec, ttlMs, ttlRefresh = 'write' }: StateOptions<V>) {
    if (ttlMs !== undefined && !(Number.isFinite(ttlMs) && ttlMs > 0)) {
      throw invalid(`ttlMs must be a finite number above 0, not ${describe(ttlMs)}`);
    }
    this.#readRefreshes = checkOneOf('ttlRefresh', ttlRefresh, TTL_REFRESHES) === 'read';
    if (this.#readRefreshes && ttlMs === undefined) throw invalid("ttlRefresh: 'read' needs a ttlMs");
    this.keyspace = state.keyspace;
    this.keys = state.keys;
    this.#state = state;
    this.#codec = new StateCodec(state.name, codec);
    this.#ttlMs = ttlMs;
  }

  /**
   * Lists the state and records this codec in it, or throws and changes nothing. It runs on opening, and
   * again before a write if the state has since been dropped or opened with another codec.
   */
  claim(): void {
    const state = this.#state;
    const { isCustom, id } = this.#codec;
    this.assertReadable();
    state.beforeWrite();
    const { customCodec, codecIds } = state.stored;
    if (isCustom && !customCodec) state.note({ customCodec: true });
    if (id !== undefined && !codecIds?.includes(id)) state.note({ codecIds: [id] });
    this.#claimed = state.stored;
  }

  /** Call before decoding: the state may have been opened with another codec since this object was. */
  assertReadable(): void {
    const { stored } = this.#state;
    if (stored !== this.#claimed && stored.codecIds) this.#codec.assertReads(stored.codecIds);
  }

  encode(value: V): Uint8Array {
    return this.#codec.encode(value);
  }

  timeOfWrite(): number {
    if (this.#ttlMs === undefined) return 0;
    const now = this.#state.now();
    if (!Number.isFinite(now)) throw invalid(`now() returned ${now}, so a write under ttlMs has no deadline`);
    return now;
  }

  put(keyLength: number, payload: Uint8Array, now: number): void {
    this.#state.assertWritable();
    if (this.#state.stored !== this.#claimed) this.claim();
    if (this.#ttlMs === undefined) return this.keyspace.put(scratch, keyLength, payload, NEVER);
    const deadline = now + this.#ttlMs;
    this.keyspace.put(scratch, keyLength, payload, deadline);
    const sweepTime = this.keyspace.supervisor?.sweepTime ?? now;
    this.#state.expire().wrote(readKeyGroup(scratch), keyLength + payload.length, deadline, sweepTime);
  }

  delete(keyLength: number): void {
    this.#state.assertWritable();
    this.keyspace.delete(scratch, keyLength);
  }

  clear(run: Run): void {
    this.#state.assertWritable();
    clearRuns(this.keyspace, [run]);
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
    if (deadlineOf(bytes, start) === NEVER) return this.#codec.decode(bytes, payloadAt(bytes, start), end);
    // The clock may use state, which can overwrite the cached row.
    const copy = Buffer.allocUnsafe(end - start);
    bytes.copy(copy, 0, start, end);
    return this.#isExpired(copy, 0) ? undefined : this.#codec.decode(copy, payloadAt(copy, 0), copy.length);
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
      return value === SKIP ? SKIP : [readKey(storedKey, this.keys.restAt) as K, value];
    });
  }

  /** Each key that has a live row, once. */
  distinctKeys<K extends Key>(): Iterable<K> {
    const { restAt } = this.keys;
    return scanState(this.keyspace, this.keys, (cursor) => {
      const storedKey = cursor.key;
      if (this.#isExpired(cursor.value, 0)) {
        cursor.next();
        return SKIP;
      }
      cursor.seek(startingWith(storedKey.subarray(0, skipKey(storedKey, restAt))).lt);
      return readKey(storedKey, restAt) as K;
    });
  }

  /** The value of the cursor's row, or SKIP if it has expired. Moves the cursor on. */
  #take(cursor: Cursor): V | typeof SKIP {
    const bytes = cursor.value;
    cursor.next();
    return this.#isExpired(bytes, 0) ? SKIP : this.#codec.decode(bytes, payloadAt(bytes, 0), bytes.length);
  }

  /**
   * Moves a live row's deadline out to `ttlMs` from now, and never closer. It reads the row again, because
   * an iterator shows an older copy, and writing that back would undo a later `set` or `delete`.
   */
  #refresh(storedKey: Buffer): void {
    if (this.#state.isReadOnly) return;
    const now = this.#state.now();
    const found = this.keyspace.get(storedKey, storedKey.length);
    if (!found) return;
    const { bytes, start, end } = found;
    const deadline = deadlineOf(bytes, start);
    if (hasPassed(deadline, now) || deadline >= now + this.#ttlMs!) return;
    const payload = Buffer.from(bytes.subarray(payloadAt(bytes, start), end));
    this.put(storedKey.copy(scratch), payload, now);
  }

  #isExpired(bytes: Buffer, at: number): boolean {
    const deadline = deadlineOf(bytes, at);
    return deadline !== NEVER && hasPassed(deadline, this.#state.now());
  }
}
