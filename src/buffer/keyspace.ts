import { publish } from '../base/diagnostics.js';
import { KeyGroupsError } from '../base/errors.js';
import { readKeyGroup } from '../key-groups/key-encoding.js';
import { type KeyGroupRange, widthOf } from '../key-groups/range.js';
import type { Shard } from '../shard/shard.js';
import type { Shards } from '../shard/shards.js';
import { type Located, RowCache } from './row-cache.js';
import { RowQueue } from './row-queue.js';
import { ABSENT, UNKNOWN } from './row-table.js';
import { RunIndexes } from './run-indexes.js';
import type { Run } from './runs.js';
import { ShardScans } from './shard-scans.js';
import { storedLength, writeValue } from './stored-value.js';

/** The writes that wait for one shard. */
interface Lane {
  /** Its first key group. */
  readonly start: number;
  readonly scans: ShardScans;
  /** Written as soon as there is a batch. */
  readonly batch: RowQueue;
  /** Rows that are written again and again. They wait for a barrier or a scan, absorbing writes meanwhile. */
  readonly held: RowQueue;
}

export interface KeyspaceBudget {
  readonly cacheBytes: number;
  readonly writeBackRows: number;
}

/** What the shards of all key groups together may have waiting. A barrier writes it, so it bounds the pause. */
const PENDING_ROWS = 2048;
const MIN_BATCH_ROWS = 64;
const PENDING_BYTES = 2 ** 20;
/** Of one write to RocksDB. */
const BATCH_BYTES = 128 * 1024;
/** What the indexes of runs may take, beside the row cache and as a share of its size. */
const INDEX_SHARE = 0.25;
const STALL_MS = 50;

/**
 * Stored keys and values over a backend's shards, through the row cache. Keys are passed as a buffer and
 * a length, so that none needs a buffer of its own. Callers only pass keys of owned key groups.
 */
export class Keyspace {
  readonly dir: string;
  readonly keyGroups: number;
  readonly range: KeyGroupRange;
  readonly shards: Shards;
  readonly cache: RowCache;
  readonly counts = { reads: 0, cacheHits: 0, writes: 0, stalls: 0, stallMs: 0 };
  /** How many times rows were handed to a shard. */
  batches = 0;
  /**
   * Told of every row as it is handed to RocksDB, with no value for a delete. The bytes are only valid
   * during the call, which must not throw or use the keyspace.
   */
  onWrite: ((storedKey: Uint8Array, storedValue: Uint8Array | undefined) => void) | undefined;
  readonly #indexes: RunIndexes;
  readonly #lanes: readonly Lane[];
  /** By key group, from the start of the range. */
  readonly #laneOf: Lane[] = [];
  #unusable: KeyGroupsError | undefined;

