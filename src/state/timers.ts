// Timer state. RocksDB holds every timer, sorted by time within each key group. A queue in memory knows the first few
// of each group, so that the earliest of all is found without a read.
import { describe, invalid } from '../base/errors.js';
import { readKeyGroup } from '../format/key-encoding.js';
import { groupsIn, groupsOf, type Key, type KeyGroupRange } from '../format/key-groups.js';
import { groupOfRun, NEVER, restAfter, scratch, type StateKeys, textOf } from '../format/rows.js';
import type { Keyspace } from '../rows/keyspace.js';
import { GroupWalk, runsOf, scanState } from '../rows/scan.js';
import type { Reads } from '../shards/engine.js';
import type { StateRegistry } from './registry.js';
import type { Timers } from './types.js';

type Timer<K> = { key: K; time: number };

const NO_PAYLOAD = new Uint8Array(0);

export function timerState<K extends Key>(registry: StateRegistry, keys: StateKeys): Timers<K> {
  const { keyspace, catalog, timerQueues } = registry;
  const { name, restAt } = keys;

  const timerIn = (storedKey: Buffer): Timer<K> => ({
    key: keys.keyIn(storedKey) as K,
    time: keys.placeIn(storedKey) as number,
  });

  /** Builds the timer's stored key in `scratch`, and returns its length. */
  function beforeChange(key: K, time: number): number {
    if (!Number.isSafeInteger(time))
      throw invalid(`A timer's time must be a safe integer, not ${describe(time)}`);
    keyspace.assertWritable(name);
    return keys.writeRow(key, time);
  }

  /** Taking a change back through `set` and `delete` keeps the queue in step. */
  function saveForUndo(length: number): void {
    const undo = keyspace.supervisor?.undoOf(name);
    if (!undo) return;
    const { key, time } = timerIn(scratch);
    undo.push(keyspace.get(scratch, length) ? () => timers.set(key, time) : () => timers.delete(key, time));
  }

  /** It reads nothing, so a failure of the store cannot come between deleting a timer and yielding it. */
  function remove(length: number, id?: TimerId): void {
    saveForUndo(length);
    keyspace.delete(scratch, length);
    timerQueues.find(name)?.removed(readKeyGroup(scratch), id ?? scratch.toString('latin1', restAt, length));
  }

  /** Builds the stored key of the earliest timer in `scratch`, and returns its id. */
  function writeEarliest(): TimerId | undefined {
    keyspace.assertUsable();
    const window = catalog.get(name)?.kind === 'timers' ? timerQueues.open(keys).earliest() : undefined;
    if (!window) return undefined;
    const id = startOf(window);
    scratch.write(id, keys.writePrefix(window.group), 'latin1');
    return id;
  }

  function takeDue(until: number): Timer<K> | undefined {
    const id = writeEarliest();
    if (id === undefined) return undefined;
    const timer = timerIn(scratch);
    if (timer.time > until) return undefined;
    keyspace.assertWritable(name);
    remove(restAt + id.length, id);
    return timer;
  }

  const timers: Timers<K> = {
    set(key, time) {
      const length = beforeChange(key, time);
      catalog.list(name, 'timers'); // Writing to a dropped state lists it anew.
      saveForUndo(length);
      keyspace.put(scratch, length, NO_PAYLOAD, NEVER);
      timerQueues.find(name)?.added(readKeyGroup(scratch), scratch.toString('latin1', restAt, length));
    },
    delete: (key, time) => remove(beforeChange(key, time)),
    peek: () => (writeEarliest() === undefined ? undefined : timerIn(scratch)),
    due(time) {
      if (typeof time !== 'number' || Number.isNaN(time))
        throw invalid(`due takes a number, not ${describe(time)}`);
      keyspace.assertUsable();
      return new DueTimers(takeDue, time);
    },
    entries: () => scanState(keyspace, keys, timerIn),
  };
  return timers;
}

/** Not a generator, which after a failure would say that no more timers are due. */
class DueTimers<K extends Key> implements IterableIterator<Timer<K>> {
  readonly #takeDue: (until: number) => Timer<K> | undefined;
  #until: number;

  constructor(takeDue: (until: number) => Timer<K> | undefined, until: number) {
    this.#takeDue = takeDue;
    this.#until = until;
  }

  [Symbol.iterator](): this {
    return this;
  }

