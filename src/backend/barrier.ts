// What a barrier is given: its options, and the source offsets that they add to.
import { invalid } from '../base/errors.js';
import { CheckedLater, Flag, parseOptions, type Schemas, Signal } from '../base/options.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { isJson, isOffsets, type HandleRecord } from '../format/handle.js';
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

/** A backend's source offsets: those that it restored, overlaid by those that it was given since. */
export class OffsetBook {
  /** The checkpoint that the backend was opened or last rescaled from. */
  restored: CheckpointRecord | undefined;
  readonly #given = new Map<string, HandleRecord['offsets'][number]>();

  constructor(restored: CheckpointRecord | undefined) {
    this.restored = restored;
  }

  /** The subtask that was given a source's offset may leave the job, so those that stay take over all of them. */
  rescaled(from: CheckpointRecord): void {
    if (this.restored?.storeId === from.storeId && this.restored.id > from.id) return;
    this.restored = from;
    for (const { source, givenAt } of this.#given.values())
      if (givenAt <= from.id && source in from.offsets) this.#given.delete(source);
  }

  /**
   * Records a barrier's offsets. The returned function lists all offsets as they are at this barrier. It takes
   * the store's id, which a snapshot only learns during its upload.
   */
  atBarrier(checkpointId: number, offsets: Offsets): (storeId: string | null) => HandleRecord['offsets'] {
    for (const [source, offset] of Object.entries(offsets)) {
      this.#given.set(source, { source, offset, givenAt: checkpointId });
    }
    const given = new Map(this.#given);
    const restored = this.restored;
    return (storeId) => {
      // A commit keeps each source's offset with the highest `givenAt`. Another store's checkpoint ids cannot
      // be compared with ours, so offsets restored from one get 0, and lose to any that a subtask gives.
      const givenAt = restored?.storeId === storeId && restored.id < checkpointId ? restored.id : 0;
      const idle = Object.entries(restored?.offsets ?? {}).filter(([source]) => !given.has(source));
      return [...idle.map(([source, offset]) => ({ source, offset, givenAt })), ...given.values()];
    };
  }
}
