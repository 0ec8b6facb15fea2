import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import { mergeStates, type StoredState } from '../format/handle.js';
import { deadlineOf, NEVER, positionIn, stateOf } from '../format/rows.js';
import type { StateKind } from '../format/types.js';

/** What a handle records about its states. */
export interface StateCatalog {
  readonly states: readonly StoredState[];
  readonly listSequence: number;
}

/** Builds the catalog of a backend's states, from other catalogs and from what is written. */
export class Catalog implements StateCatalog {
  /**
   * The position of the next item of any list. With one counter for all, a push need not read its list's length.
   * It goes on from the highest among the catalogs merged, or after a rescale a new item could sort before an old one.
   */
  listSequence = 0;
  /** Changes whenever a state's entry does, so that a check against an entry need not be repeated until then. */
  version = 0;
  /** Told before a state's entry changes. */
  beforeChange: ((name: string) => void) | undefined;
  readonly #states = new Map<string, StoredState>();
  /** A handler that opens a state and writes to it asks for its entry four times in a row. */
  #lastFound: StoredState | undefined;

  constructor(catalogs: readonly StateCatalog[] = []) {
    for (const catalog of catalogs) this.merge(catalog);
  }

  /** Sorted by name. */
  get states(): StoredState[] {
    return [...this.#states.values()].sort((a, b) => (a.name < b.name ? -1 : 1));
  }

  get(name: string): StoredState | undefined {
    return this.#lastFound?.name === name ? this.#lastFound : (this.#lastFound = this.#states.get(name));
  }

  merge({ states, listSequence }: StateCatalog): void {
    this.listSequence = Math.max(this.listSequence, listSequence);
    for (const state of states) this.add(state);
  }

  /** Adds to what is known of the rows that a state may hold. */
  add(state: StoredState): void {
    this.assertKind(state.name, state.kind);
    this.beforeChange?.(state.name);
    this.#states.set(state.name, mergeStates(this.#states.get(state.name) ?? state, state));
    this.#lastFound = undefined;
    this.version++;
  }

  /** The state's entry. A state that has none is listed as one to which nothing was written yet. */
  list(name: string, kind: StateKind): StoredState {
    if (this.get(name)?.kind !== kind)
      this.add({ name, kind, expiring: false, ...(kind !== 'timers' && { defaultCodec: false }) });
    return this.get(name)!;
  }

  /** Takes note of a replayed row, whose state no handle may list. Its codec and its clock stay unknown. */
  addRow(storedKey: Uint8Array, storedValue: Uint8Array): void {
    const state = stateOf(storedKey);
    if (!state) throw new KeyGroupsError('CORRUPT', 'The changelog holds a record that is not state');
    const { name, kind } = state;
    if (this.get(name)?.kind !== kind) this.delete(name); // A name that comes back as another kind was dropped in between.
    const entry = this.list(name, kind);
    if (!entry.expiring && deadlineOf(storedValue, 0) !== NEVER) this.add({ ...entry, expiring: true });
    if (kind === 'list') this.listSequence = Math.max(this.listSequence, positionIn(storedKey) + 1);
  }

  delete(name: string): void {
    this.beforeChange?.(name);
    this.#states.delete(name);
    this.#lastFound = undefined;
    this.version++;
  }

  assertKind(name: string, kind: StateKind): void {
    const listed = this.#states.get(name)?.kind ?? kind;
    if (listed === kind) return;
    throw invalid(`${describe(name)} is ${listed} state, not ${kind} state; use another name, or drop it`);
  }
}
