// The bytes of an object as they leave a store and as they enter one. Both are released however the call ends.
import { Readable } from 'node:stream';
import { onAbort, untilAborted } from '../base/abort.js';
import { describe, invalid } from '../base/errors.js';
import type { PutOptions } from './object-store.js';

/** Something open that yields bytes, such as a file or a response, or else the entries of a listing. */
export interface ChunkSource<Chunk = Uint8Array> {
  /** Resolves to undefined at the end. */
  read(): Promise<Chunk | undefined>;
  /** Called once. A failure to close is ignored, since the source was only read. */
  release(): void | Promise<void>;
}

/**
 * Iterates a source and releases it at the end, on failure, on abort or on `return`. A generator would
 * not do: it skips its `finally` when it is returned before it has started.
 */
export function chunksOf<Chunk>(
  source: ChunkSource<Chunk>,
  signal: AbortSignal | undefined,
  explain: (error: unknown) => unknown,
): AsyncIterableIterator<Chunk> {
  let released: Promise<void> | undefined;
  const release = (): Promise<void> => (released ??= (async () => source.release())().catch(() => {}));
  const stopWatching = onAbort(signal, () => void release());

  async function finish(): Promise<IteratorReturnResult<undefined>> {
    stopWatching();
    await release();
    return { done: true, value: undefined };
  }

  const chunks: AsyncIterableIterator<Chunk> = {
    [Symbol.asyncIterator]: () => chunks,
    return: finish,
    async next() {
      try {
        signal?.throwIfAborted();
        const value = released ? undefined : await source.read();
        signal?.throwIfAborted();
        return value === undefined ? await finish() : { done: false, value };
      } catch (error) {
        await finish();
        throw explain(error);
      }
    },
  };
  return chunks;
}

/** Tells an iterator that nobody will read on, without waiting for one that is stuck. */
export function abandon(iterator: AsyncIterator<unknown>): void {
  (async () => iterator.return?.())().catch(() => {});
}

export function isAsyncIterable(value: unknown): boolean {
  return typeof (value as AsyncIterable<unknown> | undefined)?.[Symbol.asyncIterator] === 'function';
}

/** Reads a user's iterable, which may be a stream and may hang. `check` returns a chunk, or throws. */
export function sourceOf<Chunk>(
  chunks: AsyncIterable<Chunk>,
  signal: AbortSignal | undefined,
  check: (chunk: Chunk) => Chunk,
): ChunkSource<Chunk> {
  if (chunks instanceof Readable) chunks.on('error', () => {}); // Its iterator reports the error as well.
  const iterator = chunks[Symbol.asyncIterator]();
  return {
    async read() {
      const next = await untilAborted(iterator.next(), signal);
      return next.done ? undefined : check(next.value);
    },
    release() {
      abandon(iterator);
      if (chunks instanceof Readable) chunks.destroy();
    },
  };
}

/**
 * Calls `write` with the chunks of a `put`'s body, which throw unless they add up to `size`. The body is
 * always closed afterwards. Call it before any `await`, because a stream that fails with no error listener
 * crashes the process.
 */
export async function withBody(
  name: string,
  body: AsyncIterable<Uint8Array>,
  options: PutOptions,
  write: (chunks: AsyncGenerator<Uint8Array, void>) => Promise<void>,
): Promise<void> {
  const size = options?.size;
  const signal = options?.signal;
  if (!isAsyncIterable(body))
    throw invalid(`The body of ${name} is ${describe(body)}; pass an async iterable of bytes`);
  const source = sourceOf(body, signal, (chunk) => {
    if (chunk instanceof Uint8Array) return chunk;
    throw invalid(`The body of ${name} yields ${describe(chunk)}; yield only bytes`);
  });

  async function* checked(): AsyncGenerator<Uint8Array, void> {
    let seenBytes = 0;
    for (let chunk = await source.read(); chunk; chunk = await source.read()) {
      seenBytes += chunk.length;
      if (seenBytes > size) break;
      yield chunk;
    }
    if (seenBytes === size) return;
    const actual = seenBytes > size ? 'more' : seenBytes;
    throw invalid(`The body of ${name} should have ${size} bytes but has ${actual}; pass its exact size`);
  }

  try {
    if (!Number.isSafeInteger(size) || size < 0) {
      throw invalid(`The size of ${name} is ${describe(size)}; pass its length in bytes`);
    }
    signal?.throwIfAborted();
    await write(checked());
  } finally {
    await source.release();
  }
}
