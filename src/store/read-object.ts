import { KeyGroupsError } from '../base/errors.js';
import type { ObjectStore, StoredObject } from './object-store.js';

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
    if (size > maxBytes) {
      throw new KeyGroupsError(
        'CORRUPT',
        `${name} in ${store.location} is larger than its limit of ${maxBytes} bytes; restore an earlier checkpoint`,
      );
    }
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
