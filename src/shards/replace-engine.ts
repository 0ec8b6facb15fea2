import assert from 'node:assert';
import { setImmediate } from 'node:timers/promises';
import { type Cut, filesIn } from '../files/cut.js';
import type { Engine } from './engine.js';
import { Journal } from './journal.js';
import type { Shard, Layout } from './layout.js';

/** Returns the cut, whose files then stay in the cache until the replacement is over. */
export type Keep = (cut: Cut) => Cut;

/**
 * Gives a shard, or neighbouring shards together, a new engine while reads, writes and cuts go on. Until the
 * swap nothing relies on the successor, so a failure or a crash loses nothing, and a cut always describes
 * either the old engines or the new one.
 *
 * `build` makes an engine that holds the shards' rows as they are at any time after it is called.
 */
export async function replaceEngine(
  owner: Layout,
  shards: readonly Shard[],
  signal: AbortSignal,
  build: (keep: Keep) => Promise<Engine>,
): Promise<void> {
  assert(!shards.some((shard) => shard.journal), 'a shard gets one successor at a time');
  signal.throwIfAborted();
  const unpins: (() => void)[] = [];
  const keep: Keep = (cut) => (unpins.push(owner.site.cache.pin([...filesIn([cut]).keys()])), cut);
  // 1. Note every write from now on. Applying one that the successor has already changes nothing in the end.
  const journal = new Journal(owner.site.work);
  for (const shard of shards) shard.journal = journal;
  let unused: Engine | undefined;
  try {
    // 2. Build the successor beside the engines in use.
    const successor = (unused = await build(keep));
    keep(successor.lastCut);
    // 3. Apply the noted writes, a slice in each turn of the event loop.
    while (!signal.aborted && !journal.catchUp(successor)) await setImmediate();
    signal.throwIfAborted();
    // 4. Swap in the same turn as the last slice. Open iterators finish on the old engines.
    owner.swap(shards, successor);
    unused = undefined;
  } finally {
    for (const shard of shards) shard.journal = undefined;
    journal.close();
    for (const unpin of unpins) unpin();
    await unused?.close();
  }
}
