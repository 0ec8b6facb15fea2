// What a store is, the names that it takes, and the few ways in which it is commonly read.
import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import type { S3Settings } from './s3/client.js';
import type { Route } from './s3/direct.js';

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
   * @internal Like `get`, for the bytes in the range, or as many of them as the object has. For lazy restores,
   * which read only the built-in stores.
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
  /** @internal The caller checks the bytes itself, and expects the object to be there. */
  isChecked?: boolean | undefined;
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

const SEGMENT = /^(?!\.\.?$)[\w.-]{1,255}$/;

/** Whether this can be a folder, or the part of a name after its folder. */
export function isSegment(segment: unknown): boolean {
  return typeof segment === 'string' && SEGMENT.test(segment);
}

/** Refuses any name that could lead outside a store, or into another store nested in it. */
export function checkObjectName(name: string): void {
  const segments = typeof name === 'string' ? name.split('/') : [];
  if (segments.length === 2 && segments.every(isSegment)) return;
  throw invalid(
    `${describe(name)} is not an object name; use a folder, a slash, then letters, digits, ".", "-" and "_"`,
  );
}

export function checkFolderName(folder: string): void {
  if (isSegment(folder)) return;
  throw invalid(`${describe(folder)} is not a folder name; use letters, digits, ".", "-" and "_"`);
}

/** CORRUPT, for one object. `fault` completes a sentence that starts with the object's name. */
export class DamagedObject extends KeyGroupsError {
  readonly fault: string;

  constructor(subject: string, fault: string, remedy = 'restore an earlier checkpoint', cause?: unknown) {
    super('CORRUPT', `${subject} ${fault}; ${remedy}`, cause ? { cause } : undefined);
    this.fault = fault;
  }
}

/** A whole object, or undefined if there is none. One above `maxBytes` is `CORRUPT`, and is not read on. */
export async function readObject(
  store: ObjectStore,
  name: string,
  { maxBytes, signal }: { maxBytes: number; signal?: AbortSignal | undefined },
): Promise<Buffer | undefined> {
  const body = await store.get(name, { signal });
  if (!body) return undefined;
  const chunks: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of body) {
    size += chunk.length;
    if (size > maxBytes)
      throw new DamagedObject(
        `${name} in ${store.location}`,
        `is larger than its limit of ${maxBytes} bytes`,
      );
    chunks.push(chunk);
  }
  return Buffer.concat(chunks, size);
}

/** The objects in a folder, in any order. */
export async function listAll(
  store: ObjectStore,
  folder: string,
  signal?: AbortSignal,
): Promise<StoredObject[]> {
  const objects: StoredObject[] = [];
  for await (const object of store.list(folder, { signal })) objects.push(object);
  return objects;
}

/** What another thread needs to open the same store, as plain data. */
export type StoreRecipe =
  | { readonly directory: string }
  | {
      readonly s3: Omit<S3Settings, 'client'>;
      /** The variables that the store's client is configured from. */
      readonly env: Record<string, string>;
      readonly route: Route | undefined;
    };

const recipes = new WeakMap<ObjectStore, () => StoreRecipe>();

/** A copy or Proxy of the store is not marked: another thread would go round whatever it adds. */
export function markReopenable(store: ObjectStore, recipe: () => StoreRecipe): ObjectStore {
  recipes.set(store, recipe);
  return store;
}

export function recipeOf(store: ObjectStore): StoreRecipe | undefined {
  return recipes.get(store)?.();
}

const builtIn = new WeakSet<ObjectStore>();

/**
 * Marks one of our own stores, which needs no guard: it throws typed errors and heeds its signals. It is also
 * done with each chunk of a `put` before it asks for the next, so callers may reuse buffers. A user's copy or
 * Proxy of it is another object, and so is not marked.
 */
export function markBuiltIn(store: ObjectStore): ObjectStore {
  builtIn.add(store);
  return store;
}

export function isBuiltIn(store: ObjectStore): boolean {
  return builtIn.has(store);
}
