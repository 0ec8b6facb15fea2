// Reading checkpoints. Nothing here writes, so nothing here fences a job.
import * as v from 'valibot';
import { checkInteger } from '../base/arguments.js';
import { KeyGroupsError } from '../base/errors.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore, StoreLocation } from '../store/object-store.js';
import { type CheckpointRecord, CheckpointSchema } from './checkpoint.js';
import { readRecord } from './envelope.js';
import { type Head, readHead, retains } from './head.js';
import { checkpointName } from './names.js';
import type { Checkpoint, CheckpointSummary } from './types.js';

/** The latest checkpoint, or undefined if there is none. An `id` that is not retained is NOT_FOUND. */
export async function readCheckpoint(store: StoreLocation, id?: number): Promise<Checkpoint | undefined> {
  return (await findCheckpoint(resolveStore(store), id)).checkpoint;
}

/** The retained checkpoints, oldest first. */
export async function listCheckpoints(store: StoreLocation): Promise<CheckpointSummary[]> {
  return (await readHead(resolveStore(store)))?.checkpoints ?? [];
}

/** A retained checkpoint, by default the latest, with the head that retains it. */
export async function findCheckpoint(
  store: ObjectStore,
  id?: number,
  signal?: AbortSignal,
): Promise<{ head: Head | undefined; checkpoint: CheckpointRecord | undefined }> {
  if (id !== undefined) checkInteger('A checkpoint id', id, 0, Number.MAX_SAFE_INTEGER);
  for (let head = await readHead(store, signal); ;) {
    if (id !== undefined && !retains(head, id)) throw notRetained(store, id, head);
    const wanted = id ?? head?.checkpoints.at(-1)?.id;
    if (wanted === undefined) return { head, checkpoint: undefined };
    const checkpoint = await readCheckpointRecord(store, wanted, signal);
    if (checkpoint) return { head, checkpoint };
    head = await readHead(store, signal); // It may have expired since the head was read.
    if (retains(head, wanted)) throw missingObject(store, checkpointName(wanted));
  }
}

/** The record under `checkpoints/`, whether or not a head retains it. */
export function readCheckpointRecord(
  store: ObjectStore,
  id: number,
  signal?: AbortSignal,
): Promise<CheckpointRecord | undefined> {
  const schema = v.pipe(
    CheckpointSchema,
    v.check((checkpoint) => checkpoint.id === id, 'the id of another checkpoint'),
  );
  return readRecord(store, checkpointName(id), schema, 'restore an earlier checkpoint', signal);
}

export function notRetained(store: ObjectStore, id: number, head: Head | undefined): KeyGroupsError {
  const ids = head?.checkpoints.slice(-10).map((checkpoint) => checkpoint.id) ?? [];
  const remedy = ids.length
    ? `choose a retained one, such as ${ids.join(', ')}`
    : 'it has none, so check the location';
  return new KeyGroupsError('NOT_FOUND', `${store.location} does not retain checkpoint ${id}; ${remedy}`);
}

export function missingObject(store: ObjectStore, name: string): KeyGroupsError {
  return new KeyGroupsError(
    'CORRUPT',
    `${name} is missing from ${store.location}; restore an earlier checkpoint`,
  );
}

/**
 * Runs `read`, which reads a checkpoint's objects, and tells damage from expiry. A missing object is CORRUPT
 * only while the store retains the checkpoint. If that has expired, or belongs to another store, it is NOT_FOUND.
 */
export async function whileRetained<T>(
  store: ObjectStore,
  checkpoint: CheckpointRecord,
  signal: AbortSignal | undefined,
  read: () => Promise<T>,
): Promise<T> {
  try {
    return await read();
  } catch (error) {
    if (!(error instanceof KeyGroupsError) || error.code !== 'CORRUPT') throw error;
    const head = await readHead(store, signal).catch(() => Promise.reject(error));
    if (head?.storeId === checkpoint.storeId && retains(head, checkpoint.id)) throw error;
    throw notRetained(store, checkpoint.id, head);
  }
}
