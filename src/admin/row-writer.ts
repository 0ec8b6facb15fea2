import type { Backend } from '../backend/types.js';
import { describe, invalid } from '../base/errors.js';
import { NEVER } from '../rows/stored-value.js';
import { mergeStates, type StoredState } from '../format/handle.js';
import type { StateCatalog } from '../state/registry.js';
import { type Row, StoredRows } from './stored-rows.js';

/** Writes stored rows to a backend, and keeps the catalog that its handle needs for them. */
export class RowWriter {
  readonly backend: Backend;
  readonly #states = new Map<string, { entry: StoredState; rows: StoredRows }>();
  #listSequence = 0;

  constructor(backend: Backend) {
    this.backend = backend;
  }

  /** Takes over a handle's states whole, and makes later list items follow its own. */
  inherit({ states, listSequence }: StateCatalog): void {
    this.#listSequence = Math.max(this.#listSequence, listSequence);
    for (const state of states) {
      const known = this.#enter(state);
      known.entry = mergeStates(known.entry, state);
    }
  }

  /** A state is listed as it is first seen, here or in `inherit`. A list item with no `place` goes to the end. */
  put(state: StoredState, row: Row): void {
    const { entry, rows } = this.#enter(state);
    entry.expiring ||= row.deadline !== NEVER;
    rows.put(
      state.kind === 'list' && row.place === undefined ? { ...row, place: this.#listSequence++ } : row,
    );
  }

  catalog(): { states: StoredState[]; listSequence: number } {
    const states = Array.from(this.#states.values(), ({ entry }) => entry);
    return { states: states.sort((a, b) => (a.name < b.name ? -1 : 1)), listSequence: this.#listSequence };
  }

  #enter(state: StoredState): { entry: StoredState; rows: StoredRows } {
    const known = this.#states.get(state.name);
    if (!known) {
      const added = { entry: { ...state }, rows: new StoredRows(this.backend, state) };
      this.#states.set(state.name, added);
      return added;
    }
    const { entry } = known;
    if (entry.kind !== state.kind) {
      throw invalid(
        `${describe(state.name)} is ${entry.kind} state, not ${state.kind} state; give a state one kind throughout`,
      );
    }
    return known;
  }
}
