// Turns what a user gives as `store` into an ObjectStore: a built-in one for text, and a guarded one for an object.
import { homedir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { describe, invalid, KeyGroupsError, messageOf, foreign, typed } from '../base/errors.js';
import { callUser, ignoreRejection } from '../base/user-code.js';
import { chunksOf, isAsyncIterable, sourceOf } from './bodies.js';
import { directoryStore } from './directory-store.js';
import { isBuiltIn, type ObjectStore, type StoreLocation } from './object-store.js';
import { s3Store } from './s3/s3-store.js';

const METHODS = ['create', 'put', 'get', 'list', 'delete'] as const;
const REMEDY = 'use a path, file:///path or s3://bucket/prefix';

const guards = new WeakMap<ObjectStore, ObjectStore>();

/** The store at a location. It does no I/O, and whatever it returns fails only with typed errors. */
export function resolveStore(location: StoreLocation): ObjectStore {
  if (typeof location === 'string') return storeAt(location);
  if (location instanceof URL) throw invalid('The store is a URL object; pass its href, which is a string');
  if (typeof location !== 'object' || location === null) {
    throw invalid(`The store is ${describe(location)}; ${REMEDY}, or pass an ObjectStore`);
  }
  const missing = METHODS.filter((method) => typeof location[method] !== 'function');
  if (missing.length > 0) {
    ignoreRejection(location);
    throw invalid(
      `The store is an object that lacks ${missing.join(', ')}; ${REMEDY}, or pass an ObjectStore`,
    );
  }
  if (isBuiltIn(location)) return location;
  const guard = guards.get(location) ?? guarded(location);
  guards.set(location, guard).set(guard, guard);
  return guard;
}

function storeAt(location: string): ObjectStore {
  if (location.trim() === '') throw invalid(`The store location is empty; ${REMEDY}`);
  if (/^file:\//i.test(location)) return directoryStore(pathOfFileUrl(location));
  const [, bucket, prefix] = /^s3[an]?:\/\/([^/]*)(.*)$/is.exec(location) ?? [];
  if (bucket === '')
    throw invalid(`The store location ${describe(location)} names no bucket; use s3://bucket/prefix`);
  // The message leaves the location out, because it holds a secret.
  if (bucket && /^[^/]*:.*@/s.test(bucket + prefix)) {
    throw invalid(
      'The store location holds credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead',
    );
  }
  if (bucket) return s3Store({ bucket, prefix });
  // Taking a mistyped URL for a relative path would quietly keep the checkpoints on this machine.
  if (/^\s*(s3[an]?(:|\/\/)|file:)/i.test(location)) {
    throw invalid(`The store location ${describe(location)} is a malformed URL; ${REMEDY}`);
  }
  const scheme = /^\s*([a-z][a-z\d+.-]+):\//i.exec(location)?.[1];
  if (scheme) {
    throw invalid(
      `The store location has the unknown scheme ${describe(scheme)}; ${REMEDY}, or pass an ObjectStore`,
    );
  }
  return directoryStore(/^~(\/|$)/.test(location) ? join(homedir(), location.slice(1)) : location);
}

function pathOfFileUrl(url: string): string {
  try {
    // A store has no query or fragment, so `?`, `#` and a `%` that starts no escape are part of the path.
    return fileURLToPath(url.replace(/[?# ]|%(?![\da-f]{2})/gi, encodeURIComponent));
  } catch (cause) {
    const message = `The store location ${describe(url)} names no local path: ${messageOf(cause)}; use file:///absolute/path, with three slashes, or a plain path`;
    throw new KeyGroupsError('INVALID', message, { cause });
  }
}

/** Makes a user's store fail only with typed errors, and stop on abort even if it ignores the signal. */
function guarded(store: ObjectStore): ObjectStore {
  const location = typeof store.location === 'string' ? store.location : 'the custom store';

  const run = <T>(action: string, signal: AbortSignal | undefined, call: () => T): Promise<Awaited<T>> =>
    callUser(`${action} in ${location}`, signal, call);

  function wrongResult(call: string, result: unknown, expected: string): Error {
    ignoreRejection(result);
    return invalid(`${call} of ${location} gave ${describe(result)}; make it give ${expected}`);
  }

  function guardEach<T>(
    action: string,
    signal: AbortSignal | undefined,
    items: AsyncIterable<T>,
    check: (item: T) => T,
  ): AsyncIterable<T> {
    const explain = (error: unknown): unknown => typed(foreign(error), `${action} in ${location}`, signal);
    return chunksOf(sourceOf(items, signal, check), signal, explain);
  }

  return {
    location,

    async create(name, bytes, options) {
      const created = await run(`create ${name}`, options?.signal, () => store.create(name, bytes, options));
      // Fencing rests on this answer, so a forgotten `return` must not pass for "taken".
      if (typeof created !== 'boolean') throw wrongResult('create', created, 'true or false');
      return created;
    },

    put: (name, body, options) => run(`write ${name}`, options.signal, () => store.put(name, body, options)),

    // A body that arrives after an abort is still wrapped, and that releases it.
    get: (name, options) =>
      run(`read ${name}`, options?.signal, async () => {
        const body = await store.get(name, options);
        if (body === undefined) return undefined;
        if (!isAsyncIterable(body))
          throw wrongResult('get', body, 'an async iterable of bytes, or undefined');
        return guardEach(`read ${name}`, options?.signal, body, (chunk) => {
          if (chunk instanceof Uint8Array) return chunk;
          throw wrongResult('get', chunk, 'chunks of bytes');
        });
      }),

    async *list(folder, options) {
      yield* await run(`list ${folder}`, options?.signal, () => {
        const objects = store.list(folder, options);
        if (!isAsyncIterable(objects))
          throw wrongResult('list', objects, 'an async iterable, and not a promise of one');
        return guardEach(`list ${folder}`, options?.signal, objects, (object) => {
          const { name, size } = object ?? {};
          if (typeof name === 'string' && name.startsWith(`${folder}/`) && typeof size === 'number')
            return { name, size };
          throw wrongResult('list', name ?? object, `{ name, size } with names like "${folder}/…"`);
        });
      });
    },

    delete: (names, options) => run('delete objects', options?.signal, () => store.delete(names, options)),
  };
}
