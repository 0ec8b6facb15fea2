// A partition's life on one member: it is restored, processed, checkpointed and closed, and reopened if need be.
import { backoffMs, pause, within } from '../../base/waiting.js';
import { onAbort, untilAborted, withLinkedAbort } from '../../base/abort.js';
import { typed, hasCode, KeyGroupsError, invalid } from '../../base/errors.js';
import { latestCommit } from '../../changelog/commits.js';
import type { CheckpointRecord } from '../../format/checkpoint.js';
import { needsReplay } from '../../format/handle.js';
import { findCheckpoint, readHead } from '../../format/head.js';
import { epochOf } from '../../format/objects.js';
import { type Backend, type Job, openBackend, openJob } from '../../index.js';
import type { ObjectStore } from '../../store/object-store.js';
import { Outage, retrying } from '../outage.js';
import { Checkpointer } from './checkpointer.js';
import { changelogOf, CommitLog } from './commit-log.js';
import { PartitionClock } from './inputs.js';
import { loadOutboxSpan, Outbox, Sender } from './outbox.js';
import { announce, type Ownership, taskOf, tolerate } from './ownership.js';
import { assertNoStateExpected } from './partition-stores.js';
import { Processor } from './processor.js';
import { checkSource, NO_EPOCH, type Progress, storedPosition, storedSource } from './source-record.js';

/** This much output, about 32 MiB, brings the next checkpoint forward. At four times that, processing waits. */
const CHUNKS_PER_CHECKPOINT = 512;
const MAX_CHUNKS = 4 * CHUNKS_PER_CHECKPOINT;
/** A stop waits at least this long for its last transaction, however little it waits for a handler. */
const LAST_COMMIT_MS = 5000;

/** A partition that is processing. */
export interface LivePartition {
  readonly backend: Backend;
  readonly processor: Processor;
  readonly checkpointer: Checkpointer;
  readonly outbox: Outbox;
  readonly log: CommitLog | undefined;
  /** Aborts when it no longer is. */
  readonly signal: AbortSignal;
}

/** Restores and processes a partition until `signal` aborts, then checkpoints and closes it. */
export async function ownPartition(owned: Ownership, signal: AbortSignal): Promise<void> {
  const { member, partition, settings } = owned;
  const task = taskOf(owned, 'restore');
  const outage = new Outage(task);
  /** The failures of the store or the disk in a row, and the offsets from which the last one was met. */
  let [failures, failedFrom] = [0, ''];
  try {
    while (!signal.aborted) {
      member.directory.set(partition, 'restoring');
      if (failures > 0) await pause(backoffMs(failures), signal);
      const open = await retrying(task, signal, () => openPartition(owned, signal), ['FENCED']);
      const openedAt = performance.now();
      // Reopening discards what it did since its last checkpoint.
      try {
        for (const { topic, offset } of open.progress.positions) announce(owned, 'restored', offset, topic);
        // Output goes on being sent after the processing has stopped, so each has a signal of its own.
        const failure = await withLinkedAbort([signal], (processing) =>
          withLinkedAbort([], (sending) => work(owned, open, processing, sending)),
        );
        if (!failure) continue;
        if (member.isStopping) throw failure;
        const from = open.progress.positions.map(({ offset }) => offset).join();
        const isNew = from !== failedFrom || performance.now() - openedAt > settings.outageTimeoutMs;
        [failures, failedFrom] = [isNew ? 1 : failures + 1, from];
        if (isNew) outage.end();
        // Any failure is worth one reopening, which replaces a damaged local file. NOT_FOUND means a newer owner.
        outage.bear(failure, isNew ? [failure.code] : ['NOT_FOUND']);
      } catch (error) {
        if (!isFenced(error)) throw error;
        announce(owned, 'fenced');
      } finally {
        await open.backend.close().finally(() => open.job.close());
      }
    }
  } catch (error) {
    if (!signal.aborted || error !== signal.reason) throw error;
  } finally {
    member.directory.set(partition, 'released');
  }
}

