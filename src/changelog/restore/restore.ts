import { hasCode, KeyGroupsError } from '../../base/errors.js';
import type { Layout } from '../../shards/layout.js';
import type { CheckpointRecord } from '../../format/checkpoint.js';
import { notRetained, readHead, retains } from '../../format/head.js';
import type { Meter } from '../../shards/report.js';
import type { Connection } from '../connection.js';
import { Catalog } from '../../state/catalog.js';
import { isOverdue, lengthOfAll, planReplay, type ReplayPlan, type Survey } from './plan.js';
import { replay } from './replay.js';
import { Surveyor, type SurveyRequest } from './surveyor.js';

/** A failed attempt rules out a snapshot or the changelog, so only a changelog that keeps changing uses all. */
const ATTEMPTS = 8;

export interface RestoreRequest extends SurveyRequest {
  readonly meter: Meter;
}

export interface Shards {
  readonly layout: Layout;
  close(): Promise<void>;
}

/** Opens the backend's shards on a snapshot, or empty ones without. */
export type SnapshotOpener<S> = (snapshot: CheckpointRecord | undefined) => Promise<S>;

export interface Replayed<S> {
  readonly shards: S;
  readonly plan: ReplayPlan;
  /** The survey that the plan was made from. Undefined if the changelog was not needed. */
  readonly survey?: Survey;
  readonly catalog?: Catalog | undefined;
  readonly records: number;
  readonly replayMs: number;
}

/** Rebuilds a checkpoint's state from a snapshot and a changelog. It writes to neither. */
export async function restore<S extends Shards>(
  request: RestoreRequest,
  connection: Connection | undefined,
  open: SnapshotOpener<S>,
): Promise<Replayed<S>> {
  const { checkpoint, sources, meter, signal } = request;
  if (!connection || !sources.every((handle) => handle.changelog)) {
    // The checkpoint was taken without a changelog, or has nothing for this backend.
    const snapshot = sources.length > 0 ? checkpoint : undefined;
    const plan = { snapshotId: snapshot?.id, replay: [], trim: [], exact: true, complete: false };
    return { shards: await open(snapshot), plan, records: 0, replayMs: 0 };
  }

  const surveyor = await Surveyor.begin(request, connection);
  let replayMs = 0;
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    // 1. Look at the changelog, and choose a snapshot and the records to replay over it.
    const survey = await surveyor.survey();
    const plan = planReplay(survey);
    if ('fault' in plan) throw await refusal(request, connection, surveyor, plan.fault);
    const { snapshotId, exact, replay: spans } = plan;

    // 2. Open the snapshot. If it is damaged, plan again without it.
    let shards: S;
    try {
      shards = await open(snapshotId === undefined ? undefined : surveyor.snapshots.get(snapshotId));
    } catch (error) {
      if (snapshotId === undefined || !hasCode(error, 'CORRUPT')) throw error;
      surveyor.ruleOut(snapshotId, error);
      continue;
    }

    // 3. Replay.
    const catalog = exact ? undefined : new Catalog(sources);
    const [start, startedAt] = [performance.now(), Date.now()];
    const { records, compacted, damage } = await replay({
      connection,
      spans,
      shards: shards.layout,
      signal,
      advance: meter.progress('replay', lengthOfAll(spans)),
      onRecord: catalog && (({ key, value }) => value && catalog.addRow(key, value)),
    });
    replayMs += performance.now() - start;
    if (damage && !survey.committed && !survey.bestEffort) throw damage;
    const result = { shards, plan, survey, catalog, records, replayMs };
    if (!exact) return damage ? { ...result, plan: { ...plan, complete: false } } : result;

    // 4. Prove that the replay was exact. If it was not, start again with what we have learned.
    if (damage) {
      surveyor.changelogDamage = damage;
    } else if (!connection.compaction || spans.length === 0) {
      return result;
    } else {
      // Compaction went on during the replay, and may have removed a record before we read it. So a new
      // survey has to lead to the same snapshot.
      const { tombstoneMs } = connection.compaction;
      surveyor.tooSlow ||=
        compacted && snapshotId === undefined && isOverdue(startedAt, Date.now(), tombstoneMs);
      const after = await surveyor.survey();
      const again = planReplay({
        ...after,
        snapshots: after.snapshots.filter(({ id }) => id === snapshotId),
      });
      if (!('fault' in again) && again.snapshotId === snapshotId && again.exact)
        return { ...result, plan: again, survey: after };
    }
    await shards.close();
  }
  throw new KeyGroupsError(
    'UNAVAILABLE',
    `${connection.location} keeps changing under the restore; retry later`,
  );
}

/** The error for a checkpoint that no plan restores exactly. `fault` is the plan's reason. */
async function refusal(
  { source, checkpoint, sources, signal }: RestoreRequest,
  { location }: Connection,
  surveyor: Surveyor,
  fault: string,
): Promise<unknown> {
  if (!checkpoint || sources.length === 0)
    return new KeyGroupsError(
      'INEXACT',
      `${location} cannot be adopted whole: ${fault}; set bestEffort to take what is left`,
    );
  const head = await readHead(source, signal);
  if (!retains(head, checkpoint.id)) return notRetained(source, checkpoint.id, head);
  if (surveyor.snapshots.size === 0)
    return (
      surveyor.snapshotDamage ??
      new KeyGroupsError(
        'CORRUPT',
        `The snapshot of checkpoint ${checkpoint.id} is missing from ${source.location}; restore an earlier checkpoint`,
      )
    );
  const snapshotId = Math.max(...surveyor.snapshots.keys());
  const cause = surveyor.changelogDamage ?? surveyor.snapshotDamage;
  return new KeyGroupsError(
    'INEXACT',
    `Checkpoint ${checkpoint.id} cannot be restored exactly from ${location}: ${fault}; restore its ` +
      `snapshot, checkpoint ${snapshotId}, and rewind the sources to that one's offsets, or set bestEffort`,
    { snapshotId, ...(cause ? { cause } : {}) },
  );
}
