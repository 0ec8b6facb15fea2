import type { Keyspace } from './keyspace.js';
import { restAfter, type Run } from './runs.js';

/**
 * Up to this many rows in all are deleted one by one. A range tombstone is quicker to write, but it costs a
 * walk through the whole row cache, and each one in a memtable slows every scan of its shard.
 */
const POINT_DELETES = 8192;
const MIN_POINT_DELETES_PER_RUN = 512;
/** Of the keys that are gathered before a range tombstone is chosen. */
const MAX_KEY_BYTES = 4 * 2 ** 20;

/** Deletes the rows of some runs, of which no two are in the same key group. */
export function clearRuns(keyspace: Keyspace, runs: readonly Run[]): void {
  const limit = Math.max(MIN_POINT_DELETES_PER_RUN, Math.floor(POINT_DELETES / runs.length));
  const large: Run[] = [];
  for (const run of runs) {
    let rest: Run | undefined = run;
    while (rest) {
      const found = gatherKeys(keyspace, rest, limit);
      // A changelog has no record for a range, so it has to hear of each key.
      if (found.rest && !keyspace.onWrite) break;
      for (const key of found.keys) keyspace.delete(key, key.length);
      rest = found.rest;
    }
    if (rest) large.push(run);
  }
  if (large.length > 0) keyspace.deleteRanges(large);
}

function gatherKeys(keyspace: Keyspace, run: Run, limit: number): { keys: Buffer[]; rest: Run | undefined } {
  const scans = keyspace.scansOf(run.prefix);
  const keys: Buffer[] = [];
  let rest = run;
  for (let bytes = 0; keys.length <= limit && bytes < MAX_KEY_BYTES;) {
    const { rows, finished } = scans.read(rest, limit + 1 - keys.length, false);
    for (let at = 0; at < rows.length; at += 2) {
      keys.push(rows[at]!);
      bytes += rows[at]!.length;
    }
    if (finished) return { keys, rest: undefined };
    rest = restAfter(rest, keys.at(-1)!);
  }
  return { keys, rest };
}
