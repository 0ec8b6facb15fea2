import { readFileSync, statSync } from 'node:fs';
import { truncate } from 'node:fs/promises';
import { join } from 'node:path';

/**
 * Gives back the 4 MiB of disk that RocksDB reserves past the end of each MANIFEST, which is 1 GiB for 256
 * empty shards. The binding has no option for it, but truncating a file to its own length frees the space.
 *
 * An append between measuring and truncating would be cut off. So call this only before the database's first
 * write, when nothing but a compaction can append. If one is due, the space stays reserved.
 */
export async function trimManifest(dir: string, property: (name: string) => number): Promise<void> {
  try {
    const path = join(dir, readFileSync(join(dir, 'CURRENT'), 'latin1').trim());
    const { size } = statSync(path);
    // A running compaction hides that another will be due after it, so none may run before or after the
    // middle question. One that starts and ends in between changes the size.
    const busy = ['num-running-compactions', 'compaction-pending', 'num-running-compactions'];
    if (busy.every((name) => property(name) === 0) && statSync(path).size === size)
      await truncate(path, size);
  } catch {
    // Only disk space depends on this.
  }
}
