import { readInBackground } from '../rocksdb/background-reads.js';
import type { Found } from './engine.js';
import { localEngineOf } from './local-engine.js';
import type { Shard } from './shard.js';

/** Reads off the event loop, and calls `use` as results arrive. Values past about `maxBytes` are nulls. */
export function readMany(
  keysOf: ReadonlyMap<Shard, readonly Buffer[]>,
  maxBytes: number,
  use: (keys: readonly Buffer[], found: readonly Found[]) => void,
): Promise<void> {
  const byDatabase = new Map([...keysOf].map(([shard, keys]) => [localEngineOf(shard).db, keys]));
  return readInBackground(byDatabase, maxBytes, use);
}
