// The bytes of an object as they leave a store and as they enter one. Both are released however the call ends.
import { Readable } from 'node:stream';
import { onAbort, untilAborted } from '../base/abort.js';
import { describe, invalid } from '../base/errors.js';
import type { PutOptions } from './object-store.js';

/** Something open that yields bytes, such as a file or a response. */
export interface ChunkSource {
  /** Resolves to undefined at the end. */
  read(): Promise<Uint8Array | undefined>;
  /** Called once. A failure to close is ignored, since the source was only read. */
  release(): void | Promise<void>;
}

/**
 * Iterates a source and releases it at the end, on failure, on abort or on `return`. A generator would
 * not do: it skips its `finally` when it is returned before it has started.
 */
export function chunksOf(
  source: ChunkSource,
  signal: AbortSignal | undefined,
  explain: (error: unknown) => unknown,
): AsyncIterableIterator<Uint8Array> {
  let released: Promise<void> | undefined;
  const release = (): Promise<void> => (released ??= (async () => source.release())().catch(() => {}));
  const stopWatching = onAbort(signal, () => void release());

  async function finish(): Promise<IteratorReturnResult<undefined>> {
    stopWatching();
    await release();
    return { done: true, value: undefined };
  }

  const chunks: AsyncIterableIterator<Uint8Array> = {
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
  if (typeof body?.[Symbol.asyncIterator] !== 'function') {
    throw invalid(`The body of ${name} is ${describe(body)}; pass an async iterable of bytes`);
  }
  if (body instanceof Readable) body.on('error', () => {}); // Its iterator reports the error as well.
  const iterator = body[Symbol.asyncIterator]();

  async function* checked(): AsyncGenerator<Uint8Array, void> {
    let seenBytes = 0;
    while (seenBytes <= size) {
      const next = await untilAborted(iterator.next(), signal);
      if (next.done) break;
      if (!(next.value instanceof Uint8Array)) {
        throw invalid(`The body of ${name} yields ${describe(next.value)}; yield only bytes`);
      }
      seenBytes += next.value.length;
      if (seenBytes <= size) yield next.value;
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
    abandon(iterator);
    if (body instanceof Readable) body.destroy();
  }
}
