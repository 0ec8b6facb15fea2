import { describe, invalid } from '../base/errors.js';
import type { Keyspace } from '../rows/keyspace.js';
import { NEVER } from '../rows/stored-value.js';
import { mergeStates, type StoredState } from '../format/handle.js';
import type { StateKind } from '../format/types.js';
import type { BackgroundSweep } from './background-sweep.js';
import { ExpirySweep } from './expiry.js';
import { StateKeys } from './stored-key.js';

/** What a state needs of the backend that it is in. */
export interface StateHost {
  readonly keyspace: Keyspace;
  keysExpired: number;
  now(): number;
  /** Adds the state to the backend's list of states, or throws INVALID if another kind has its name. */
  register(state: NamedState): void;
  readonly background: BackgroundSweep;
}

/** A state of one name and kind. Opening it again returns a new object to the caller, but they all share this. */
export class NamedState {
  readonly name: string;
  readonly kind: StateKind;
  readonly keyspace: Keyspace;
  readonly keys: StateKeys;
  /** Its entry in a handle. A change replaces the object, so comparing references tells whether it changed. */
  stored: StoredState;
  /** Whether the backend lists it, which is so from when it is opened or restored until it is dropped. */
  listed = false;
  /** Only a state that was opened here is swept: this backend's clock may not be the one that others use. */
  #sweep: ExpirySweep | undefined;
  readonly #host: StateHost;

  constructor(host: StateHost, name: string, kind: StateKind) {
    this.name = name;
    this.kind = kind;
    this.stored = { name, kind, expiring: false };
    this.keyspace = host.keyspace;
    this.keys = new StateKeys(name, kind, host.keyspace.keyGroups, host.keyspace.range);
    this.#host = host;
  }

  now(): number {
    return this.#host.now();
  }

  /** Adds to what is known of the rows that the state may hold. */
  note(facts: Partial<StoredState>): void {
    this.stored = mergeStates(this.stored, { ...this.stored, ...facts });
  }

  /** With its rows gone, the state is free to take any codec. */
  dropped(): void {
    this.listed = false;
    this.stored = { name: this.name, kind: this.kind, expiring: false };
    if (this.#sweep) this.#host.background.delete(this.#sweep);
    this.#sweep = undefined;
  }

  get isReadOnly(): boolean {
    return this.keyspace.supervisor?.mayChange(this.name) === false;
  }

  /** Call before every write and delete. */
  assertWritable(): void {
    if (!this.isReadOnly) return;
    this.keyspace.assertUsable();
    throw invalid(
      `The state ${describe(this.name)} can be changed only while its partition's handler or onTick runs; change it there, and await whatever does`,
    );
  }

  /** Writing to a dropped state starts it anew. */
  beforeWrite(): void {
    if (!this.listed) this.#host.register(this);
  }

  /** Marks the state as holding deadlines, and starts reclaiming what expires. */
  expire(): ExpirySweep {
    if (!this.#sweep) {
      // Restored rows may have any deadline. A state that never had a `ttlMs` need not be read to find out.
      const earliest = this.stored.expiring ? -Infinity : NEVER;
      this.note({ expiring: true });
      this.#sweep = new ExpirySweep(this.keyspace, this.keys, this.#host, earliest);
      this.#host.background.add(this.#sweep);
    }
    return this.#sweep;
  }
}
