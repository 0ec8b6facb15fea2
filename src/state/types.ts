import type { Key } from '../format/key-groups.js';

/** Turns values into bytes and back. `decode` is given bytes of its own, which it may keep. */
export interface Codec<V> {
  encode(value: V): Uint8Array;
  decode(bytes: Uint8Array): V;
  /**
   * Names the encoding, such as `'user-v2'`. The first write stores it with the state. From then on, opening the
   * state with a codec that neither has nor reads this id is CODEC.
   */
  id?: string | undefined;
  /** The ids of other codecs whose bytes `decode` understands. The default codec's is `'keygroups/msgpack'`. */
  reads?: readonly string[] | undefined;
}

export interface StateOptions<V> {
  /** Default: MessagePack. */
  codec?: Codec<V> | undefined;
  /** Each value, map field or list item expires this long after it was last written. */
  ttlMs?: number | undefined;
  /**
   * With `'read'`, a `get`, a map's `entries` and a list's `values` also restart `ttlMs` for what they
   * return, at the cost of a write. Default `'write'`.
   */
  ttlRefresh?: 'write' | 'read' | undefined;
}

/** A map's fields from `start` up to, and without, `end`. Either can be left out. */
export interface FieldRange<F extends Key> {
  start?: F | undefined;
  end?: F | undefined;
}

/** One value per key. */
export interface ValueState<V, K extends Key = Key> {
  get(key: K): V | undefined;
  /** Stores the value as it is now. */
  set(key: K, value: V): void;
  /** Stores and returns what `change` makes of the current value. If `change` throws, nothing is stored. */
  update(key: K, change: (value: V | undefined) => V): V;
  delete(key: K): void;
  /** In key-group order, as the state is at this call. */
  entries(): Iterable<[K, V]>;
  /** Loads many keys off the event loop, so the gets that follow are served from memory. */
  prefetch(keys: Iterable<K>): Promise<void>;
}

/** One ordered map per key. */
export interface MapState<F extends Key, V, K extends Key = Key> {
  get(key: K, field: F): V | undefined;
  set(key: K, field: F, value: V): void;
  delete(key: K, field: F): void;
  /**
   * Ordered by field: numbers numerically, strings by code point. `reverse` gives the same entries, last
   * first.
   */
  entries(key: K, range?: FieldRange<F> & { reverse?: boolean | undefined }): Iterable<[F, V]>;
  /** Deletes the fields in `range`, by default all of them. */
  clear(key: K, range?: FieldRange<F>): void;
  /** The keys that have a field. */
  keys(): Iterable<K>;
}

/** One list per key. */
export interface ListState<V, K extends Key = Key> {
  /** Costs the same however long the list is. */
  push(key: K, value: V): void;
  /** Pushes all of them in order, or none if one cannot be stored. */
  pushAll(key: K, values: Iterable<V>): void;
  values(key: K): Iterable<V>;
  clear(key: K): void;
  /** The keys that have an item. */
  keys(): Iterable<K>;
}

/** At most one timer per key and time. `time` is a safe integer. */
export interface Timers<K extends Key = Key> {
  set(key: K, time: number): void;
  delete(key: K, time: number): void;
  /** The earliest timer. */
  peek(): { key: K; time: number } | undefined;
  /**
   * Yields, in time order, the timers at or before `time` (which may be Infinity), removing each as it
   * goes. It is live: it sees timers that are set or deleted on the way.
   */
  due(time: number): Iterable<{ key: K; time: number }>;
  /** Every timer as it is at this call, by key group and then by time. It fires nothing. */
  entries(): Iterable<{ key: K; time: number }>;
}
