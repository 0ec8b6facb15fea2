// One partition of a file changelog. An offset is one batch, in a file that is created only if its name is free,
// so any number of processes can append, and a crash leaves a whole batch or none.
import { readdir, readFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode, KeyGroupsError } from '../../base/errors.js';
import { type DurableFolder, durableFolder } from '../../store/directory-store.js';
import type { ObjectStore } from '../../store/object-store.js';
import { decodeBatch, encodeBatch } from './batch-file.js';
import type { ChangelogBatch, ChangelogRecord, OffsetSpan } from '../types.js';

const nameOf = (folder: string, offset: number): string => `${folder}/${String(offset).padStart(16, '0')}`;

export class FilePartition {
  readonly #files: ObjectStore;
  readonly #partition: number;
  readonly #batches: string;
  /** The highest name in this folder is the changelog's start. A slow writer can leave a file below it. */
  readonly #starts: string;
  readonly #folder: DurableFolder;
  /** Every batch below this is durable. */
  #end: number | undefined;

  /** `files` is a directory store. */
  constructor(files: ObjectStore, partition: number) {
    this.#files = files;
    this.#partition = partition;
    this.#batches = `batches-${partition}`;
    this.#starts = `start-${partition}`;
    this.#folder = durableFolder(this.#pathOf(this.#batches));
  }

  async bounds(): Promise<OffsetSpan> {
    const known = this.#end;
    let end = known ?? (await this.#highest(this.#batches, -1)) + 1;
    for (;;) {
      while (await stat(this.#pathOf(nameOf(this.#batches, end))).catch(ifMissing)) end++;
      // That file may be missing because it was truncated. Truncation moves the start before it deletes, so
      // a start that is read now shows whether it was.
      const start = await this.#highest(this.#starts, 0);
      if (end < start) {
        end = start;
        continue;
      }
      // All that we report must be durable, and the writers of the new files may not have synced them yet.
      if (end !== known) await this.#folder.sync().catch(ifMissing);
      this.#end = Math.max(end, this.#end ?? 0);
      return { start, end };
    }
  }

  async append(records: readonly ChangelogRecord[]): Promise<OffsetSpan> {
    for (;;) {
      const { end: offset } = await this.bounds();
      const bytes = encodeBatch(this.#partition, offset, records);
      if (!(await this.#files.create(nameOf(this.#batches, offset), bytes))) continue;
      // The name may have been free only because it was truncated meanwhile.
      if (offset < (await this.#highest(this.#starts, 0))) continue;
      this.#end = Math.max(offset + 1, this.#end ?? 0);
      return { start: offset, end: offset + 1 };
    }
  }

  async read({ start: offset }: OffsetSpan): Promise<ChangelogBatch | undefined> {
    const path = this.#pathOf(nameOf(this.#batches, offset));
    const bytes = await readFile(path).catch(ifMissing);
    const { start, end } = await this.bounds();
    if (offset < start || offset >= end) return undefined;
    if (!bytes) throw new KeyGroupsError('CORRUPT', `${path} is missing`);
    return { records: decodeBatch(this.#partition, offset, bytes, path), end: offset + 1, compacted: false };
  }

  async truncate(offset: number): Promise<void> {
    const bounds = await this.bounds();
    const start = Math.max(bounds.start, Math.min(offset, bounds.end));
    if (start > bounds.start) await this.#files.create(nameOf(this.#starts, start), new Uint8Array(0));
    for (const folder of [this.#batches, this.#starts]) {
      const below = (await this.#list(folder)).filter((other) => other < start);
      await this.#files.delete(below.map((other) => nameOf(folder, other)));
    }
  }

  async #highest(folder: string, otherwise: number): Promise<number> {
    return (await this.#list(folder)).reduce((a, b) => Math.max(a, b), otherwise);
  }

  async #list(folder: string): Promise<number[]> {
    const names = (await readdir(this.#pathOf(folder)).catch(ifMissing)) ?? [];
    return names
      .filter((name) => /^\d{16}$/.test(name))
      .map(Number)
      .filter(Number.isSafeInteger);
  }

  #pathOf(name: string): string {
    return join(this.#files.location, name);
  }
}

function ifMissing(error: unknown): undefined {
  if (hasCode(error, 'ENOENT')) return undefined;
  throw error;
}
