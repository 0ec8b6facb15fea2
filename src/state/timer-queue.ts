import type { Keyspace } from '../rows/keyspace.js';
import { restAfter } from '../rows/runs.js';
import { widthOf } from '../format/key-groups.js';
import type { Reads } from '../shards/engine.js';
import type { StateKeys } from './stored-key.js';

/** A timer's time and key as they are stored, with a character for each byte. Ids sort by time, then by key. */
export type TimerId = string;

/** The earliest timers of one key group. */
interface Window {
  /** Every timer of the key group up to `readTo`, latest first. */
  ids: TimerId[];
  /** Later timers are only in RocksDB. Undefined if there are none. */
  readTo: TimerId | undefined;
}

/** How many timers of one state are held in memory, over all key groups. */
const HELD_TIMERS = 16384;

/** The states for which `loadTimers` is done. */
const loaded = new WeakSet<StateKeys>();

/**
 * Finds a state's earliest timer without reading RocksDB each time. Timers are sorted within each key group, so
 * this keeps the first few of each, and a tournament tree that says which group's is the earliest of all.
 * RocksDB holds every timer: the caller writes there, and reports each change here.
 */
export class TimerQueue {
  readonly #keyspace: Keyspace;
  readonly #keys: StateKeys;
  readonly #windowSize: number;
  readonly #windows: Window[];
  /**
   * The tree. Node N holds whichever group of nodes 2N and 2N + 1 has the earlier timer, so node 1 holds the
   * overall winner. With G groups, nodes G to 2G - 1 are the leaves.
   */
  readonly #winners: Int32Array;

  constructor(keyspace: Keyspace, keys: StateKeys) {
    const groups = widthOf(keyspace.range);
    this.#keyspace = keyspace;
    this.#keys = keys;
    this.#windowSize = windowSizeFor(groups);
    try {
      if (!keyspace.shards.isLocal() && !loaded.has(keys))
        keyspace.shards.loadBlocking(firstReads(keyspace, keys));
    } catch (error) {
      keyspace.failed(error);
    }
    this.#windows = Array.from({ length: groups }, (_, index) => this.#read(index, ''));
    this.#winners = new Int32Array(2 * groups);
    for (let index = 0; index < groups; index++) this.#winners[groups + index] = index;
    for (let node = groups - 1; node > 0; node--) this.#play(node);
  }

  earliest(): TimerId | undefined {
    return this.#windows[this.#winners[1]!]!.ids.at(-1);
  }

  added(keyGroup: number, id: TimerId): void {
    const index = keyGroup - this.#keyspace.range.start;
    const window = this.#windows[index]!;
    if (window.readTo !== undefined && id > window.readTo) return;
    const { ids } = window;
    const at = positionOf(ids, id);
    if (ids[at] === id) return;
    ids.splice(at, 0, id);
    if (at === ids.length - 1) this.#replay(index);
    if (ids.length > 2 * this.#windowSize) {
      ids.splice(0, this.#windowSize);
      window.readTo = ids[0];
    }
  }

  removed(keyGroup: number, id: TimerId): void {
    const index = keyGroup - this.#keyspace.range.start;
    const { ids, readTo } = this.#windows[index]!;
    const at = positionOf(ids, id);
    if (ids[at] !== id) return;
    // Reading on from `readTo` also skips the tombstones of the timers that have fired.
    if (ids.length === 1 && readTo !== undefined) this.#windows[index] = this.#read(index, readTo);
    ids.splice(at, 1);
    if (at === ids.length) this.#replay(index);
  }

  #read(index: number, after: TimerId): Window {
    const group = this.#keys.inGroup(this.#keyspace.range.start + index);
    const run = restAfter(group, Buffer.concat([group.prefix, Buffer.from(after, 'latin1')]));
    const { rows, finished } = this.#keyspace.scansOf(run.prefix).read(run, this.#windowSize, false);
    const ids: TimerId[] = [];
    for (let at = rows.length - 2; at >= 0; at -= 2)
      ids.push(rows[at]!.toString('latin1', this.#keys.restAt));
    return { ids, readTo: finished ? undefined : ids[0] };
  }

  /** Updates the tree after a group's earliest timer has changed. */
  #replay(index: number): void {
    for (let node = (this.#windows.length + index) >> 1; node > 0; node >>= 1) this.#play(node);
  }

  #play(node: number): void {
    const left = this.#winners[2 * node]!;
    const right = this.#winners[2 * node + 1]!;
    const leftId = this.#windows[left]!.ids.at(-1);
    const rightId = this.#windows[right]!.ids.at(-1);
    this.#winners[node] = leftId !== undefined && (rightId === undefined || leftId < rightId) ? left : right;
  }
}

function windowSizeFor(groups: number): number {
  return Math.min(512, Math.max(4, Math.floor(HELD_TIMERS / groups)));
}

/** Fetches from remote shards what a new queue reads, off the event loop. */
export async function loadTimers(keyspace: Keyspace, keys: StateKeys): Promise<void> {
  if (!loaded.has(keys)) await keyspace.shards.load(firstReads(keyspace, keys));
  loaded.add(keys);
}

function firstReads({ range }: Keyspace, keys: StateKeys): Reads {
  const rows = windowSizeFor(widthOf(range));
  const runs = Array.from({ length: widthOf(range) }, (_, index) => ({
    ...keys.inGroup(range.start + index),
    rows,
  }));
  return { keys: [], runs };
}

/** Where `id` is, or belongs, in `ids`, which are sorted latest first. */
function positionOf(ids: readonly TimerId[], id: TimerId): number {
  let low = 0;
  for (let high = ids.length; low < high;) {
    const middle = (low + high) >> 1;
    if (ids[middle]! > id) low = middle + 1;
    else high = middle;
  }
  return low;
}
