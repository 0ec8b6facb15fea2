import { Readable } from 'node:stream';
import { describe, foreign, invalid, typed } from '../base/errors.js';
import { untilAborted } from '../base/abort.js';
import { abandon, chunksOf } from './chunks.js';
import type { ObjectStore, StoredObject } from './object-store.js';

type Body = ReturnType<ObjectStore['get']>;

const guards = new WeakMap<ObjectStore, ObjectStore>();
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

/** Makes a user's store fail only with typed errors, and stop on abort even if it ignores the signal. */
export function guarded(store: ObjectStore): ObjectStore {
  if (isBuiltIn(store)) return store;
  const guard = guards.get(store) ?? newGuard(store);
  guards.set(store, guard).set(guard, guard);
  return guard;
}

function newGuard(store: ObjectStore): ObjectStore {
  const location = typeof store.location === 'string' ? store.location : 'the custom store';

  async function run<T>(action: string, signal: AbortSignal | undefined, call: () => T): Promise<Awaited<T>> {
    try {
      signal?.throwIfAborted();
      return await untilAborted(call(), signal);
    } catch (error) {
      throw typed(foreign(error), `${action} in ${location}`, signal);
    }
  }

  function wrongResult(call: string, result: unknown, expected: string): Error {
    return invalid(`${call} of ${location} gave ${describe(result)}; make it give ${expected}`);
  }

  function guardChunks(
    name: string,
    body: AsyncIterable<Uint8Array>,
    signal: AbortSignal | undefined,
  ): AsyncIterable<Uint8Array> {
    if (typeof body?.[Symbol.asyncIterator] !== 'function') {
      throw wrongResult('get', body, 'an async iterable of bytes, or undefined');
    }
    const iterator = body[Symbol.asyncIterator]();
    async function read(): Promise<Uint8Array | undefined> {
      const next = await untilAborted(iterator.next(), signal);
      if (next.done) return undefined;
      if (next.value instanceof Uint8Array) return next.value;
      throw wrongResult('get', next.value, 'chunks of bytes');
    }
    function release(): void {
      abandon(iterator);
      if (body instanceof Readable) body.destroy();
    }
    if (body instanceof Readable) body.on('error', () => {}); // Its iterator reports the error as well.
    return chunksOf({ read, release }, signal, (error) =>
      typed(foreign(error), `read ${name} in ${location}`, signal),
    );
  }

  /** A body that arrives after an abort is still wrapped, and that releases it. */
  function read(name: string, signal: AbortSignal | undefined, call: () => Body): Body {
    return run(`read ${name}`, signal, async () => {
      const body = await call();
      return body === undefined ? undefined : guardChunks(name, body, signal);
    });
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

    get: (name, options) => read(name, options?.signal, () => store.get(name, options)),

    ...(typeof store.getRange === 'function' && {
      getRange: (name, range, options) =>
        read(name, options?.signal, () => store.getRange!(name, range, options)),
    }),

    async *list(folder, options) {
      const step = <T>(call: () => T): Promise<Awaited<T>> => run(`list ${folder}`, options?.signal, call);
      const iterator = await step(() => store.list(folder, options)[Symbol.asyncIterator]());
      try {
        for (;;) {
          const next = await step(() => iterator.next());
          if (next.done) return;
          const { name, size }: Partial<StoredObject> = next.value ?? {};
          if (typeof name !== 'string' || !name.startsWith(`${folder}/`) || typeof size !== 'number') {
            throw wrongResult('list', name ?? next.value, `{ name, size } with names like "${folder}/…"`);
          }
          yield { name, size };
        }
      } finally {
        abandon(iterator);
      }
    },

    delete: (names, options) => run('delete objects', options?.signal, () => store.delete(names, options)),
  };
}
