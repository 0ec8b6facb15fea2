import { onAbort, untilAborted } from '../../base/abort.js';
import { hasCode, invalid, KeyGroupsError } from '../../base/errors.js';
import type { CheckpointRecord } from '../../format/checkpoint.js';
import { findCheckpoint, readHead } from '../../format/head.js';
import { epochOf } from '../../format/objects.js';
import { type Backend, type Job, openBackend, openJob } from '../../index.js';
import type { ObjectStore } from '../../store/object-store.js';
import { loadOutboxSpan } from './outbox.js';
import { type Ownership, taskOf, tolerate } from './ownership.js';
import { assertNoStateExpected } from './partition-stores.js';
import { checkSource, NO_EPOCH, type Progress, storedPosition, storedSource } from './source-record.js';

export interface OpenPartition {
  readonly job: Job;
  readonly backend: Backend;
  /** What the restored state reflects. */
  readonly progress: Progress;
  /** Whether the store has a snapshot of that, with the present group, topics and partition count. */
  readonly isStored: boolean;
  /** Asks the store now, and rejects with FENCED if a newer job has it. */
  assertNotFenced(signal: AbortSignal): Promise<void>;
}

/** Fences the previous owner and restores the latest checkpoint. Leaves nothing open if it fails. */
export async function openPartition(owned: Ownership, signal: AbortSignal): Promise<OpenPartition> {
  const { settings, partition, member } = owned;
  const { store, leavePointers } = await settings.stores.findToWrite(partition, signal);
  // 1. Only the broker knows whether this member was dropped while it was paused. Without asking, a former
  //    owner and the new one would fence each other in turn. A pause right after the answer costs the new
  //    owner one reopening, and no state: whoever holds the job continues from its latest checkpoint.
  await untilAborted(member.confirm(), signal);
  signal.throwIfAborted();
  // 2. Fence before reading, so that no earlier owner can commit past what is restored.
  const job = await openJob({ store, retain: settings.retain, signal });
  try {
    const epoch = epochOf(job.nextCheckpointId());
    const assertNotFenced = async (during: AbortSignal): Promise<void> => {
      if (epochOf((await readHead(store, during))?.id ?? 0) > epoch) throw fenced(store);
    };
    // 3. Restore.
    const { checkpoint } = await findCheckpoint(store, undefined, signal);
    if (checkpoint) checkSource(owned, checkpoint);
    else await checkNewPartition(owned, store, signal);
    await leavePointers();
    const restored = await restore(owned, store, checkpoint, signal).catch((error: unknown) => {
      if (!hasCode(error, 'INEXACT') || settings.changelog?.onInexact !== 'snapshot') throw error;
      return rewind(owned, store, error as KeyGroupsError, signal);
    });
    return { job, assertNotFenced, ...restored };
  } catch (error) {
    await job.close();
    throw error;
  }
}

type Restored = Pick<OpenPartition, 'backend' | 'progress' | 'isStored'>;

/** Throws unless a partition that has no checkpoint may start empty. */
async function checkNewPartition(owned: Ownership, store: ObjectStore, signal: AbortSignal): Promise<void> {
  await assertNoStateExpected(store, signal);
  if (owned.partition === 0) return;
  // A partition that was added to the topic has no checkpoint to tell it so, but the first one has.
  const witness = await findCheckpoint(await owned.settings.stores.find(0, signal), undefined, signal);
  if (witness.checkpoint) checkSource(owned, witness.checkpoint);
}

/** Restores the snapshot that an INEXACT error offers, and goes on from its offsets. */
async function rewind(
  owned: Ownership,
  store: ObjectStore,
  error: KeyGroupsError,
  signal: AbortSignal,
): Promise<Restored> {
  tolerate(taskOf(owned, 'restore'), error);
  const { checkpoint } = await findCheckpoint(store, error.snapshotId, signal).catch((cause: unknown) => {
    throw fencedIfExpired(store, cause);
  });
  return { ...(await restore(owned, store, checkpoint, signal)), isStored: false };
}

async function restore(
  owned: Ownership,
  store: ObjectStore,
  from: CheckpointRecord | undefined,
  signal: AbortSignal,
): Promise<Restored> {
  const { dir, memoryBytes, settings, partition, member } = owned;
  const isOurs = from !== undefined && checkSource(owned, from);
  const stored = settings.topics.map((topic) => from && storedPosition(from, topic, partition));
  if (from && !stored.some(Boolean)) {
    throw invalid(
      `The checkpoint in ${store.location} has no offset for ${settings.topic}/${partition}; give each partition a store of its own`,
    );
  }
  // A new job, or a topic that was added to one, starts where the log does.
  const positions = await Promise.all(
    settings.topics.map(async (topic, at) => {
      if (stored[at]) return stored[at];
      const { start } = await untilAborted(member.connection.bounds({ topic, partition }), signal);
      return { topic, offset: start, leaderEpoch: NO_EPOCH };
    }),
  );
  // The signal ends only the opening. A lazy backend must go on fetching for the last handler and checkpoint.
  const opening = new AbortController();
  const unlink = onAbort(signal, () => opening.abort(signal.reason));
  const backend = await openBackend({
    store,
    dir,
    from: from ?? null,
    shards: settings.shards ?? (from ? undefined : 1),
    memoryBytes,
    writeBackRows: Math.floor(settings.writeBackRows * (memoryBytes / settings.memoryBytes)),
    changelog: settings.changelog?.logOf(partition),
    bestEffort: settings.changelog?.onInexact === 'best-effort',
    now: settings.now,
    lazy: settings.lazy,
    signal: opening.signal,
  })
    .then(withOutboxSpan)
    .finally(unlink)
    .catch((cause: unknown) => {
      throw fencedIfExpired(store, cause);
    });
  return {
    backend,
    progress: { positions, streamTime: (from && storedSource(from)?.streamTime) ?? 0 },
    isStored: isOurs && stored.every(Boolean) && from.snapshotId === undefined,
  };
}

/** Closes the backend if it fails. */
async function withOutboxSpan(backend: Backend): Promise<Backend> {
  try {
    await loadOutboxSpan(backend);
    return backend;
  } catch (error) {
    await backend.close();
    throw error;
  }
}

/** This job has committed nothing, so only a newer one can have expired its checkpoint. */
function fencedIfExpired(store: ObjectStore, cause: unknown): unknown {
  return hasCode(cause, 'NOT_FOUND') ? fenced(store, cause) : cause;
}

function fenced(store: ObjectStore, cause?: unknown): KeyGroupsError {
  return new KeyGroupsError('FENCED', `A newer job has taken ${store.location}`, { cause });
}
