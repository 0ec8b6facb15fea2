import type { Cleanup } from '../base/task-group.js';
import { hasCode } from '../base/errors.js';
import type { LocalDirectory } from '../files/local-directory.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { Layout } from '../shards/layout.js';
import type { Site } from '../shards/local-engine.js';
import { restoreShards } from '../shards/move.js';
import { LazyRestore } from '../shards/remote/lazy-restore.js';
import type { Meter, RestorePlan } from '../shards/report.js';
import { shardBudget } from './memory.js';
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
  readonly layout: Layout;
  readonly lazy: LazyRestore | undefined;
  /** Closes them ahead of the clean-up stack, so that another snapshot can be opened in their place. */
  close(): Promise<void>;
}

/** Downloads and opens a snapshot's part of the range. Without a snapshot, the shards are empty. */
export async function openShards(
  opening: Opening,
  snapshot: CheckpointRecord | undefined,
): Promise<OpenShards> {
  const { local, keyGroups, memoryBytes, cleanup } = opening;
  const plan = planFor(opening, snapshot);
  await local.emptyWork(); // An attempt with another snapshot may have left databases there.
  const site: Site = {
    ...local,
    budgetOf: (range) => shardBudget(memoryBytes, range, plan.range, keyGroups),
  };
  const request = { ...opening, store: opening.source, checkpoint: snapshot, plan, site };
  const lazy = opening.lazy ? await LazyRestore.open(request) : undefined;
  const shards = await fromSource(opening, snapshot, () => restoreShards({ ...request, lazy })).catch(
    async (error: unknown) => {
      await lazy?.arrival.stop();
      if (hasCode(error, 'CORRUPT')) local.cache.distrust();
      throw error;
    },
  );
  lazy?.start(shards, opening.signal);
  const close = cleanup.defer(async () => {
    await lazy?.arrival.stop();
    await shards.close();
    if (shards.damaged || lazy?.foundDamage) local.cache.distrust();
  });
  return { plan, layout: shards, lazy, close };
}
