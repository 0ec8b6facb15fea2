import type { CheckpointRecord } from '../format/checkpoint.js';
import { IDS_PER_EPOCH } from '../format/objects.js';
import type { Offsets } from '../format/types.js';
import { DEFAULT_RETAIN } from '../job/job.js';
import type { ObjectStore } from '../store/object-store.js';
import { assertNewStore, commitFirst, FILL_MEMORY_BYTES, uploadRows } from './new-store.js';
import { RowWriter } from './row-writer.js';
import { withScratchBackends } from './scratch-backend.js';

export interface ImportOptions {
  readonly store: ObjectStore;
  readonly keyGroups: number | undefined;
  readonly operator: string | undefined;
  readonly offsets: Offsets;
  readonly signal: AbortSignal;
}

/** Makes a new store of what `fill` writes. The store is not touched until `fill` has succeeded. */
export async function importRows(
  { store, keyGroups, operator, offsets, signal }: ImportOptions,
  fill: (writer: RowWriter) => Promise<void>,
): Promise<CheckpointRecord> {
  await assertNewStore(store, signal);
  const options = { store, from: null, keyGroups, operator, memoryBytes: FILL_MEMORY_BYTES, signal };
  const handle = await withScratchBackends([options], async ([backend]) => {
    const writer = new RowWriter(backend!);
    await fill(writer);
    return uploadRows(writer, { checkpointId: IDS_PER_EPOCH + 1, offsets, signal });
  });
  return commitFirst(store, [handle], DEFAULT_RETAIN, signal);
}
