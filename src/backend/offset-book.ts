import type { CheckpointRecord } from '../format/checkpoint.js';
import type { HandleRecord } from '../format/handle.js';
import type { Offsets } from '../format/types.js';

/** A backend's source offsets: those that it restored, overlaid by those that it was given since. */
export class OffsetBook {
  readonly #restored: CheckpointRecord | undefined;
  readonly #given = new Map<string, HandleRecord['offsets'][number]>();

  constructor(restored: CheckpointRecord | undefined) {
    this.#restored = restored;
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
    const restored = this.#restored;
    return (storeId) => {
      // A commit keeps each source's offset with the highest `givenAt`. Another store's checkpoint ids cannot
      // be compared with ours, so offsets restored from one get 0, and lose to any that a subtask gives.
      const givenAt = restored?.storeId === storeId && restored.id < checkpointId ? restored.id : 0;
      const idle = Object.entries(restored?.offsets ?? {}).filter(([source]) => !given.has(source));
      return [...idle.map(([source, offset]) => ({ source, offset, givenAt })), ...given.values()];
    };
  }
}
