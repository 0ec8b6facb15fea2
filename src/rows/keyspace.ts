import { publish } from '../base/diagnostics.js';
import { backendClosed, KeyGroupsError } from '../base/errors.js';
import { readKeyGroup } from '../format/key-encoding.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import type { Shard, Layout } from '../shards/layout.js';
import type { RowSink } from '../shards/write-behind.js';
import { type Located, RowCache } from './row-cache.js';
import { ABSENT, UNKNOWN } from './row-table.js';
import { RunIndexes } from './run-indexes.js';
import type { Run } from './runs.js';
import { ShardScans } from './shard-scans.js';
import { storedLength, writeValue } from './stored-value.js';
import { BATCH_BYTES, type LaneHost, WriteLane } from './write-lane.js';

export interface KeyspaceOptions {
  readonly dir: string;
  readonly keyGroups: number;
  readonly cells: number;
  readonly log: RowSink | undefined;
  readonly cacheBytes: number;
  readonly writeBackRows: number;
}

/** Set by a runtime that lends a backend to its users' code, and checkpoints between their calls. */
export interface Supervisor {
  /** While it is false the state can only be read, and opening or reading it leaves no trace. */
  mayChange(state: string): boolean;
  /** Throws if the caller may not close, snapshot or compact the backend. */
  assertMayManage(): void;
  /** Hears of a call that failed, which its caller may catch with half of a change made. */
  onFailure(error: unknown): void;
  /** If set, sweeps go by this time and do not ask the backend's clock. */
  readonly sweepTime: number | undefined;
}

/** What the indexes of runs may take, beside the row cache and as a share of its size. */
const INDEX_SHARE = 0.25;
const STALL_MS = 50;

/**
 * Reads and writes a backend's rows, by stored key, through the row cache. A key is passed as a buffer and a
 * length, so that callers can build every key in one reused buffer. They only pass keys of owned key groups.
 */
export class Keyspace implements LaneHost {
  readonly dir: string;
  readonly keyGroups: number;
  readonly range: KeyGroupRange;
  readonly shards: Layout;
  readonly cache: RowCache;
  readonly packed: Int32Array;
  readonly counts = { reads: 0, cacheHits: 0, writes: 0, stalls: 0, stallMs: 0 };
  /** How many times rows were handed to a shard. */
  batches = 0;
  /**
   * Told of every row as it is handed to RocksDB, with no value for a delete. The bytes are only valid
   * during the call, which must not throw or use the keyspace.
   */
  readonly onWrite: ((storedKey: Uint8Array, storedValue: Uint8Array | undefined) => void) | undefined;
  supervisor: Supervisor | undefined;
  readonly #indexes: RunIndexes;
  readonly #lanes: readonly WriteLane[];
  /** Each key group's lane, from the start of the range. */
  readonly #laneOf: WriteLane[] = [];
  #unusable: KeyGroupsError | undefined;

  constructor(shards: Layout, { dir, keyGroups, log, ...budget }: KeyspaceOptions) {
    this.onWrite = log && ((key, value) => log.add(key, value));
    this.dir = dir;
    this.keyGroups = keyGroups;
    this.shards = shards;
    this.range = shards.range;
    this.cache = new RowCache(budget.cacheBytes, () => this.flush());
    this.packed = new Int32Array((BATCH_BYTES + this.cache.maxRowBytes) >> 2);
    this.#indexes = new RunIndexes(INDEX_SHARE * budget.cacheBytes);
    this.#lanes = shards.all.map(({ range }) => {
      const scans = new ShardScans(shards, range, this.cache, this.#indexes, this.failed);
      const lane = new WriteLane(this, scans, budget.writeBackRows);
      for (let group = range.start; group < range.end; group++) this.#laneOf.push(lane);
      return lane;
    });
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

  shardOf(storedKey: Uint8Array): Shard {
    return this.shards.of(readKeyGroup(storedKey));
  }

  get(key: Buffer, keyLength: number): Located | undefined {
    this.assertUsable();
    this.counts.reads++;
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
    this.#enqueue(key, row, keyLength + length);
  }

  delete(key: Buffer, keyLength: number): void {
    this.assertUsable();
    this.#enqueue(key, this.cache.reserve(key, keyLength, ABSENT), keyLength);
  }

  /** Reads a row that has no write waiting, such as one of `putUncached`, and leaves it out of the cache. */
  getUncached(storedKey: Buffer): Buffer | undefined {
    this.assertUsable();
    try {
      return this.shardOf(storedKey).get(storedKey);
    } catch (error) {
      return this.failed(error);
    }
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
    this.#lane(storedKey).writeNow(storedKey, value);
  }

  /** Deletes each run with a range tombstone. No two are in the same key group, and there is no `onWrite`. */
  deleteRanges(runs: readonly Run[]): void {
    for (const run of runs) {
      this.scansOf(run.prefix).beforeDeletingRange(run);
      this.write(() => this.shardOf(run.prefix).deleteRange(run));
    }
    const byGroup = new Map(runs.map((run) => [readKeyGroup(run.prefix), run]));
    this.#indexes.cleared(byGroup);
    this.cache.cleared(byGroup);
  }

  /** The range reads for the key's group, which from now on see every write made so far. */
  scansOf(storedKey: Uint8Array): ShardScans {
    this.settled(storedKey);
    return this.#lane(storedKey).scans;
  }

  /** The same for all key groups, in order. */
  allScans(): ShardScans[] {
    this.flush();
    return this.#lanes.map(({ scans }) => scans);
  }

  /** How many scans have more to read, not counting those that hold a native iterator. */
  get watchedScans(): number {
    return this.#lanes.reduce((sum, { scans }) => sum + scans.watched, 0);
  }

  /** The key's shard, after handing it all the writes that were waiting for it. */
  settled(storedKey: Uint8Array): Shard {
    this.assertUsable();
    this.#lane(storedKey).flush();
    return this.shardOf(storedKey);
  }

  /** Hands every waiting write to RocksDB. */
  flush(): void {
    this.assertUsable();
    for (const lane of this.#lanes) lane.flush();
    this.write(() => this.shards.all.forEach((shard) => shard.settle()));
  }

  /** Runs a write to a shard. If it fails the keyspace becomes unusable, and if it is slow that is reported. */
  write(write: () => void): void {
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

  /** Refuses all further use. Writes that are still waiting are dropped, like all since the last snapshot. */
  close(): void {
    this.#unusable = backendClosed(this.dir);
    this.cache.release();
    this.#indexes.clear();
  }

  #lane(storedKey: Uint8Array): WriteLane {
    return this.#laneOf[readKeyGroup(storedKey) - this.range.start]!;
  }

  #enqueue(key: Uint8Array, row: number, bytes: number): void {
    this.counts.writes++;
    this.#lane(key).enqueue(readKeyGroup(key), row, bytes);
  }

  /** A value that is too large for the cache goes straight to its shard. */
  #putLarge(key: Buffer, keyLength: number, payload: Uint8Array, deadline: number): void {
    this.#lane(key).flush();
    this.cache.reserve(key, keyLength, UNKNOWN); // This hides any older value in the cache.
    this.putUncached(key.subarray(0, keyLength), payload, deadline);
  }
}
