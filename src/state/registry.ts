import { untilAborted } from '../base/abort.js';
import { checkName } from '../base/arguments.js';
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { checkFields, type Fields } from '../base/options.js';
import { clearRuns } from '../rows/clear.js';
import type { Keyspace } from '../rows/keyspace.js';
import type { StoredState } from '../format/handle.js';
import type { Key } from '../format/key-groups.js';
import type { StateKind } from '../format/types.js';
import { BackgroundSweep } from './background-sweep.js';
import { type ListCounter, StoredLists } from './list-state.js';
import { StoredMaps } from './map-state.js';
import { NamedState, type StateHost } from './named-state.js';
import { loadKeys } from './ready.js';
import { Rows } from './rows.js';
import { StoredTimers } from './timers.js';
import type { ListState, MapState, StateOptions, ValueState } from './types.js';
import { StoredValues } from './value-state.js';

const STATE_OPTIONS: Fields<StateOptions<unknown>> = { codec: true, ttlMs: true, ttlRefresh: true };

/** What a handle records about its states. */
export interface StateCatalog {
  readonly states: readonly StoredState[];
  readonly listSequence: number;
}

/** A backend's named states, opened or not. */
export class StateRegistry implements StateHost, ListCounter {
  readonly keyspace: Keyspace;
  readonly background: BackgroundSweep;
  listSequence = 0;
  keysExpired = 0;
  readonly #clock: () => number;
  readonly #listed = new Map<string, NamedState>();
  /**
   * States that were dropped, or opened only to read, by kind and name, while a caller still holds an object of one. Opening the name again must
   * find the same state, or the old object and the new would disagree, as on which timer is next.
   */
  readonly #dropped = new Map<string, WeakRef<NamedState>>();
  readonly #timers = new WeakMap<NamedState, StoredTimers<Key>>();

  constructor(keyspace: Keyspace, clock: (() => number) | undefined, restored: readonly StateCatalog[]) {
    this.keyspace = keyspace;
    this.#clock = clock ?? (() => Date.now());
    this.background = new BackgroundSweep(keyspace.dir, () => keyspace.supervisor?.sweepTime ?? this.now());
    for (const catalog of restored) {
      this.listSequence = Math.max(this.listSequence, catalog.listSequence);
      for (const stored of catalog.states) {
        const state = this.#find(stored.name, stored.kind);
        state.note(stored);
        this.register(state);
      }
    }
  }

  value<V, K extends Key>(name: string, options: StateOptions<V> = {}): ValueState<V, K> {
    return new StoredValues(this.#rows(name, 'value', options));
  }

  map<F extends Key, V, K extends Key>(name: string, options: StateOptions<V> = {}): MapState<F, V, K> {
    return new StoredMaps(this.#rows(name, 'map', options));
  }

  list<V, K extends Key>(name: string, options: StateOptions<V> = {}): ListState<V, K> {
    return new StoredLists(this.#rows(name, 'list', options), this);
  }

  timers<K extends Key>(name: string): StoredTimers<K> {
    const state = this.#find(name, 'timers');
    if (state.isReadOnly) this.#openToRead(state);
    else this.register(state);
    if (!this.#timers.has(state)) this.#timers.set(state, new StoredTimers(state));
    return this.#timers.get(state) as StoredTimers<K>;
  }

  drop(name: string): void {
    this.keyspace.assertUsable();
    const state = this.#listed.get(checkName('A state name', name));
    (state ?? this.#find(name, 'value')).assertWritable();
    if (!state) return;
    this.#timers.get(state)?.reset();
    const { start, end } = this.keyspace.range;
    const runs = Array.from({ length: end - start }, (_, index) => state.keys.inGroup(start + index));
    clearRuns(this.keyspace, runs);
    state.dropped();
    this.#listed.delete(name);
    this.#keepUnlisted(state);
  }

  load(keys: Iterable<Key>): Promise<void> {
    return loadKeys(this.keyspace, [...this.#listed.values()], keys);
  }

  /** What a handle needs to say about the states, which are sorted by name. */
  catalog(): StateCatalog {
    const states = [...this.#listed.values()].map(({ stored }) => stored);
    return { states: states.sort((a, b) => (a.name < b.name ? -1 : 1)), listSequence: this.listSequence };
  }

  now(): number {
    let now: unknown;
    try {
      now = this.#clock();
    } catch (cause) {
      throw new KeyGroupsError('INVALID', `now() threw: ${messageOf(cause)}; fix the backend's clock`, {
        cause,
      });
    }
    if (typeof now === 'number' && !Number.isNaN(now)) return now;
    throw invalid(`now() must return a number, not ${describe(now)}`);
  }

  register(state: NamedState): void {
    this.keyspace.assertUsable();
    if (state.listed) return;
    this.#assertKind(state);
    this.#listed.set(state.name, state);
    state.listed = true;
  }

  /** Deletes every expired row of the states that were opened here, in short steps. */
  async expireAll(signal?: AbortSignal): Promise<void> {
    await untilAborted(this.keyspace.shards.arrived(), signal); // The sweep passes over remote shards.
    await this.background.finish(signal);
    this.keyspace.flush();
  }

  close(): void {
    this.background.close();
  }

  #assertKind(state: NamedState): void {
    const { kind } = this.#listed.get(state.name) ?? state;
    if (kind === state.kind) return;
    throw invalid(
      `${describe(state.name)} is ${kind} state, not ${state.kind} state; use another name, or drop it`,
    );
  }

  #openToRead(state: NamedState): void {
    this.keyspace.assertUsable();
    this.#assertKind(state);
    if (!state.listed) this.#keepUnlisted(state);
  }

  #keepUnlisted(state: NamedState): void {
    for (const [id, dropped] of this.#dropped) if (!dropped.deref()) this.#dropped.delete(id);
    this.#dropped.set(`${state.kind} ${state.name}`, new WeakRef(state));
  }

  #find(name: string, kind: StateKind): NamedState {
    const listed = this.#listed.get(name); // The fast path: handlers open their states for every message.
    if (listed?.kind === kind) return listed;
    checkName('A state name', name);
    return this.#dropped.get(`${kind} ${name}`)?.deref() ?? new NamedState(this, name, kind);
  }

  #rows<V>(name: string, kind: StateKind, options: StateOptions<V>): Rows<V> {
    this.keyspace.assertUsable();
    const state = this.#find(name, kind);
    const rows = new Rows(state, checkFields('options', options, STATE_OPTIONS));
    if (state.isReadOnly) {
      this.#openToRead(state);
      rows.assertReadable();
      return rows;
    }
    rows.claim();
    if (state.stored.expiring || options.ttlMs !== undefined) state.expire();
    return rows;
  }
}
