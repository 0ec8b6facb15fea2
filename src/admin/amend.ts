// Commits a changed copy of a stopped job's latest checkpoint. Offsets, `meta` and ranges stay as they are.
import type { Backend } from '../backend/types.js';
import { untilAborted } from '../base/abort.js';
import { KeyGroupsError } from '../base/errors.js';
import type { Changelog } from '../changelog/types.js';
import { type CheckpointRecord, operatorsOf } from '../format/checkpoint.js';
import { type HandleRecord, isLight, objectsOf, sumOfSizes, type StoredState } from '../format/handle.js';
import { readHead } from '../format/head.js';
import { intersect, type KeyGroupRange, split, keyGroupOf, type Key } from '../format/key-groups.js';
import { nonce } from '../format/objects.js';
import { openJob, type Job } from '../job/job.js';
import { hasPassed } from '../format/rows.js';
import { FILL_MEMORY_BYTES, uploadRows } from './new-store.js';
import {
  RowWriter,
  withScratchBackends,
  changelogOf,
  type StoredCheckpoint,
  withRange,
  forEachRow,
} from './stored-rows.js';
import type { Row } from '../state/stored-rows.js';

export interface Amendment {
  /** Whether to download this part of a handle and `apply` to it. The other parts keep their files. */
  touches(handle: HandleRecord, range: KeyGroupRange): boolean;
  /** Resolves to whether it wrote or deleted any row. */
  apply(writer: RowWriter, handle: HandleRecord): Promise<boolean>;
  /** Runs after the commit, while the job is still open. */
  afterwards?(job: Job, committed: CheckpointRecord): Promise<CheckpointRecord>;
}

/** It fences any running job, so check all that can be checked before calling it. */
export async function amend(stored: StoredCheckpoint, amendment: Amendment): Promise<CheckpointRecord> {
  const { store, checkpoint, signal } = stored;
  const changelogs: (Changelog | undefined)[] = [];
  for (const handle of checkpoint.handles) changelogs.push(await changelogOf(stored, handle));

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
      handles.push(await amendHandle(stored, old, changelogs[at], checkpointId, amendment));
    // 3. The commit point.
    signal?.throwIfAborted();
    const committed = (await job.commit(handles)) as CheckpointRecord;
    return (await amendment.afterwards?.(job, committed)) ?? committed;
  } finally {
    await job.close();
  }
}

async function amendHandle(
  { store, checkpoint: from, signal }: StoredCheckpoint,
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

// Reads or replaces what one state holds for one key.

export interface KeyAddress {
  readonly operator: string;
  readonly state: StoredState;
  readonly key: Key;
}

function groupOf({ keyGroups }: CheckpointRecord, key: Key): KeyGroupRange {
  const start = keyGroupOf(key, keyGroups);
  return { start, end: start + 1 };
}

/** The handle that owns the key. Undefined if the checkpoint has no such operator. */
function ownerOf(checkpoint: CheckpointRecord, { operator, key }: KeyAddress): HandleRecord | undefined {
  const group = groupOf(checkpoint, key);
  return checkpoint.handles.find((handle) => handle.operator === operator && intersect(handle.range, group));
}

/** Gives `use` a backend with the key's rows, for which blocks are fetched and not a whole shard. */
export async function withKey<T>(
  stored: StoredCheckpoint,
  address: KeyAddress,
  use: (backend: Backend) => T | Promise<T>,
): Promise<T | undefined> {
  const { state, key } = address;
  const handle = ownerOf(stored.checkpoint, address);
  if (!handle?.states.some(({ name }) => name === state.name)) return undefined;
  return withRange(stored, handle, groupOf(stored.checkpoint, key), { lazy: true }, async (backend) => {
    await backend.storedRows(state.name, state.kind).load(key); // A read would wait too, but could not be interrupted.
    return use(backend);
  });
}

/** Commits a checkpoint in which the key has just these rows. It fences any running job. */
export function replaceKey(
  stored: StoredCheckpoint,
  address: KeyAddress,
  rows: readonly Row[],
): Promise<CheckpointRecord> {
  const { operator, state, key } = address;
  const group = groupOf(stored.checkpoint, key);
  return amend(stored, {
    touches: (handle, range) => handle.operator === operator && intersect(range, group) !== undefined,
    async apply(writer) {
      const current = writer.backend.storedRows(state.name, state.kind);
      for (const row of current.of(key)) current.delete(row);
      writer.inherit({ states: [state], listSequence: 0 });
      for (const row of rows) writer.put(state, row);
      return true;
    },
  });
}

export interface CompactOptions {
  /** On the job's clock, which only the caller knows. Without it, no row is deleted for its age. */
  readonly expireAt: number | undefined;
  /** Whether to push the earlier checkpoints out of the store, so that their space comes back now. */
  readonly dropOlder: boolean;
  readonly onCompacted: (range: KeyGroupRange) => void;
}

/** Commits the latest checkpoint again, without its garbage. It fences any running job. */
export async function compactStore(
  stored: StoredCheckpoint,
  { expireAt, dropOlder, onCompacted }: CompactOptions,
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
      onCompacted(backend.range);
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
        latest = (await job.commit(
          latest.handles.map((handle) => ({ ...handle, ...again })),
        )) as CheckpointRecord;
      }
      await untilAborted(job.collect(), signal);
      return latest;
    },
  });
  return { checkpoint, rowsExpired };
}
