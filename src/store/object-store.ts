/**
 * Object storage under one prefix. Implement it for another provider, or wrap one to add tracing.
 *
 * Names are relative, such as `heads/0000001000000001`: one folder, a slash, then letters, digits, `.`,
 * `-` and `_`. A store is strongly consistent: once a call has resolved, its effect is durable and every
 * later call, from any process, sees it. A call that rejects may still take effect, even later.
 * Failures other than a `KeyGroupsError` reach the caller as `UNAVAILABLE`.
 */
export interface ObjectStore {
  /** Where the store is, for messages. */
  readonly location: string;

  /**
   * Stores a small object, all at once, unless the name is taken. Resolves true if the object now holds
   * these bytes because of this call, and false if it was there before. A store that cannot tell, after
   * a lost reply, compares the bytes: callers that race for a name never send equal ones.
   */
  create(name: string, bytes: Uint8Array, options?: StoreCallOptions): Promise<boolean>;

  /**
   * Stores an object of `size` bytes, replacing any of that name. `body` can be read once, and a user's
   * store may keep its chunks. A call that fails
   * or is aborted must leave an earlier object of that name whole, or replace it whole: a retried copy writes
   * names that a savepoint may already refer to.
   */
  put(name: string, body: AsyncIterable<Uint8Array>, options: PutOptions): Promise<void>;

  /**
   * Resolves to the object's bytes, or to undefined if there is no such object. The caller reads to the
   * end or breaks off, and either releases the connection or file.
   */
  get(name: string, options?: GetOptions): Promise<AsyncIterable<Uint8Array> | undefined>;

  /**
   * Optional. Like `get`, for the bytes from `start` up to `end`, which is left out. Where the object ends
   * sooner, so do they.
   */
  getRange?(
    name: string,
    range: ByteRange,
    options?: GetOptions,
  ): Promise<AsyncIterable<Uint8Array> | undefined>;

  /** The objects directly in a folder such as `heads`, in any order. A missing folder is empty. */
  list(folder: string, options?: StoreCallOptions): AsyncIterable<StoredObject>;

  /** @internal The names directly under the location, which may be those of other stores. For the command. */
  children?(options?: StoreCallOptions): Promise<string[]>;

  /** Deletes any number of objects. One that is already gone is no error. */
  delete(names: readonly string[], options?: StoreCallOptions): Promise<void>;
}

export interface StoreCallOptions {
  signal?: AbortSignal | undefined;
}

export interface PutOptions extends StoreCallOptions {
  size: number;
}

export interface GetOptions extends StoreCallOptions {
  /**
   * Scratch space that the store may read into. A caller that passes it is done with each chunk before
   * it asks for the next.
   */
  buffer?: Uint8Array | undefined;
}

/** Bytes in `[start, end)`. There is at least one. */
export interface ByteRange {
  readonly start: number;
  readonly end: number;
}

export interface StoredObject {
  /** With its folder, as `get` takes it. */
  readonly name: string;
  readonly size: number;
}

/** A path, a `file://` or `s3://bucket/prefix` URL, or a store. */
export type StoreLocation = string | ObjectStore;