  next(): IteratorResult<Timer<K>> {
    const timer = this.#until === -Infinity ? undefined : this.#takeDue(this.#until);
    return timer ? { done: false, value: timer } : this.return();
  }

  return(): IteratorResult<Timer<K>> {
    this.#until = -Infinity;
    return { done: true, value: undefined };
  }
}

/** How many timers of one state are held in memory, over all key groups. */
const HELD_TIMERS = 16384;
/** Reads of one part of the key groups that are fetched at once. It bounds the memory in flight. */
const ROUND_READS = 512;

/** The queues of a backend's timer states. Each is built when it is first needed, so opening a state reads nothing. */
export class TimerQueues {
  readonly #keyspace: Keyspace;
  readonly #queues = new Map<string, TimerQueue>();
  /** The states for which `load` is done. */
  readonly #loaded = new Set<string>();

  constructor(keyspace: Keyspace) {
    this.#keyspace = keyspace;
  }

  find(name: string): TimerQueue | undefined {
    return this.#queues.get(name);
  }

  open(keys: StateKeys): TimerQueue {
    return this.#queues.get(keys.name) ?? this.#build(keys);
  }

  /** Call when the stored timers change from outside. */
  forget(name: string): void {
    this.#queues.delete(name);
    this.#loaded.delete(name);
  }

