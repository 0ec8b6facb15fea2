import { crc32 } from '@node-rs/crc32';
import { KeyGroupsError } from '../base/errors.js';
import type { GetOptions, ObjectStore } from '../store/object-store.js';
import type { StoredPart } from './handle.js';
import { missingObject } from './read.js';

/**
 * The bytes of a data object. If it is missing, cut short or altered, this throws CORRUPT instead of
 * ending, so nothing it yielded may be relied on until it has ended.
 */
export async function* readPart(
  store: ObjectStore,
  part: StoredPart,
  options: GetOptions,
): AsyncGenerator<Uint8Array> {
  const chunks = await store.get(part.object, options);
  if (!chunks) throw missingObject(store, part.object);
  const corrupt = (fault: string): KeyGroupsError =>
    new KeyGroupsError(
      'CORRUPT',
      `${part.object} in ${store.location} ${fault}; restore an earlier checkpoint`,
    );
  let size = 0;
  let crc = 0;
  for await (const chunk of chunks) {
    options.signal?.throwIfAborted();
    size += chunk.length;
    if (size > part.size) throw corrupt(`is longer than its ${part.size} bytes`);
    crc = crc32(chunk, crc);
    // Checked before the last chunk is yielded. Otherwise a `put` fed from here could store the damage.
    if (size === part.size && crc !== part.crc32) throw corrupt('fails its checksum');
    yield chunk;
  }
  if (size < part.size) throw corrupt(`has only ${size} of its ${part.size} bytes`);
}
