// Commits a changed copy of a stopped job's latest checkpoint. Offsets, `meta` and ranges stay as they are.
import { KeyGroupsError } from '../base/errors.js';
import type { Changelog } from '../changelog/types.js';
import { type CheckpointRecord, operatorsOf } from '../format/checkpoint.js';
import { type HandleRecord, isLight, objectsOf, sumOfSizes } from '../format/handle.js';
import { intersect, type KeyGroupRange, split } from '../format/key-groups.js';
import { nonce } from '../format/objects.js';
import { openJob, type Job } from '../job/job.js';
import { FILL_MEMORY_BYTES, uploadRows } from './new-store.js';
import { RowWriter } from './row-writer.js';
import { withScratchBackends } from './scratch-backend.js';
import { changelogOf, type Source } from './source.js';

export interface Amendment {
  /** Whether to download this part of a handle and `apply` to it. The other parts keep their files. */
  touches(handle: HandleRecord, range: KeyGroupRange): boolean;
  /** Resolves to whether it wrote or deleted any row. */
  apply(writer: RowWriter, handle: HandleRecord): Promise<boolean>;
  /** Runs after the commit, while the job is still open. */
  afterwards?(job: Job, committed: CheckpointRecord): Promise<CheckpointRecord>;
}

/** It fences any running job, so check all that can be checked before calling it. */
export async function amend(source: Source, amendment: Amendment): Promise<CheckpointRecord> {
  const { store, checkpoint, signal } = source;
  const changelogs: (Changelog | undefined)[] = [];
  for (const handle of checkpoint.handles) changelogs.push(await changelogOf(source, handle));

  // 1. Fence. If a job has committed since the checkpoint was read, building on that would undo its work.
  const job = await openJob({ store, operators: operatorsOf(checkpoint.handles), signal });
  try {
    if ((await job.latest())?.id !== checkpoint.id) {
      const message = `A job was still committing to ${store.location}, so nothing was changed; stop it and try again`;
      throw new KeyGroupsError('BUSY', message);
    }
    // 2. Change and upload. A failure leaves only garbage for the collector.
    const checkpointId = job.nextCheckpointId();
    const handles: HandleRecord[] = [];
    for (const [at, old] of checkpoint.handles.entries())
      handles.push(await amendHandle(source, old, changelogs[at], checkpointId, amendment));
    // 3. The commit point.
    signal?.throwIfAborted();
    const committed = (await job.commit(handles)) as CheckpointRecord;
    return (await amendment.afterwards?.(job, committed)) ?? committed;
  } finally {
    await job.close();
  }
}

async function amendHandle(
  { store, checkpoint: from, signal }: Source,
  old: HandleRecord,
  changelog: Changelog | undefined,
  checkpointId: number,
  amendment: Amendment,
): Promise<HandleRecord> {
  // A handle has one changelog writer, so with a changelog it is opened whole. Otherwise one cell at a time is.
  const cells = split({ start: 0, end: old.keyGroups }, old.cells);
  const ranges = changelog ? [old.range] : cells.flatMap((cell) => intersect(cell, old.range) ?? []);
  const each = { store, from, operator: old.operator, shards: old.cells, changelog, signal };
  let handle = { ...old, checkpointId, bytesUploaded: 0 };
  for (const range of ranges) {
    const isTouched = amendment.touches(old, range);
    if (!isTouched && !isLight(old)) continue;
    await withScratchBackends([{ ...each, range, memoryBytes: FILL_MEMORY_BYTES }], async ([backend]) => {
      const writer = new RowWriter(backend!);
      writer.inherit(handle);
      const changed = isTouched && (await amendment.apply(writer, old));
      handle = withPiece(handle, await uploadRows(writer, { checkpointId, signal }), changed);
    });
  }
  return handle;
}

/** The handle, with a snapshot of part of its range in place of what it had there. */
function withPiece(handle: HandleRecord, piece: HandleRecord, changed: boolean): HandleRecord {
  const kept = handle.shards.filter(({ range }) => !intersect(range, piece.range));
  const shards = [...kept, ...piece.shards].sort((a, b) => a.range.start - b.range.start);
  // A change that went round the changelog is not in it. The mark has to say so, or a restore could take the
  // changelog, alone or over an earlier snapshot by the same writer, for this state.
  const old = handle.changelog;
  const changelog = piece.changelog ?? (old && changed ? { ...old, writer: nonce(), complete: false } : old);
  return {
    ...handle,
    states: piece.states,
    listSequence: piece.listSequence,
    shards,
    bytes: sumOfSizes(objectsOf([{ shards }]).values()),
    bytesUploaded: handle.bytesUploaded + piece.bytesUploaded,
    ...(changelog && { changelog }),
  };
}
