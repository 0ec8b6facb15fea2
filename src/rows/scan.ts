// Goes through many rows, to read them or to delete them: those of one run, or of a state in every owned key group.
import { boundsOf, readKeyGroup } from '../format/key-encoding.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import {
  contains,
  groupOfRun,
  isEmpty,
  isOfState,
  overlap,
  restAfter,
  type Run,
  type StateKeys,
} from '../format/rows.js';
import type { Bounds, RowIterator, Rows } from '../shards/engine.js';
import type { Keyspace } from './keyspace.js';

export const SKIP: unique symbol = Symbol('skip');

/** Turns a row into an item, or into SKIP. */
type Step<T> = (storedKey: Buffer, storedValue: Buffer, cursor: Cursor) => T | typeof SKIP;

/** The items in one run, as they are now. */
export function scanRun<T>(keyspace: Keyspace, run: Run, step: Step<T>): Iterable<T> {
  const group = groupOfRun(run);
  keyspace.flushGroup(group);
  keyspace.load[group]!++;
  return new Scan(keyspace, [new Cursor(keyspace, run)], (storedKey, storedValue, cursor) => {
    // To end early would pass the rest off as absent.
    if (!keyspace.shards.owns(group)) throw keyspace.notOwned('The key that is being read', group);
    return step(storedKey, storedValue, cursor);
  });
}

/**
 * The items of one state over every owned key group, as they are now. Each key group is read by itself, so
 * the scan never steps through the rows or tombstones of the states that lie between.
 */
export function scanState<T>(keyspace: Keyspace, keys: StateKeys, step: Step<T>): Iterable<T> {
  const cursors = keyspace.flushedParts().map(({ start, end }) => {
    const later = new GroupWalk(keyspace, { start: start + 1, end });
    return new Cursor(keyspace, keys.inGroup(start), { keys, later });
  });
  // A rescale may have taken a key group since the scan began.
  return new Scan(keyspace, cursors, (storedKey, storedValue, cursor) =>
    keyspace.shards.owns(readKeyGroup(storedKey)) ? step(storedKey, storedValue, cursor) : SKIP,
  );
}

function closeAll(cursors: Cursor[]): void {
  for (const cursor of cursors.splice(0)) cursor.close();
}

/** Closes the cursors of a scan that was dropped without being finished or broken off. */
const abandoned = new FinalizationRegistry(closeAll);

class Scan<T> implements IterableIterator<T> {
  readonly #keyspace: Keyspace;
  readonly #cursors: Cursor[];
  readonly #step: Step<T>;
  readonly #registered: boolean;
  /** After a failure the scan is closed. It goes on failing, since to end would pass the rest off as absent. */
  #failure: unknown;

