import { describe, invalid } from '../base/errors.js';
import type { Key } from '../key-groups/hash.js';
import { readKey, readKeyGroup, skipKey } from '../key-groups/key-encoding.js';
import { StateCodec } from './codec.js';
import type { Cursor } from './cursor.js';
import { hasPassed } from './expiry.js';
import type { Keyspace } from '../buffer/keyspace.js';
import type { NamedState } from './named-state.js';
import { scanState, SKIP } from './scan.js';
import { scratch, startingWith, type StateKeys } from './stored-key.js';
import { deadlineOf, NEVER, payloadAt } from '../buffer/stored-value.js';
import type { StateOptions } from './types.js';

/**
 * What value, map and list state share: rows with a codec and an expiry. The stored key is the first
 * `keyLength` bytes of `scratch`. The codec and the clock are the caller's code and may use other state,
 * so a write runs them first, through `encode` and `timeOfWrite`, and builds its key afterwards.
 */
export class Rows<V> {
  readonly keyspace: Keyspace;
  readonly keys: StateKeys;
  readonly #state: NamedState;
  readonly #codec: StateCodec<V>;
  readonly #customCodec: boolean;
  readonly #ttlMs: number | undefined;

  constructor(state: NamedState, { codec, ttlMs }: StateOptions<V>) {
    if (ttlMs !== undefined && !(Number.isFinite(ttlMs) && ttlMs > 0)) {
      throw invalid(`ttlMs must be a finite number above 0, not ${describe(ttlMs)}`);
    }
    this.keyspace = state.keyspace;
    this.keys = state.keys;
    this.#state = state;
    this.#codec = new StateCodec(state.name, codec);
    this.#customCodec = codec !== undefined;
    state.customCodec ||= this.#customCodec; // Rows adopted from a changelog were never written here.
    this.#ttlMs = ttlMs;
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
    this.#state.beforeWrite();
    if (this.#customCodec) this.#state.customCodec = true;
    if (this.#ttlMs === undefined) return this.keyspace.put(scratch, keyLength, payload, NEVER);
    const deadline = now + this.#ttlMs;
    this.keyspace.put(scratch, keyLength, payload, deadline);
    this.#state.expire().wrote(readKeyGroup(scratch), keyLength + payload.length, deadline, now);
  }

  get(keyLength: number): V | undefined {
    const found = this.keyspace.get(scratch, keyLength);
    if (!found) return undefined;
    const { bytes, start, end } = found;
    if (deadlineOf(bytes, start) === NEVER) return this.#codec.decode(bytes, payloadAt(bytes, start), end);
    // The clock may use state, which can overwrite the cached row.
    const copy = Buffer.allocUnsafe(end - start);
    bytes.copy(copy, 0, start, end);
    return this.#isExpired(copy, 0) ? undefined : this.#codec.decode(copy, payloadAt(copy, 0), copy.length);
  }

  /** The value of the cursor's row, or SKIP if it has expired. Moves the cursor on. */
  take(cursor: Cursor): V | typeof SKIP {
    const bytes = cursor.value;
    cursor.next();
    return this.#isExpired(bytes, 0) ? SKIP : this.#codec.decode(bytes, payloadAt(bytes, 0), bytes.length);
  }

  /** Like `take`, paired with the key or field that starts at `at` in the stored key. */
  takeEntry<K extends Key>(cursor: Cursor, at: number): [K, V] | typeof SKIP {
    const storedKey = cursor.key;
    const value = this.take(cursor);
    return value === SKIP ? SKIP : [readKey(storedKey, at) as K, value];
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

  #isExpired(bytes: Buffer, at: number): boolean {
    const deadline = deadlineOf(bytes, at);
    return deadline !== NEVER && hasPassed(deadline, this.#state.now());
  }
}
