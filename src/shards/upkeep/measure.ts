import { randomInt } from 'node:crypto';
import { widthOf } from '../../format/key-groups.js';
import type { Shard } from '../layout.js';
import type { ShardWorkers } from '../workers.js';

/** A smaller or narrower shard is always scanned whole. */
const MIN_SAMPLED_BYTES = 8 * 2 ** 20;
const MIN_SAMPLED_GROUPS = 4;
/** An estimate is believed only if it is at least this share of what is stored, and so calls for no rebuild. */
const BELIEVED_SHARE = 0.75;

/**
 * The bytes of a shard's live rows. Keys spread evenly, so two key groups usually tell that there is little
 * garbage. The smaller of the two counts, since one huge key can make its group look like plenty.
 */
export async function liveBytesOf(
  shard: Shard,
  storedBytes: number,
  workers: ShardWorkers,
  signal: AbortSignal,
): Promise<{ liveBytes: number; scannedBytes: number }> {
  const { range } = shard;
  if (storedBytes >= MIN_SAMPLED_BYTES && widthOf(range) >= MIN_SAMPLED_GROUPS) {
    const inGroup = (start: number): Promise<number> =>
      workers.measure(shard, { start, end: start + 1 }, signal);
    const group = randomInt(range.start, range.end - 1);
    const estimate = widthOf(range) * Math.min(await inGroup(group), await inGroup(group + 1));
    if (estimate >= BELIEVED_SHARE * storedBytes)
      return { liveBytes: estimate, scannedBytes: (2 * storedBytes) / widthOf(range) };
  }
  return { liveBytes: await workers.measure(shard, range, signal), scannedBytes: storedBytes };
}
