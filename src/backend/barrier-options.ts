import { invalid } from '../base/errors.js';
import { CheckedLater, Flag, parseOptions, type Schemas, Signal } from '../base/options.js';
import { isJson, isOffsets } from '../format/handle.js';
import type { Json, Offsets } from '../format/types.js';
import type { CheckpointOptions, SnapshotOptions } from './types.js';

const MAX_META_BYTES = 2 ** 20;

const CHECKPOINT_OPTIONS = {
  offsets: CheckedLater,
  meta: CheckedLater,
  light: Flag,
  signal: Signal,
} satisfies Schemas<CheckpointOptions>;
export const SNAPSHOT_OPTIONS = {
  ...CHECKPOINT_OPTIONS,
  checkpointId: CheckedLater,
} satisfies Schemas<SnapshotOptions>;

/** Returns `meta` as it is now, whatever the caller does to it later. */
export function checkBarrierOptions(
  options: CheckpointOptions,
  schemas: typeof CHECKPOINT_OPTIONS = CHECKPOINT_OPTIONS,
): {
  offsets: Offsets;
  meta: Json | undefined;
  light: boolean;
  signal: AbortSignal | undefined;
} {
  const { offsets = {}, meta, light, signal } = parseOptions('options', options, schemas);
  if (!isOffsets(offsets))
    throw invalid('offsets must be a plain object of strings; write numbers with String()');
  signal?.throwIfAborted();
  if (meta === undefined) return { offsets, meta, light, signal };
  if (!isJson(meta)) {
    throw invalid('meta must be JSON: null, booleans, finite numbers, strings, arrays and plain objects');
  }
  const text = JSON.stringify(meta);
  if (Buffer.byteLength(text) > MAX_META_BYTES) {
    throw invalid(`meta is over the limit of ${MAX_META_BYTES} bytes; keep large data in state`);
  }
  return { offsets, meta: JSON.parse(text) as Json, light, signal };
}
