// A store in a local directory: its calls, then the temporary files and the syncs that make a write atomic and durable.
import { randomUUID } from 'node:crypto';
import { type FileHandle, link, mkdir, open, readdir, rename, stat, unlink } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { chunksIn, writeAt } from '../base/bytes.js';
import { describe, hasCode, ifMissing, invalid, typed, withTypedErrors } from '../base/errors.js';
import { chunksOf, withBody } from './bodies.js';
import {
  markBuiltIn,
  checkFolderName,
  checkObjectName,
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
const TEMP_FILE = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.tmp$/;
/** Each store clears recent files only once, so only a crowd of new stores makes a writer start again. */
const MAX_WRITES = 100;

const WHOLE_FILE = { start: 0, end: Infinity };
/** Files handled at once by `list` and `delete`, which leaves room in libuv's queue for transfers. */
const BATCH_FILES = 32;

type Chunks = AsyncIterable<Uint8Array> | Iterable<Uint8Array>;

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

  const run = <T>(action: string, signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> =>
    withTypedErrors(`${action} in ${root}`, signal, work);

  function pathOf(name: string): string {
    checkObjectName(name);
    return join(root, name);
  }

  function folderOf(target: string): DurableFolder {
    const path = dirname(target);
    const folder = folders.get(path) ?? new DurableFolder(path);
    folders.set(path, folder);
    return folder;
  }

  /**
   * Writes and syncs a temporary file, which `publish` gives the object's name once it is whole. Any store may take
   * that file for a crashed writer's and remove it, so a writer that finds it gone writes it again.
   */
  async function write<T>(
    target: string,
    chunks: Chunks,
    signal: AbortSignal | undefined,
    publish: (temp: string, target: string) => Promise<T>,
  ): Promise<T> {
    const folder = folderOf(target);
    // The chunks can be read only once, but a file that was removed can still be read while it is open.
    let first: FileHandle | undefined;
    try {
      for (let writes = 1; ; writes++) {
        await folder.make();
        await mkdir(tempFolder, { recursive: true });
        const temp = join(tempFolder, `${randomUUID()}.tmp`);
        const file = await open(temp, 'wx+');
        const source = first ? chunksIn(first, WHOLE_FILE) : chunks;
        first ??= file;
        let isWritten = false;
        try {
          await writeAndSync(file, source);
          isWritten = true;
          signal?.throwIfAborted();
          return await publish(temp, target);
        } catch (error) {
          if (!isWritten || !hasCode(error, 'ENOENT') || writes === MAX_WRITES) throw error;
          folder.forgetMade(); // It may be the folder that is gone.
        } finally {
          await unlink(temp).catch(() => {});
          if (file !== first) await file.close();
        }
      }
    } finally {
      await first?.close();
    }
  }

  function read(
    name: string,
    range: ByteRange,
    { buffer, signal }: GetOptions = {},
  ): Promise<AsyncIterable<Uint8Array> | undefined> {
    return run(`read ${name}`, signal, async () => {
      const file = await open(pathOf(name), 'r').catch(ifMissing);
      if (!file) return undefined;
      const stats = await file.stat().catch(async (error: unknown) => {
        await file.close();
        throw error;
      });
      if (!stats.isFile()) {
        await file.close();
        return undefined;
      }
      const contents = chunksIn(file, { start: range.start, end: Math.min(range.end, stats.size) }, buffer);
      const source = { read: async () => (await contents.next()).value, release: () => file.close() };
      return chunksOf(source, signal, (error) => typed(error, `read ${name} in ${root}`, signal));
    });
  }

  const store = markBuiltIn({
    location: root,

    create: (name, bytes, options) =>
      run(`create ${name}`, options?.signal, async () => {
        const target = pathOf(name);
        await (tempCleared ??= clearTempFiles(tempFolder));
        const created = await write(target, [bytes], options?.signal, linkUnlessTaken);
        // Also if the name was taken: our caller relies on an object that may not be synced yet.
        await folderOf(target).sync();
        return created;
      }),

    put: (name, body, options) =>
      withBody(name, body, options, async (chunks) => {
        const target = pathOf(name);
        await write(target, chunks, options.signal, rename);
        await folderOf(target).sync();
      }).catch((error: unknown) => {
        throw typed(error, `write ${name} in ${root}`, options?.signal);
      }),

    get: (name, options) => read(name, WHOLE_FILE, options),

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
        const targets = names.map(pathOf);
        for (const batch of batchesOf(targets)) {
          options?.signal?.throwIfAborted();
          await Promise.all(batch.map((target) => unlink(target).catch(ifMissing)));
        }
        for (const folder of new Set(targets.map(folderOf))) await folder.sync().catch(ifMissing);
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

/** Undefined for a folder, which belongs to another store nested in this one. */
async function statObject(root: string, name: string): Promise<StoredObject | undefined> {
  const stats = await stat(join(root, name)).catch(ifMissing);
  return stats?.isFile() ? { name, size: stats.size } : undefined;
}

function* batchesOf(items: readonly string[]): Generator<string[]> {
  for (let start = 0; start < items.length; start += BATCH_FILES)
    yield items.slice(start, start + BATCH_FILES);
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
  let position = 0;
  for await (const chunk of chunks) {
    await writeAt(file, position, chunk);
    position += chunk.length;
  }
  await file.datasync();
}

/** A folder whose entries can be made to survive power loss. */
export class DurableFolder {
  readonly #path: string;
  #made: Promise<void> | undefined;
  #runningSync: Promise<void> = Promise.resolve();
  #nextSync: Promise<void> | undefined;

  constructor(path: string) {
    this.#path = path;
  }

  /** Makes the folder and the path to it, durably, unless that was done. */
  make(): Promise<void> {
    return (this.#made ??= makeDurably(this.#path).catch((error: unknown) => {
      this.forgetMade();
      throw error;
    }));
  }

  forgetMade(): void {
    this.#made = undefined;
  }

  /** Makes every change to the folder's entries before this call durable. */
  sync(): Promise<void> {
    const start = (): Promise<void> => {
      this.#nextSync = undefined;
      return (this.#runningSync = syncFolder(this.#path));
    };
    // A sync that is already running may have missed the caller's change, so callers share the next one.
    return (this.#nextSync ??= this.#runningSync.then(start, start));
  }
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
