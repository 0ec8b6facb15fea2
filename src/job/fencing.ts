// Fencing, which keeps a store to one writer. Each job creates the next free `epochs/E` when it opens, and
// that marker is never deleted. The job of epoch E is fenced, and may commit no more, once `epochs/<E + 1>` exists.
import { withLinkedAbort } from '../base/abort.js';
import { pause } from '../base/waiting.js';
import { invalid, KeyGroupsError } from '../base/errors.js';
import { isFenced, readMarker, type Head } from '../format/head.js';
import { encodeRecord, epochName, headName, MAX_EPOCH, nonce } from '../format/objects.js';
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

// Fencing rests on `create` never overwriting, and some servers ignore the header that asks for this.

/** How long opening waits for the probe to be deleted. Nothing reads one that stays. */
const DISCARD_TIMEOUT_MS = 2000;

/**
 * Races two creates for one name and then tries a third, and throws UNSUPPORTED unless exactly one wins and its
 * bytes stay. The name is random and is not an epoch's, so it harms neither a running job nor another probe.
 */
export async function assertCanFence(store: ObjectStore, signal: AbortSignal | undefined): Promise<void> {
  const name = `epochs/probe-${nonce()}`;
  const fault = await raceFor(store, name, signal).finally(() => discard(store, name, signal));
  if (!fault) return;
  throw new KeyGroupsError(
    'UNSUPPORTED',
    `${store.location} cannot fence an old job, because ${fault}; use a server that honours ` +
      '"If-None-Match: *", or a store whose create is atomic and never overwrites',
  );
}

/** Says what the store did wrong, or resolves to undefined. */
async function raceFor(
  store: ObjectStore,
  name: string,
  signal: AbortSignal | undefined,
): Promise<string | undefined> {
  const bids = [Buffer.from(nonce()), Buffer.from(nonce())];
  const creates = bids.map((bid) => store.create(name, bid, { signal }));
  await Promise.allSettled(creates); // If one fails, the other must not land after the probe is deleted.
  const won = await Promise.all(creates);
  const [winner, rival] = bids.filter((_, index) => won[index]);
  if (rival) return 'it let two writers create the same object';
  if (!winner) return 'it reported a new name as taken';
  if (await store.create(name, Buffer.from(nonce()), { signal })) return 'it created an object that existed';
  const stored = await readMarker(store, name, signal);
  return stored?.equals(winner) ? undefined : 'it did not keep the object that it had created';
}

function discard(store: ObjectStore, name: string, outer: AbortSignal | undefined): Promise<void> {
  return withLinkedAbort([outer], ({ signal }) =>
    Promise.race([store.delete([name], { signal }).catch(() => {}), pause(DISCARD_TIMEOUT_MS, signal)]),
  );
}
