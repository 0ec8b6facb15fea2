import { readInBackground } from '../rocksdb/background-reads.js';
import type { Found } from './engine.js';
import type { Shard } from './layout.js';
import { localEngineOf } from './local-engine.js';

/** Reads off the event loop, and calls `use` as results arrive. Values past about `maxBytes` are nulls. */
export async function readMany(
  keysOf: ReadonlyMap<Shard, readonly Buffer[]>,
  maxBytes: number,
  use: (keys: readonly Buffer[], found: readonly Found[]) => void,
): Promise<void> {
  const all = [...keysOf];
  const local = new Map(
    all.filter(([shard]) => !shard.remote).map(([shard, keys]) => [localEngineOf(shard).db, keys]),
  );
  // A remote shard's rows are in two databases, so only its blocks are fetched. Its reads then do not wait.
  const loads = all.flatMap(([shard, keys]) => shard.remote?.load({ keys, runs: [] }) ?? []);
  await Promise.all([readInBackground(local, maxBytes, use), ...loads]);
}
