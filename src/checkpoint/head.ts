import * as v from 'valibot';
import { KeyGroupsError } from '../base/errors.js';
import type { ObjectStore } from '../store/object-store.js';
import { listAll } from '../store/read-object.js';
import { summaryFields } from './checkpoint.js';
import { Count, Nonce, readRecord } from './envelope.js';
import { KeyGroups, Name } from './handle.js';
import { headName, idInName } from './names.js';

const HeadSchema = v.object({
  id: Count,
  /** Random, and chosen by the store's first job. Handles carry it, so none is committed to the wrong store. */
  storeId: Nonce,
  keyGroups: KeyGroups,
  retain: v.pipe(Count, v.minValue(1)),
  operators: v.pipe(v.array(Name), v.minLength(1)),
  /** The retained checkpoints, oldest first. */
  checkpoints: v.array(v.object(summaryFields)),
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
  function read(id: number): Promise<Head | undefined> {
    const schema = v.pipe(
      HeadSchema,
      v.check((head) => head.id === id, 'the id of another head'),
      v.check(retainsInOrder, 'checkpoints out of order'),
    );
    return readRecord(store, headName(id), schema, REMEDY, signal);
  }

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
