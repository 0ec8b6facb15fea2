// A backend's named states: opens and drops them, and fetches their rows ahead of use after a lazy restore.
import { setImmediate } from 'node:timers/promises';
import { isUint8Array } from 'node:util/types';
import { untilAborted } from '../base/abort.js';
import { checkIterable, checkName } from '../base/options.js';
import { describe, invalid } from '../base/errors.js';
import { type Key, type KeyGroupRange, subtract } from '../format/key-groups.js';
import { copyScratch, type Run, StateKeys } from '../format/rows.js';
import type { StateKind } from '../format/types.js';
import type { Keyspace } from '../rows/keyspace.js';
import { clearRuns, runsOf } from '../rows/scan.js';
import { Catalog, type StateCatalog } from './catalog.js';
import { Expiry } from './expiry.js';
import { listState, mapState, StateRows, valueState } from './keyed-state.js';
import { TimerQueues, timerState } from './timers.js';
import type { ListState, MapState, StateOptions, Timers, ValueState } from './types.js';

/** Reads per round of `load`. It bounds the memory in flight and each turn of the event loop. */
const ROUND_READS = 2048;

type MakeState<V, S> = (rows: StateRows<V>) => S;

/**
 * Opening a state may make a new object. What those of one name must agree on is kept here, by that name, so an
 * object stays right when its state is dropped and written again.
 */
export class StateRegistry {
  readonly keyspace: Keyspace;
  readonly catalog: Catalog;
  readonly expiry: Expiry;
  readonly timerQueues: TimerQueues;
  /** Of listed states. Handlers open their states for every message, so these are made once. */
  readonly #keys = new Map<string, StateKeys>();
  /** So is a state that is opened without options. */
  readonly #plain = new WeakMap<StateKeys, { rows: StateRows<unknown>; state: unknown }>();

  /** Without a `clock`, deadlines go by the wall clock. */
  constructor(keyspace: Keyspace, clock: (() => number) | undefined) {
    this.keyspace = keyspace;
    this.catalog = new Catalog();
    this.expiry = new Expiry(keyspace, this.catalog, clock);
    this.timerQueues = new TimerQueues(keyspace);
    this.catalog.beforeChange = (name) => this.#saveForUndo(name);
  }

  value<V, K extends Key>(name: string, options?: StateOptions<V>): ValueState<V, K> {
    return this.#open(name, 'value', options, valueState<V, K>);
  }

  map<F extends Key, V, K extends Key>(name: string, options?: StateOptions<V>): MapState<F, V, K> {
    return this.#open(name, 'map', options, mapState<F, V, K>);
  }

  list<V, K extends Key>(name: string, options?: StateOptions<V>): ListState<V, K> {
    return this.#open(name, 'list', options, listState<V, K>);
  }

  timers<K extends Key>(name: string): Timers<K> {
    return this.#open(name, 'timers', undefined, ({ keys }) => timerState<K>(this, keys));
  }

