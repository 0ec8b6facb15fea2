// Fencing. Opening a job creates the next free `epochs/E`, which is never deleted. A job is fenced once
// `epochs/<E + 1>` exists.
import { encodeRecord } from '../checkpoint/envelope.js';
import type { Head } from '../checkpoint/head.js';
import { epochName, epochOf, headName, MAX_EPOCH, nonce } from '../checkpoint/names.js';
import { invalid, KeyGroupsError } from '../base/errors.js';
import type { ObjectStore } from '../store/object-store.js';
import { readObject } from '../store/read-object.js';

/** Creates an epoch's marker, unless it is taken. The nonce tells our write from a rival's. */
export function createEpoch(store: ObjectStore, epoch: number, signal?: AbortSignal): Promise<boolean> {
  return store.create(epochName(epoch), Buffer.from(`${nonce()}\n`), { signal });
}

/** Takes the first free epoch above `after`, which is taken or 0, so that no epoch is ever skipped. */
export async function claimEpoch(store: ObjectStore, after: number, signal?: AbortSignal): Promise<number> {
  for (let epoch = after + 1; epoch <= MAX_EPOCH; epoch++) {
    if (await createEpoch(store, epoch, signal)) return epoch;
  }
  throw invalid(
    `${store.location} has been opened ${MAX_EPOCH} times; go on from a savepoint in a new store`,
  );
}

/**
 * Creates the head, and only then looks for a successor. If there is none yet, whoever comes next will
 * read this head or a later one, and so it is acknowledged. If this throws, the head may still have landed.
 */
export async function publishHead(store: ObjectStore, head: Head, signal?: AbortSignal): Promise<void> {
  // Only this job uses the id, and always for the same record, so a name that is taken is an earlier try.
  await store.create(headName(head.id), encodeRecord(head), { signal });
  if (await readObject(store, epochName(epochOf(head.id) + 1), { maxBytes: 1024, signal }))
    throw fenced(store);
}

export function fenced(store: ObjectStore): KeyGroupsError {
  return new KeyGroupsError('FENCED', `A newer job owns ${store.location}; stop this one`);
}
