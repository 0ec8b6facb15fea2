import { untilAborted } from '../base/abort.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { readHead } from '../format/head.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import { hasPassed } from '../state/expiry.js';
import { amend } from './amend.js';
import type { Source } from './source.js';
import { forEachRow } from './stored-rows.js';

export interface CompactOptions {
  /** On the job's clock, which only the caller knows. Without it, no row is deleted for its age. */
  readonly expireAt: number | undefined;
  /** Whether to push the earlier checkpoints out of the store, so that their space comes back now. */
  readonly dropOlder: boolean;
  readonly onCompacted: (range: KeyGroupRange) => void;
}

/** Commits the latest checkpoint again, without its garbage. It fences any running job. */
export async function compactStore(
  source: Source,
  { expireAt, dropOlder, onCompacted }: CompactOptions,
): Promise<{ checkpoint: CheckpointRecord; rowsExpired: number }> {
  const { store, signal } = source;
  let rowsExpired = 0;
  const checkpoint = await amend(source, {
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
