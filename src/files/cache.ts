// The local cache of stored files: what is in it, what is known to be whole, and what may go.
import { linkSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { open, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { publish } from '../base/diagnostics.js';
import { typed } from '../base/errors.js';
import { InFlight } from '../base/task-group.js';
import { kindOf, type StoredFile } from '../format/handle.js';

const SEAL = 'seal';
const CACHE_NAME = /^[0-9a-f]{24}\.(sst|log)$/;

export function cacheNameOf(file: StoredFile): string {
  return `${file.id}.${kindOf(file)}`;
}

/** Each file once, in order. Shards may share a file; of a shared log, the longest cut serves them all. */
export function distinctFiles(files: readonly StoredFile[]): StoredFile[] {
  const byId = new Map<string, StoredFile>();
  for (const file of files) if (file.size > (byId.get(file.id)?.size ?? -1)) byId.set(file.id, file);
  return [...byId.values()];
}

/**
 * The folder of files that recent snapshots consist of, whether they were downloaded or hard-linked from
 * a database. A file is named by its id, so two with one name hold the same bytes, a log up to its cut.
 */
export class FileCache {
  readonly #dir: string;
  readonly #present = new Set<string>();
  /** Table files known to be whole, with their modification time then. */
  readonly #whole = new Map<string, bigint>();
  readonly #pins = new Set<() => Iterable<string>>();
  readonly #deletions = new InFlight();
  #isDistrusted = false;

  constructor(dir: string) {
    this.#dir = dir;
    mkdirSync(dir, { recursive: true });
    for (const entry of readdirSync(dir, { withFileTypes: true })) {
      const cached = CACHE_NAME.test(entry.name);
      // A folder under one of our names could not be written, and a symbolic link would lead a write away.
      if (entry.isFile() && cached) this.#present.add(entry.name);
      else if (!entry.isFile() && (cached || entry.name === SEAL))
        rmSync(this.pathOf(entry.name), { recursive: true });
    }
    for (const name of readSeal(dir, this.names)) this.markWhole(name);
  }

  get names(): string[] {
    return [...this.#present];
  }

  has(name: string): boolean {
    return this.#present.has(name);
  }

  pathOf(name: string): string {
    return join(this.#dir, name);
  }

  /** The path for a file that the caller is about to write. */
  add(name: string): string {
    this.#present.add(name);
    return this.pathOf(name);
  }

  link(source: string, name: string): void {
    linkSync(source, this.pathOf(name));
    this.#present.add(name);
  }

  isWhole(name: string): boolean {
    return this.#whole.has(name);
  }

  markWhole(name: string): void {
    const stamp = stampOf(this.pathOf(name));
    if (stamp) this.#whole.set(name, stamp.modifiedNs);
  }

  /** Call when damage was found in any file, so that the next restore checks them all. */
  distrust(): void {
    this.#isDistrusted = true;
    this.#whole.clear();
  }

  /** Resolves when these files are on disk. */
  async sync(files: readonly StoredFile[], signal: AbortSignal | undefined): Promise<void> {
    for (const name of new Set(files.map(cacheNameOf))) {
      signal?.throwIfAborted();
      const file = await open(this.pathOf(name), 'r');
      await file.datasync().finally(() => file.close());
    }
  }

  /** Shields the files that `names` gives at the time from `prune`, until the returned function is called. */
  pin(names: () => Iterable<string>): () => void {
    this.#pins.add(names);
    return () => void this.#pins.delete(names);
  }

  /** Deletes every file that is not pinned, and resolves when all deletions are over. Nothing else deletes any. */
  prune(): Promise<void> {
    const pinned = new Set([...this.#pins].flatMap((names) => [...names()]));
    this.#deletions
      .track(this.#delete(this.names.filter((name) => !pinned.has(name))))
      .catch((cause: unknown) => {
        const error = typed(cause, `delete from ${this.#dir}`);
        publish('keygroups:background-error', { task: 'prune', where: this.#dir, error });
      });
    return this.#deletions.settled();
  }

  /** Call once no database links to the files. */
  async close(): Promise<void> {
    await this.#deletions.settled();
    await writeSeal(this.#dir, this.#isDistrusted ? new Map() : this.#whole);
  }

  async #delete(names: readonly string[]): Promise<void> {
    for (const name of names) {
      this.#present.delete(name);
      this.#whole.delete(name);
    }
    // One at a time: unlinking a large file is slow, and would keep the thread pool from other work.
    for (const name of names) await rm(this.pathOf(name), { force: true, recursive: true });
  }
}

// Checking every cached byte makes a warm restore as slow as reading the state. So a clean close notes
// the inode, size and times of each table file that it knows to be whole. A file that still has them,
// with no reboot in between to lose unsynced pages, has not been touched, and is not read again.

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
