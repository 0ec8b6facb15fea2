import type { StoredFile, StoredShard } from '../checkpoint/handle.js';
import { cacheNameOf } from '../files/cache-plan.js';
import { type LocalFile, writesIn } from '../files/local-file.js';
import type { KeyGroupRange } from '../key-groups/range.js';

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

/** A stored shard's files, as the cut of a shard that owns `range`. */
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
