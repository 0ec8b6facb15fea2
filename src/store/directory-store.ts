// A store in a local directory: its calls, then the temporary files and the syncs that make a write atomic and durable.
import { randomUUID } from 'node:crypto';
import { link, open, readdir, rename, stat, unlink, type FileHandle, mkdir } from 'node:fs/promises';
import { join, resolve, dirname } from 'node:path';
import { describe, hasCode, invalid, typed } from '../base/errors.js';
import { chunksOf, type ChunkSource, withBody } from './bodies.js';
import {
  markBuiltIn,
  checkFolderName,
  checkObjectName,
  folderOf,
  isSegment,
  type ByteRange,
  type GetOptions,
  type ObjectStore,
  type StoredObject,
  markReopenable,
} from './object-store.js';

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

    getRange: read,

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

// An object is written to a temporary file and gets its name once it is whole. Any store may take that file
// for a crashed writer's and remove it, so a writer that finds it gone writes it again.

const TEMP_FILE = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.tmp$/;
/** Each store clears recent files only once, so only a crowd of new stores makes a writer start again. */
const MAX_WRITES = 100;
const COPY_BYTES = 2 ** 20;

type Chunks = AsyncIterable<Uint8Array> | Iterable<Uint8Array>;

/** Writes and syncs a file in `folder`, and has `publish` link or rename it. No temporary file stays. */
async function viaTempFile<T>(
  folder: string,
  chunks: Chunks,
  signal: AbortSignal | undefined,
  publish: (temp: string) => Promise<T>,
): Promise<T> {
  // The chunks can be read only once, but a file that was removed can still be read while it is open.
  let first: FileHandle | undefined;
  try {
    for (let writes = 1; ; writes++) {
      const temp = join(folder, `${randomUUID()}.tmp`);
      await mkdir(folder, { recursive: true });
      const file = await open(temp, 'wx+');
      const source = first ? contentsOf(first) : chunks;
      first ??= file;
      let isWritten = false;
      try {
        await writeAndSync(file, source);
        isWritten = true;
        signal?.throwIfAborted();
        return await publish(temp);
      } catch (error) {
        if (!isWritten || !hasCode(error, 'ENOENT') || writes === MAX_WRITES) throw error;
      } finally {
        await unlink(temp).catch(() => {});
        if (file !== first) await file.close();
      }
    }
  } finally {
    await first?.close();
  }
}

/** Removes what crashed writers left. It is only tidying, so a failure is left for the next call. */
async function clearTempFiles(folder: string, writtenBeforeMs: number = Infinity): Promise<void> {
  const clear = async (path: string): Promise<void> => {
    if ((await stat(path)).mtimeMs < writtenBeforeMs) await unlink(path);
  };
  for (const entry of await readdir(folder).catch(() => [])) {
    if (TEMP_FILE.test(entry)) await clear(join(folder, entry)).catch(() => {});
  }
}

async function writeAndSync(file: FileHandle, chunks: Chunks): Promise<void> {
  for await (const chunk of chunks) {
    // A disk that is filling up takes part of a chunk, and fails only on the rest.
    for (let offset = 0; offset < chunk.length;) offset += (await file.write(chunk, offset)).bytesWritten;
  }
  await file.datasync();
}

async function* contentsOf(file: FileHandle): AsyncGenerator<Uint8Array> {
  const buffer = Buffer.allocUnsafe(COPY_BYTES);
  for (let position = 0; ;) {
    const { bytesRead } = await file.read(buffer, 0, buffer.length, position);
    if (bytesRead === 0) return;
    position += bytesRead;
    yield buffer.subarray(0, bytesRead);
  }
}

/** A folder whose entries can be made to survive power loss. */
export interface DurableFolder {
  /** Makes the folder and the path to it, durably, unless that was done. */
  make(): Promise<void>;
  /** Runs `addEntry` once the folder and the path to it are on disk, making them if they are missing. */
  add<T>(addEntry: () => Promise<T>): Promise<T>;
  /** Makes every change to the folder's entries before this call durable. */
  sync(): Promise<void>;
}

export function durableFolder(path: string): DurableFolder {
  let made: Promise<void> | undefined;
  let running: Promise<void> = Promise.resolve();
  let queued: Promise<void> | undefined;

  function make(): Promise<void> {
    return (made ??= makeDurably(path).catch((error: unknown) => {
      made = undefined;
      throw error;
    }));
  }

  function startSync(): Promise<void> {
    queued = undefined;
    return (running = syncFolder(path));
  }

  return {
    make,
    async add(addEntry) {
      await make();
      try {
        return await addEntry();
      } catch (error) {
        if (!hasCode(error, 'ENOENT')) throw error;
        made = undefined;
        await make();
        return addEntry();
      }
    },
    // A sync that is already running may have missed the caller's change, so callers share the next one.
    sync: () => (queued ??= running.then(startSync, startSync)),
  };
}

/** Syncs every ancestor, new or not: another writer may have made one and not yet synced it. */
async function makeDurably(path: string): Promise<void> {
  await mkdir(path, { recursive: true });
  for (let child = path; dirname(child) !== child; child = dirname(child)) {
    await syncFolder(dirname(child)).catch((error: unknown) => {
      // We cannot have made an entry in a forbidden or read-only folder, so it needs no sync.
      if (!hasCode(error, 'EACCES', 'EPERM', 'EROFS')) throw error;
    });
  }
}

async function syncFolder(path: string): Promise<void> {
  const folder = await open(path, 'r');
  try {
    await folder.sync();
  } catch (error) {
    if (!hasCode(error, 'EINVAL', 'ENOTSUP')) throw error; // Some file systems cannot sync a folder.
  } finally {
    await folder.close();
  }
}