/** Resolves to the failure of the store or the disk that ended it, if one did. */
async function work(
  owned: Ownership,
  open: OpenPartition,
  processing: AbortController,
  sending: AbortController,
): Promise<KeyGroupsError | undefined> {
  const { signal } = processing;
  const { stopTimeoutMs, changelog } = owned.settings;
  const failures: unknown[] = [];
  let stateFailure: KeyGroupsError | undefined;
  const fail = (error: unknown): void => {
    if ([signal, sending.signal].some(({ aborted, reason }) => aborted && error === reason)) return;
    failures.push(error);
    processing.abort();
  };

  // 1. Process until the partition is revoked, the consumer stops or something fails.
  const outbox = new Outbox(owned, open.backend);
  const sender = new Sender(owned, open, outbox);
  const log = changelog && outbox.isEmpty ? new CommitLog(owned, open, sending.signal, fail) : undefined;
  const processor = new Processor(owned, open, log ?? outbox, signal, (error) => {
    stateFailure ??= typed(error, `use the state of ${owned.name}`) as KeyGroupsError;
    processing.abort();
    sending.abort();
  });
  open.backend.supervise(processor);
  const checkpointer = new Checkpointer(owned, { open, processor, outbox, sender, log }, fail);
  const room = async (): Promise<void> => {
    if (log?.isFull) await untilAborted(checkpointer.room(), signal);
    if (outbox.end - sender.committed >= CHUNKS_PER_CHECKPOINT) checkpointer.request();
    if (outbox.end - outbox.start > MAX_CHUNKS) await untilAborted(sender.downTo(MAX_CHUNKS), signal);
    if (open.backend.needsDrain)
      await retrying(taskOf(owned, 'write the state of'), signal, () =>
        untilAborted(open.backend.drain(), signal),
      );
  };
  const senderEnded = sender.run(sending.signal).catch((error: unknown) => {
    if (!sending.signal.aborted) fail(error);
  });
  // Output from before the changelog was switched on goes first. Once it is sent, the partition is opened again.
  if (changelog && !log) void sender.downTo(0).then(() => processor.between(() => processing.abort()));
  else processor.feed().catch(fail);
  let overran = false;
  const running = processor.run(room);
  running.catch((error: unknown) => {
    if (!overran) fail(error);
  });
  owned.member.directory.set(owned.partition, {
    backend: open.backend,
    processor,
    checkpointer,
    outbox,
    log,
    signal,
  });
  await new Promise<void>((resolve) => onAbort(signal, resolve));

  // 2. Wait for the running handler.
  overran = !(await within(
    stopTimeoutMs,
    running.catch(() => {}),
  ));
  if (overran) {
    if (!processor.isBetween) processor.abandon();
    tolerate(
      taskOf(owned, 'wait for the handler of'),
      timedOut(`The handler of ${owned.name}`, stopTimeoutMs),
    );
  }

  // 3. Checkpoint, and send the output that this releases. A second checkpoint records that it was sent, so a
  //    job that was stopped cleanly does not depend on Kafka to remember.
  const commitMs = Math.max(stopTimeoutMs, LAST_COMMIT_MS);
  const deadline =
    log && setTimeout(() => sending.abort(timedOut(`The commit of ${owned.name}`, commitMs)), commitMs);
  try {
    await checkpointer.finish().finally(() => clearTimeout(deadline));
    if (log?.isUnfinished && hasCode(sending.signal.reason, 'UNAVAILABLE')) throw sending.signal.reason;
    if (outbox.start < sender.committed && !failures.some(isFenced)) {
      if (!(await within(stopTimeoutMs, Promise.race([checkpointer.outputSent(), senderEnded]))))
        tolerate(taskOf(owned, 'send the output of'), timedOut(`The output of ${owned.name}`, stopTimeoutMs));
    }
    sending.abort();
    if (!log && !failures.some(isFenced)) await checkpointer.finish();
  } catch (error) {
    // A rebalance goes on without this checkpoint, and the next owner replays a little.
    if (hasCode(error, 'UNAVAILABLE', 'SUPERSEDED') && !owned.member.isStopping)
      tolerate(taskOf(owned, 'checkpoint'), error);
    else failures.push(error);
  }
  sending.abort();
  await Promise.all([senderEnded, checkpointer.close()]);
  if (stateFailure) return stateFailure; // Other failures follow from it, or will come again.
  // Being fenced is no reason to stop, so it must not hide one.
  if (failures.length > 0) throw failures.find((error) => !isFenced(error)) ?? failures[0];
  return undefined;
}

function isFenced(error: unknown): boolean {
  return hasCode(error, 'FENCED');
}

function timedOut(what: string, ms: number): KeyGroupsError {
  const message = `${what} did not finish within stopTimeoutMs, ${ms} ms; the next owner goes on from the last checkpoint`;
  return new KeyGroupsError('UNAVAILABLE', message);
}

export interface OpenPartition {
  readonly job: Job;
  /** Of its store. */
  readonly location: string;
  readonly backend: Backend;
  readonly clock: PartitionClock;
  /** What the restored state reflects. */
  readonly progress: Progress;
  /** Whether the store has a snapshot of that, with the present group, topics and partition count. */
  readonly isStored: boolean;
  /** Asks the store now, and rejects with FENCED if a newer job has it. */
  assertNotFenced(signal: AbortSignal): Promise<void>;
}

/** Fences the previous owner and restores the latest checkpoint. Leaves nothing open if it fails. */
async function openPartition(owned: Ownership, signal: AbortSignal): Promise<OpenPartition> {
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
    const restored = await restoreLatest(owned, store, checkpoint, signal);
    return { job, location: store.location, assertNotFenced, ...restored };
  } catch (error) {
    await job.close();
    throw error;
  }
}

type Restored = Pick<OpenPartition, 'backend' | 'clock' | 'progress' | 'isStored'>;

