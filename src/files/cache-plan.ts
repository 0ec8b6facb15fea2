// What the local file cache should hold. Nothing here does I/O.
import { kindOf, type StoredFile } from '../format/handle.js';

export const CACHE_NAME = /^[0-9a-f]{24}\.(sst|log)$/;

export function cacheNameOf(file: StoredFile): string {
  return `${file.id}.${kindOf(file)}`;
}

/** Each file once, in order. Shards may share a file; of a shared log, the longest cut serves them all. */
export function distinctFiles(files: readonly StoredFile[]): StoredFile[] {
  const byId = new Map<string, StoredFile>();
  for (const file of files) if (file.size > (byId.get(file.id)?.size ?? -1)) byId.set(file.id, file);
  return [...byId.values()];
}

export interface CachePlan {
  /** Already here. Each is still checked, and fetched where it fails. */
  readonly keep: readonly StoredFile[];
  readonly fetch: readonly StoredFile[];
  /** Names of cached files that are not wanted. */
  readonly delete: readonly string[];
}

/** `present` is the cache folder's listing. Names that are not ours are left alone. */
export function planCache(
  present: readonly string[],
  wanted: readonly StoredFile[],
  cleanStart: boolean,
): CachePlan {
  const usable = new Set(cleanStart ? [] : present);
  const files = distinctFiles(wanted);
  const keep = files.filter((file) => usable.has(cacheNameOf(file)));
  const kept = new Set(keep.map(cacheNameOf));
  return {
    keep,
    fetch: files.filter((file) => !kept.has(cacheNameOf(file))),
    delete: present.filter((name) => CACHE_NAME.test(name) && !kept.has(name)),
  };
}

export interface CachedSnapshot {
  readonly checkpointId: number;
  readonly status: 'uploading' | 'uploaded' | 'committed';
}

/** How many uploaded snapshots are kept in case a commit of theirs is on its way. */
const UNCOMMITTED_KEPT = 2;

/** Of snapshots in the order they were taken, those that a restart or an upload may still need. */
export function snapshotsToKeep<T extends CachedSnapshot>(snapshots: readonly T[]): T[] {
  const committed = snapshots.findLast((snapshot) => snapshot.status === 'committed');
  const candidates = snapshots
    .filter(
      ({ status, checkpointId }) => status === 'uploaded' && checkpointId > (committed?.checkpointId ?? -1),
    )
    .slice(-UNCOMMITTED_KEPT);
  return snapshots.filter(
    (snapshot) => snapshot.status === 'uploading' || snapshot === committed || candidates.includes(snapshot),
  );
}
