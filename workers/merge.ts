import { forEachBatch, type LoopResult, type RowLoop } from '../src/shards/borrowed.js';

/** Copies a range of key groups from one shard into another. Returns the number of rows. */
export default function merge(loop: RowLoop): LoopResult {
  return forEachBatch(loop, 'keys and values', (rows, target) => {
    for (let at = 0; at < rows.length; at += 2) target.add(rows[at]!, rows[at + 1]);
    target.write();
    return rows.length / 2;
  });
}
