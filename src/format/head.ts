// Reads a store: its head, the checkpoints that the head retains, and their data. Nothing here fences a job.
import * as v from 'valibot';
import { crc32 } from '@node-rs/crc32';
import { checkInteger } from '../base/options.js';
import { KeyGroupsError } from '../base/errors.js';
import { resolveStore } from '../store/location.js';
import {
  DamagedObject,
  type GetOptions,
  type ObjectStore,
  type StoreLocation,
  listAll,
  readObject,
} from '../store/object-store.js';
import { CheckpointSchema, summaryFields, type CheckpointRecord } from './checkpoint.js';
import { KeyGroups, Name, type StoredPart } from './handle.js';
import {
  checkpointName,
  Count,
  epochName,
  epochOf,
  headName,
  idInName,
  Nonce,
  readRecord,
} from './objects.js';
import type { Checkpoint, CheckpointSummary } from './types.js';

const HeadSchema = v.object({
  id: Count,
  /** Random, and chosen by the store's first job. Handles carry it, so none is committed to the wrong store. */
  storeId: Nonce,
  keyGroups: KeyGroups,
  retain: v.pipe(Count, v.minValue(1)),
  operators: v.pipe(v.array(Name), v.minLength(1)),
  /** The retained checkpoints, oldest first. */
  checkpoints: v.array(v.object(summaryFields)),
  /** The ids of those that rest on files which a lazy restore had yet to check. */
  unverified: v.optional(v.array(Count)),
  /** Objects that they need but a listing did not show. No later checkpoint may refer to them. */
  missing: v.optional(v.array(v.string())),
});

/** A job's settings and retained checkpoints. Each commit writes a new head, and the highest id counts. */
export type Head = v.InferOutput<typeof HeadSchema>;

const REMEDY = 'run `keygroups recover` to copy the intact checkpoints to a new location';

/** How often to start again because a running job replaced the head between two of our requests. */
const ATTEMPTS = 20;

/**
 * The latest head. Undefined only if no checkpoint was ever stored here.
 *
 * A listing is not atomic. While a job replaces its head, a listing can miss both the old and the new one,
 * and show nothing, or only a stale head that awaits collection. The new head exists once that listing has
 * ended, so we list a second time, beside the read so that it adds no round trip.
 */
export async function readHead(store: ObjectStore, signal?: AbortSignal): Promise<Head | undefined> {
  const highestId = async (): Promise<number | undefined> => (await listIds(store, 'heads', signal)).at(-1);
  const read = (id: number): Promise<Head | undefined> => readHeadRecord(store, id, signal);

  let emptyListings = 0;
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const id = await highestId();
    if (id === undefined) {
      if ((await listIds(store, 'checkpoints', signal)).length === 0) return undefined;
      if (++emptyListings < 3) continue;
      throw new KeyGroupsError(
        'CORRUPT',
        `${store.location} has checkpoints but nothing under heads/; ${REMEDY}`,
      );
    }
    const [listed, laterId = id] = await Promise.all([read(id), highestId()]);
    const head = laterId > id ? await read(laterId) : listed;
    if (head) return head;
  }
  throw new KeyGroupsError('UNAVAILABLE', `The head of ${store.location} keeps vanishing; retry later`);
}

/** The record under `heads/`, whether or not it is the latest. */
export function readHeadRecord(
  store: ObjectStore,
  id: number,
  signal?: AbortSignal,
): Promise<Head | undefined> {
  const schema = v.pipe(
    HeadSchema,
    v.check((head) => head.id === id, 'the id of another head'),
    v.check(retainsInOrder, 'checkpoints out of order'),
  );
  return readRecord(store, headName(id), schema, REMEDY, signal);
}

function retainsInOrder({ id, checkpoints }: Head): boolean {
  return checkpoints.every((checkpoint, index) => checkpoint.id < (checkpoints[index + 1]?.id ?? id + 1));
}

/** The ids in a folder, rising. */
export async function listIds(
  store: ObjectStore,
  folder: 'heads' | 'checkpoints',
  signal?: AbortSignal,
): Promise<number[]> {
  const objects = await listAll(store, folder, signal);
  return objects.flatMap(({ name }) => idInName(name) ?? []).sort((a, b) => a - b);
}

export function retains(head: Head | undefined, id: number): boolean {
  return head?.checkpoints.some((checkpoint) => checkpoint.id === id) ?? false;
}

/** The content of a marker, or undefined if there is none. */
export function readMarker(
  store: ObjectStore,
  name: string,
  signal?: AbortSignal,
): Promise<Buffer | undefined> {
  return readObject(store, name, { maxBytes: 1024, signal });
}

/** Whether a later job has opened than the one that gave out this id. job/fencing.ts has the protocol. */
export async function isFenced(store: ObjectStore, id: number, signal?: AbortSignal): Promise<boolean> {
  return (await readMarker(store, epochName(epochOf(id) + 1), signal)) !== undefined;
}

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
  return Object.assign(new DamagedObject(name, `is missing from ${store.location}`), { fault: 'is missing' });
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

/**
 * The bytes of a data object. If it is missing, cut short or altered, this throws CORRUPT instead of
 * ending, so nothing it yielded may be relied on until it has ended.
 */
export async function* readPart(
  store: ObjectStore,
  part: StoredPart,
  options: GetOptions,
): AsyncGenerator<Uint8Array> {
  const chunks = await store.get(part.object, { ...options, isChecked: true });
  if (!chunks) throw missingObject(store, part.object);
  const corrupt = (fault: string): KeyGroupsError =>
    new DamagedObject(`${part.object} in ${store.location}`, fault);
  let size = 0;
  let crc = 0;
  for await (const chunk of chunks) {
    options.signal?.throwIfAborted();
    size += chunk.length;
    if (size > part.size) throw corrupt(`is longer than its ${part.size} bytes`);
    crc = crc32(chunk, crc);
    // Checked before the last chunk is yielded. Otherwise a `put` fed from here could store the damage.
    if (size === part.size && crc !== part.crc32) throw corrupt('fails its checksum');
    yield chunk;
  }
  if (size < part.size) throw corrupt(`has only ${size} of its ${part.size} bytes`);
}
