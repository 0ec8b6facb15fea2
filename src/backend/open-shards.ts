import type { CheckpointRecord } from '../checkpoint/checkpoint.js';
import { hasCode } from '../base/errors.js';
import { carryOut, type RestoredShard } from '../restore/carry-out.js';
import type { Meter } from '../restore/meter.js';
import type { RestorePlan } from '../restore/types.js';
import { claimDirectory, type LocalDirectory } from '../files/local-directory.js';
import { Keyspace } from '../buffer/keyspace.js';
import { rowCacheBytes, shardBudget } from './memory.js';
import { type Choice, fromSource, planFor, type Settings } from './prepare.js';

/** A snapshot's files, open in a directory that is ours. */
export interface OpenShards {
  readonly local: LocalDirectory;
  readonly plan: RestorePlan;
  readonly shards: readonly RestoredShard[];
  readonly keyspace: Keyspace;
}

/** Claims the directory for `use`, which keeps it if it succeeds. */
export async function inDirectory<T>(dir: string, use: (local: LocalDirectory) => Promise<T>): Promise<T> {
  const local = await claimDirectory(dir);
  try {
    return await use(local);
  } catch (error) {
    await local.release(hasCode(error, 'CORRUPT')).catch(() => {});
    throw error;
  }
}

/** Without a snapshot, the shards are empty. */
export async function openShards(
  settings: Settings,
  choice: Choice,
  snapshot: CheckpointRecord | undefined,
  local: LocalDirectory,
  meter: Meter,
): Promise<OpenShards> {
  const { dir, memoryBytes } = settings;
  const plan = planFor(settings, choice, snapshot);
  const shards = await fromSource(settings, snapshot, () =>
    carryOut({
      ...settings,
      store: settings.source,
      checkpoint: snapshot,
      plan,
      local,
      meter,
      budgetOf: (range) => shardBudget(memoryBytes, range, plan.range, choice.keyGroups),
    }),
  );
  const keyspace = new Keyspace(
    dir,
    choice.keyGroups,
    shards.map(({ shard }) => shard),
    { cacheBytes: rowCacheBytes(memoryBytes), writeBackRows: settings.writeBackRows },
  );
  return { local, plan, shards, keyspace };
}

/** For a restore that fails after its shards were opened. */
async function closeShards({ keyspace }: OpenShards): Promise<void> {
  keyspace.close();
  await Promise.all(keyspace.shards.map(({ db }) => db.close()));
}

export async function closingOnFailure<T>(open: OpenShards, use: () => Promise<T>): Promise<T> {
  try {
    return await use();
  } catch (error) {
    await closeShards(open);
    throw error;
  }
}
