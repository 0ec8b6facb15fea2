// RocksDB's options. docs/architecture.md gives the reasons; `npm run bench:flink` is the check.
import { readdirSync, readFileSync } from 'node:fs';
import { availableParallelism, getPriority, setPriority } from 'node:os';
import { type KeyGroupRange, widthOf } from '../format/key-groups.js';

const MiB = 2 ** 20;

export interface DatabaseBudget {
  /** Half of this is gathered for each flush. Up to 1.5 times it is held while flushes lag. */
  readonly memtableBytes: number;
  readonly blockCacheBytes: number;
}

/**
 * Of a shard's share of `memoryBytes`, up to 0.3 goes to memtables and 0.15 to the block cache. The row cache and the
 * indexes of runs take the rest.
 */
export function shardBudget(shareBytes: number, shard: KeyGroupRange, keyGroups: number): DatabaseBudget {
  // What a memtable holds at a barrier is replayed by a restore, so more memory must not mean more of it.
  const replayLimit = Math.min(16 * MiB, Math.max(4 * MiB, (64 * MiB * widthOf(shard)) / keyGroups));
  // Keys spread evenly, so equal shards would all flush, compact and be uploaded at the same moment.
  const stagger = 0.7 + 0.6 * ((shard.start * Math.SQRT1_2) % 1);
  return {
    memtableBytes: Math.round(Math.min(0.3 * shareBytes, replayLimit) * stagger),
    blockCacheBytes: Math.round(Math.min(0.15 * shareBytes, 2 ** 31)),
  };
}

/** For a database that is opened briefly and not written. */
export const SMALL_BUDGET: DatabaseBudget = { memtableBytes: 16 * MiB, blockCacheBytes: 0 };

const BLOCK_BYTES = 8192;
/** A smaller cache holds no block, and one of 64 to 255 bytes aborts the process. Such a shard gets none. */
const MIN_BLOCK_CACHE_BYTES = BLOCK_BYTES;
/** Four of RocksDB's smallest write buffers. */
const MIN_MEMTABLE_BYTES = 4 * 64 * 1024;

const MAX_REPLAY_MEMTABLE_BYTES = 128 * MiB;

/** Whether replaying logs of this size would make more than four tables, which writes would soon wait to see compacted. */
export function overflows({ memtableBytes }: DatabaseBudget, logBytes: number): boolean {
  return logBytes > Math.max(MIN_MEMTABLE_BYTES, memtableBytes);
}

/** Replays logs of this size into few tables. A replay holds a quarter of the budget at most. */
export function replayBudget(logBytes: number): DatabaseBudget {
  return { memtableBytes: Math.min(MAX_REPLAY_MEMTABLE_BYTES, 8 * logBytes), blockCacheBytes: 0 };
}

// RocksDB has one compaction pool for the process, and every open resizes it to this.
const COMPACTION_THREADS = Math.min(8, Math.max(2, availableParallelism() >> 1));

/** The size at which a memtable is full. */
export function writeBufferBytes(budget: DatabaseBudget): number {
  return Math.floor(Math.max(MIN_MEMTABLE_BYTES, budget.memtableBytes) / 4);
}

export function openOptions(budget: DatabaseBudget, createIfMissing: boolean): object {
  return {
    createIfMissing,
    compaction: 'universal',
    compression: true,
    memtableMemoryBudget: 4 * writeBufferBytes(budget),
    cacheSize: budget.blockCacheBytes < MIN_BLOCK_CACHE_BYTES ? 0 : budget.blockCacheBytes,
    optimize: 'point-lookup',
    blockSize: BLOCK_BYTES,
    walCompression: false,
    parallelism: COMPACTION_THREADS,
  };
}

let compactionsYield = process.platform !== 'linux';

/**
 * Lowers the CPU priority of RocksDB's compaction threads, as its LowerThreadPoolCPUPriority would if
 * the binding had it. On a busy machine the event loop then keeps a whole core, and compactions, by
 * starting later, merge more at once and write less. They get the CPU back as soon as writes stall.
 */
export function makeCompactionsYield(): void {
  if (compactionsYield) return;
  compactionsYield = true;
  try {
    const priority = Math.min(19, getPriority(process.pid) + 10);
    for (const thread of readdirSync('/proc/self/task')) {
      const name = readFileSync(`/proc/self/task/${thread}/comm`, 'latin1');
      if (name.startsWith('rocksdb:low')) setPriority(Number(thread), priority);
    }
  } catch {
    // A thread ended, or a sandbox hides /proc. Only speed depends on this.
  }
}
