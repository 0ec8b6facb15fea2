// Commits a changed copy of a stopped job's latest checkpoint. Offsets, `meta`, ranges and the subtasks' numbers stay.
import { untilAborted } from '../base/abort.js';
import { KeyGroupsError } from '../base/errors.js';
import { findCommits } from '../changelog/commits.js';
import type { Changelog } from '../changelog/types.js';
import { type CheckpointRecord, inSubtaskOrder, operatorsOf } from '../format/checkpoint.js';
import { type HandleRecord, needsReplay, objectsOf, sumOfSizes, type StoredState } from '../format/handle.js';
import { readHead } from '../format/head.js';
import { hasKey, intersectAll, type Key, type KeyGroupRange, split } from '../format/key-groups.js';
import { nonce } from '../format/objects.js';
import { hasPassed } from '../format/rows.js';
import { openJob, type Job } from '../job/job.js';
import type { Row } from '../state/stored-rows.js';
import {
  changelogOf,
  forEachRow,
  restoring,
  type RowWriter,
  type StoredCheckpoint,
  withWriters,
} from './stored-rows.js';

interface Amendment {
  /** Whether to download this part of a handle and `apply` to it. The other parts keep their files. */
  touches(handle: HandleRecord, ranges: readonly KeyGroupRange[]): boolean;
  /** Resolves to whether it wrote or deleted any row. */
  apply(writer: RowWriter, handle: HandleRecord): Promise<boolean>;
  /** Runs after the commit, while the job is still open. */
  afterwards?(job: Job, committed: CheckpointRecord): Promise<CheckpointRecord>;
}

/** It fences any running job, so check all that can be checked before calling it. */
async function amend(stored: StoredCheckpoint, amendment: Amendment): Promise<CheckpointRecord> {
  const { store, checkpoint, signal } = stored;
  const changelogs: (Changelog | undefined)[] = [];
  for (const handle of checkpoint.handles) changelogs.push(await changelogOf(stored, handle));

  // 1. Fence. If a job has committed since the checkpoint was read, building on that would undo its work.
  const job = await openJob({ store, operators: operatorsOf(checkpoint.handles), signal });
  try {
    // A Kafka job with a changelog commits without the store, so its producer is fenced too.
    const mark = checkpoint.handles[0]!.commits;
    const found = mark && (await findCommits(mark, changelogs[0]!, { fence: true, signal }));
    if ((await job.latest())?.id !== checkpoint.id || found?.through.next !== mark?.through?.next) {
      const message = `A job was still committing to ${store.location}, so nothing was changed; stop it and try again`;
      throw new KeyGroupsError('BUSY', message);
    }
    // 2. Change and upload. A failure leaves only garbage for the collector.
    const checkpointId = job.nextCheckpointId();
    const handles: HandleRecord[] = [];
    for (const [at, old] of checkpoint.handles.entries())
      handles.push(await amendHandle(stored, old, changelogs[at], checkpointId, amendment));
    // 3. The commit point.
    signal?.throwIfAborted();
    const committed = (await job.commit(inSubtaskOrder(checkpoint, handles))) as CheckpointRecord;
    return (await amendment.afterwards?.(job, committed)) ?? committed;
  } finally {
    await job.close();
  }
}

async function amendHandle(
  stored: StoredCheckpoint,
  old: HandleRecord,
  changelog: Changelog | undefined,
  checkpointId: number,
  amendment: Amendment,
): Promise<HandleRecord> {
  // A changelog has one writer and one replay for a handle, so with one it is opened whole. Otherwise one cell at a time is.
  const cells = split({ start: 0, end: old.keyGroups }, changelog ? 1 : old.cells);
  // What its backend `gained` is committed, so there is nothing left for a commit to check.
  let handle: HandleRecord = {
    ...old,
    checkpointId,
    bytesUploaded: 0,
    gained: undefined,
    commits: undefined,
  };
  const logs = old.commits ? { fromChangelog: changelog } : { changelog };
  for (const range of cells.map((cell) => intersectAll([cell], old.ranges))) {
    const isTouched = range.length > 0 && amendment.touches(old, range);
    if (!isTouched && !needsReplay(old)) continue;
    await withWriters([{ ...restoring(stored, old), range, ...logs }], async ([writer]) => {
      writer!.inherit(handle);
      const changed = isTouched && (await amendment.apply(writer!, old));
      handle = withPiece(handle, await writer!.upload({ checkpointId, signal: stored.signal }), changed);
    });
  }
  return handle;
}

/** The handle, with a snapshot of part of its range in place of what it had there. */
function withPiece(handle: HandleRecord, piece: HandleRecord, changed: boolean): HandleRecord {
  const kept = handle.shards.filter(({ range }) => intersectAll([range], piece.ranges).length === 0);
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

/** Commits a checkpoint in which each of these keys has just these rows. It fences any running job. */
export function replaceKeys(
  stored: StoredCheckpoint,
  { operator, state }: { operator: string; state: StoredState },
  changes: readonly { key: Key; rows: readonly Row[] }[],
): Promise<CheckpointRecord> {
  const changesIn = (ranges: readonly KeyGroupRange[]): typeof changes =>
    changes.filter(({ key }) => hasKey(ranges, key, stored.checkpoint.keyGroups));
  return amend(stored, {
    touches: (handle, ranges) => handle.operator === operator && changesIn(ranges).length > 0,
    async apply(writer) {
      const current = writer.backend.storedRows(state.name, state.kind);
      writer.inherit({ states: [state], listSequence: 0 });
      for (const { key, rows } of changesIn(writer.backend.ranges)) {
        for (const row of current.of(key)) current.delete(row);
        for (const row of rows) writer.put(state, row);
      }
      return true;
    },
  });
}

interface CompactOptions {
  /** On the job's clock, which only the caller knows. Without it, no row is deleted for its age. */
  readonly expireAt?: number;
  /** Whether to push the earlier checkpoints out of the store, so that their space comes back now. */
  readonly dropOlder?: boolean;
}

/** Commits the latest checkpoint again, without its garbage. It fences any running job. */
export async function compactStore(
  stored: StoredCheckpoint,
  { expireAt, dropOlder }: CompactOptions,
): Promise<{ checkpoint: CheckpointRecord; rowsExpired: number }> {
  const { store, signal } = stored;
  let rowsExpired = 0;
  const checkpoint = await amend(stored, {
    touches: () => true,
    async apply({ backend }, { states }) {
      const before = rowsExpired;
      for (const state of states) {
        if (expireAt === undefined || !state.expiring) continue;
        await forEachRow(backend, state, signal, (row, rows) => {
          if (!hasPassed(row.deadline, expireAt)) return;
          rows.delete(row);
          rowsExpired++;
        });
      }
      await backend.compact({ signal });
      return rowsExpired > before;
    },
    async afterwards(job, committed) {
      // Committing the same files again fills the retained places. Lowering `retain` for a moment would be
      // quicker, but a crash would leave it lowered.
      const repeats = dropOlder ? (await readHead(store, signal))!.retain - 1 : 0;
      let latest = committed;
      for (let repeat = 0; repeat < repeats; repeat++) {
        signal?.throwIfAborted();
        const again = { checkpointId: job.nextCheckpointId(), bytesUploaded: 0 };
        const handles = latest.handles.map((handle) => ({ ...handle, ...again }));
        latest = (await job.commit(inSubtaskOrder(latest, handles))) as CheckpointRecord;
      }
      await untilAborted(job.collect(), signal);
      return latest;
    },
  });
  return { checkpoint, rowsExpired };
}
