// Fencing rests on `create` never overwriting, and some servers ignore the header that asks for this.
import { pause } from '../base/backoff.js';
import { KeyGroupsError } from '../base/errors.js';
import { withLinkedAbort } from '../base/linked-abort.js';
import { nonce } from '../checkpoint/names.js';
import type { ObjectStore } from '../store/object-store.js';
import { readMarker } from '../checkpoint/epoch-marker.js';

/** How long opening waits for the probe to be deleted. Nothing reads one that stays. */
const DISCARD_TIMEOUT_MS = 2000;

/**
 * Races two creates for one name, and throws UNSUPPORTED unless exactly one wins and its bytes stay. The name
 * is random and is not an epoch's, so the probe harms neither a running job nor another job's probe.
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
  const stored = await readMarker(store, name, signal);
  return stored?.equals(winner) ? undefined : 'it did not keep the object that it had created';
}

function discard(store: ObjectStore, name: string, outer: AbortSignal | undefined): Promise<void> {
  return withLinkedAbort([outer], ({ signal }) =>
    Promise.race([store.delete([name], { signal }).catch(() => {}), pause(DISCARD_TIMEOUT_MS, signal)]),
  );
}
