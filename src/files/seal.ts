// Checking every cached byte makes a warm restore as slow as reading the state. So a clean close notes
// the inode, size and times of each table file that it knows to be whole. A file that still has them,
// with no reboot in between to lose unsynced pages, has not been touched, and is not read again.
import { readFileSync, statSync } from 'node:fs';
import { stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';

export const SEAL = 'seal';

interface Stamp {
  readonly text: string;
  readonly modifiedNs: bigint;
  readonly changedNs: bigint;
}

export function stampOf(path: string): Stamp | undefined {
  const stats = statSync(path, { bigint: true, throwIfNoEntry: false });
  if (!stats) return undefined;
  const text = `${stats.ino} ${stats.size} ${stats.mtimeNs} ${stats.ctimeNs}`;
  return { text, modifiedNs: stats.mtimeNs, changedNs: stats.ctimeNs };
}

/** Throws where the system has none, and then nothing is sealed. */
function bootId(): string {
  return readFileSync('/proc/sys/kernel/random/boot_id', 'latin1').trim();
}

/** The names of the files in `dir` that are untouched since they were sealed. */
export function readSeal(dir: string, present: readonly string[]): string[] {
  try {
    const [boot, ...lines] = readFileSync(join(dir, SEAL), 'latin1').split('\n');
    const sealed = new Set(boot === bootId() ? lines : []);
    return present.filter((name) => sealed.has(`${name} ${stampOf(join(dir, name))?.text}`));
  } catch {
    return [];
  }
}

/** `whole` gives each file's modification time when it was last known to be whole. */
export async function writeSeal(dir: string, whole: ReadonlyMap<string, bigint>): Promise<void> {
  try {
    const stamps = [...whole].flatMap(([name, modifiedNs]) => {
      const stamp = stampOf(join(dir, name));
      return stamp?.modifiedNs === modifiedNs ? [{ name, ...stamp }] : [];
    });
    // File times tick coarsely. A stamp only proves something once the clock has moved past it.
    let older: typeof stamps = [];
    for (let attempt = 0; attempt < 10 && older.length < stamps.length; attempt++) {
      if (attempt > 0) await setTimeout(2);
      await writeFile(join(dir, SEAL), '\n');
      const { ctimeNs } = await stat(join(dir, SEAL), { bigint: true });
      older = stamps.filter((stamp) => stamp.changedNs < ctimeNs);
    }
    await writeFile(
      join(dir, SEAL),
      [bootId(), ...older.map(({ name, text }) => `${name} ${text}`)].join('\n'),
    );
  } catch {
    // Without a seal, the next restore reads the files to check them.
  }
}
