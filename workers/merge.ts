import { forEachRow, type LoopResult, type RowLoop } from '../src/shard/borrowed.js';

/** Copies a range of key groups from one shard into another. */
export default function merge(loop: RowLoop): LoopResult {
  return forEachRow(loop, 'keys and values', (target, key, value) => target.add(key, value));
}