  constructor(dir: string, keyGroups: number, shards: Shards, budget: KeyspaceBudget) {
    this.dir = dir;
    this.keyGroups = keyGroups;
    this.shards = shards;
    this.range = shards.range;
    this.cache = new RowCache(budget.cacheBytes, () => this.flush());
    this.#indexes = new RunIndexes(INDEX_SHARE * budget.cacheBytes);
    this.#lanes = shards.all.map(({ range }) => {
      const rows = Math.max(MIN_BATCH_ROWS, Math.floor((PENDING_ROWS * widthOf(range)) / keyGroups));
      const heldRows = Math.floor((budget.writeBackRows * widthOf(range)) / widthOf(this.range));
      const scans = new ShardScans(shards, range, this.cache, this.#indexes);
      const lane = { start: range.start, scans, batch: new RowQueue(rows), held: new RowQueue(heldRows) };
      for (let group = range.start; group < range.end; group++) this.#laneOf.push(lane);
      return lane;
    });
  }

  /** Throws if the backend is closed, or lost a write. */
  assertUsable(): void {
    const error = this.#unusable;
    if (error)
      throw new KeyGroupsError(error.code, error.message, error.cause ? { cause: error.cause } : undefined);
  }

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
    const bytes = this.shardOf(key).get(key.subarray(0, keyLength));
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

  /** Deletes each run with a range tombstone. No two are in the same key group, and there is no `onWrite`. */
  deleteRanges(runs: readonly Run[]): void {
    for (const run of runs) {
      this.scansOf(run.prefix).beforeDeletingRange(run);
      this.#write(() => this.shardOf(run.prefix).deleteRange(run));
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

  /** The key's shard, with all its writes in its database, ready to be scanned. */
  settled(storedKey: Uint8Array): Shard {
    this.assertUsable();
    this.#flushLane(this.#lane(storedKey));
    return this.shardOf(storedKey);
  }

  /** Hands every waiting write to RocksDB. */
  flush(): void {
    this.assertUsable();
    for (const lane of this.#lanes) this.#flushLane(lane);
  }

  /** Refuses all further use. Writes that are still waiting are dropped, like all since the last snapshot. */
  close(): void {
    this.#unusable = new KeyGroupsError('CLOSED', `The backend in ${this.dir} is closed; open a new one`);
    this.cache.release();
    this.#indexes.clear();
  }

  #lane(storedKey: Uint8Array): Lane {
    return this.#laneOf[readKeyGroup(storedKey) - this.range.start]!;
  }

  #enqueue(key: Uint8Array, row: number, bytes: number): void {
    this.counts.writes++;
    const table = this.cache.young;
    if (table.isPending(row)) return;
    const { start, batch, held } = this.#lane(key);
    const queue = table.wasWritten(row) && !held.isFull ? held : batch;
    table.markPending(row);
    queue.push(readKeyGroup(key), row, bytes);
    if (batch.isFull || batch.bytes * this.#lanes.length > PENDING_BYTES) {
      this.#write(() => this.shards.of(start).deferBatch()); // Nobody is waiting to read these rows.
      this.#drain(start, batch);
    }
  }

  #flushLane({ start, batch, held }: Lane): void {
    if (!batch.isEmpty) this.#drain(start, batch);
    if (!held.isEmpty) this.#drain(start, held);
  }

  /** A key has at most one pending row, so the order in which queues are drained does not matter. */
  #drain(keyGroup: number, queue: RowQueue): void {
    const shard = this.shards.of(keyGroup);
    const table = this.cache.young;
    const memory = table.bytes.buffer;
    const entries = queue.take();
    for (let at = 0; at < entries.length;) {
      for (let bytes = 0; at < entries.length && bytes < BATCH_BYTES; at++) {
        const row = entries[at]! >>> 0;
        if (!table.isPending(row)) continue; // A later row replaced it.
        table.clearPending(row);
        const key = new Uint8Array(memory, table.keyAt(row), table.keyLength(row));
        const length = table.valueLength(row);
        const value = length === ABSENT ? undefined : new Uint8Array(memory, table.valueAt(row), length);
        this.#addToBatch(shard, key, value);
        bytes += key.length + Math.max(0, length);
      }
      this.#write(() => shard.write());
    }
  }

  #putLarge(key: Buffer, keyLength: number, payload: Uint8Array, deadline: number): void {
    const value = Buffer.allocUnsafe(storedLength(payload, deadline));
    writeValue(value, 0, payload, deadline);
    const shard = this.settled(key);
    this.cache.reserve(key, keyLength, UNKNOWN);
    this.counts.writes++;
    this.#addToBatch(shard, key.subarray(0, keyLength), value);
    this.#write(() => shard.write());
  }

  #addToBatch(shard: Shard, key: Uint8Array, value: Uint8Array | undefined): void {
    this.#lane(key).scans.beforeWrite(key, !value);
    shard.add(key, value);
    this.onWrite?.(key, value);
  }

  #write(write: () => void): void {
    const start = performance.now();
    this.batches++;
    try {
      write();
    } catch (error) {
      // Writes that were accepted are lost, so no read or snapshot could be right from here on.
      this.#unusable = error as KeyGroupsError;
      throw error;
    }
    const durationMs = performance.now() - start;
    if (durationMs < STALL_MS) return;
    this.counts.stalls++;
    this.counts.stallMs += durationMs;
    // Subscribers may use the backend, so they must not run in the middle of a write.
    queueMicrotask(() => publish('keygroups:stall', { dir: this.dir, durationMs }));
  }
}
