// RocksDB reserves disk past the end of the files that it appends to. The binding has no option for that, but
// truncating a file to its own length frees the space.
import { readdirSync, readFileSync, statSync, truncateSync } from 'node:fs';
import { truncate } from 'node:fs/promises';
import { join } from 'node:path';

/**
 * Gives back the MANIFEST's 4 MiB, which is 1 GiB for 256 empty shards.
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

/** Gives back the write buffer's worth that each log has. Call it with the write gate held. */
export function trimLogs(dir: string): void {
  try {
    for (const name of readdirSync(dir).filter((name) => name.endsWith('.log'))) {
      const { size, blocks, blksize } = statSync(join(dir, name));
      if (blocks * 512 > size + 16 * blksize) truncateSync(join(dir, name), size);
    }
  } catch {
    // A flush has removed the log. Only disk space depends on this.
  }
}
