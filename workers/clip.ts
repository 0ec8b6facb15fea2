import { forEachBatch, type LoopResult, type RowLoop } from '../src/shards/borrowed.js';

/** Removes a shard's strays in a range of key groups, with one point delete each. Returns their number. */
export default function clip(loop: RowLoop): LoopResult {
  return forEachBatch(loop, 'keys', (rows, shard) => {
    for (let at = 0; at < rows.length; at += 2) shard.add(rows[at]!, undefined);
    shard.write();
    return rows.length / 2;
  });
}
