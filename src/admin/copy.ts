// `copyCheckpoint`, which makes a savepoint: object by object, or else row by row.
import * as v from 'valibot';
import { invalid, KeyGroupsError, typed } from '../base/errors.js';
import { CheckedLater, integer, parseOptions, type Schemas, Signal } from '../base/options.js';
import { ChangelogSchema } from '../changelog/open.js';
import type { Changelog } from '../changelog/types.js';
import { assertSnapshot, type CheckpointRecord, inSubtaskOrder, operatorsOf } from '../format/checkpoint.js';
import { type HandleRecord, needsReplay, RUNTIME_FIELD } from '../format/handle.js';
import { findCheckpoint, whileRetained } from '../format/head.js';
import { MAX_KEY_GROUPS, groupsOf, keyGroupOf, split } from '../format/key-groups.js';
import type { Checkpoint } from '../format/types.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore, StoreLocation } from '../store/object-store.js';
import { assertNewStore, commitFirst, copyInto } from './new-store.js';
import { atLatestCommit, moveRows, type StoredCheckpoint, withWriters } from './stored-rows.js';

export interface CopyOptions {
  store: StoreLocation;
  /** An empty store, or one that holds an unfinished copy of the same checkpoint. */
  to: StoreLocation;
  /** Default: the latest. */
  id?: number | undefined;
  /** The copy's number of key groups. Another than the checkpoint's rewrites every row, in `os.tmpdir()`. */
  keyGroups?: number | undefined;
  /** Lets a light checkpoint be copied, as a snapshot. With several operators, give all their changelogs. */
  fromChangelog?: Changelog | readonly Changelog[] | undefined;
  signal?: AbortSignal | undefined;
}

const COPY_OPTIONS = {
  store: CheckedLater,
  to: CheckedLater,
  id: v.optional(integer(0)),
  keyGroups: v.optional(integer(1, MAX_KEY_GROUPS)),
  fromChangelog: v.optional(
    v.union(
      [ChangelogSchema, v.array(ChangelogSchema)],
      'a Changelog, such as fileChangelog(path), or an array of them',
    ),
  ),
  signal: Signal,
} satisfies Schemas<CopyOptions>;

/** Makes a savepoint: a self-contained copy of a checkpoint, on which a job can be opened. It fences nobody. */
export async function copyCheckpoint(options: CopyOptions): Promise<Checkpoint> {
  const { id, fromChangelog = [], keyGroups, signal } = parseOptions('options', options, COPY_OPTIONS);
  const changelogs = [fromChangelog].flat();
  signal?.throwIfAborted();
  const source = resolveStore(options.store);
  const target = resolveStore(options.to);
  try {
    const { head, checkpoint } = await findCheckpoint(source, id, signal);
    if (!head || !checkpoint)
      throw new KeyGroupsError('NOT_FOUND', `${source.location} has no checkpoint; check the location`);
    if (changelogs.length === 0) assertSnapshot(checkpoint);
    const stored = { store: source, checkpoint, changelogs, signal };
    return await copyStored(
      id === undefined ? await atLatestCommit(stored) : stored,
      target,
      head.retain,
      keyGroups,
    );
  } catch (error) {
    throw typed(error, `copy a checkpoint to ${target.location}`, signal);
  }
}

/** Makes `target` a new store whose one checkpoint has the source's id, rows, offsets and `meta`. */
export async function copyStored(
  stored: StoredCheckpoint,
  target: ObjectStore,
  retain: number,
  keyGroups: number = stored.checkpoint.keyGroups,
): Promise<CheckpointRecord> {
  const { store, checkpoint, signal } = stored;
  if (keyGroups === checkpoint.keyGroups && !checkpoint.handles.some(needsReplay)) {
    // A savepoint stands alone, and a job on it has no claim to the source's changelog.
    const handles = checkpoint.handles.map((handle) => ({
      ...handle,
      changelog: undefined,
      commits: undefined,
    }));
    const copy = (): Promise<CheckpointRecord[]> =>
      copyInto(stored, target, [{ ...checkpoint, handles }], retain);
    return (await whileRetained(store, checkpoint, signal, copy))[0]!;
  }

  // Only a copy that is made row by row can change the number of key groups, or take in a changelog.
  const operators = operatorsOf(checkpoint.handles).map((name) =>
    checkpoint.handles.filter(({ operator }) => operator === name),
  );
  for (const handles of operators) assertMetaFits(handles, keyGroups);
  await assertNewStore(target, signal);
  const uploaded: HandleRecord[] = [];
  for (const handles of operators)
    uploaded.push(...(await rewriteOperator(stored, handles, target, keyGroups)));
  // With too few key groups for the subtasks, those that are left are numbered afresh.
  const hasAll = uploaded.length === checkpoint.handles.length;
  return commitFirst(target, hasAll ? inSubtaskOrder(checkpoint, uploaded) : uploaded, retain, signal);
}

/** Each handle keeps its `meta`, and there cannot be more handles than key groups. */
function assertMetaFits(handles: readonly HandleRecord[], keyGroups: number): void {
  if (handles.length <= keyGroups || new Set(handles.map(({ meta }) => JSON.stringify(meta))).size === 1)
    return;
  throw invalid(
    `The checkpoint has ${handles.length} subtasks with different meta, which ${keyGroups} key groups cannot keep; ` +
      `ask for at least ${handles.length}, or scale the job in first`,
  );
}

async function rewriteOperator(
  stored: StoredCheckpoint,
  handles: readonly HandleRecord[],
  store: ObjectStore,
  keyGroups: number,
): Promise<HandleRecord[]> {
  const { checkpoint, signal } = stored;
  const { operator, cells } = handles[0]!;
  const isSame = keyGroups === checkpoint.keyGroups;
  const owned = isSame
    ? handles.map(({ ranges }) => ranges)
    : split({ start: 0, end: keyGroups }, handles.length).map((range) => [range]);
  // A grid with a cell for each key group may be that small only for lack of them, so it gets the default.
  const shards = !isSame && cells === checkpoint.keyGroups ? undefined : cells;
  const options = owned.map((range) => ({ store, from: null, operator, keyGroups, range, shards, signal }));
  return withWriters(options, async (writers) => {
    const ownerOf = new Map(
      owned.flatMap((ranges, at) => groupsOf(ranges).map((group) => [group, writers[at]])),
    );
    for (const handle of handles)
      await moveRows(stored, handle, writers, ({ key }) => ownerOf.get(keyGroupOf(key, keyGroups)));
    const uploaded: HandleRecord[] = [];
    for (const [at, writer] of writers.entries()) {
      const { meta, [RUNTIME_FIELD]: record } = handles[at]!;
      const offsets = at === 0 ? checkpoint.offsets : {};
      const handle = await writer.upload({ checkpointId: checkpoint.id, offsets, meta, signal });
      uploaded.push({ ...handle, ...(record !== undefined && { [RUNTIME_FIELD]: record }) });
    }
    return uploaded;
  });
}
