// All that is ours in the caller's directory is in one folder:
//
//   keygroups-local/lock/    held while a backend or `warm` uses the directory
//   keygroups-local/cache/   the files of recent snapshots, which outlive the backend
//   keygroups-local/work/    the open databases, which never do
import { mkdirSync, realpathSync, rmSync, statSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, KeyGroupsError } from '../base/errors.js';
import type { Cleanup } from '../base/task-group.js';
import { lockDirectory } from '../rocksdb/lock.js';
import { FileCache } from './cache.js';

export interface LocalDirectory {
  readonly cache: FileCache;
  /** Empty at first. */
  readonly work: string;
}

/** `cleanup` releases it, after closing the databases that are added to it later. */
export async function claimDirectory(dir: string, cleanup: Cleanup): Promise<LocalDirectory> {
  const folder = join(dir, 'keygroups-local');
  mkdirSync(folder, { recursive: true });
  const root = realpathSync(folder);
  const work = join(root, 'work');
  const removeWork = (): Promise<void> => rm(work, { recursive: true, force: true });

  const unlock = await lockDirectory(pathForFolder(root, 'lock')).catch((cause: unknown) => {
    if (!hasCode(cause, 'BUSY')) throw cause;
    throw new KeyGroupsError('BUSY', `${dir} is in use; wait until its backend closes, or use another dir`, {
      cause,
    });
  });
  cleanup.defer(unlock);
  await removeWork(); // What a crash left here holds writes made after the checkpoint.
  mkdirSync(work);
  const cache = new FileCache(pathForFolder(root, 'cache'));
  cleanup.defer(() => cache.close());
  cleanup.defer(removeWork);
  return { cache, work };
}

/** Whatever else has the name is damage to the cache, and makes way. */
function pathForFolder(root: string, name: string): string {
  const path = join(root, name);
  if (statSync(path, { throwIfNoEntry: false })?.isDirectory() === false) rmSync(path, { force: true });
  return path;
}
