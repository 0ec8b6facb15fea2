import { isUint8Array } from 'node:util/types';
import { checkName } from '../base/options.js';
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { ignoreRejection } from '../base/user-code.js';
import { hasDefaultCodec, type StoredState } from '../format/handle.js';
import { MAX_VALUE_BYTES } from '../format/rows.js';
import { pack, unpack } from './msgpack.js';
import type { Codec } from './types.js';

const DEFAULT_CODEC_ID = 'keygroups/msgpack';

/** Wraps a state's codec. Its exceptions become CODEC, and it never sees a buffer that we will reuse. */
export class StateCodec<V> {
  readonly #id: string | undefined;
  readonly #reads: readonly string[] | undefined;
  readonly #state: string;
  readonly #codec: Codec<V> | undefined;

  constructor(state: string, codec: Codec<V> | undefined) {
    if (codec !== undefined && (typeof codec?.encode !== 'function' || typeof codec.decode !== 'function')) {
      throw invalid(`The codec of state ${describe(state)} must have the methods encode and decode`);
    }
    const { id, reads } = codec ?? {};
    // A codec may have fields of these names for its own ends, such as the number of a schema.
    this.#id = typeof id === 'string' ? checkName("A codec's id", id) : undefined;
    this.#reads = Array.isArray(reads) ? [...reads] : undefined;
    this.#state = state;
    this.#codec = codec;
  }

  /**
   * Throws CODEC unless this codec understands all that have written to the state. A codec of the user's is trusted
   * with what one with no id wrote: it may be the same one, and giving it an id has to be possible.
   */
  assertReads(stored: StoredState): void {
    if (!this.#codec && !stored.customCodec && !stored.codecIds) return;
    const unread = stored.codecIds?.find((id) => !this.#understands(id));
    if (unread !== undefined) throw this.#mismatch(`codec ${describe(unread)}`, unread);
    if (!this.#codec && stored.customCodec) throw this.#mismatch('a codec of your own that has no id');
    if (this.#codec && hasDefaultCodec(stored) && !this.#understands(DEFAULT_CODEC_ID))
      throw this.#mismatch('the default codec', DEFAULT_CODEC_ID);
  }

  isRecordedIn(stored: StoredState): boolean {
    if (!this.#codec) return hasDefaultCodec(stored);
    return stored.customCodec === true && (this.#id === undefined || !!stored.codecIds?.includes(this.#id));
  }

  /** What to add to a state's entry when this codec writes to it. */
  recordedIn(stored: StoredState): StoredState {
    if (!this.#codec) return { ...stored, defaultCodec: true };
    return { ...stored, customCodec: true, codecIds: this.#id === undefined ? [] : [this.#id] };
  }

  /** The result may be overwritten by the next call. */
  encode(value: V): Uint8Array {
    let bytes: Uint8Array;
    try {
      // JSON, for one, would make `{}` of a promise. The default codec has its own checks.
      if (this.#codec && typeof (value as Partial<PromiseLike<V>> | undefined)?.then === 'function')
        throw new TypeError('value is a promise, which needs an await');
      bytes = this.#codec ? this.#codec.encode(value) : pack(value);
    } catch (cause) {
      throw this.#failure('encode a value', cause);
    }
    if (this.#codec && !isUint8Array(bytes)) {
      ignoreRejection(bytes);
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

  #understands(id: string): boolean {
    return id === this.#id || !!this.#reads?.includes(id);
  }

  #mismatch(writer: string, id?: string): KeyGroupsError {
    const custom = this.#id === undefined ? 'a codec with no id' : `codec ${describe(this.#id)}`;
    const other =
      id === undefined ? '' : `, or with one that decodes its bytes and has ${describe(id)} in its reads`;
    return new KeyGroupsError(
      'CODEC',
      `State ${describe(this.#state)} was written with ${writer}, which ` +
        `${this.#codec ? custom : 'the default codec'} does not read; open it with that codec${other}`,
    );
  }

  #failure(doing: string, cause: unknown): KeyGroupsError {
    const message = `Could not ${doing} of state ${describe(this.#state)}: ${messageOf(cause)}`;
    return new KeyGroupsError('CODEC', `${message}; fix the value or the state's codec`, { cause });
  }
}
