import { mkdirSync, renameSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

/** A store's objects, kept in a directory as well, where the thread of a lazy restore can read them. */
export class MirroredObjects extends Map<string, Buffer> {
  /** A symbolic link to the files, through which that thread reads them. */
  readonly directory: string;
  readonly #files: string;

  constructor(directory: string) {
    super();
    this.directory = directory;
    this.#files = `${directory}-files`;
    mkdirSync(this.#files, { recursive: true });
    this.#linkTo(this.#files);
  }

  /** While `work` runs, that thread's requests fail with ELOOP. */
  duringOutage(work: () => void): void {
    this.#linkTo(this.directory);
    try {
      work();
    } finally {
      this.#linkTo(this.#files);
    }
  }

  #linkTo(target: string): void {
    symlinkSync(target, `${this.directory}-next`);
    renameSync(`${this.directory}-next`, this.directory);
  }

  override set(name: string, bytes: Buffer): this {
    const [path, partial] = [join(this.#files, name), join(this.#files, 'partial')];
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(partial, bytes);
    renameSync(partial, path);
    return super.set(name, bytes);
  }

  override delete(name: string): boolean {
    rmSync(join(this.#files, name), { force: true });
    return super.delete(name);
  }
}
