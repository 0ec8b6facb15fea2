// The one rule, shared by snapshots, commits and collection, for which objects may be built on or deleted.
import pLimit from 'p-limit';
import { hasCode } from '../base/errors.js';
import type { ObjectStore } from '../store/object-store.js';
import { type HandleRecord, objectsOf } from './handle.js';
import { readCheckpointRecord, readHead, type Head } from './head.js';
import { checkpointName, headName, idInName } from './objects.js';

/** How many heads to try while commits keep replacing them. */
const HEADS = 5;
const CONCURRENT_READS = 16;

/** By checkpoint id, the objects that it needs. Undefined if its record is unread, damaged or gone. */
type Needs = ReadonlyMap<number, ReadonlySet<string> | undefined>;

/**
 * Which objects are live under one head. An object is live if a retained checkpoint needs it and it is not
 * missing, or if it was uploaded for an id above the head's, whose commit may be still to come.
 *
 * A commit refuses any object that is not live, so a dead object stays dead. Anyone may therefore delete it,
 * however late, and no grace period is needed.
 */
export class Liveness {
  readonly head: Head;
  readonly #needs: Needs;
  readonly #missing: ReadonlySet<string>;

  /** It reads nothing, and knows only those of the head's checkpoints that `earlier` knows. */
  constructor(head: Head, earlier?: Liveness, learned: Needs = new Map()) {
    const known = earlier?.head.storeId === head.storeId ? earlier.#needs : undefined;
    this.head = head;
    this.#needs = new Map(head.checkpoints.map(({ id }) => [id, known?.get(id) ?? learned.get(id)]));
    this.#missing = new Set(head.missing);
  }

  /** Reads the retained checkpoints, other than those that `earlier` has read already. */
  static async read(
    store: ObjectStore,
    head: Head,
    earlier?: Liveness,
    signal?: AbortSignal,
  ): Promise<Liveness> {
    const learned = new Map<number, ReadonlySet<string>>();
    await pLimit(CONCURRENT_READS).map(new Liveness(head, earlier).#unknown, async (id) => {
      try {
        const checkpoint = await readCheckpointRecord(store, id, signal);
        if (checkpoint) learned.set(id, needsOf(checkpoint.handles));
      } catch (error) {
        if (!hasCode(error, 'CORRUPT')) throw error;
      }
    });
    return new Liveness(head, earlier, learned);
  }

  /**
   * Under the store's latest head, if it has one. A commit can collect a record between our reading the head and
   * that record, and its objects would then seem to be retained by nothing.
   */
  static async latest(
    store: ObjectStore,
    earlier?: Liveness,
    signal?: AbortSignal,
    justRead?: Head,
  ): Promise<Liveness | undefined> {
    let liveness: Liveness | undefined;
    for (let attempt = 0; attempt < HEADS; attempt++) {
      const head = (attempt === 0 && justRead) || (await readHead(store, signal));
      if (!head || head.id === liveness?.head.id) break;
      liveness = await Liveness.read(store, head, liveness ?? earlier, signal);
      if (liveness.#unknown.length === 0) break;
    }
    return liveness;
  }

  get #unknown(): number[] {
    return [...this.#needs.keys()].filter((id) => !this.#needs.get(id));
  }

  /** The records and objects of the retained checkpoints, other than the checkpoints that `later` retains too. */
  needed(later?: Liveness): string[] {
    return [...this.#needs]
      .filter(([id]) => !later || !later.#needs.has(id))
      .flatMap(([id, needs]) => [checkpointName(id), ...(needs ?? [])]);
  }

  /** The same, knowing also that checkpoint `id` holds these handles. */
  knowing(id: number, handles: readonly Pick<HandleRecord, 'shards'>[]): Liveness {
    return new Liveness(this.head, this, new Map([[id, needsOf(handles)]]));
  }

  /** The same, under a head that lists as missing those of these objects that are needed. */
  lacking(names: readonly string[]): Liveness {
    const needed = names.length > 0 ? new Set(this.needed()) : undefined;
    const missing = names.filter((name) => needed?.has(name));
    return new Liveness({ ...this.head, missing: missing.length > 0 ? missing : undefined }, this);
  }

  #retains(name: string): boolean {
    for (const needs of this.#needs.values()) if (needs?.has(name)) return true;
    return false;
  }

  isLive(name: string): boolean {
    return idInName(name)! > this.head.id || this.isCommitted(name);
  }

  /** Whether a retained checkpoint keeps this data object in the store. */
  isCommitted(name: string): boolean {
    return this.#retains(name) && !this.#missing.has(name);
  }

  /** Whether a retained checkpoint needs an object that is missing. */
  isBroken(id: number): boolean {
    return [...this.#missing].some((name) => name === checkpointName(id) || this.#needs.get(id)?.has(name));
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
    return !this.#retains(name) && ![...this.#needs].some(([retained, needs]) => !needs && id <= retained);
  }
}

function needsOf(handles: readonly Pick<HandleRecord, 'shards'>[]): Set<string> {
  return new Set(objectsOf(handles).keys());
}
