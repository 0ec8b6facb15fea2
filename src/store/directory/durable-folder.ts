import { mkdir, open } from 'node:fs/promises';
import { dirname } from 'node:path';
import { hasCode } from '../../base/errors.js';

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
