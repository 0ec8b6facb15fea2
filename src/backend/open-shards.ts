import type { Cleanup } from '../base/cleanup.js';
import { hasCode } from '../base/errors.js';
import { Keyspace } from '../buffer/keyspace.js';
import type { CheckpointRecord } from '../checkpoint/checkpoint.js';
import type { LocalDirectory } from '../files/local-directory.js';
import { carryOut, type RestoredShard } from '../restore/carry-out.js';
import type { Meter } from '../restore/meter.js';
import type { RestorePlan } from '../restore/types.js';
import { rowCacheBytes, shardBudget } from './memory.js';
import type { Settings } from './settings.js';
import { fromSource, planFor, type Target } from './target.js';

/** All that is known about a backend once its directory is locked. */
export interface Opening extends Settings, Target {
  readonly local: LocalDirectory;
  readonly meter: Meter;
  readonly cleanup: Cleanup;
}

export interface OpenShards {
  readonly plan: RestorePlan;
  readonly shards: readonly RestoredShard[];
  readonly keyspace: Keyspace;
  /** Closes them ahead of the clean-up stack, so that another snapshot can be opened in their place. */
  close(): Promise<void>;
}

/** Downloads and opens a snapshot's part of the range. Without a snapshot, the shards are empty. */
export async function openShards(
  opening: Opening,
  snapshot: CheckpointRecord | undefined,
): Promise<OpenShards> {
  const { dir, local, keyGroups, memoryBytes, writeBackRows, cleanup } = opening;
  const plan = planFor(opening, snapshot);
  await local.emptyWork(); // An attempt with another snapshot may have left databases there.
  const restored = await fromSource(opening, snapshot, () =>
    carryOut({
      ...opening,
      store: opening.source,
      checkpoint: snapshot,
      plan,
      budgetOf: (range) => shardBudget(memoryBytes, range, plan.range, keyGroups),
    }),
  ).catch((error: unknown) => {
    if (hasCode(error, 'CORRUPT')) local.cache.distrust();
    throw error;
  });
  const shards = restored.map(({ shard }) => shard);
  const close = cleanup.defer(async () => {
    await Promise.all(shards.map(({ db }) => db.close()));
    if (shards.some(({ db }) => db.damaged)) local.cache.distrust();
  });
  const cacheBytes = rowCacheBytes(memoryBytes);
  const keyspace = new Keyspace(dir, keyGroups, shards, { cacheBytes, writeBackRows });
  return { plan, shards: restored, keyspace, close };
}