  drop(name: string): void {
    const keyspace = this.keyspace;
    keyspace.assertUsable();
    keyspace.assertWritable(checkName('A state name', name));
    const state = this.catalog.get(name);
    if (!state) return;
    this.timerQueues.forget(name);
    clearRuns(keyspace, name, [...runsOf(keyspace, this.#keysOf(name, state.kind))]);
    this.#unlist(name);
  }

  /** Fetches the blocks that hold these keys in each state, so that using the keys does not wait for the store. */
  async load(keys: Iterable<Key>): Promise<void> {
    if (isUint8Array(keys))
      throw invalid(`ready takes an array or other iterable of keys, not ${describe(keys)}`);
    checkIterable('The keys for ready', keys);
    const listed = this.keyspace.shards.isLocal() ? [] : this.catalog.states;
    const states = listed.map(({ name, kind }) => this.#keysOf(name, kind));
    // Timers are stored in order of time, and the next one may belong to any key.
    const timers = states.filter(({ kind }) => kind === 'timers');
    const keyed = states.filter(({ kind }) => kind !== 'timers');
    await Promise.all([
      this.#loadRows(keyed, keys),
      this.timerQueues.load(timers).catch(this.keyspace.failed),
    ]);
  }

  /**
   * Makes the backend own these key groups, which its shards must hold. `catalogs` describe those that it gains. If
   * one of them has a state as another kind, this throws and changes nothing.
   */
  own(ranges: readonly KeyGroupRange[], catalogs: readonly StateCatalog[] = []): void {
    const keyspace = this.keyspace;
    const before = keyspace.shards.ranges;
    const gained = subtract(ranges, before);
    const merged = new Catalog([this.catalog, ...catalogs]);
    keyspace.willGain(gained);
    keyspace.willLose(subtract(before, ranges));
    keyspace.shards.own(ranges);
    this.catalog.merge(merged);
    this.timerQueues.rescaled(gained);
    for (const { name, kind, expiring } of merged.states)
      if (expiring) this.expiry.restored(this.#keysOf(name, kind), gained);
  }

  /** Deletes every expired row, in short steps. */
  async expireAll(signal?: AbortSignal): Promise<void> {
    await untilAborted(this.keyspace.shards.arrived(), signal); // The sweep passes over remote shards.
    await this.expiry.sweepAll(signal);
    this.keyspace.flush();
  }

  /** If the options or the codec are refused, nothing is listed. */
  #open<V, S>(name: string, kind: StateKind, options: StateOptions<V> | undefined, make: MakeState<V, S>): S {
    const keys = this.#keysOf(name, kind);
    let opened = options === undefined ? this.#plain.get(keys) : undefined;
    if (!opened) {
      const rows = new StateRows(this, keys, options);
      opened = { rows, state: make(rows) };
      if (options === undefined) this.#plain.set(keys, opened);
    }
    if (kind !== 'timers') opened.rows.assertReadable(); // Timers have no values, and so no codec.
    if (this.keyspace.isReadOnly(name)) this.catalog.assertKind(name, kind);
    else if (this.catalog.list(name, kind).expiring) this.expiry.opened(name);
    return opened.state as S;
  }

  #unlist(name: string): void {
    this.expiry.dropped(name);
    this.catalog.delete(name);
    this.#keys.delete(name);
  }

  #saveForUndo(name: string): void {
    const entry = this.catalog.get(name);
    this.keyspace.supervisor?.undoOf(name)?.push(() => {
      this.timerQueues.forget(name);
      this.#unlist(name);
      if (entry) this.catalog.add(entry);
      if (entry?.expiring) this.expiry.restored(this.#keysOf(name, entry.kind), this.keyspace.shards.ranges);
    });
  }

  #keysOf(name: string, kind: StateKind): StateKeys {
    this.keyspace.assertUsable();
    let keys = this.#keys.get(name);
    if (keys?.kind === kind) return keys;
    keys = new StateKeys(checkName('A state name', name), kind, this.keyspace);
    if (this.catalog.get(name)?.kind === kind) this.#keys.set(name, keys);
    return keys;
  }

  async #loadRows(states: readonly StateKeys[], keys: Iterable<Key>): Promise<void> {
    const keyspace = this.keyspace;
    // This refuses a wrong key whether or not there is anything to fetch.
    const anyState = new StateKeys('', 'value', keyspace);
    let round = { reads: 0, keys: [] as Buffer[], runs: [] as Run[] };
    for (const key of keys) {
      anyState.write(key);
      for (const state of states) {
        if (state.kind === 'value') round.keys.push(copyScratch(state.write(key)));
        else round.runs.push(state.ofKey(key));
      }
      if ((round.reads += Math.max(1, states.length)) < ROUND_READS) continue;
      await Promise.all([keyspace.shards.load(round).catch(keyspace.failed), setImmediate()]);
      keyspace.assertUsable();
      round = { reads: 0, keys: [], runs: [] };
    }
    await keyspace.shards.load(round).catch(keyspace.failed);
  }
}
