// Chooses a backend's next piece of background work. Nothing here does I/O.

export interface MaintenanceLimits {
  /** How often the shards are looked at. */
  readonly periodMs: number;
  /** A shard is rebuilt when this share of its bytes is garbage, and at least `minGarbageBytes`. */
  readonly garbageShare: number;
  readonly minGarbageBytes: number;
}

/**
 * A rebuild is followed by an upload of what is live. At this share, that is at most 2.3 bytes for each byte
 * won back, and a shard at rest is at most 1.43 times its live size.
 */
export const DEFAULT_LIMITS: MaintenanceLimits = {
  periodMs: 5000,
  garbageShare: 0.3,
  minGarbageBytes: 256 * 1024,
};

/** A shard whose memory is outside these shares of its due is reopened. At the most, the backend is still within its own. */
const MEMORY_SHARES = { least: 0.5, most: 1.1 };

/** What is known of one shard. Bytes are those of keys and values, before compression. */
export interface ShardFacts {
  /** The same for neighbours that are pieces of one cell of the job-wide grid, and so belong in one shard. */
  readonly cell: number;
  readonly hasStrays: boolean;
  /** The memory that it was opened with, over its due. A rescale changes what is due. */
  readonly memoryShare: number;
  /** In its files, live or not. */
  readonly storedBytes: number;
  /** Overwritten, deleted and stray rows and their tombstones, when it was last measured. */
  readonly garbageBytes: number;
  /** Written during the last period. */
  readonly recentBytes: number;
  /** The period in which it was last measured, if it has changed since. */
  readonly outdatedSince: number | undefined;
  /** Whether measuring should wait: the shard is written heavily, or is being written and was measured recently. */
  readonly isBusy: boolean;
}

export type RebuildReason = 'garbage' | 'pieces' | 'requested';

/** Shards are given by index. */
export type Task =
  | { readonly kind: 'clip' | 'reopen' | 'measure'; readonly shard: number }
  | { readonly kind: 'rebuild'; readonly shards: readonly number[]; readonly reason: RebuildReason };

export function nextTask(shards: readonly ShardFacts[], limits: MaintenanceLimits): Task | undefined {
  const all = shards.map((facts, index) => ({ ...facts, index }));
  const worthRebuilding = ({ storedBytes, recentBytes }: ShardFacts, garbageBytes: number): boolean =>
    // Garbage that one period's writes would bring back is left to RocksDB, whose compactions they drive.
    garbageBytes >= Math.max(limits.minGarbageBytes, limits.garbageShare * storedBytes, 2 * recentBytes, 1);

  const unclipped = all.find((shard) => shard.hasStrays);
  if (unclipped) return { kind: 'clip', shard: unclipped.index };

  const split = all.find((shard) => shard.cell === all[shard.index + 1]?.cell);
  if (split) return { kind: 'rebuild', shards: piecesOf(shards, split.cell), reason: 'pieces' };

  const misfit = all.find(
    ({ memoryShare }) => memoryShare < MEMORY_SHARES.least || memoryShare > MEMORY_SHARES.most,
  );
  if (misfit) return { kind: 'reopen', shard: misfit.index };

  const [worst] = all
    .filter((shard) => shard.outdatedSince === undefined && worthRebuilding(shard, shard.garbageBytes))
    .sort((a, b) => b.garbageBytes - a.garbageBytes);
  if (worst) return { kind: 'rebuild', shards: [worst.index], reason: 'garbage' };

  // RocksDB counts deletes, but not the bytes that they or a range tombstone cover. Only a scan can tell.
  const [stalest] = all
    .filter(
      (shard) =>
        !shard.isBusy && shard.outdatedSince !== undefined && worthRebuilding(shard, shard.storedBytes),
    )
    .sort((a, b) => a.outdatedSince! - b.outdatedSince!);
  return stalest && { kind: 'measure', shard: stalest.index };
}

export function piecesOf(shards: readonly Pick<ShardFacts, 'cell'>[], cell: number): number[] {
  return shards.flatMap((shard, index) => (shard.cell === cell ? [index] : []));
}
