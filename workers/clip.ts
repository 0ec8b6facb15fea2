import { forEachBatch, type LoopResult, type LoopTask } from '../src/shards/workers.js';

/** Removes a shard's strays in a range of key groups, with one point delete each. Returns their number. */
export default function clip(task: LoopTask): LoopResult {
  return forEachBatch(task, 'keys', (rows, shard) => {
    for (let at = 0; at < rows.length; at += 2) shard.add(rows[at]!, undefined);
    shard.write();
    return rows.length / 2;
  });
}
