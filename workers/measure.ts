import { forEachBatch, type LoopResult, type LoopTask } from '../src/shards/workers.js';

/** A table counts each key with the sequence number that follows it. */
const SEQUENCE_BYTES = 8;

/** Returns the bytes of a shard's live rows. The rest of what its files hold is garbage. */
export default function measure(task: LoopTask): LoopResult {
  return forEachBatch(task, 'keys and values', (rows) =>
    rows.reduce((bytes, keyOrValue) => bytes + keyOrValue.length, (rows.length / 2) * SEQUENCE_BYTES),
  );
}
