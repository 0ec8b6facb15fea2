// How `memoryBytes` is divided: a quarter for the row cache, up to a sixteenth for the indexes of runs, up to
// 0.3 for memtables (which hold 1.5 times that while flushes lag) and 0.15 for RocksDB's block caches.

const MiB = 2 ** 20;

export const DEFAULT_MEMORY_BYTES = 256 * MiB;
export const MIN_MEMORY_BYTES = 64 * 1024;
export const MAX_WRITE_BACK_ROWS = 2 ** 24;

export function rowCacheBytes(memoryBytes: number): number {
  return memoryBytes / 4;
}
