import { readKeyGroup } from '../format/key-encoding.js';
import type { Key } from '../format/key-groups.js';
import { copyScratch, type StateKeys } from '../format/rows.js';
import type { Found } from '../shards/engine.js';
import type { Shard } from '../shards/layout.js';
import type { Keyspace } from './keyspace.js';

/** Keys per round of reads. It bounds the memory in flight and each turn of the event loop. */
const ROUND_KEYS = 4096;
const ROUND_BYTES = 16 * 2 ** 20;

/** Has other threads read the keys that the cache lacks, and adds their values to it. */
export async function prefetch(keyspace: Keyspace, state: StateKeys, keys: Iterable<Key>): Promise<void> {
  let round: Buffer[] = [];
  for (const key of keys) {
    if (round.push(copyScratch(state.write(key))) < ROUND_KEYS) continue;
    await readRound(keyspace, round);
    round = [];
  }
  await readRound(keyspace, round);
}

async function readRound(keyspace: Keyspace, storedKeys: readonly Buffer[]): Promise<void> {
  keyspace.assertUsable();
  const { cache } = keyspace;
  // Pending writes are all in the cache, so RocksDB is up to date for each key that is not.
  const missing = new Map<Shard, Buffer[]>();
  for (const key of storedKeys) {
    // A rescale may have taken the key since it was checked.
    if (cache.get(key, key.length) !== undefined || !keyspace.shards.owns(readKeyGroup(key))) continue;
    const shard = keyspace.shardOf(key);
    if (!missing.get(shard)?.push(key)) missing.set(shard, [key]);
  }
  const unread: Buffer[] = [];
  const started = cache.generation;
  const remember = (keys: readonly Buffer[], found: readonly Found[]): void => {
    keyspace.assertUsable();
    // A key that was written during the read has a newer row in the cache, which must not be overwritten. Two
    // generations later that row may be gone, and then there is no telling which of these values are stale.
    for (let at = 0; at < keys.length && cache.generation < started + 2; at++) {
      const key = keys[at]!;
      const value = found[at];
      if (value === null) unread.push(key);
      else if (!cache.has(key, key.length)) cache.remember(key, key.length, value);
    }
  };
  await keyspace.shards.readMany(missing, ROUND_BYTES, remember).catch(keyspace.failed);
  // These were left out because of `ROUND_BYTES`.
  if (unread.length > 0 && unread.length < storedKeys.length) await readRound(keyspace, unread);
}
