// The changelog in a directory. An offset is one batch, in a file that is created only if its name is free, so any
// number of processes can append, and a crash leaves a whole batch or none.
import { readdir, readFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { crc32 } from '@node-rs/crc32';
import * as v from 'valibot';
import { describe, ifMissing, invalid, KeyGroupsError } from '../base/errors.js';
import { integer, parseOptions } from '../base/options.js';
import { CHANGELOG_ID, KeyGroups } from '../format/handle.js';
import { MAX_KEY_GROUPS } from '../format/key-groups.js';
import { checkFormat, encodeRecord, FORMAT, readRecord } from '../format/objects.js';
import { directoryStore, DurableFolder } from '../store/directory-store.js';
import type { ObjectStore } from '../store/object-store.js';
import { builtIn } from './connection.js';
import { decodeRecords, encodeRecords } from './records.js';
import type { Changelog, ChangelogBatch, ChangelogRecord, OffsetSpan } from './types.js';

export interface FileChangelogOptions {
  /**
   * Backends that share a partition read each other's records, so give it the usual parallelism. It can
   * never change. Default: the changelog's, else 1.
   */
  partitions?: number | undefined;
}

const IDENTITY = 'changelog/identity';
const IdentitySchema = v.object({ id: v.pipe(v.string(), v.regex(CHANGELOG_ID)), partitions: KeyGroups });

/**
 * A changelog in a directory, which must be as durable as the store. Every append is synced, and what no
 * retained checkpoint needs is deleted. The file system must support hard links.
 */
export function fileChangelog(path: string, options: FileChangelogOptions = {}): Changelog {
  if (typeof path !== 'string' || path === '' || path.includes('\0') || /^\s*[a-z0-9]{2,}:\//i.test(path))
    throw invalid(`fileChangelog takes the path of a directory, not ${describe(path)}`);
  const { partitions: asked } = parseOptions('options', options, {
    partitions: v.optional(integer(1, MAX_KEY_GROUPS)),
  });
  const files = directoryStore(path);
  const { location } = files;
  const readIdentity = (): Promise<v.InferOutput<typeof IdentitySchema> | undefined> =>
    readRecord(files, IDENTITY, IdentitySchema, 'restore a snapshot, with a new changelog');

  return builtIn({
    location,
    async connect({ id }) {
      let identity = await readIdentity();
      if (!identity && id !== undefined) {
        await files.create(IDENTITY, encodeRecord({ id, partitions: asked ?? 1 }));
        identity = await readIdentity();
      }
      const partitions = identity?.partitions ?? asked ?? 1;
      if (asked !== undefined && asked !== partitions)
        throw invalid(`${location} has ${partitions} partitions, not ${asked}; the number cannot change`);
      const opened: FilePartition[] = [];
      const at = (partition: number): FilePartition =>
        (opened[partition] ??= new FilePartition(files, partition));
      return {
        id: identity?.id,
        partitions,
        batchBytes: 2 ** 20,
        bounds: (partition) => at(partition).bounds(),
        append: (partition, records) => at(partition).append(records),
        read: (partition, span) => at(partition).read(span),
        truncate: (partition, offset) => at(partition).truncate(offset),
        close: async () => {},
      };
    },
  });
}

const nameOf = (folder: string, offset: number): string => `${folder}/${String(offset).padStart(16, '0')}`;

class FilePartition {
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
    this.#folder = new DurableFolder(this.#pathOf(this.#batches));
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

// One append to a file changelog:
//
//   | "KGCL" | format: u32 | CRC-32 of the rest: u32 | partition: u32 | offset: u64 | appended at: u64 | records |
//
// Integers are big-endian. records.ts gives the form of a record.
const MAGIC = 'KGCL';
const HEADER_BYTES = 32;

function encodeBatch(partition: number, offset: number, records: readonly ChangelogRecord[]): Buffer {
  const bytes = encodeRecords(records, HEADER_BYTES);
  bytes.write(MAGIC, 'latin1');
  bytes.writeUInt32BE(FORMAT, 4);
  bytes.writeUInt32BE(partition, 12);
  bytes.writeBigUInt64BE(BigInt(offset), 16);
  bytes.writeBigUInt64BE(BigInt(Math.max(0, Math.floor(Date.now()))), 24);
  bytes.writeUInt32BE(crc32(bytes.subarray(12)), 8);
  return bytes;
}

function decodeBatch(
  partition: number,
  offset: number,
  bytes: Buffer,
  path: string,
): ChangelogBatch['records'] {
  const corrupt = (fault: string): KeyGroupsError => new KeyGroupsError('CORRUPT', `${path} ${fault}`);
  if (bytes.length < HEADER_BYTES || bytes.toString('latin1', 0, 4) !== MAGIC)
    throw corrupt('is not a changelog batch');
  checkFormat(bytes.readUInt32BE(4), path);
  if (bytes.readUInt32BE(8) !== crc32(bytes.subarray(12))) throw corrupt('fails its checksum');
  if (bytes.readUInt32BE(12) !== partition || bytes.readBigUInt64BE(16) !== BigInt(offset))
    throw corrupt('belongs at another place in the changelog');
  const records = decodeRecords(bytes.subarray(HEADER_BYTES), Number(bytes.readBigUInt64BE(24)));
  if (!records) throw corrupt('is malformed');
  return records;
}
