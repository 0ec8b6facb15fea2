import { onAbort } from '../base/abort.js';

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
