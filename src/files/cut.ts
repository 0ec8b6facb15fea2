import { KeyGroupsError } from '../base/errors.js';
import type { StoredFile, StoredPart, StoredShard } from '../format/handle.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import type { Writes } from '../rocksdb/write-log.js';
import { cacheNameOf } from './cache.js';

/** A file as one cut sees it: a log grows, and a table can change level. */
type InCut<T extends StoredFile> = Omit<T, 'id' | 'parts'> & { readonly file: LocalFile };

/** A shard at one moment. Its files are in the cache, and not all need be in the store. */
export interface Cut extends Omit<StoredShard, 'tables' | 'logs'> {
  readonly tables: readonly InCut<StoredShard['tables'][number]>[];
  readonly logs: readonly InCut<StoredShard['logs'][number]>[];
}

export function emptyCut(range: KeyGroupRange): Cut {
  return { range, sequence: 0, tableSequence: 0, tables: [], logs: [] };
}

/** A stored shard's files, as the cut of a piece that has the key groups of `range`. */
export function cutOf(stored: StoredShard, range: KeyGroupRange): Cut {
  const local = <T extends StoredFile>(file: T): InCut<T> => {
    const { id, parts, ...rest } = file;
    return { ...rest, file: { id, copies: [parts], cacheName: cacheNameOf(file) } };
  };
  // No database opens on these logs unless they lead from the tables to the last write.
  const logged = [{ first: stored.tableSequence + 1, last: stored.sequence }];
  for (const part of stored.logs.flatMap((log) => log.parts)) writesIn.set(part, logged);
  return { ...stored, range, tables: stored.tables.map(local), logs: stored.logs.map(local) };
}

/** By cache name, the size of each file that the cuts need. */
export function filesIn(cuts: readonly Cut[]): Map<string, number> {
  const files = cuts.flatMap((cut) => [...cut.tables, ...cut.logs]);
  return new Map(files.map(({ file, size }) => [file.cacheName, size]));
}

export function fileIdsOf({ logs, tables }: Cut): string[] {
  return [...logs, ...tables].map(({ file }) => file.id);
}

/** A table or log in the local cache. */
export interface LocalFile {
  readonly id: string;
  readonly cacheName: string;
  /**
   * Each copy is the objects that, end to end, held the file's first bytes when they were uploaded or
   * downloaded. Snapshots that overlap can each make one, and only the head says which has survived.
   */
  copies: (readonly StoredPart[])[];
  /** There while a lazy restore has yet to bring it into the cache. */
  arrived?: (() => Promise<void>) | undefined;
}

/** For each part of a local log, the writes that it is known to hold. */
export const writesIn = new WeakMap<StoredPart, readonly Writes[]>();

/** What the running database wrote is gone, so only a restore gives a state that can be saved again. */
export function localDamage(what: string, cause?: unknown): KeyGroupsError {
  const message = `${what}; see that nothing else changes the directory, and reopen the backend from its last checkpoint`;
  return new KeyGroupsError('CORRUPT', message, cause === undefined ? undefined : { cause });
}
