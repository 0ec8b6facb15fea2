// Reads and writes a backend's rows by stored key. A write goes into the row cache, where it is pending until a
// batch, a scan or a barrier hands it to its shard. A read of one row asks the cache first.
//
// A key is passed as a buffer and a length, so that callers can build every key in one reused buffer. Nothing here
// remembers which key groups the backend owns: that is the layout's to say.
import { publish } from '../base/diagnostics.js';
import { backendClosed, describe, invalid, KeyGroupsError } from '../base/errors.js';
import { readKeyGroup } from '../format/key-encoding.js';
import {
  formatRange,
  groupsOf,
  hashKey,
  intersectAll,
  type Key,
  type KeyGroupRange,
  split,
  widthOf,
} from '../format/key-groups.js';
import {
  keysAround,
  deadlineOf,
  payloadAt,
  groupOfRun,
  isEmpty,
  type Run,
  storedLength,
  writeValue,
} from '../format/rows.js';
import type { Rows } from '../shards/engine.js';
import type { Layout, Shard } from '../shards/layout.js';
import { type RowSink, SLOTS, unpackRows, USUAL_SLOTS } from '../shards/write-behind.js';
import { ABSENT, copyOf, type Located, RowCache, UNKNOWN } from './row-cache.js';
import { type RowSource, RunIndexes } from './run-indexes.js';
import type { Cursor } from './scan.js';

interface KeyspaceOptions {
  readonly dir: string;
  readonly keyGroups: number;
  /** How many cells the job-wide shard grid has. */
  readonly cells: number;
  readonly cacheBytes: number;
  readonly writeBackRows: number;
  /** Told of every row as it is handed to a shard. It must not throw or use the keyspace. */
  readonly log: RowSink | undefined;
}

/** Set by a runtime that lends a backend to its users' code, and checkpoints between their calls. */
export interface Supervisor {
  /** While it is false the state can only be read, and opening or reading it leaves no trace. */
  mayChange(state: string): boolean;
  /** While changes to the state may have to be taken back: where each adds the step that does so. */
  undoOf(state: string): (() => void)[] | undefined;
  /** Throws if the caller may not close or snapshot the backend. */
  assertMayManage(): void;
  /** Hears of a call that failed, which its caller may catch with half of a change made. */
  onFailure(error: unknown): void;
  /** If set, sweeps go by this time and do not ask the backend's clock. */
  readonly sweepTime: number | undefined;
}

/** The writes that wait and the scans that are open in one cell of the grid, which as a rule is one shard. */
interface Cell {
  readonly range: KeyGroupRange;
  /** Rows that are written as soon as there are `batchRows` of them. */
  readonly batch: RowQueue;
  readonly batchRows: number;
  /** Rows that are written again and again. They wait for a barrier or a scan, absorbing writes meanwhile. */
  readonly held: RowQueue;
  readonly scans: Set<Cursor>;
}

/** What the indexes of runs may take, beside the row cache and as a share of its size. */
const INDEX_SHARE = 0.25;
/** How many rows may wait in the whole job. A checkpoint's barrier has to write them, so this bounds its pause. */
const PENDING_ROWS = 2048;
const MIN_BATCH_ROWS = 64;
/** How many bytes may wait in one backend. */
const PENDING_BYTES = 2 ** 20;
/** A write ends at this many rows, or with the row that takes it past this size. A barrier may wait for several. */
const WRITE_ROWS = 128;
const WRITE_BYTES = 32 * 1024;
const STALL_MS = 50;
/**
 * A range read loads, from every table, the block with the first key at or after its start. If that holds a huge value,
 * it is too large to stay in the block cache, and slows the reads of other states. So such a value is written between
 * two tombstones, where those reads stop instead. The key of the first is long enough to end RocksDB's block.
 */
const FENCED_BYTES = 2 ** 20;
const FENCE_KEY_BYTES = 8192;
/** Every write is compared with every watched scan of its cell, so past this many the oldest is pinned. */
const MAX_WATCHED = 16;

