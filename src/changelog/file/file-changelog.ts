import * as v from 'valibot';
import { describe, invalid } from '../../base/errors.js';
import { integer, parseOptions } from '../../base/options.js';
import { CHANGELOG_ID, KeyGroups } from '../../format/handle.js';
import { MAX_KEY_GROUPS } from '../../format/key-groups.js';
import { encodeRecord, readRecord } from '../../format/objects.js';
import { directoryStore } from '../../store/directory-store.js';
import { builtIn } from '../connection.js';
import type { Changelog } from '../types.js';
import { FilePartition } from './file-partition.js';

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
