// The disk under the backends' directories, and the harm that can come to it.
import { execFileSync } from 'node:child_process';
import {
  closeSync,
  mkdirSync,
  openSync,
  readdirSync,
  rmSync,
  statfsSync,
  statSync,
  truncateSync,
  writeSync,
} from 'node:fs';
import { basename, dirname, join } from 'node:path';
import type { Journal } from './journal.js';
import type { Random } from './random.js';

const ROOMY_BYTES = 2 ** 30;

export class Disk {
  readonly root: string;
  /** Whether it is a file system of its own, which can be filled without harm to anything else. */
  readonly canFill: boolean;
  full = false;
  readonly #random: Random;
  readonly #journal: Journal;

  constructor(root: string, canFill: boolean, random: Random, journal: Journal) {
    this.root = root;
    this.canFill = canFill;
    this.#random = random;
    this.#journal = journal;
    mkdirSync(root);
    if (canFill) execFileSync('mount', ['-t', 'tmpfs', '-o', `size=${ROOMY_BYTES}`, 'tmpfs', root]);
  }

  /** Overwrites, truncates or removes one file under `dir`, or removes all of its kind, as a log cleaner would. */
  damage(dir: string): void {
    const random = this.#random;
    try {
      const files = readdirSync(dir, { recursive: true, encoding: 'utf8' })
        .filter((name) => /\.(log|sst)$|MANIFEST/.test(name) || random.percent(15))
        .map((name) => join(dir, name))
        .filter((path) => statSync(path).isFile())
        .sort();
      const path = random.pick(files);
      if (path === undefined) return;
      const roll = random.below(100);
      if (roll < 15) {
        const at = random.below(statSync(path).size);
        const file = openSync(path, 'r+');
        writeSync(file, Buffer.of(random.below(256), random.below(256)), 0, 2, at);
        closeSync(file);
        return this.#journal.note('fileOverwritten', `${path} at ${at}`);
      }
      if (roll < 50) {
        const size = random.percent(40) ? 0 : random.below(statSync(path).size);
        truncateSync(path, size);
        return this.#journal.note('fileTruncated', `${path} to ${size}`);
      }
      const kind = /\.\w+$/.exec(path)?.[0] ?? basename(path);
      const removed =
        roll < 80 ? [path] : roll < 95 ? files.filter((file) => file.endsWith(kind)) : [dirname(path)];
      for (const each of removed) rmSync(each, { force: true, recursive: true });
      this.#journal.note('filesRemoved', removed.join(' '));
    } catch (error) {
      // The backend's threads delete and create files meanwhile.
      if (!['ENOENT', 'ENOTEMPTY'].includes((error as NodeJS.ErrnoException).code!)) throw error;
    }
  }

  /** Shrinks the file system to what it holds and a little more, so that writes meet a real ENOSPC. */
  fill(): void {
    const slack = this.#random.pick([0, 0, 4096, 50_000, 300_000])!;
    for (let attempt = 1; ; attempt++) {
      const { blocks, bfree, bsize } = statfsSync(this.root);
      try {
        this.#resize(Math.max(1, blocks - bfree) * bsize + slack);
        break;
      } catch (error) {
        if (attempt === 20) throw error; // A flush has grown it past that size meanwhile.
      }
    }
    this.full = true;
    this.#journal.note('diskFilled', slack);
  }

  makeRoom(): void {
    if (!this.full) return;
    this.#resize(ROOMY_BYTES);
    this.full = false;
    this.#journal.note('diskFreed');
  }

  close(): void {
    if (this.canFill) execFileSync('umount', ['--lazy', this.root]);
  }

  #resize(bytes: number): void {
    const options = ['--options-mode', 'ignore', '-o', `remount,size=${bytes}`];
    execFileSync('mount', [...options, this.root], { stdio: 'pipe' });
  }
}
