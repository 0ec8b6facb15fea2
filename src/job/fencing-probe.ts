// Fencing rests on `create` never overwriting, and some servers ignore the header that asks for this.
import { onAbort } from '../base/abort.js';
import { KeyGroupsError } from '../base/errors.js';
import { nonce } from '../checkpoint/names.js';
import type { ObjectStore } from '../store/object-store.js';
import { readObject } from '../store/read-object.js';

/** How long opening waits for the probe to be deleted. Nothing reads one that stays. */
const DISCARD_TIMEOUT_MS = 2000;

/**
 * `UNSUPPORTED` unless exactly one of two racing creates wins, and its bytes stay. They race for a new name
 * that is no epoch's, so this overwrites nothing, fences nobody, and does not meet the probe of another job.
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
  const stored = await readObject(store, name, { maxBytes: 1024, signal });
  return stored?.equals(winner) ? undefined : 'it did not keep the object that it had created';
}

async function discard(store: ObjectStore, name: string, signal: AbortSignal | undefined): Promise<void> {
  const controller = new AbortController();
  const timer = setTimeout(() => controller.abort(), DISCARD_TIMEOUT_MS);
  const stopWatching = onAbort(signal, () => controller.abort());
  await store.delete([name], { signal: controller.signal }).catch(() => {});
  stopWatching();
  clearTimeout(timer);
}
