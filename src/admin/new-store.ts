import type { SnapshotOptions } from '../backend/types.js';
import { invalid } from '../base/errors.js';
import { type CheckpointRecord, operatorsOf, summarize } from '../format/checkpoint.js';
import { type HandleRecord, parseHandle } from '../format/handle.js';
import { IDS_PER_EPOCH, checkpointName, encodeRecord, epochOf, nonce } from '../format/objects.js';
import type { Offsets } from '../format/types.js';
import { assembleCheckpoint } from '../job/commit.js';
import { createEpoch, publishHead } from '../job/fencing.js';
import { DEFAULT_RETAIN } from '../job/job.js';
import type { ObjectStore } from '../store/object-store.js';
import { RowWriter, withScratchBackends } from './stored-rows.js';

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

// Builds a store from rows. It gets a head only once all its data is there, so a failure commits nothing.

/** For all the backends that are being filled at one time. */
export const FILL_MEMORY_BYTES = 128 * 2 ** 20;

/** Data objects do not count: a try that failed may have left some, which the first job collects. */
export async function assertNewStore(store: ObjectStore, signal: AbortSignal | undefined): Promise<void> {
  for (const folder of ['heads', 'checkpoints', 'epochs'])
    for await (const _ of store.list(folder, { signal })) throw notNew(store);
}

/** Uploads what was written to the backend's store. */
export async function uploadRows(writer: RowWriter, options: SnapshotOptions): Promise<HandleRecord> {
  return { ...parseHandle(await writer.backend.snapshot(options)), ...writer.catalog() };
}

/** Commits handles that were uploaded to a store with no job, as its first checkpoint. */
export async function commitFirst(
  store: ObjectStore,
  uploaded: readonly HandleRecord[],
  retain: number,
  signal: AbortSignal | undefined,
): Promise<CheckpointRecord> {
  const { checkpointId: id, keyGroups } = uploaded[0]!;
  const storeId = nonce();
  const head = { id, storeId, keyGroups, retain, operators: operatorsOf(uploaded), checkpoints: [] };
  const handles = uploaded.map((handle) => ({ ...handle, storeId }));
  const checkpoint = assembleCheckpoint(handles, head, store.location);
  await assertNewStore(store, signal);
  signal?.throwIfAborted();
  // The epoch settles a race with a job or another writer. From here on it is too late to abort.
  if (!(await createEpoch(store, epochOf(id)))) throw notNew(store);
  if (!(await store.create(checkpointName(id), encodeRecord(checkpoint)))) throw notNew(store);
  await publishHead(store, { ...head, checkpoints: [summarize(checkpoint)] });
  return checkpoint;
}

function notNew(store: ObjectStore): Error {
  return invalid(`${store.location} is not an empty store; choose a new location`);
}
