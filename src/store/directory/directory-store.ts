import { link, open, readdir, rename, stat, unlink } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { describe, hasCode, invalid, typed } from '../../base/errors.js';
import { checkByteRange } from '../byte-range.js';
import { chunksOf, type ChunkSource } from '../chunks.js';
import { durableFolder, type DurableFolder } from './durable-folder.js';
import { clearTempFiles, viaTempFile } from './temp-files.js';
import { markBuiltIn } from '../guard.js';
import { checkFolderName, checkObjectName, folderOf, isSegment } from '../object-name.js';
import type { ByteRange, GetOptions, ObjectStore, StoredObject } from '../object-store.js';
import { withBody } from '../put-body.js';
import { markReopenable } from '../recipe.js';

/** No object's folder can have a `~` in its name, so no call reaches into this one. */
const TEMP_FOLDER = '.keygroups~tmp';
/** A temporary file that nobody has written to for this long is taken for a crashed writer's. */
const ABANDONED_AFTER_MS = 3_600_000;
const CHUNK_BYTES = 2 ** 20;
/** Files handled at once by `list` and `delete`, which leaves room in libuv's queue for transfers. */
const BATCH_FILES = 32;

/**
 * A store in a directory, which is made by the first write. It copies bytes, never hard-links them, and
 * syncs each write so that it survives power loss. The file system must support hard links.
 */
export function directoryStore(path: string): ObjectStore {
  if (typeof path !== 'string' || path === '' || path.includes('\0')) {
    throw invalid(`${describe(path)} is not a path; pass a directory such as "./checkpoints"`);
  }
  const root = resolve(path);
  const tempFolder = join(root, TEMP_FOLDER);
  const folders = new Map<string, DurableFolder>();
  let tempCleared: Promise<void> | undefined;

  function folderFor(name: string): DurableFolder {
    const key = folderOf(name);
    const folder = folders.get(key) ?? durableFolder(join(root, key));
    folders.set(key, folder);
    return folder;
  }

  function pathOf(name: string): string {
    checkObjectName(name);
    return join(root, name);
  }

  function explain(error: unknown, action: string, signal: AbortSignal | undefined): unknown {
    if (signal?.aborted || !hasCode(error, 'ENOTDIR')) return typed(error, `${action} in ${root}`, signal);
    return typed(error, `${action} in ${root}, because a file is where a directory should be`);
  }

  async function run<T>(action: string, signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
    try {
      signal?.throwIfAborted();
      return await work();
    } catch (error) {
      throw explain(error, action, signal);
    }
  }

  function read(
    name: string,
    range: ByteRange | undefined,
    { buffer, signal }: GetOptions = {},
  ): Promise<AsyncIterable<Uint8Array> | undefined> {
    return run(`read ${name}`, signal, async () => {
      const source = await openSource(pathOf(name), range, buffer);
      return source && chunksOf(source, signal, (error) => explain(error, `read ${name}`, signal));
    });
  }

  const store = markBuiltIn({
    location: root,

    create: (name, bytes, options) =>
      run(`create ${name}`, options?.signal, async () => {
        const target = pathOf(name);
        const folder = folderFor(name);
        await (tempCleared ??= clearTempFiles(tempFolder));
        const created = await folder.add(() =>
          viaTempFile(tempFolder, [bytes], options?.signal, (temp) => linkUnlessTaken(temp, target)),
        );
        await folder.sync(); // Also if the name was taken: our caller relies on an object that may not be synced yet.
        return created;
      }),

    put: (name, body, options) =>
      withBody(name, body, options, async (chunks) => {
        const target = pathOf(name);
        const folder = folderFor(name);
        await folder.make();
        await viaTempFile(tempFolder, chunks, options.signal, (temp) =>
          folder.add(() => rename(temp, target)),
        );
        await folder.sync();
      }).catch((error: unknown) => {
        throw explain(error, `write ${name}`, options?.signal);
      }),

    get: (name, options) => read(name, undefined, options),

    getRange: async (name, range, options) => read(name, checkByteRange(range), options),

    async *list(folder, options) {
      const step = <T>(work: () => Promise<T>): Promise<T> => run(`list ${folder}`, options?.signal, work);
      checkFolderName(folder);
      const entries = await step(() => readdir(join(root, folder)).catch(ifMissing));
      const names = (entries ?? []).filter(isSegment).map((entry) => `${folder}/${entry}`);
      for (const batch of batchesOf(names)) {
        const objects = await step(() => Promise.all(batch.map((name) => statObject(root, name))));
        yield* objects.filter((object) => object !== undefined);
      }
    },

    children: (options) =>
      run('list folders', options?.signal, async () => (await readdir(root).catch(ifMissing)) ?? []),

    delete: (names, options) =>
      run('delete objects', options?.signal, async () => {
        for (const batch of batchesOf(names.map(pathOf))) {
          options?.signal?.throwIfAborted();
          await Promise.all(batch.map((target) => unlink(target).catch(ifMissing)));
        }
        for (const folder of new Set(names.map(folderFor))) await folder.sync().catch(ifMissing);
        await clearTempFiles(tempFolder, Date.now() - ABANDONED_AFTER_MS);
      }),
  });
  return markReopenable(store, () => ({ directory: root }));
}

async function linkUnlessTaken(temp: string, target: string): Promise<boolean> {
  try {
    await link(temp, target);
    return true;
  } catch (error) {
    if (hasCode(error, 'EEXIST')) return false;
    throw error;
  }
}

async function openSource(
  path: string,
  range: ByteRange | undefined,
  buffer: Uint8Array | undefined,
): Promise<ChunkSource | undefined> {
  const file = await open(path, 'r').catch(ifMissing);
  if (!file) return undefined;
  const stats = await file.stat().catch(async (error: unknown) => {
    await file.close();
    throw error;
  });
  if (!stats.isFile()) {
    await file.close();
    return undefined;
  }
  let position = range?.start ?? 0;
  const end = Math.min(stats.size, range?.end ?? Infinity);
  return {
    async read() {
      if (position >= end) return undefined;
      const into = buffer?.length ? buffer : Buffer.allocUnsafe(Math.min(end - position, CHUNK_BYTES));
      const { bytesRead } = await file.read(into, 0, Math.min(into.length, end - position), position);
      position += bytesRead;
      return bytesRead === 0 ? undefined : into.subarray(0, bytesRead);
    },
    release: () => file.close(),
  };
}

/** Undefined for a folder, which belongs to another store nested in this one. */
async function statObject(root: string, name: string): Promise<StoredObject | undefined> {
  const stats = await stat(join(root, name)).catch(ifMissing);
  return stats?.isFile() ? { name, size: stats.size } : undefined;
}

function* batchesOf(items: readonly string[]): Generator<string[]> {
  for (let start = 0; start < items.length; start += BATCH_FILES)
    yield items.slice(start, start + BATCH_FILES);
}

function ifMissing(error: unknown): undefined {
  if (hasCode(error, 'ENOENT')) return undefined;
  throw error;
}