  constructor(keyspace: Keyspace, cursors: Cursor[], step: Step<T>) {
    this.#keyspace = keyspace;
    this.#cursors = cursors;
    this.#step = step;
    this.#registered = cursors.some((cursor) => cursor.isOpen);
    if (this.#registered) abandoned.register(this, cursors, this);
  }

  [Symbol.iterator](): this {
    return this;
  }

  next(): IteratorResult<T> {
    if (this.#failure) this.#keyspace.failed(this.#failure);
    try {
      for (let cursor; (cursor = this.#cursors[0]); this.#cursors.shift()) {
        this.#keyspace.assertUsable();
        const value = cursor.next(this.#step);
        if (value !== SKIP) return { done: false, value };
      }
    } catch (error) {
      this.return();
      this.#keyspace.failed((this.#failure = error));
    }
    return this.return();
  }

  return(): IteratorResult<T> {
    closeAll(this.#cursors);
    // The registry only lets go between turns of the event loop, so a long loop of scans would fill memory.
    if (this.#registered) abandoned.unregister(this);
    return { done: true, value: undefined };
  }
}

const FIRST_ROWS = 32;
const ROWS_AFTER_SEEK = 4;
const MAX_ROWS = 1024;
/** Each new read loads a block from every table file again, which is too slow when values are this large. */
const LARGE_VALUE_BYTES = 64 * 1024;
const LARGE_BATCHES_BEFORE_PINNING = 4;

/**
 * Walks a run as it was when the cursor was made, in batches that grow. Given a `state`, it goes on
 * through that state's runs in the later key groups of the same part.
 *
 * Each batch is a read of its own that starts after the last row, so the cursor holds nothing in RocksDB.
 * That shows the past only while the unread rows do not change, so `pin` is called before one does. From
 * then on the cursor reads from a native iterator, which keeps the old rows.
 */
export class Cursor {
  readonly #keyspace: Keyspace;
  readonly #firstGroup: number;
  readonly #state: { readonly keys: StateKeys; readonly later: GroupWalk } | undefined;
  /** Where the last run ends. */
  readonly #end: Buffer;
  /** The unread part of the current run. Undefined when all has been read. */
  #rest: Run | undefined;
  #iterator: RowIterator | undefined;
  /** Why pinning failed. The reader hears of it, and the write that set it off goes ahead. */
  #failure: Error | undefined;
  #rows: Buffer[] = [];
  #at = 0;
  #batchRows = FIRST_ROWS;
  #largeBatches = 0;

  constructor(keyspace: Keyspace, run: Run, state?: { keys: StateKeys; later: GroupWalk }) {
    this.#keyspace = keyspace;
    this.#firstGroup = groupOfRun(run);
    this.#state = state;
    this.#rest = run;
    this.#end = state ? state.keys.inGroup(state.later.end - 1).lt : run.lt;
    // Most maps and lists end within one batch, and then nothing needs to watch over the cursor.
    if (!state) this.#read(run);
    if (this.#rest) keyspace.watch(this.#firstGroup, this);
  }

  /** Whether it has more to read, and so has to be closed if it is left. */
  get isOpen(): boolean {
    return this.#rest !== undefined;
  }

  /** The next item that `step` makes of a row, or SKIP if the rows end first. */
  next<T>(step: Step<T>): T | typeof SKIP {
    for (;;) {
      while (this.#at < this.#rows.length) {
        const at = this.#at;
        this.#at += 2;
        const item = step(this.#rows[at]!, this.#rows[at + 1]!, this);
        if (item !== SKIP) return item;
      }
      if (this.#failure) throw this.#failure;
      if (!this.#rest) return SKIP;
      this.#read(this.#rest);
    }
  }

  /** For a step: moves forward to the first key at or above `target`, which is in the run of the step's row. */
  seek(target: Buffer): void {
    const start = this.#at - 2;
    while (this.#at < this.#rows.length && this.#rows[this.#at]!.compare(target) < 0) this.#at += 2;
    const rest = this.#rest;
    if (this.#at < this.#rows.length || !rest || target.compare(rest.gte) <= 0) return;
    this.#rest = { ...rest, gte: target };
    // Where seeks skip many rows, most of a large batch would be read for nothing.
    if (this.#at - start >= 2 * ROWS_AFTER_SEEK) this.#batchRows = ROWS_AFTER_SEEK;
  }

  willRead(storedKey: Uint8Array): boolean {
    const { prefix, gte } = this.#rest!;
    return isOfState(prefix, storedKey) && contains({ gte, lt: this.#unreadEnd() }, storedKey);
  }

  mayRead(bounds: Bounds): boolean {
    return overlap({ gte: this.#rest!.gte, lt: this.#unreadEnd() }, bounds);
  }

  /** Makes it safe from all later writes. It never throws. */
  pin(): void {
    if (this.#iterator || !this.#rest) return;
    this.#keyspace.unwatch(this.#firstGroup, this);
    const { gte, reverse } = this.#rest;
    const unread = { gte, lt: this.#unreadEnd(), reverse };
    try {
      if (isEmpty(unread)) this.#rest = undefined;
      else this.#iterator = this.#keyspace.shardOf(gte).iterator(unread);
    } catch (error) {
      this.#failure = error as Error;
    }
  }

  close(): void {
    this.#release();
    this.#rows = [];
  }

  #read(rest: Run): void {
    const { rows, finished, nextGroup } = this.#batchOf(rest);
    this.#rows = rows;
    this.#at = 0;
    if (rows.length === 2 * this.#batchRows) this.#batchRows = Math.min(MAX_ROWS, 2 * this.#batchRows);
    this.#rest = finished ? this.#runAfter(rest, nextGroup) : restAfter(rest, rows.at(-2)!);
    if (!this.#rest) this.#release();
    const isLarge = rows.length > 0 && rows.at(-1)!.length > LARGE_VALUE_BYTES;
    if (isLarge && ++this.#largeBatches === LARGE_BATCHES_BEFORE_PINNING) this.pin();
  }

  #batchOf(rest: Run): Batch {
    if (!this.#iterator || isEmpty(rest)) return this.#keyspace.readWritten(rest, this.#batchRows, true);
    // The rows of a lost key group would only be passed over, and the store may no longer have them.
    if (this.#state && !this.#keyspace.shards.owns(groupOfRun(rest))) return { rows: [], finished: true };
    return readPinned(this.#iterator, rest, this.#batchRows);
  }

  #runAfter(run: Run, nextGroup = 0): Run | undefined {
    if (!this.#state) return undefined;
    const { keys, later } = this.#state;
    // The walk goes by the rows of the present, which a pinned cursor has left behind.
    const group = this.#iterator ? Math.max(groupOfRun(run) + 1, nextGroup) : later.next();
    return group !== undefined && group < later.end ? keys.inGroup(group) : undefined;
  }

  #unreadEnd(): Buffer {
    return this.#rest!.reverse ? this.#rest!.lt : this.#end;
  }

  #release(): void {
    this.#keyspace.unwatch(this.#firstGroup, this);
    this.#iterator?.close();
    this.#iterator = this.#rest = undefined;
  }
}

interface Batch extends Rows {
  /** The key groups between this batch's and this one are known to be empty. */
  nextGroup?: number;
}

/** The iterator may span several key groups, so it can return other rows from beyond the end of `run`. */
function readPinned(iterator: RowIterator, run: Run, limit: number): Batch {
  if (!run.reverse) iterator.seek(run.gte);
  const { rows, finished } = iterator.next(limit);
  const beyond = rows.findIndex((key, at) => at % 2 === 0 && key.compare(run.lt) >= 0);
  if (beyond < 0) return { rows, finished, nextGroup: Infinity };
  return { rows: rows.slice(0, beyond), finished: true, nextGroup: readKeyGroup(rows[beyond]!) };
}

/** With no more key groups than this, reading each of them takes a few milliseconds. */
const FEW_KEY_GROUPS = 1024;
const MAX_GROUPS_PER_PROBE = 256;

/**
 * Counts through the key groups of a part. In a job with very many, it leaves out those that hold no row of any
 * state. It finds them by a probe, which asks for the next row of the shard. A probe steps over the tombstones of all
 * states, so where probes find nothing to leave out they become rarer. They see no write that still waits.
 */
export class GroupWalk {
  readonly end: number;
  readonly #keyspace: Keyspace;
  #group: number;
  #probeAt: number;
  #groupsPerProbe = 1;

  constructor(keyspace: Keyspace, { start, end }: KeyGroupRange) {
    this.end = end;
    this.#keyspace = keyspace;
    this.#group = start;
    this.#probeAt = keyspace.keyGroups > FEW_KEY_GROUPS ? start : end;
  }

  /** Where `next` will look for a row, if it has to. */
  get probe(): Bounds | undefined {
    const start = this.#group;
    return start === this.#probeAt && start < this.end ? boundsOf({ start, end: this.end }) : undefined;
  }

  next(): number | undefined {
    const { probe } = this;
    if (probe) {
      const [first] = this.#keyspace.attempt(
        () => this.#keyspace.shardOf(probe.gte).query(probe, 1, false).rows,
      );
      const found = first ? readKeyGroup(first) : this.end;
      this.#groupsPerProbe =
        found > this.#group ? 1 : Math.min(MAX_GROUPS_PER_PROBE, 2 * this.#groupsPerProbe);
      this.#group = found;
      this.#probeAt = found + this.#groupsPerProbe;
    }
    return this.#group < this.end ? this.#group++ : undefined;
  }
}

/** A state's run in each owned key group that may have rows of it. */
export function* runsOf(keyspace: Keyspace, keys: StateKeys): Generator<Run> {
  for (const part of keyspace.flushedParts()) {
    const walk = new GroupWalk(keyspace, part);
    for (let group; (group = walk.next()) !== undefined;) yield keys.inGroup(group);
  }
}

/**
 * Up to this many rows in all are deleted one by one. A range tombstone is quicker to write, but it costs a
 * walk through the whole row cache, and each one in a memtable slows every scan of its shard.
 */
const POINT_DELETES = 8192;
const MIN_POINT_DELETES_PER_RUN = 512;
/** Of the keys that are gathered before a range tombstone is chosen. */
const MAX_KEY_BYTES = 4 * 2 ** 20;

/** Deletes the rows of some runs, of which no two are in the same key group. If the store fails, it deletes none. */
export function clearRuns(keyspace: Keyspace, state: string, runs: readonly Run[]): void {
  const byRange = keyspace.canDeleteRanges && !keyspace.supervisor?.undoOf(state);
  const limit = Math.max(MIN_POINT_DELETES_PER_RUN, Math.floor(POINT_DELETES / runs.length));
  /** Returns false, having deleted nothing, if the run is too large to be deleted key by key. */
  const deleteKeys = (run: Run, isDryRun: boolean): boolean => {
    for (let rest: Run | undefined = run; rest;) {
      const found = gatherKeys(keyspace, rest, limit);
      if (found.rest && byRange) return false;
      for (const key of isDryRun ? [] : found.keys) {
        keyspace.saveForUndo(state, key, key.length);
        keyspace.delete(key, key.length);
      }
      rest = found.rest;
    }
    return true;
  };
  // What was once read of a remote shard stays local, so after a dry run the store is no longer needed.
  if (!keyspace.shards.isLocal()) for (const run of runs) deleteKeys(run, true);
  const large = runs.filter((run) => !deleteKeys(run, false));
  if (large.length > 0) keyspace.deleteRanges(large);
}

function gatherKeys(keyspace: Keyspace, run: Run, limit: number): { keys: Buffer[]; rest: Run | undefined } {
  const keys: Buffer[] = [];
  let rest = run;
  for (let bytes = 0; keys.length <= limit && bytes < MAX_KEY_BYTES;) {
    const { rows, finished } = keyspace.read(rest, limit + 1 - keys.length, false);
    for (let at = 0; at < rows.length; at += 2) {
      keys.push(rows[at]!);
      bytes += rows[at]!.length;
    }
    if (finished) return { keys, rest: undefined };
    rest = restAfter(rest, keys.at(-1)!);
  }
  return { keys, rest };
}
