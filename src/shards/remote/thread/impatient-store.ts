import { onAbort, untilAborted } from '../../../base/abort.js';
import { KeyGroupsError } from '../../../base/errors.js';
import { abandon, chunksOf } from '../../../store/bodies.js';
import { directoryStore } from '../../../store/directory-store.js';
import type { GetOptions, ObjectStore, StoreRecipe } from '../../../store/object-store.js';
import { s3Store } from '../../../store/s3/s3-store.js';

type Body = ReturnType<ObjectStore['get']>;

/**
 * Opens a store whose reads fail once they have had no byte for `patienceMs`. Left alone, S3's retries go on
 * for minutes and a hung mount for ever, while a read holds the event loop.
 */
export function impatientStore(
  recipe: StoreRecipe,
  patienceMs: number,
): Required<Omit<ObjectStore, 'children'>> {
  const store = 's3' in recipe ? impatientS3(recipe.s3, patienceMs) : directoryStore(recipe.directory);

  async function read(name: string, options: GetOptions, call: (options: GetOptions) => Body): Body {
    const controller = new AbortController();
    const { signal } = controller;
    const unlink = onAbort(options.signal, () => controller.abort(options.signal?.reason));
    const giveUp = (): void => {
      const message = `${store.location} has sent nothing of ${name} for ${patienceMs} ms; check the store, and retry`;
      controller.abort(new KeyGroupsError('UNAVAILABLE', message));
    };
    const inTime = <T>(step: Promise<T>): Promise<T> => {
      const timer = setTimeout(giveUp, patienceMs);
      return untilAborted(step, signal).finally(() => clearTimeout(timer));
    };
    let chunks: AsyncIterator<Uint8Array> | undefined;
    try {
      chunks = (await inTime(call({ ...options, signal })))?.[Symbol.asyncIterator]();
    } finally {
      if (!chunks) unlink();
    }
    if (!chunks) return undefined;
    const source = {
      read: async () => (await inTime(chunks.next())).value as Uint8Array | undefined,
      release: () => (unlink(), abandon(chunks)),
    };
    return chunksOf(source, signal, (error) => error);
  }

  return {
    ...store,
    get: (name, options = {}) => read(name, options, (options) => store.get(name, options)),
    getRange: (name, range, options = {}) =>
      read(name, options, (options) => store.getRange!(name, range, options)),
  };
}

/** One connection that has gone silent should be tried again before patience runs out. */
function impatientS3(options: Extract<StoreRecipe, { s3: object }>['s3'], patienceMs: number): ObjectStore {
  return s3Store({
    ...options,
    stallTimeoutMs: Math.min(options.stallTimeoutMs, Math.ceil(0.4 * patienceMs)),
  });
}