  /** Call when the backend has lost or gained key groups. */
  rescaled(gained: readonly KeyGroupRange[]): void {
    for (const queue of this.#queues.values()) queue.rescaled(gained);
    if (gained.length === 0 || this.#keyspace.shards.isLocal()) return;
    // A new queue fetches from remote shards in rounds, where an old one would wait for each key group in turn.
    this.#queues.clear();
    this.#loaded.clear();
  }

  /** Fetches from remote shards what new queues of these states read, off the event loop. */
  async load(states: readonly StateKeys[]): Promise<void> {
    const unloaded = states.filter(({ name }) => !this.#loaded.has(name));
    if (unloaded.length === 0) return;
    const { shards } = this.#keyspace;
    const { ranges } = shards;
    const loadPart = async (part: KeyGroupRange): Promise<void> => {
      for (const reads of this.#firstReads(unloaded, part)) {
        await shards.load(reads);
        this.#keyspace.assertUsable();
        if (shards.ranges !== ranges) return;
      }
    };
    await Promise.all(this.#keyspace.flushedParts().map(loadPart));
    if (shards.ranges !== ranges) return this.load(states);
    for (const { name } of unloaded) this.#loaded.add(name);
  }

  #build(keys: StateKeys): TimerQueue {
    const keyspace = this.#keyspace;
    const parts = !keyspace.shards.isLocal() && !this.#loaded.has(keys.name) ? keyspace.flushedParts() : [];
    for (const part of parts)
      for (const reads of this.#firstReads([keys], part))
        keyspace.attempt(() => keyspace.shards.loadBlocking(reads));
    const queue = new TimerQueue(keyspace, keys, this.#windowSize());
    this.#queues.set(keys.name, queue);
    return queue;
  }

  /** What new queues read in one part, in rounds. Each round must be fetched before the next is asked for. */
  *#firstReads(states: readonly StateKeys[], part: KeyGroupRange): Generator<Reads> {
    const walk = new GroupWalk(this.#keyspace, part);
    const rows = this.#windowSize();
    let runs: Reads['runs'][number][] = [];
    for (;;) {
      const { probe } = walk;
      if (probe) runs.push({ ...probe, rows: 1 });
      if (probe || runs.length >= ROUND_READS) {
        yield { keys: [], runs };
        runs = [];
      }
      const group = walk.next();
      if (group === undefined) break;
      for (const keys of states) runs.push({ ...keys.inGroup(group), rows });
    }
    yield { keys: [], runs };
  }

  #windowSize(): number {
    return Math.min(512, Math.max(4, Math.floor(HELD_TIMERS / groupsIn(this.#keyspace.shards.ranges))));
  }
}

/** A timer's time and key as they are stored, with a character for each byte. Ids sort by time, then by key. */
type TimerId = string;

/** The earliest timers of one key group. */
interface Window {
  readonly group: number;
  /** Every timer of the key group up to `readTo`, latest first. */
  ids: TimerId[];
  /** Later timers are only in RocksDB. Undefined if there are none. */
  readTo: TimerId | undefined;
  /** Its place in the heap. */
  at: number;
}

/** Finds a state's earliest timer. The caller writes to RocksDB, and reports each change here. */
class TimerQueue {
  readonly #keyspace: Keyspace;
  readonly #keys: StateKeys;
  readonly #windowSize: number;
  /** By key group. A group with no timer has no window. */
  readonly #windows = new Map<number, Window>();
  /** The same windows as a binary heap: none starts later than those at twice its place plus 1 and plus 2. */
  readonly #heap: Window[] = [];

  constructor(keyspace: Keyspace, keys: StateKeys, windowSize: number) {
    this.#keyspace = keyspace;
    this.#keys = keys;
    this.#windowSize = windowSize;
    for (const run of runsOf(keyspace, keys)) this.#readOn(this.#windowOf(groupOfRun(run)));
  }

  /** The window that starts with the earliest timer. If a read fails, the queue is as it was. */
  earliest(): Window | undefined {
    while (this.#heap[0]?.ids.length === 0) this.#readOn(this.#heap[0]);
    return this.#heap[0];
  }

  added(group: number, id: TimerId): void {
    const window = this.#windowOf(group);
    if (window.readTo !== undefined && id > window.readTo) return;
    const { ids } = window;
    const at = positionOf(ids, id);
    if (ids[at] === id) return;
    ids.splice(at, 0, id);
    if (at === ids.length - 1) this.#reorder(window);
    if (ids.length > 2 * this.#windowSize) {
      ids.splice(0, this.#windowSize);
      window.readTo = ids[0];
    }
  }

  removed(group: number, id: TimerId): void {
    const window = this.#windows.get(group);
    if (!window) return;
    const at = positionOf(window.ids, id);
    if (window.ids[at] !== id) return;
    window.ids.splice(at, 1);
    if (at === window.ids.length) this.#reorder(window);
  }

  /** A gained key group starts before every timer, so it is read when the earliest is next asked for. */
  rescaled(gained: readonly KeyGroupRange[]): void {
    const reset = (window: Window, readTo: TimerId | undefined): void =>
      this.#reorder(Object.assign(window, { ids: [], readTo }));
    for (const window of this.#windows.values())
      if (!this.#keyspace.shards.owns(window.group)) reset(window, undefined);
    for (const group of groupsOf(gained)) reset(this.#windowOf(group), '');
  }

  /** A new window is empty and last in the heap, until the caller fills and reorders it. */
  #windowOf(group: number): Window {
    let window = this.#windows.get(group);
    if (window) return window;
    window = { group, ids: [], readTo: undefined, at: this.#heap.length };
    this.#windows.set(group, window);
    this.#heap.push(window);
    return window;
  }

  /** Fills an empty window. Reading on from `readTo` also skips the tombstones of the timers that have fired. */
  #readOn(window: Window): void {
    const all = this.#keys.inGroup(window.group);
    const run = restAfter(all, Buffer.concat([all.prefix, Buffer.from(window.readTo ?? '', 'latin1')]));
    const { rows, finished } = this.#keyspace.read(run, this.#windowSize, false);
    for (let at = rows.length - 2; at >= 0; at -= 2) window.ids.push(textOf(rows[at]!, this.#keys.restAt));
    window.readTo = finished ? undefined : window.ids[0];
    this.#reorder(window);
  }

  /** Moves a window to its place after its start has changed, or removes it if its key group has no more timers. */
  #reorder(window: Window): void {
    const heap = this.#heap;
    let { at } = window;
    if (window.ids.length === 0 && window.readTo === undefined) {
      this.#windows.delete(window.group);
      window = heap.pop()!;
      if (at === heap.length) return;
    }
    const start = startOf(window);
    for (let above; at > 0 && start < startOf(heap[(above = (at - 1) >> 1)]!); at = above)
      (heap[at] = heap[above]!).at = at;
    for (let below; (below = 2 * at + 1) < heap.length; at = below) {
      if (below + 1 < heap.length && startOf(heap[below + 1]!) < startOf(heap[below]!)) below++;
      if (start <= startOf(heap[below]!)) break;
      (heap[at] = heap[below]!).at = at;
    }
    (heap[at] = window).at = at;
  }
}

/** No timer of the window's key group is earlier than this. */
function startOf({ ids, readTo }: Window): TimerId {
  return ids.length > 0 ? ids[ids.length - 1]! : readTo!;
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
