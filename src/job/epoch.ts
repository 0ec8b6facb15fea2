// Fencing, which keeps a store to one writer. Each job creates the next free `epochs/E` when it opens, and
// that marker is never deleted. The job of epoch E is fenced, and may commit no more, once `epochs/<E + 1>` exists.
import { encodeRecord } from '../checkpoint/envelope.js';
import { isFenced } from '../checkpoint/epoch-marker.js';
import type { Head } from '../checkpoint/head.js';
import { epochName, headName, MAX_EPOCH, nonce } from '../checkpoint/names.js';
import { invalid, KeyGroupsError } from '../base/errors.js';
import type { ObjectStore } from '../store/object-store.js';

/** Creates an epoch's marker, unless it is taken. It is random, so a retry can tell it from a rival's. */
export function createEpoch(store: ObjectStore, epoch: number, signal?: AbortSignal): Promise<boolean> {
  return store.create(epochName(epoch), Buffer.from(`${nonce()}\n`), { signal });
}

/** Takes the first free epoch above `after`. None may be skipped: a job watches only the one after its own. */
export async function claimEpoch(store: ObjectStore, after: number, signal?: AbortSignal): Promise<number> {
  for (let epoch = after + 1; epoch <= MAX_EPOCH; epoch++) {
    if (await createEpoch(store, epoch, signal)) return epoch;
  }
  throw invalid(
    `${store.location} has been opened ${MAX_EPOCH} times; go on from a savepoint in a new store`,
  );
}

/**
 * Creates the head, and then checks that this job is not fenced. The order matters: if no later job has opened
 * by now, any that does will find this head, so the commit can be acknowledged. Checking first would let a
 * job open in between and miss it. If this throws, the head may still have been stored.
 */
export async function publishHead(store: ObjectStore, head: Head, signal?: AbortSignal): Promise<void> {
  // Only this job uses the id, and always for the same record, so a taken name is our own earlier try.
  await store.create(headName(head.id), encodeRecord(head), { signal });
  if (await isFenced(store, head.id, signal)) throw fenced(store);
}

export function fenced(store: ObjectStore): KeyGroupsError {
  return new KeyGroupsError('FENCED', `A newer job owns ${store.location}; stop this one`);
}
