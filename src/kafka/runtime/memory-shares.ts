// How a member divides `memoryBytes` among its partitions. Nothing here does I/O.

export const MIN_PARTITION_MEMORY_BYTES = 2 ** 20;

export interface MemoryToShare {
  readonly memoryBytes: number;
  readonly partitionCount: number;
  readonly assigned: readonly number[];
  /** The shares of the assigned partitions that are open already. */
  readonly held: ReadonlyMap<number, number>;
}

/**
 * The share of each assigned partition. They never add up to more than `memoryBytes`.
 *
 * A backend's share is fixed while it is open. So a member leaves room for as many
 * again as it has, and a held share changes, which means reopening, only when it is far from fair.
 */
export function shareMemory(memory: MemoryToShare): Map<number, number> {
  const { memoryBytes, partitionCount, assigned, held } = memory;
  const room = Math.min(partitionCount, 2 * assigned.length);
  const fairBytes = Math.floor(memoryBytes / room);
  const kept = [...held].filter(([, bytes]) => bytes >= fairBytes / 4).sort(([, a], [, b]) => a - b);
  for (; ; kept.pop()) {
    const freeBytes = kept.reduce((free, [, bytes]) => free - bytes, memoryBytes);
    const newcomers = assigned.length - kept.length;
    const eachBytes = newcomers === 0 ? fairBytes : Math.min(fairBytes, Math.floor(freeBytes / newcomers));
    if (kept.length === 0 || eachBytes >= Math.max(fairBytes / 2, MIN_PARTITION_MEMORY_BYTES))
      return new Map([...assigned.map((partition) => [partition, eachBytes] as const), ...kept]);
  }
}
