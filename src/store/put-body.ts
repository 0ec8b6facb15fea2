import { Readable } from 'node:stream';
import { describe, invalid } from '../base/errors.js';
import { untilAborted } from '../base/abort.js';
import { abandon } from './chunks.js';
import type { PutOptions } from './object-store.js';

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
