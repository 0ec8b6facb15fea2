import { lowestOffsets } from '../checkpoint/changelog-mark.js';
import { type CheckpointRecord, marksOf } from '../checkpoint/checkpoint.js';

/**
 * The offsets that a new snapshot must not lie below. Once we have tried to publish a snapshot, the changelog may
 * be truncated up to it at any time, so the light checkpoints on a lower one could need records that are gone.
 * A snapshot can be lower if other backends took it, and the two barriers passed in the opposite order to their ids.
 *
 * A floor binds only the ids that were given out before it was set. A snapshot with a later id starts from the
 * changelog's end, so it is lower only if the changelog has lost records. Refusing it would stop all commits.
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
    const offsets = lowestOffsets(marksOf(snapshot));
    for (const [partition, offset] of offsets) {
      const floor = this.#floors.get(partition);
      if (floor && snapshot.id <= floor.throughId && offset < floor.offset) return false;
    }
    const throughId = this.#lastId();
    for (const [partition, offset] of offsets) this.#floors.set(partition, { offset, throughId });
    return true;
  }
}
