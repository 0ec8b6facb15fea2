import { type StoredFile, type StoredShard, sumOfSizes } from '../../../checkpoint/handle.js';
import { damaged } from '../../../files/check-local.js';
import { fillFromLocal } from '../../../files/read-local.js';
import { readFragments } from '../../../rocksdb/record-log.js';
import { WriteCursor } from '../../../rocksdb/write-batch.js';
import { gapIn, type Writes, writesOf } from '../../../rocksdb/write-log.js';
import { lacking } from '../../joined-log.js';
import { ClearedRuns } from '../cleared-runs.js';
import type { LogIndex } from '../logged-rows.js';
import { sortKeys } from './sort-keys.js';

/** Reads a shard's logs into shared memory, and sorts what they leave standing. It refuses logs that lack writes. */
export async function indexLogs(shard: StoredShard, pathOf: (log: StoredFile) => string): Promise<LogIndex> {
  const bytes = Buffer.from(new SharedArrayBuffer(sumOfSizes(shard.logs)));
  const cursor = new WriteCursor(bytes);
  const offsets: number[] = [];
  const logged: Writes[] = [];
  let used = 0;
  for (const log of shard.logs) {
    const framed = bytes.subarray(used, used + log.size);
    if (!(await fillFromLocal(pathOf(log), 0, framed))) throw damaged(pathOf(log));
    // Each fragment moves down over the headers before it, which joins the fragments of a record.
    let recordAt = used;
    readFragments(framed, 0, (payload, endsRecord) => {
      used += payload.copy(bytes, used);
      if (!endsRecord) return;
      logged.push(...writesOf(bytes.subarray(recordAt, used)));
      cursor.listInto(offsets, recordAt, used);
      recordAt = used;
    });
  }
  const gap = gapIn(shard, logged);
  if (gap) throw lacking(shard, gap);
  return { bytes, ...lastWrites(bytes, offsets) };
}

/** Goes from the newest write back, so that it knows the ranges that were deleted after each. */
function lastWrites(bytes: Buffer, offsets: readonly number[]): Omit<LogIndex, 'bytes'> {
  const cursor = new WriteCursor(bytes);
  const standing = { offsets: [] as number[], starts: [] as number[], ends: [] as number[] };
  let cleared = new ClearedRuns();
  for (let at = offsets.length - 1; at >= 0; at--) {
    const { kind, keyAt, keyEnd, valueAt, end } = cursor.moveTo(offsets[at]!);
    if (kind === 'deleteRange') {
      cleared = cleared.with({ gte: bytes.subarray(keyAt, keyEnd), lt: bytes.subarray(valueAt, end) });
    } else if (cleared.runs.length === 0 || !cleared.has(bytes.subarray(keyAt, keyEnd))) {
      standing.offsets.push(offsets[at]!);
      standing.starts.push(keyAt);
      standing.ends.push(keyEnd);
    }
  }
  const rows = sortKeys(bytes, standing.starts, standing.ends).map((index) => standing.offsets[index]!);
  return { rows, cleared: cleared.runs };
}
