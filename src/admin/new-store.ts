// Makes a new store, of rows or of another store's checkpoints. It gets a head only once all its data is there, so
// a failure commits nothing.
import pLimit from 'p-limit';
import { invalid } from '../base/errors.js';
import { inTaskGroup } from '../base/task-group.js';
import { type CheckpointRecord, encodeCheckpoint, operatorsOf, summarize } from '../format/checkpoint.js';
import { type HandleRecord, objectsOf } from '../format/handle.js';
import { listIds, readCheckpointRecord, readPart } from '../format/head.js';
import { checkpointName, epochOf, nonce } from '../format/objects.js';
import { assembleCheckpoint } from '../job/commit.js';
import { createEpoch, publishHead } from '../job/fencing.js';
import type { ObjectStore } from '../store/object-store.js';
import type { StoredCheckpoint } from './stored-rows.js';

const CONCURRENT_OBJECTS = 8;

/** Works on a few objects at a time. The first failure stops the rest. */
export function forEachObject<T>(
  items: Iterable<T>,
  signal: AbortSignal | undefined,
  work: (item: T, signal: AbortSignal) => Promise<unknown>,
): Promise<void> {
  const limit = pLimit(CONCURRENT_OBJECTS);
  return inTaskGroup(signal, async (group) => {
    for (const item of items) void group.run(() => limit(work, item, group.signal));
  });
}

/**
 * Data objects do not count: a try that failed may have left some, which the first job collects. A copy may be finishing
 * an earlier try, so until it knows its checkpoints it can only ask about the heads.
 */
export async function assertNewStore(
  store: ObjectStore,
  signal: AbortSignal | undefined,
  folders: readonly string[] = ['heads', 'checkpoints', 'epochs'],
): Promise<void> {
  for (const folder of folders) for await (const _ of store.list(folder, { signal })) throw notEmpty(store);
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
  await publishStore(store, [checkpoint], { retain }); // From here on it is too late to abort.
  return checkpoint;
}

/** Makes `target` a store of its own that retains these checkpoints, oldest first. Every byte is verified. */
export async function copyInto(
  { store: source, signal, onBytes }: Omit<StoredCheckpoint, 'checkpoint'>,
  target: ObjectStore,
  checkpoints: readonly CheckpointRecord[],
  retain: number,
): Promise<CheckpointRecord[]> {
  const earlierId = await unfinishedCopy(target, checkpoints, signal);
  const storeId = earlierId ?? nonce();
  const copies = checkpoints.map((checkpoint) => adopted(checkpoint, storeId));

  // 1. Records without a head read as CORRUPT, so a copy that stops halfway is never taken for an empty store.
  await createRecords(target, copies, signal);
  // Two copies may both have found the target empty. Each has written by now, so one sees the other.
  await unfinishedCopy(target, checkpoints, signal);
  // 2. The data, under the names that it has.
  const parts = objectsOf(copies.flatMap((copy) => copy.handles)).values();
  await forEachObject(parts, signal, async (part, signal) => {
    signal.throwIfAborted();
    await target.put(part.object, readPart(source, part, { signal }), { size: part.size, signal });
    onBytes?.(part.size);
  });
  // 3. The commit point.
  await publishStore(target, copies, { retain, isResumed: earlierId !== undefined, signal });
  return copies;
}

/** Gives a store its first head. The checkpoints come oldest first, and their data is in the store. */
async function publishStore(
  store: ObjectStore,
  checkpoints: readonly CheckpointRecord[],
  { retain, isResumed, signal }: { retain: number; isResumed?: boolean; signal?: AbortSignal | undefined },
): Promise<void> {
  const { id, storeId, keyGroups, handles } = checkpoints.at(-1)!;
  // The epoch settles a race with a job or another writer, and puts the next job's ids above these.
  if (!(await createEpoch(store, epochOf(id), signal)) && !isResumed) throw notEmpty(store);
  await createRecords(store, checkpoints, signal);
  const settings = { keyGroups, retain, operators: operatorsOf(handles) };
  await publishHead(store, { id, storeId, ...settings, checkpoints: checkpoints.map(summarize) }, signal);
}

/** A record that is there already has to be this same writer's. */
async function createRecords(
  store: ObjectStore,
  checkpoints: readonly CheckpointRecord[],
  signal: AbortSignal | undefined,
): Promise<void> {
  for (const checkpoint of checkpoints) {
    const { id, storeId } = checkpoint;
    if (await store.create(checkpointName(id), encodeCheckpoint(checkpoint), { signal })) continue;
    if ((await readCheckpointRecord(store, id, signal))?.storeId !== storeId) throw notEmpty(store);
  }
}

/** What a backend `gained` speaks of the source's other checkpoints, so it stays behind. */
function adopted(checkpoint: CheckpointRecord, storeId: string): CheckpointRecord {
  const handles = checkpoint.handles.map((handle) => ({ ...handle, storeId, gained: undefined }));
  return { ...checkpoint, storeId, handles };
}

/** The store id that an earlier try at this copy drew, or undefined if `target` is empty. */
async function unfinishedCopy(
  target: ObjectStore,
  checkpoints: readonly CheckpointRecord[],
  signal: AbortSignal | undefined,
): Promise<string | undefined> {
  await assertNewStore(target, signal, ['heads']);
  let storeId: string | undefined;
  for (const id of await listIds(target, 'checkpoints', signal)) {
    const wanted = checkpoints.find((checkpoint) => checkpoint.id === id);
    const found = wanted && (await readCheckpointRecord(target, id, signal));
    // The source's own id means that this is the source, whose checkpoints are never adopted in place.
    if (!wanted || !found || found.storeId === wanted.storeId) throw notEmpty(target);
    storeId ??= found.storeId;
    if (JSON.stringify(found) !== JSON.stringify(adopted(wanted, storeId))) throw notEmpty(target);
  }
  if (storeId === undefined) await assertNewStore(target, signal, ['epochs']);
  return storeId;
}

export function notEmpty(store: ObjectStore): Error {
  return invalid(`${store.location} is not an empty store; choose a new location`);
}
