import { onAbort, untilAborted, withLinkedAbort } from '../../base/abort.js';
import { hasCode, KeyGroupsError } from '../../base/errors.js';
import type { Backend } from '../../index.js';
import { retrying } from '../outage.js';
import { Checkpointer } from './checkpointer.js';
import { type OpenPartition, openPartition } from './open-partition.js';
import { Outbox } from './outbox.js';
import { announce, type Ownership, taskOf, tolerate } from './ownership.js';
import { Processor } from './processor.js';
import { Sender } from './sender.js';
import { within } from '../waiting.js';

/** This much output, about 32 MiB, brings the next checkpoint forward. At four times that, processing waits. */
const CHUNKS_PER_CHECKPOINT = 512;
const MAX_CHUNKS = 4 * CHUNKS_PER_CHECKPOINT;

/** A partition that is processing. */
export interface LivePartition {
  readonly backend: Backend;
  readonly processor: Processor;
  readonly checkpointer: Checkpointer;
  readonly outbox: Outbox;
  /** Aborts when it no longer is. */
  readonly signal: AbortSignal;
}

/** Restores and processes a partition until `signal` aborts, then checkpoints and closes it. */
export async function ownPartition(
  owned: Ownership,
  onLive: (live: LivePartition) => void,
  signal: AbortSignal,
): Promise<void> {
  while (!signal.aborted) {
    let open: OpenPartition;
    try {
      open = await retrying(taskOf(owned, 'restore'), signal, () => openPartition(owned, signal), ['FENCED']);
    } catch (error) {
      if (error === signal.reason) return;
      throw error;
    }
    try {
      for (const { topic, offset } of open.progress.positions) announce(owned, 'restored', offset, topic);
      // Output goes on being sent after the processing has stopped, so each has a signal of its own.
      await withLinkedAbort([signal], (processing) =>
        withLinkedAbort([], (sending) => work(owned, open, onLive, processing, sending)),
      );
    } catch (error) {
      // Reopening discards what it did since its last checkpoint.
      if (isFenced(error)) announce(owned, 'fenced');
      else if (isFailedFetch(error, open.backend)) tolerate(taskOf(owned, 'restore'), error);
      else throw error;
    } finally {
      await open.backend.close().finally(() => open.job.close());
    }
  }
}

async function work(
  owned: Ownership,
  open: OpenPartition,
  onLive: (live: LivePartition) => void,
  processing: AbortController,
  sending: AbortController,
): Promise<void> {
  const { signal } = processing;
  const { stopTimeoutMs } = owned.settings;
  const failures: unknown[] = [];
  const fail = (error: unknown): void => {
    if (signal.aborted && error === signal.reason) return;
    failures.push(error);
    processing.abort();
  };

  // 1. Process until the partition is revoked, the consumer stops or something fails.
  const outbox = new Outbox(owned, open.backend);
  const sender = new Sender(owned, open, outbox);
  const processor = new Processor(owned, open, outbox, signal);
  const checkpointer = new Checkpointer(owned, { open, processor, outbox, sender }, fail);
  const room = async (): Promise<void> => {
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
  processor.feed().catch(fail);
  let overran = false;
  const running = processor.run(room);
  running.catch((error: unknown) => {
    if (!overran) fail(error);
  });
  onLive({ backend: open.backend, processor, checkpointer, outbox, signal });
  await new Promise<void>((resolve) => onAbort(signal, resolve));

  // 2. Wait for the running handler.
  overran = !(await within(
    stopTimeoutMs,
    running.catch(() => {}),
  ));
  if (overran) {
    processor.abandon();
    tolerate(
      taskOf(owned, 'wait for the handler of'),
      timedOut(`The handler of ${owned.name}`, stopTimeoutMs),
    );
  }

  // 3. Checkpoint, and send the output that this releases. A second checkpoint records that it was sent, so a
  //    job that was stopped cleanly does not depend on Kafka to remember.
  try {
    await checkpointer.finish();
    if (outbox.start < sender.committed && !failures.some(isFenced)) {
      if (!(await within(stopTimeoutMs, Promise.race([sender.drained(), senderEnded]))))
        tolerate(taskOf(owned, 'send the output of'), timedOut(`The output of ${owned.name}`, stopTimeoutMs));
    }
    sending.abort();
    if (!failures.some(isFenced)) await checkpointer.finish();
  } catch (error) {
    // A rebalance goes on without this checkpoint, and the next owner replays a little.
    if (hasCode(error, 'UNAVAILABLE', 'SUPERSEDED') && !owned.member.isStopping)
      tolerate(taskOf(owned, 'checkpoint'), error);
    else failures.push(error);
  }
  sending.abort();
  await Promise.all([senderEnded, checkpointer.close()]);
  // Being fenced is no reason to stop, so it must not hide one.
  if (failures.length > 0) throw failures.find((error) => !isFenced(error)) ?? failures[0];
}

function isFenced(error: unknown): boolean {
  return hasCode(error, 'FENCED');
}

/**
 * Until a lazy restore has ended, a read throws into the handler if the store is down, or if a newer owner has
 * expired the checkpoint. That is a failure of the restore, which is tried again, and not of the handler.
 */
function isFailedFetch(error: unknown, backend: Backend): boolean {
  const cause = hasCode(error, 'HANDLER') ? (error as Error).cause : undefined;
  const isOfTheStore = cause instanceof KeyGroupsError && hasCode(cause, 'UNAVAILABLE', 'NOT_FOUND');
  return isOfTheStore && backend.restored.lazy && backend.stats().shardsRemote > 0;
}

function timedOut(what: string, ms: number): KeyGroupsError {
  const message = `${what} did not finish within stopTimeoutMs, ${ms} ms; the next owner goes on from the last checkpoint`;
  return new KeyGroupsError('UNAVAILABLE', message);
}
