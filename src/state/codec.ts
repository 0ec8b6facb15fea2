import { isUint8Array } from 'node:util/types';
import { checkName } from '../base/arguments.js';
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { pack, unpack } from './msgpack.js';
import { MAX_VALUE_BYTES } from '../rows/stored-value.js';
import type { Codec } from './types.js';

/** Wraps a state's codec. Its exceptions become CODEC, and it never sees a buffer that we will reuse. */
export class StateCodec<V> {
  readonly isCustom: boolean;
  readonly id: string | undefined;
  readonly #reads: readonly string[] | undefined;
  readonly #state: string;
  readonly #codec: Codec<V> | undefined;

  constructor(state: string, codec: Codec<V> | undefined) {
    if (codec !== undefined && (typeof codec?.encode !== 'function' || typeof codec.decode !== 'function')) {
      throw invalid(`The codec of state ${describe(state)} must have the methods encode and decode`);
    }
    const { id, reads } = codec ?? {};
    this.isCustom = codec !== undefined;
    // A codec may have fields of these names for its own ends, such as the number of a schema.
    this.id = typeof id === 'string' ? checkName("A codec's id", id) : undefined;
    this.#reads = Array.isArray(reads) ? [...reads] : undefined;
    this.#state = state;
    this.#codec = codec;
  }

  /** Throws CODEC unless this codec understands what the codecs with these ids wrote. */
  assertReads(storedIds: readonly string[]): void {
    const unread = storedIds.find((id) => id !== this.id && !this.#reads?.includes(id));
    if (unread === undefined) return;
    const custom = this.id === undefined ? 'a codec with no id' : `codec ${describe(this.id)}`;
    throw new KeyGroupsError(
      'CODEC',
      `State ${describe(this.#state)} is stored with codec ${describe(unread)}, which ` +
        `${this.isCustom ? custom : 'the default codec'} does not read; ` +
        `open it with a codec that has ${describe(unread)} as its id or in its reads`,
    );
  }

  /** The result may be overwritten by the next call. */
  encode(value: V): Uint8Array {
    let bytes: Uint8Array;
    try {
      bytes = this.#codec ? this.#codec.encode(value) : pack(value);
    } catch (cause) {
      throw this.#failure('encode a value', cause);
    }
    if (this.#codec && !isUint8Array(bytes)) {
      throw this.#failure(
        'encode a value',
        new TypeError(`encode returned ${describe(bytes)}, not a Uint8Array`),
      );
    }
    if (bytes.length > MAX_VALUE_BYTES) {
      throw invalid(
        `A value of ${bytes.length} bytes for state ${describe(this.#state)} is over the limit of ` +
          `${MAX_VALUE_BYTES}; spread it over map or list state`,
      );
    }
    return bytes;
  }

  /** The result shares no memory with `source`. */
  decode(source: Buffer, start: number, end: number): V {
    try {
      if (!this.#codec) return unpack(source, start, end) as V;
      const bytes = Buffer.alloc(end - start);
      source.copy(bytes, 0, start, end);
      return this.#codec.decode(bytes);
    } catch (cause) {
      throw this.#failure('decode a stored value', cause);
    }
  }

  #failure(doing: string, cause: unknown): KeyGroupsError {
    const message = `Could not ${doing} of state ${describe(this.#state)}: ${messageOf(cause)}`;
    return new KeyGroupsError('CODEC', `${message}; fix the value or the state's codec`, { cause });
  }
}
