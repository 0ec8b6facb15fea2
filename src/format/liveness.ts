import { hasCode } from '../base/errors.js';
import type { ObjectStore } from '../store/object-store.js';
import type { CheckpointRecord } from './checkpoint.js';
import { objectsOf } from './handle.js';
import { readCheckpointRecord, readHead, type Head } from './head.js';
import { checkpointName, headName, idInName } from './objects.js';

/** How many heads to try while commits keep replacing them. */
const HEADS = 5;

/**
 * Which objects are live under one head. An object is live if a retained checkpoint needs it, or if it was
 * uploaded for an id above the head's, whose commit may be still to come.
 *
 * A commit refuses any object that is not live, so a dead object stays dead. Anyone may therefore delete it,
 * however late, and no grace period is needed.
 */
export class Liveness {
  readonly head: Head;
  /** Per retained checkpoint, the objects that it needs. Undefined if its record is damaged or gone. */
  readonly #needs: ReadonlyMap<number, ReadonlySet<string> | undefined>;

  private constructor(head: Head, needs: ReadonlyMap<number, ReadonlySet<string> | undefined>) {
    this.head = head;
    this.#needs = needs;
  }

  /** Reads the retained checkpoints, other than those that `earlier` has read already. */
  static async read(
    store: ObjectStore,
    head: Head,
    earlier?: Liveness,
    signal?: AbortSignal,
  ): Promise<Liveness> {
    const known = earlier?.head.storeId === head.storeId ? earlier.#needs : undefined;
    const needs = new Map<number, ReadonlySet<string> | undefined>();
    const readNeeds = async (id: number): Promise<void> => {
      try {
        const checkpoint = await readCheckpointRecord(store, id, signal);
        needs.set(id, checkpoint && needsOf(checkpoint));
      } catch (error) {
        if (!hasCode(error, 'CORRUPT')) throw error;
      }
    };
    for (const { id } of head.checkpoints) needs.set(id, known?.get(id));
    const unread = [...needs.keys()].filter((id) => !needs.get(id));
    while (unread.length > 0) await Promise.all(unread.splice(0, 16).map(readNeeds));
    return new Liveness(head, needs);
  }

  /**
   * Under the store's latest head, if it has one. A commit can collect a record between our reading the head and
   * that record, and its objects would then seem to be retained by nothing.
   */
  static async latest(
    store: ObjectStore,
    earlier?: Liveness,
    signal?: AbortSignal,
  ): Promise<Liveness | undefined> {
    let liveness: Liveness | undefined;
    for (let attempt = 0; attempt < HEADS; attempt++) {
      const head = await readHead(store, signal);
      if (!head || head.id === liveness?.head.id) break;
      liveness = await Liveness.read(store, head, liveness ?? earlier, signal);
      if (![...liveness.#needs.values()].includes(undefined)) break;
    }
    return liveness;
  }

  /** The liveness once `head` has committed `checkpoint`. It reads nothing. */
  after(head: Head, checkpoint: CheckpointRecord): Liveness {
    const needs = new Map(head.checkpoints.map(({ id }) => [id, this.#needs.get(id)]));
    return new Liveness(head, needs.set(checkpoint.id, needsOf(checkpoint)));
  }

  retains(name: string): boolean {
    for (const needs of this.#needs.values()) if (needs?.has(name)) return true;
    return false;
  }

  isLive(name: string): boolean {
    return idInName(name)! > this.head.id || this.retains(name);
  }

  /**
   * Whether keygroups wrote this object and nothing needs it. If a retained checkpoint's record is unreadable,
   * we cannot know what it needs, so all data uploaded up to its id is kept.
   */
  isGarbage(name: string): boolean {
    const id = idInName(name);
    if (id === undefined || id > this.head.id || name === headName(this.head.id)) return false;
    if (name === checkpointName(id)) return !this.#needs.has(id);
    if (name === headName(id)) return true;
    return !this.retains(name) && ![...this.#needs].some(([retained, needs]) => !needs && id <= retained);
  }

  /** The records and objects of the checkpoints that this retains and `later` does not. */
  expiredBy(later: Liveness): string[] {
    return [...this.#needs]
      .filter(([id]) => !later.#needs.has(id))
      .flatMap(([id, needs]) => [checkpointName(id), ...(needs ?? [])]);
  }
}

function needsOf(checkpoint: CheckpointRecord): Set<string> {
  return new Set(objectsOf(checkpoint.handles).keys());
}
