import {
  type CheckpointRecord,
  isSnapshot,
  summarize,
  withEachOffsetOnce,
} from '../checkpoint/checkpoint.js';
import { encodeRecord } from '../checkpoint/envelope.js';
import { isLight, objectsOf } from '../checkpoint/handle.js';
import { retains } from '../checkpoint/head.js';
import type { Liveness } from '../checkpoint/liveness.js';
import { checkpointName } from '../checkpoint/names.js';
import { findCheckpoint, readCheckpointRecord } from '../checkpoint/read.js';
import { hasCode, KeyGroupsError } from '../base/errors.js';
import type { ObjectStore } from '../store/object-store.js';
import type { ChangelogFloor } from './changelog-floor.js';
import { fenced, publishHead } from './epoch.js';
import { retainedAfter, writersOf } from './retention.js';

/** Publishes a job's checkpoints, one at a time and with rising ids. */
export class Committer {
  /** What is live under the last acknowledged head. */
  liveness: Liveness;
  readonly #store: ObjectStore;
  readonly #floor: ChangelogFloor;
  /** The highest checkpoint that we tried to publish. Its head may have landed, whatever we were told. */
  #attempted: CheckpointRecord | undefined;
  /** The changelog writers in the latest snapshot, once they are known. */
  #snapshotWriters: Map<string, number> | undefined;
  #fenced = false;
  #queue: Promise<unknown> = Promise.resolve();

  constructor(store: ObjectStore, liveness: Liveness, floor: ChangelogFloor) {
    this.#store = store;
    this.#floor = floor;
    this.liveness = liveness;
  }

  assertNotFenced(): void {
    if (this.#fenced) throw fenced(this.#store);
  }

  /** `signal` is heeded until the publishing starts. */
  commit(checkpoint: CheckpointRecord, signal: AbortSignal | undefined): Promise<CheckpointRecord> {
    const result = this.#queue.then(() => this.#commit(checkpoint, signal));
    this.#queue = result.catch(() => {});
    return result;
  }

  async #commit(offered: CheckpointRecord, signal: AbortSignal | undefined): Promise<CheckpointRecord> {
    signal?.throwIfAborted();
    this.assertNotFenced();
    const { id } = offered;
    const { head } = this.liveness;
    if (retains(head, id)) {
      const known =
        this.#attempted?.id === id ? this.#attempted : (await findCheckpoint(this.#store, id)).checkpoint;
      return sameAs(known, offered);
    }
    // Ids only rise, even after a failed commit. That commit's head may have landed, and would hide a lower one.
    if (id <= head.id || id < (this.#attempted?.id ?? 0))
      throw superseded(`Checkpoint ${id} was overtaken by a later one`);
    const checkpoint =
      this.#attempted?.id === id ? sameAs(this.#attempted, offered) : await this.#withSnapshot(offered);
    for (const name of objectsOf(checkpoint.handles).keys()) {
      if (!this.liveness.isLive(name))
        throw superseded(`Checkpoint ${id} refers to ${name}, which has expired`);
    }
    if (isSnapshot(checkpoint) && !this.#floor.raiseTo(checkpoint))
      throw superseded(`Checkpoint ${id} lies below an earlier one in the changelog`);

    // A head may drop checkpoints but adds only the new one, because an expired one may be deleted already.
    const next = {
      ...head,
      id,
      checkpoints: retainedAfter(head.checkpoints, summarize(checkpoint), head.retain),
    };
    const record = encodeRecord(checkpoint);
    this.#attempted = checkpoint;
    try {
      await this.#store.create(checkpointName(id), record); // 1. A crash here leaves orphans for the collector.
      await publishHead(this.#store, next); // 2. The commit point.
    } catch (error) {
      this.#fenced ||= hasCode(error, 'FENCED');
      throw error;
    }
    this.liveness = this.liveness.after(next, checkpoint);
    if (isSnapshot(checkpoint)) this.#snapshotWriters = writersOf(checkpoint);
    return checkpoint;
  }

  /**
   * Links a light checkpoint to the latest snapshot. Each of its changelog writers must be in that snapshot, at
   * the same or lower offsets. Otherwise no replay leads from the snapshot to the light checkpoint.
   */
  async #withSnapshot(offered: CheckpointRecord): Promise<CheckpointRecord> {
    if (!offered.handles.some(isLight)) return offered;
    const snapshotId = this.liveness.head.checkpoints.findLast(isSnapshot)?.id;
    if (snapshotId !== undefined)
      this.#snapshotWriters ??= writersOf(await readCheckpointRecord(this.#store, snapshotId));
    const heightInSnapshot = (writer: string): number => this.#snapshotWriters?.get(writer) ?? Infinity;
    if ([...writersOf(offered)].every(([writer, height]) => heightInSnapshot(writer) <= height))
      return { ...offered, snapshotId };
    throw new KeyGroupsError(
      'SUPERSEDED',
      `Checkpoint ${offered.id} is light, but a backend in it has no committed snapshot to build on; take a new checkpoint that is not light`,
    );
  }
}

/** Lets a commit be retried, but refuses other handles under an id whose record may be stored already. */
function sameAs(earlier: CheckpointRecord | undefined, offered: CheckpointRecord): CheckpointRecord {
  const textOf = ({ handles }: CheckpointRecord): string => JSON.stringify(withEachOffsetOnce(handles));
  if (earlier && textOf(earlier) === textOf(offered)) return earlier;
  throw superseded(`Checkpoint id ${offered.id} was already used for other handles`);
}

function superseded(what: string): KeyGroupsError {
  return new KeyGroupsError('SUPERSEDED', `${what}; take a new checkpoint`);
}
