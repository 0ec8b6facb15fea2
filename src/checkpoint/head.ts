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
  /** Drawn when the store is first used, so that handles cannot be committed to another. */
  storeId: Nonce,
  keyGroups: KeyGroups,
  retain: v.pipe(Count, v.minValue(1)),
  operators: v.pipe(v.array(Name), v.minLength(1)),
  /** The retained checkpoints, oldest first. */
  checkpoints: v.array(v.object(summaryFields)),
});

/** The recovery record: the highest object under `heads/`. */
export type Head = v.InferOutput<typeof HeadSchema>;

const REMEDY = 'run `keygroups recover` to copy the intact checkpoints to a new location';

/** A listing can miss a head that is being replaced, and a listed one can be collected before it is read. */
const ATTEMPTS = 20;

/** Undefined only if no checkpoint was ever stored here. */
export async function readHead(store: ObjectStore, signal?: AbortSignal): Promise<Head | undefined> {
  let headless = 0;
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const id = (await listIds(store, 'heads', signal)).at(-1);
    if (id === undefined) {
      if ((await listIds(store, 'checkpoints', signal)).length === 0) return undefined;
      if (++headless < 3) continue;
      throw new KeyGroupsError(
        'CORRUPT',
        `${store.location} has checkpoints but nothing under heads/; ${REMEDY}`,
      );
    }
    const schema = v.pipe(
      HeadSchema,
      v.check((head) => head.id === id, 'the id of another head'),
      v.check(retainsInOrder, 'checkpoints out of order'),
    );
    const head = await readRecord(store, headName(id), schema, REMEDY, signal);
    if (head) return head;
  }
  throw new KeyGroupsError('UNAVAILABLE', `The head of ${store.location} keeps vanishing; retry later`);
}

/**
 * For a reader beside a running job. A listing that misses the head as it is replaced may still show one
 * that awaits collection, such as a fenced job's. The replacement exists by then, so a second listing has it.
 */
export async function readLatestHead(store: ObjectStore, signal?: AbortSignal): Promise<Head | undefined> {
  const head = await readHead(store, signal);
  if (!head || (await listIds(store, 'heads', signal)).at(-1) === head.id) return head;
  const again = await readHead(store, signal);
  return again && again.id > head.id ? again : head;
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
