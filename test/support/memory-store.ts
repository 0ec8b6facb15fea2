import { resolveStore } from '../../src/store/location.js';
import { checkFolderName, checkObjectName, type ObjectStore } from '../../src/store/object-store.js';
import { withBody } from '../../src/store/bodies.js';

/** A store in `objects`, which a test may read and damage. It passes the conformance suite. */
export function memoryStore(objects: Map<string, Buffer> = new Map()): ObjectStore {
  return resolveStore(unguardedMemoryStore(objects));
}

/** For wrapping: the engine guards the wrapper. */
export function unguardedMemoryStore(objects: Map<string, Buffer>): ObjectStore {
  return {
    location: 'memory',
    async create(name, bytes) {
      checkObjectName(name);
      if (objects.has(name)) return false;
      objects.set(name, Buffer.from(bytes));
      return true;
    },
    put: (name, body, options) =>
      withBody(name, body, options, async (chunks) => {
        checkObjectName(name);
        objects.set(name, await gather(chunks));
      }),
    async get(name) {
      checkObjectName(name);
      const bytes = objects.get(name);
      return bytes && streamOf(bytes);
    },
    async *list(folder) {
      checkFolderName(folder);
      const found = [...objects].filter(([name]) => name.startsWith(`${folder}/`));
      for (const [name, bytes] of found) yield { name, size: bytes.length };
    },
    async delete(names) {
      names.forEach(checkObjectName);
      for (const name of names) objects.delete(name);
    },
  };
}

export async function gather(chunks: AsyncIterable<Uint8Array>): Promise<Buffer> {
  const copies: Buffer[] = [];
  for await (const chunk of chunks) copies.push(Buffer.from(chunk));
  return Buffer.concat(copies);
}

export async function* streamOf(bytes: Uint8Array): AsyncGenerator<Uint8Array> {
  for (let at = 0; at < bytes.length; at += 2 ** 20) yield bytes.subarray(at, at + 2 ** 20);
}
