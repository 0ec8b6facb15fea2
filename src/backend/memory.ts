// How `memoryBytes` is divided: a quarter for the row cache, up to a sixteenth for the indexes of runs, up to
// 0.3 for memtables (which hold 1.5 times that while flushes lag) and 0.15 for RocksDB's block caches.
import { type KeyGroupRange, widthOf } from '../format/key-groups.js';
import type { DatabaseBudget } from '../rocksdb/tuning.js';

const MiB = 2 ** 20;

export const DEFAULT_MEMORY_BYTES = 256 * MiB;
export const MIN_MEMORY_BYTES = 64 * 1024;
export const MAX_WRITE_BACK_ROWS = 2 ** 24;

export function rowCacheBytes(memoryBytes: number): number {
  return memoryBytes / 4;
}

export function shardBudget(
  memoryBytes: number,
  shard: KeyGroupRange,
  backend: KeyGroupRange,
  keyGroups: number,
): DatabaseBudget {
  const share = (memoryBytes * widthOf(shard)) / widthOf(backend);
  // What a memtable holds at a barrier is replayed by a restore, so more memory must not mean more of it.
  const replayLimit = Math.min(16 * MiB, Math.max(4 * MiB, (64 * MiB * widthOf(shard)) / keyGroups));
  // Keys spread evenly, so equal shards would all flush, compact and be uploaded at the same moment.
  const stagger = 0.7 + 0.6 * ((shard.start * Math.SQRT1_2) % 1);
  return {
    memtableBytes: Math.round(Math.min(0.3 * share, replayLimit) * stagger),
    blockCacheBytes: Math.round(Math.min(0.15 * share, 2 ** 31)),
  };
}
