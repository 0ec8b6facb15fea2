import type { CheckpointRecord } from '../checkpoint/checkpoint.js';

/**
 * A changelog may be truncated up to any snapshot that we tried to publish, at any later time. A later snapshot
 * must not lie below that, or the light checkpoints on it would need what is gone. One can, if other backends
 * took it and the two barriers passed in the opposite order to their ids.
 *
 * A floor holds only for the ids that were given out before it was set. A later snapshot moves to the end of a
 * changelog that is truncated, so it is lower only if that end was lost. It must commit then, or nothing would.
 */
export class ChangelogFloor {
  readonly #lastId: () => number;
  /** By changelog and partition. */
  readonly #floors = new Map<string, { offset: number; throughId: number }>();

  /** `lastId` gives the highest checkpoint id that the job has given out. */
  constructor(lastId: () => number) {
    this.#lastId = lastId;
  }

  /** Moves the floor to the snapshot's offsets, or returns false if they are below it. */
  raiseTo(snapshot: CheckpointRecord): boolean {
    const offsets = lowestOffsets(snapshot);
    for (const [partition, offset] of offsets) {
      const floor = this.#floors.get(partition);
      if (floor && snapshot.id <= floor.throughId && offset < floor.offset) return false;
    }
    const throughId = this.#lastId();
    for (const [partition, offset] of offsets) this.#floors.set(partition, { offset, throughId });
    return true;
  }
}

function lowestOffsets({ handles }: CheckpointRecord): Map<string, number> {
  const lowest = new Map<string, number>();
  for (const { log, positions } of handles.flatMap(({ changelog }) => changelog ?? [])) {
    for (const { partition, offset } of positions) {
      const key = `${log}/${partition}`;
      lowest.set(key, Math.min(offset, lowest.get(key) ?? Infinity));
    }
  }
  return lowest;
}
