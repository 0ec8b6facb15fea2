import { isName } from '../../base/arguments.js';
import { KeyGroupsError } from '../../base/errors.js';
import { mergeStates, type StoredState } from '../../format/handle.js';
import { readInteger } from '../../format/key-encoding.js';
import type { StateCatalog } from '../../state/registry.js';
import type { ChangelogRecord } from '../types.js';

/** In a stored key, byte 1 stands for the first of these kinds, 2 for the second, and so on. */
const KINDS = ['value', 'map', 'list', 'timers'] as const;
const POSITION_BYTES = 8;

/** Works out which states exist from replayed records. No handle lists those made after the last checkpoint. */
export class InferredCatalog implements StateCatalog {
  listSequence = 0;
  readonly #states = new Map<string, StoredState>();

  constructor(known: readonly StateCatalog[]) {
    for (const { states, listSequence } of known) {
      this.listSequence = Math.max(this.listSequence, listSequence);
      for (const state of states) this.#list(state);
    }
  }

  get states(): StoredState[] {
    return [...this.#states.values()];
  }

  add({ key, value }: ChangelogRecord): void {
    if (!value) return;
    const bytes = Buffer.from(key.buffer, key.byteOffset, key.length);
    const kind = KINDS[bytes[2]! - 1];
    const restAt = 4 + bytes[3]!;
    const name = bytes.toString('utf8', 4, restAt);
    if (!kind || !isName(name) || bytes.length <= restAt + (kind === 'list' ? POSITION_BYTES : 0))
      throw new KeyGroupsError('CORRUPT', 'The changelog holds a record that is not state');
    this.#list({ name, kind, expiring: value[0] !== 0 });
    if (kind === 'list')
      this.listSequence = Math.max(this.listSequence, readInteger(bytes, bytes.length - POSITION_BYTES) + 1);
  }

  /** A name that comes back as another kind was dropped in between. */
  #list(state: StoredState): void {
    const known = this.#states.get(state.name);
    if (known?.kind !== state.kind) this.#states.set(state.name, state);
    else if (state.expiring || state.customCodec) this.#states.set(state.name, mergeStates(known, state));
  }
}
