import { type ObjectStore, listAll, readObject } from '../../src/store/object-store.js';

export const MiB = 2 ** 20;

/** Yields the bytes through one reused buffer, as a reader of files may. */
export async function* bodyOf(bytes: Uint8Array, chunkBytes = 300_007): AsyncGenerator<Uint8Array> {
  const scratch = Buffer.alloc(chunkBytes);
  for (let start = 0; start < bytes.length; start += chunkBytes) {
    const chunk = bytes.subarray(start, start + chunkBytes);
    scratch.set(chunk);
    yield scratch.subarray(0, chunk.length);
  }
}

export function put(
  store: ObjectStore,
  name: string,
  bytes: Uint8Array,
  signal?: AbortSignal,
): Promise<void> {
  return store.put(name, bodyOf(bytes), { size: bytes.length, signal });
}

export function read(store: ObjectStore, name: string, signal?: AbortSignal): Promise<Buffer | undefined> {
  return readObject(store, name, { maxBytes: Infinity, signal });
}

export async function holds(store: ObjectStore, name: string, bytes: Uint8Array): Promise<boolean> {
  return (await read(store, name))?.equals(bytes) ?? false;
}

export async function namesIn(store: ObjectStore, folder: string): Promise<string[]> {
  return (await listAll(store, folder)).map(({ name }) => name).sort();
}

/** Each call of the interface, on an object that need not exist. */
export const calls: Record<string, (store: ObjectStore, signal?: AbortSignal) => Promise<unknown>> = {
  create: (store, signal) => store.create('heads/1', Buffer.from('x'), { signal }),
  put: (store, signal) => put(store, 'data/1', Buffer.from('x'), signal),
  get: (store, signal) => read(store, 'data/1', signal),
  list: (store, signal) => listAll(store, 'data', signal),
  delete: (store, signal) => store.delete(['data/1'], { signal }),
};