export class Keyspace {
  readonly dir: string;
  readonly keyGroups: number;
  readonly shards: Layout;
  readonly cache: RowCache;
  readonly counts = { reads: 0, cacheHits: 0, writes: 0, keysExpired: 0, stalls: 0, stallMs: 0 };
  /** Reads and writes, by key group. */
  readonly load: Float64Array;
  /** The highest checkpoint id of any barrier so far. */
  #barrierId = 0;
  /** How many times rows were handed to a shard. */
  batches = 0;
  supervisor: Supervisor | undefined;
  log: RowSink | undefined;
  /** By key group, the checkpoint id from which on all have its last write. Infinity until the next barrier. */
  readonly #savedFrom: Float64Array;
  /** The key groups that were lost, and may still have rows in the cache. */
  readonly #stale = new Set<number>();
  readonly #cells: readonly Cell[];
  /** By key group, its cell's index. */
  readonly #cellAt: Uint16Array;
  readonly #indexes: RunIndexes;
  /** Room for the rows of one write. */
  readonly #packed: Int32Array;
  /** How many more rows may be held back. */
  #roomToHold: number;
  #unusable: KeyGroupsError | undefined;

  constructor(shards: Layout, { dir, keyGroups, cells, cacheBytes, writeBackRows, log }: KeyspaceOptions) {
    this.dir = dir;
    this.keyGroups = keyGroups;
    this.shards = shards;
    this.cache = new RowCache(cacheBytes, () => this.flush());
    this.load = new Float64Array(keyGroups);
    this.#savedFrom = new Float64Array(keyGroups);
    this.log = log;
    this.#cells = split({ start: 0, end: keyGroups }, cells).map((range) => {
      const batchRows = Math.max(MIN_BATCH_ROWS, Math.floor((PENDING_ROWS * widthOf(range)) / keyGroups));
      return { range, batch: new RowQueue(), batchRows, held: new RowQueue(), scans: new Set() };
    });
    this.#cellAt = new Uint16Array(keyGroups);
    this.#cells.forEach(({ range }, index) => this.#cellAt.fill(index, range.start, range.end));
    this.#indexes = new RunIndexes(INDEX_SHARE * cacheBytes);
    this.#packed = new Int32Array((WRITE_BYTES + this.cache.maxRowBytes) >> 2);
    this.#roomToHold = writeBackRows;
  }

  /** Throws if the backend is closed, or lost a write. */
  assertUsable(): void {
    const error = this.#unusable;
    if (!error) return;
    const { code, message, cause } = error;
    this.failed(new KeyGroupsError(code, message, cause ? { cause } : undefined));
  }

  /** Throws the error, after telling the supervisor. Every failure of the store or the disk passes here. */
  readonly failed = (error: unknown): never => {
    this.supervisor?.onFailure(error);
    throw error;
  };

  /** Runs a read of the shards, and passes its failure to `failed`. */
  attempt<T>(read: () => T): T {
    try {
      return read();
    } catch (error) {
      return this.failed(error);
    }
  }

  isReadOnly(state: string): boolean {
    return this.supervisor?.mayChange(state) === false;
  }

  /** Call before every change to a state. */
  assertWritable(state: string): void {
    if (!this.isReadOnly(state)) return;
    this.assertUsable();
    throw invalid(
      `The state ${describe(state)} can be changed only while its partition's handler, onTick or onOpen runs; change it there, and await whatever does`,
    );
  }

  /** Call before a row of the state is written or deleted. */
  saveForUndo(state: string, key: Buffer, keyLength: number): void {
    const undo = this.supervisor?.undoOf(state);
    if (!undo) return;
    const storedKey = copyOf({ bytes: key, start: 0, end: keyLength });
    const found = this.get(storedKey, keyLength);
    if (!found) return void undo.push(() => this.delete(storedKey, keyLength));
    const value = copyOf(found);
    undo.push(() =>
      this.put(storedKey, keyLength, value.subarray(payloadAt(value, 0)), deadlineOf(value, 0)),
    );
  }

  /** Throws INVALID for a key that the backend does not own. The other methods take only keys that it does. */
  groupOf(key: Key): number {
    const group = hashKey(key) % this.keyGroups;
    if (!this.shards.owns(group)) throw this.notOwned(`The key ${describe(key)}`, group);
    return group;
  }

  notOwned(what: string, group: number): Error {
    this.assertUsable();
    return invalid(
      `${what} is in key group ${group}, outside this backend's ${formatRange(this.shards.ranges)}; route keys with subtaskOf()`,
    );
  }

  /** Flushes for a barrier. If ids do not rise, a checkpoint with one of the higher ones lacks the latest writes. */
  barrier(checkpointId: number): void {
    this.flush();
    const savedFrom = Math.max(checkpointId, this.#barrierId + 1);
    this.#barrierId = Math.max(checkpointId, this.#barrierId);
    for (let group = 0; (group = this.#savedFrom.indexOf(Infinity, group)) >= 0;)
      this.#savedFrom[group] = savedFrom;
  }

  /** The first of these key groups that has a write which that checkpoint lacks. */
  writtenAfter(checkpointId: number, ranges: readonly KeyGroupRange[]): number | undefined {
    return groupsOf(ranges).find((group) => this.#savedFrom[group]! > checkpointId);
  }

  /** Call before the backend stops owning these key groups. A scan that has begun on them can then pass over them. */
  willLose(ranges: readonly KeyGroupRange[]): void {
    if (ranges.length === 0) return; // A failed rescale must be able to take groups back after a write has failed.
    this.flush();
    for (const { range, scans } of this.#cells)
      if (intersectAll([range], ranges).length > 0) for (const scan of scans) scan.pin();
    for (const group of groupsOf(ranges)) this.#stale.add(group);
  }

  /** Call before it begins to own these. Others may have changed them since it last did. */
  willGain(ranges: readonly KeyGroupRange[]): void {
    if (!groupsOf(ranges).some((group) => this.#stale.has(group))) return;
    this.cache.forget((group) => !this.shards.owns(group));
    this.#indexes.clear();
    this.#stale.clear();
  }

  shardOf(storedKey: Uint8Array): Shard {
    return this.shards.of(readKeyGroup(storedKey));
  }

  get(key: Buffer, keyLength: number): Located | undefined {
    this.assertUsable();
    this.counts.reads++;
    this.load[readKeyGroup(key)]!++;
    const cached = this.cache.get(key, keyLength);
    if (cached !== undefined) {
      this.counts.cacheHits++;
      return cached ?? undefined;
    }
    const bytes = this.getUncached(key.subarray(0, keyLength));
    this.cache.remember(key, keyLength, bytes);
    return bytes && { bytes, start: 0, end: bytes.length };
  }

  put(key: Buffer, keyLength: number, payload: Uint8Array, deadline: number): void {
    this.assertUsable();
    const length = storedLength(payload, deadline);
    if (length > this.cache.maxValueBytes) return this.#putLarge(key, keyLength, payload, deadline);
    const row = this.cache.reserve(key, keyLength, length);
    const table = this.cache.young;
    writeValue(table.bytes, table.valueAt(row), payload, deadline);
    const group = readKeyGroup(key);
    this.#wrote(group);
    this.#enqueue(group, row, keyLength + length);
  }

  delete(key: Buffer, keyLength: number): void {
    this.deleteExpired(key, keyLength);
    this.#wrote(readKeyGroup(key));
  }

  /** It changes nothing that a read can see, so it is no load, and no reason to keep the key group. */
  deleteExpired(key: Buffer, keyLength: number): void {
    this.assertUsable();
    this.#enqueue(readKeyGroup(key), this.cache.reserve(key, keyLength, ABSENT), keyLength);
  }

  /** Reads a row that has no write waiting, such as one of `putUncached`, and leaves it out of the cache. */
  getUncached(storedKey: Buffer): Buffer | undefined {
    this.assertUsable();
    return this.attempt(() => this.shardOf(storedKey).get(storedKey));
  }

  /**
   * Writes past the cache, for bulk that is read once and would push out the rows that are in use. The cache must
   * have no value for the key, because that would be left as it is.
   */
  putUncached(storedKey: Buffer, payload: Uint8Array, deadline: number): void {
    this.assertUsable();
    const value = Buffer.allocUnsafe(storedLength(payload, deadline));
    writeValue(value, 0, payload, deadline);
    this.counts.writes++;
    this.#wrote(readKeyGroup(storedKey));
    const shard = this.shardOf(storedKey);
    this.#write(() => {
      this.#beforeWrite.add(storedKey, value);
      if (value.length >= FENCED_BYTES)
        for (const fence of keysAround(storedKey, FENCE_KEY_BYTES)) shard.add(fence, undefined);
      shard.add(storedKey, value);
      shard.write();
    });
  }

  /** Not with a changelog, which has no record for a range and has to hear of each key. */
  get canDeleteRanges(): boolean {
    return !this.log;
  }

  /** Deletes each run with a range tombstone. No two are in the same key group. */
  deleteRanges(runs: readonly Run[]): void {
    const byGroup = new Map(runs.map((run) => [groupOfRun(run), run]));
    for (const [group, run] of byGroup) {
      this.flushGroup(group);
      for (const scan of this.#cellOf(group).scans) if (scan.mayRead(run)) scan.pin();
      this.#wrote(group);
      this.#write(() => this.shards.of(group).deleteRange(run));
    }
    this.#indexes.cleared(byGroup);
    this.cache.cleared(byGroup);
  }

  /** The first rows of `run`. There may be fewer than `limit`, but at least one unless it is `finished`. */
  read(run: Run, limit: number, values: boolean): Rows {
    this.flushGroup(groupOfRun(run));
    return this.readWritten(run, limit, values);
  }

  /** Like `read`, but it sees no write that still waits. */
  readWritten(run: Run, limit: number, values: boolean): Rows {
    if (isEmpty(run)) return { rows: [], finished: true };
    return this.attempt(() => this.#indexes.read(this.#written, run, limit, values));
  }

  /** The owned key groups in order, in parts that each lie in one shard and one cell. It flushes them all. */
  flushedParts(): KeyGroupRange[] {
    const parts: KeyGroupRange[] = [];
    for (const range of this.shards.ranges) {
      for (let start = range.start; start < range.end; start = parts.at(-1)!.end) {
        this.flushGroup(start);
        parts.push({ start, end: this.endOfPart(start) });
      }
    }
    return parts;
  }

  endOfPart(group: number): number {
    const owned = this.shards.ranges.find(({ end }) => group < end)!;
    return Math.min(owned.end, this.shards.of(group).range.end, this.#cellOf(group).range.end);
  }

  /** Has the scan pinned before a write changes a row that it will read. It stays within this group's part. */
  watch(group: number, scan: Cursor): void {
    const { scans } = this.#cellOf(group);
    const [oldest] = scans;
    if (scans.size === MAX_WATCHED) oldest!.pin();
    scans.add(scan);
  }

  unwatch(group: number, scan: Cursor): void {
    this.#cellOf(group).scans.delete(scan);
  }

  /** How many scans have more to read, not counting those that hold a native iterator. */
  get watchedScans(): number {
    return this.#cells.reduce((sum, { scans }) => sum + scans.size, 0);
  }

  /** Hands every waiting write to RocksDB. */
  flush(): void {
    for (const { range } of this.#cells) this.flushGroup(range.start);
    this.#write(() => this.shards.all.forEach((shard) => shard.settle()));
  }

  /** Like `flush`, for a caller who needs only the log to have them. Another thread may write them later. */
  flushToLog(): void {
    for (const { range } of this.#cells) this.flushGroup(range.start, SLOTS);
  }

  /** Hands the shards the writes that wait in this key group's cell. */
  flushGroup(group: number, slots = 0): void {
    this.assertUsable();
    const cell = this.#cellOf(group);
    this.#roomToHold += cell.held.count;
    if (cell.batch.count > 0) this.#drain(cell, cell.batch, slots);
    if (cell.held.count > 0) this.#drain(cell, cell.held, slots);
  }

  /** Refuses all further use. Writes that are still waiting are dropped, like all since the last snapshot. */
  close(): void {
    this.#unusable = backendClosed(this.dir);
    this.cache.release();
    this.#indexes.clear();
  }

  #wrote(group: number): void {
    this.load[group]!++;
    this.#savedFrom[group] = Infinity;
  }

  #cellOf(group: number): Cell {
    return this.#cells[this.#cellAt[group]!]!;
  }

  readonly #written: RowSource = {
    get: (storedKey) => this.cache.getWritten(storedKey, (key) => this.shardOf(key).get(key)),
    query: (bounds, limit, values) => this.shardOf(bounds.gte).query(bounds, limit, values),
  };

  /** A value that is too large for the cache goes straight to its shard. */
  #putLarge(key: Buffer, keyLength: number, payload: Uint8Array, deadline: number): void {
    this.flushGroup(readKeyGroup(key)); // Otherwise an older write could land after this one.
    this.cache.reserve(key, keyLength, UNKNOWN); // This hides any older value in the cache.
    this.putUncached(key.subarray(0, keyLength), payload, deadline);
  }

  /** Takes a row of the cache's young table that has just been changed. */
  #enqueue(group: number, row: number, bytes: number): void {
    this.counts.writes++;
    const table = this.cache.young;
    if (table.isPending(row)) return;
    const cell = this.#cellOf(group);
    const { batch } = cell;
    const holds = this.#roomToHold > 0 && table.wasWritten(row);
    if (holds) this.#roomToHold--;
    table.markPending(row);
    (holds ? cell.held : batch).push(group, row, bytes);
    if (batch.count >= cell.batchRows || batch.bytes * this.shards.all.length > PENDING_BYTES)
      this.#drain(cell, batch, USUAL_SLOTS);
  }

  /**
   * A key has at most one pending row, so the order in which the queues are drained does not matter.
   * If nobody is waiting to read the rows, `slots` is how many batches may be left to the writer thread.
   */
  #drain(cell: Cell, queue: RowQueue, slots: number): void {
    const table = this.cache.young;
    const entries = queue.take();
    let at = 0;
    // The rows have left the queue, so failing to pack one loses writes just as failing to write them does.
    const writeSome = (): void => {
      const shard = this.shards.of(Math.floor(entries[at]! / GROUP_FACTOR));
      const beyondShard = shard.range.end * GROUP_FACTOR;
      const end = Math.min(entries.length, at + WRITE_ROWS);
      let [words, deletes] = [0, false];
      for (; at < end && entries[at]! < beyondShard && 4 * words < WRITE_BYTES; at++) {
        const row = entries[at]! >>> 0;
        if (!table.isPending(row)) continue; // A later row replaced it.
        table.clearPending(row);
        words = table.pack(row, this.#packed, words);
        deletes ||= table.valueLength(row) === ABSENT;
      }
      const rows = this.#packed.subarray(0, words);
      // The indexes count deletes even while there is none of them.
      if (deletes || cell.scans.size > 0 || !this.#indexes.isEmpty || this.log)
        unpackRows(rows, this.#beforeWrite);
      shard.writePacked(rows, slots);
    };
    while (at < entries.length) this.#write(writeSome);
  }

  /** Tells those who must know of a row before it is written. */
  readonly #beforeWrite: RowSink = {
    add: (key, value) => {
      const { scans } = this.#cellOf(readKeyGroup(key));
      if (scans.size > 0) for (const scan of scans) if (scan.willRead(key)) scan.pin();
      this.#indexes.wrote(key, !value);
      this.log?.add(key, value);
    },
  };

  /** Runs a write to a shard. If it fails the keyspace becomes unusable, and if it is slow that is reported. */
  #write(write: () => void): void {
    const start = performance.now();
    this.batches++;
    try {
      write();
    } catch (error) {
      // Writes that were accepted are lost, so no read or snapshot could be right from here on.
      this.#unusable = error as KeyGroupsError;
      this.failed(error);
    }
    const durationMs = performance.now() - start;
    if (durationMs < STALL_MS) return;
    this.counts.stalls++;
    this.counts.stallMs += durationMs;
    // Subscribers may use the backend, so they must not run in the middle of a write.
    queueMicrotask(() => publish('keygroups:stall', { dir: this.dir, durationMs }));
  }
}

const GROUP_FACTOR = 2 ** 32;

/** Rows of the cache's young table that wait to be written. */
class RowQueue {
  count = 0;
  bytes = 0;
  /** Each as `key group * GROUP_FACTOR + offset`, so that they sort by group. */
  #entries = new Float64Array(MIN_BATCH_ROWS);

  push(keyGroup: number, row: number, bytes: number): void {
    if (this.count === this.#entries.length) {
      const full = this.#entries;
      this.#entries = new Float64Array(2 * full.length);
      this.#entries.set(full);
    }
    this.#entries[this.count++] = keyGroup * GROUP_FACTOR + row;
    this.bytes += bytes;
  }

  /**
   * Empties the queue and returns its entries, of which `entry >>> 0` is the row. They are sorted by key group,
   * because RocksDB inserts a key faster when it is near the one before.
   */
  take(): Float64Array {
    const entries = this.#entries.subarray(0, this.count).sort();
    this.count = this.bytes = 0;
    return entries;
  }
}
