import { mkdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

/** A store's objects, kept in a directory as well, where the thread of a lazy restore can read them. */
export class MirroredObjects extends Map<string, Buffer> {
  readonly directory: string;

  constructor(directory: string) {
    super();
    this.directory = directory;
  }

  override set(name: string, bytes: Buffer): this {
    const [path, partial] = [join(this.directory, name), join(this.directory, 'partial')];
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(partial, bytes);
    renameSync(partial, path);
    return super.set(name, bytes);
  }

  override delete(name: string): boolean {
    rmSync(join(this.directory, name), { force: true });
    return super.delete(name);
  }
}
