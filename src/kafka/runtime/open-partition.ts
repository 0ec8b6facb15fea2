import { findCheckpoint } from '../../checkpoint/read.js';
import { publish } from '../../base/diagnostics.js';
import { hasCode, KeyGroupsError } from '../../base/errors.js';
import { type Backend, type Checkpoint, type Job, openBackend, openJob } from '../../index.js';
import { untilAborted } from '../../base/abort.js';
import { type Ownership, taskOf } from './ownership.js';
import { checkSource, storedOffset } from './source-record.js';

export interface OpenPartition {
  readonly job: Job;
  readonly backend: Backend;
  /** Of the first message that the state does not reflect. */
  readonly offset: bigint;
  /** Whether the store has a snapshot of that offset, with the present group and partition count. */
  readonly isStored: boolean;
}

/** Fences the previous owner and restores the latest checkpoint. Leaves nothing open if it fails. */
export async function openPartition(owned: Ownership, signal: AbortSignal): Promise<OpenPartition> {
  // 1. Only the broker knows whether this member was dropped while it was paused. Without asking, a former
  //    owner and the new one would fence each other in turn. A pause right after the answer costs the new
  //    owner one reopening, and no state: whoever holds the job continues from its latest checkpoint.
  await untilAborted(owned.assignment.heartbeat(), signal);
  signal.throwIfAborted();
  // 2. Fence before reading, so that no earlier owner can commit past what is restored.
  const job = await openJob({ store: owned.store, retain: owned.settings.retain, signal });
  try {
    const { checkpoint } = await findCheckpoint(owned.store, undefined, signal);
    const isStored =
      checkpoint !== undefined && checkSource(owned, checkpoint) && checkpoint.snapshotId === undefined;
    const offset = checkpoint
      ? storedOffset(owned.settings, owned.partition, checkpoint)
      : await firstOffset(owned, signal);
    // 3. Restore.
    try {
      return { job, backend: await restore(owned, checkpoint, signal), offset, isStored };
    } catch (error) {
      if (!hasCode(error, 'INEXACT') || owned.settings.changelog?.onInexact !== 'snapshot') throw error;
      return { job, ...(await rewind(owned, error as KeyGroupsError, signal)), isStored: false };
    }
  } catch (error) {
    await job.close();
    throw error;
  }
}

async function firstOffset(owned: Ownership, signal: AbortSignal): Promise<bigint> {
  const { settings, partition, connection } = owned;
  // A partition that was added to the topic has no checkpoint to tell it so, but the first one has.
  const witness = partition === 0 ? undefined : await findCheckpoint(settings.storeOf(0), undefined, signal);
  if (witness?.checkpoint) checkSource(owned, witness.checkpoint);
  return (await untilAborted(connection.bounds({ topic: settings.topic, partition }), signal)).start;
}

/** Restores the snapshot that an INEXACT error offers, and goes on from its offset. */
async function rewind(
  owned: Ownership,
  error: KeyGroupsError,
  signal: AbortSignal,
): Promise<{ backend: Backend; offset: bigint }> {
  const { doing, where } = taskOf(owned, 'restore');
  publish('keygroups:background-error', { task: doing, where, error });
  const { checkpoint } = await findCheckpoint(owned.store, error.snapshotId, signal).catch(
    (cause: unknown) => {
      throw fencedIfExpired(owned, cause);
    },
  );
  const offset = storedOffset(owned.settings, owned.partition, checkpoint!);
  return { backend: await restore(owned, checkpoint, signal), offset };
}

async function restore(
  owned: Ownership,
  from: Checkpoint | undefined,
  signal: AbortSignal,
): Promise<Backend> {
  const { store, dir, memoryBytes, settings } = owned;
  const shards = settings.shards ?? (from ? undefined : 1);
  try {
    return await openBackend({
      store,
      dir,
      from: from ?? null,
      shards,
      memoryBytes,
      writeBackRows: Math.floor(settings.writeBackRows / owned.assignment.partitions.length),
      changelog: settings.changelog?.logOf(owned.partition),
      bestEffort: settings.changelog?.onInexact === 'best-effort',
      now: settings.now,
      signal,
    });
  } catch (cause) {
    throw fencedIfExpired(owned, cause);
  }
}

/** This job has committed nothing, so only a newer one can have expired its checkpoint. */
function fencedIfExpired({ store }: Ownership, cause: unknown): unknown {
  if (!hasCode(cause, 'NOT_FOUND')) return cause;
  return new KeyGroupsError('FENCED', `A newer job took ${store.location} during the restore`, { cause });
}
