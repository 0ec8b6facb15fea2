import { forEachRow, type LoopResult, type RowLoop } from '../src/shard/borrowed.js';

/** Removes a shard's strays in a range of key groups, with one point delete each. */
export default function clip(loop: RowLoop): LoopResult {
  return forEachRow(loop, 'keys', (shard, key) => shard.add(key, undefined));
}
