import { forEachBatch, type LoopResult, type LoopTask } from '../src/shards/workers.js';

/** Copies a range of key groups from one shard into another. Returns the number of rows. */
export default function merge(task: LoopTask): LoopResult {
  return forEachBatch(task, 'keys and values', (rows, target) => {
    for (let at = 0; at < rows.length; at += 2) target.add(rows[at]!, rows[at + 1]);
    target.write();
    return rows.length / 2;
  });
}