/** Throws unless a partition that has no checkpoint may start empty. */
async function checkNewPartition(owned: Ownership, store: ObjectStore, signal: AbortSignal): Promise<void> {
  await assertNoStateExpected(store, signal);
  if (owned.partition === 0) return;
  // A partition that was added to the topic has no checkpoint to tell it so, but the first one has.
  const witness = await findCheckpoint(await owned.settings.stores.find(0, signal), undefined, signal);
  if (witness.checkpoint) checkSource(owned, witness.checkpoint);
}

/** Restores the last commit after the checkpoint. If that is lost, it does as `onInexact` says. */
async function restoreLatest(
  owned: Ownership,
  store: ObjectStore,
  checkpoint: CheckpointRecord | undefined,
  signal: AbortSignal,
): Promise<Restored> {
  const onInexact = owned.settings.changelog?.onInexact ?? 'fail';
  const mark = checkpoint?.handles[0]!.commits;
  const restoreCommit = async (bestEffort: boolean, snapshot = checkpoint): Promise<Restored> => {
    // The snapshot names its own topic, so the changelog may have been moved or switched off since.
    const from = mark
      ? await latestCommit(snapshot!, changelogOf(owned, mark.topic), { fence: true, bestEffort, signal })
      : snapshot;
    return restore(owned, store, from, bestEffort, signal);
  };
  try {
    return await restoreCommit(false);
  } catch (error) {
    // The snapshot before a damaged one leads to the same state, if the commits since then are still there.
    if (mark && hasCode(error, 'CORRUPT')) {
      const id = (await readHead(store, signal))?.checkpoints.findLast(({ id }) => id < checkpoint.id)?.id;
      const { checkpoint: earlier } = await findCheckpoint(store, id, signal);
      if (id === undefined || earlier?.handles[0]!.commits?.chain !== mark.chain) throw error;
      tolerate(taskOf(owned, 'restore'), error);
      return restoreCommit(false, earlier).catch((again: unknown) => {
        throw hasCode(again, 'INEXACT') ? error : again;
      });
    }
    if (!hasCode(error, 'INEXACT') || onInexact === 'fail') throw error;
    tolerate(taskOf(owned, 'restore'), error);
    if (onInexact === 'best-effort') {
      const restored = await restoreCommit(true).catch((again: unknown) => {
        if (!mark || !hasCode(again, 'INEXACT')) throw again;
      });
      if (restored) return restored;
    }
    const id = (error as KeyGroupsError).snapshotId ?? checkpoint!.id;
    const found = await findCheckpoint(store, id, signal).catch((cause: unknown) => {
      throw fencedIfExpired(store, cause);
    });
    return { ...(await restore(owned, store, found.checkpoint, false, signal)), isStored: false };
  }
}

async function restore(
  owned: Ownership,
  store: ObjectStore,
  from: CheckpointRecord | undefined,
  bestEffort: boolean,
  signal: AbortSignal,
): Promise<Restored> {
  const { dir, memoryBytes, settings, partition } = owned;
  const isOurs = from !== undefined && checkSource(owned, from);
  const stored = settings.topics.map((topic) => from && storedPosition(from, topic, partition));
  if (from && !stored.some(Boolean)) {
    throw invalid(
      `The checkpoint in ${store.location} has no offset for ${settings.topic}/${partition}; give each partition a store of its own`,
    );
  }
  const positions = await Promise.all(
    settings.topics.map(async (topic, at) => {
      if (stored[at]) return stored[at];
      return { topic, offset: await untilAborted(firstOffset(owned, topic), signal), leaderEpoch: NO_EPOCH };
    }),
  );
  const streamTime = (from && storedSource(from)?.streamTime) ?? 0;
  const clock = new PartitionClock(owned, streamTime);
  // A light checkpoint is one that 5703241 left.
  const handle = from?.handles[0];
  const logTopic =
    handle && needsReplay(handle) ? (handle.commits?.topic ?? settings.changelog?.topic) : undefined;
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
    fromChangelog: logTopic === undefined ? undefined : changelogOf(owned, logTopic),
    bestEffort,
    now: clock.now,
    lazy: settings.lazy,
    lazyTuning: settings.lazyTuning,
    signal: opening.signal,
  })
    .then(withOutboxSpan)
    .finally(unlink)
    .catch((cause: unknown) => {
      throw fencedIfExpired(store, cause);
    });
  return {
    backend,
    clock,
    progress: { positions, streamTime },
    isStored: isOurs && stored.every(Boolean) && from.snapshotId === undefined && !handle!.commits,
  };
}

/** Where a new job begins, and a topic that was added to one. */
async function firstOffset({ settings, member, partition }: Ownership, topic: string): Promise<bigint> {
  const { startFrom } = settings;
  // The end is asked for first, so that a message which arrives between the two answers is not missed. It is the last
  // stable offset, since a later one would cut an open transaction in two.
  const { start, end } = await member.connection.bounds({ topic, partition });
  if (typeof startFrom === 'string') return startFrom === 'earliest' ? start : end;
  return (await member.connection.offsetAt({ topic, partition, timestamp: startFrom.getTime() })) ?? end;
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
