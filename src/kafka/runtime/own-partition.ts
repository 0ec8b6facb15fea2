import { publish } from '../../base/diagnostics.js';
import { hasCode } from '../../base/errors.js';
import { Checkpointer } from './checkpointer.js';
import { withLinkedAbort } from '../../base/linked-abort.js';
import { type OpenPartition, openPartition } from './open-partition.js';
import { retrying } from '../outage.js';
import { announce, type Ownership, taskOf } from './ownership.js';
import { processMessages } from './process-messages.js';

/** Restores and processes a partition until `signal` aborts, then checkpoints and closes it. */
export async function ownPartition(owned: Ownership, signal: AbortSignal): Promise<void> {
  while (!signal.aborted) {
    let open: OpenPartition;
    try {
      open = await retrying(taskOf(owned, 'restore'), signal, () => openPartition(owned, signal), ['FENCED']);
    } catch (error) {
      if (error === signal.reason) return;
      throw error;
    }
    try {
      announce(owned, 'restored', open.offset);
      await processAndCheckpoint(owned, open, signal);
    } catch (error) {
      if (!hasCode(error, 'FENCED')) throw error;
      announce(owned, 'fenced'); // What it did since its last checkpoint is discarded by reopening.
    } finally {
      await open.backend.close().finally(() => open.job.close());
    }
  }
}

async function processAndCheckpoint(
  owned: Ownership,
  open: OpenPartition,
  signal: AbortSignal,
): Promise<void> {
  const failures: unknown[] = [];
  await withLinkedAbort([signal], async (processing) => {
    const fail = (error: unknown): void => {
      failures.push(error);
      processing.abort();
    };
    const checkpointer = new Checkpointer(owned, open, fail);
    await processMessages(owned, open, checkpointer, processing.signal).catch(fail);
    await checkpointer.finish().catch((error: unknown) => {
      if (!hasCode(error, 'UNAVAILABLE', 'SUPERSEDED') || !owned.assignment.revoked.aborted)
        return fail(error);
      // The rebalance goes on without this checkpoint, and the next owner replays a little.
      const { doing, where } = taskOf(owned, 'checkpoint');
      publish('keygroups:background-error', { task: doing, where, error });
    });
  });
  // Being fenced is no reason to stop, so it must not hide one.
  if (failures.length > 0) throw failures.find((error) => !hasCode(error, 'FENCED')) ?? failures[0];
}
