// Brings a target's key groups into a backend's layout. Opening and rescaling both do this.
import { publish } from '../base/diagnostics.js';
import { restoreWithChangelog } from '../changelog/open.js';
import type { ChangelogWriter } from '../changelog/writer.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { findCheckpoint, whileRetained } from '../format/head.js';
import { subtract } from '../format/key-groups.js';
import type { Layout } from '../shards/layout.js';
import { restore, type StoredPieces } from '../shards/move.js';
import { makePlan } from '../shards/plan.js';
import type { Prepared } from '../shards/prepared.js';
import type { Meter, RestoreReport } from '../shards/report.js';
import type { StateCatalog } from '../state/catalog.js';
import type { Target } from './target.js';

export interface Restored {
  readonly report: RestoreReport;
  /** Of the states that the new shards hold. */
  readonly catalogs: readonly StateCatalog[];
}

/** Adds shards for the target to the layout, which does not own them yet. If it fails, some may have been added. */
export async function restoreTarget(
  layout: Layout,
  writer: ChangelogWriter | undefined,
  target: Target,
  meter: Meter,
  prepared?: Prepared,
): Promise<Restored> {
  const { checkpoint, changelogs, sources, workers, ranges, keyGroups } = target;
  const open = (snapshot: CheckpointRecord | undefined): Promise<RestoreReport> =>
    withPieces(target, snapshot, meter, async (pieces) => {
      layout.keepOnly(subtract([{ start: 0, end: keyGroups }], ranges)); // An earlier attempt's shards go.
      const lazy = await restore(layout, {
        ...pieces,
        workers,
        prepared,
        lazy: target.lazy ? target.lazyOptions : undefined,
      });
      const noShard =
        target.lazy && !lazy ? 'no stored shard is opened as it is, with logs that fit in memory' : undefined;
      const eagerBecause = target.eagerBecause ?? noShard;
      return meter.report(checkpoint, pieces.plan, { lazy, ...(eagerBecause && { eagerBecause }) });
    });
  if (!changelogs) return { report: await open(checkpoint), catalogs: sources };

  // A changelog picks the snapshot to open, and replays the rest.
  const { shards, report, catalog } = await restoreWithChangelog(
    { ...target, ...changelogs, layout, meter },
    writer,
    open,
  );
  return { report: Object.assign(shards, { changelog: report }), catalogs: catalog ? [catalog] : sources };
}

/** Calls `use` with the pieces that `restoreTarget` would fetch. A light checkpoint has none, so they are its snapshot's. */
export async function withStoredPieces<T>(
  target: Target,
  meter: Meter,
  use: (pieces: StoredPieces) => Promise<T>,
): Promise<T> {
  const { source, signal } = target;
  const snapshotId = target.checkpoint?.snapshotId;
  const { checkpoint } = snapshotId === undefined ? target : await findCheckpoint(source, snapshotId, signal);
  return withPieces(target, checkpoint, meter, use);
}

/** If `use` misses an object because the snapshot has expired, that is NOT_FOUND, not CORRUPT. */
function withPieces<T>(
  target: Target,
  snapshot: CheckpointRecord | undefined,
  meter: Meter,
  use: (pieces: StoredPieces) => Promise<T>,
): Promise<T> {
  const { source: store, keyGroups, ranges, cells, signal } = target;
  const plan = makePlan(snapshot, keyGroups, ranges, { ...target, shards: cells });
  const run = (): Promise<T> => use({ checkpoint: snapshot, plan, store, meter, signal });
  return snapshot ? whileRetained(store, snapshot, signal, run) : run();
}

/** Call when an opening or a rescale has ended. */
export function publishRestore(
  { dir, operator }: Pick<Target, 'dir' | 'operator'>,
  checkpointId: number | undefined,
  meter: Meter,
  failure?: { error: unknown },
): void {
  const { bytesDownloaded, bytesReused } = meter;
  const durationMs = (meter.ms.total = performance.now() - meter.startedAt);
  publish('keygroups:restore', {
    dir,
    operator,
    checkpointId,
    durationMs,
    bytesDownloaded,
    bytesReused,
    ...failure,
  });
}
