import { setImmediate as nextTurn } from 'node:timers/promises';
import type { CheckpointRecord } from '../checkpoint/checkpoint.js';
import type { HandleRecord, StoredState } from '../checkpoint/handle.js';
import type { ObjectStore } from '../store/object-store.js';
import type { RowWriter } from './row-writer.js';
import { withScratchBackend } from './scratch-backend.js';
import { type Row, StoredRows } from './stored-rows.js';

const ROWS_PER_TURN = 5000;

export interface RowSource {
  readonly store: ObjectStore;
  /** A snapshot, and one of its handles. */
  readonly checkpoint: CheckpointRecord;
  readonly handle: HandleRecord;
  readonly signal: AbortSignal | undefined;
}

/**
 * Copies each row of the handle's states, as it is stored, to the writer that `route` picks. Undefined leaves
 * the row out. One shard at a time is downloaded. A writer should `inherit` the handle first.
 */
export async function moveRows(
  { store, checkpoint, handle, signal }: RowSource,
  route: (row: Row, state: StoredState) => RowWriter | undefined,
): Promise<void> {
  let rows = 0;
  for (const { range } of handle.shards) {
    const source = { store, from: checkpoint, operator: handle.operator, range, signal };
    await withScratchBackend(source, async (backend) => {
      for (const state of handle.states) {
        for (const row of new StoredRows(backend, state).all()) {
          route(row, state)?.put(state, row);
          if (++rows % ROWS_PER_TURN > 0) continue;
          await nextTurn();
          signal?.throwIfAborted();
        }
      }
    });
  }
}
