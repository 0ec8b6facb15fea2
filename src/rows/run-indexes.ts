import { randomInt } from 'node:crypto';
import { readKeyGroup } from '../format/key-encoding.js';
import type { Rows } from '../shards/engine.js';
import { ListFloor } from './list-floor.js';
import { readRun, type RowSource } from './read-run.js';
import { hashBytes } from './row-table.js';
import { RunIndex } from './run-index.js';
import { isList, keyPrefixLength, overlap, type Run, startingWith, statePrefixLength } from './runs.js';

type Index = RunIndex | ListFloor;

/** Stepping over this many tombstones costs about as much as starting a read. */
const DELETES_FOR_INDEX = 32;
/** Runs share these by hash. Sharing only makes an index come sooner or later than it would have. */
const DELETE_COUNTERS = 2 ** 14;

/**
 * The indexes of a backend's runs, within a budget. A run gets one when it is read after many deletes, so
 * state that is never deleted from, or never scanned, pays almost nothing. Losing one costs only time.
 *
 * They describe the databases and not the writes that still wait, so they must hear of every row as it is
 * handed to RocksDB. A row that they missed would be left out of scans.
 */
export class RunIndexes {
  readonly #maxBytes: number;
  readonly #seed = randomInt(2 ** 31);
  readonly #deletes = new Uint8Array(DELETE_COUNTERS);
  /** By the hash of their prefixes, least recently read first. */
  readonly #indexes = new Map<number, Index>();
  #bytes = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  /** An estimate of the memory that they take. */
  get bytes(): number {
    return this.#bytes;
  }

  get isEmpty(): boolean {
    return this.#indexes.size === 0;
  }

  /** Reads through the run's index, if it has or deserves one, and accounts for what that learns. */
  read(source: RowSource, run: Run, limit: number, values: boolean): Rows {
    const { prefix } = run;
    const hash = this.#hash(prefix, prefix.length);
    let index = this.#find(hash, prefix, prefix.length);
    if (!index) {
      if (this.#deletes[hash % DELETE_COUNTERS]! < DELETES_FOR_INDEX) return source.query(run, limit, values);
      this.#deletes[hash % DELETE_COUNTERS] = 0;
      index = newIndex(prefix);
    }
    this.#remove(hash);
    try {
      return index instanceof ListFloor
        ? index.read(source, run, limit, values)
        : readRun(source, index, run, limit, values);
    } finally {
      this.#indexes.set(hash, index);
      this.#grow(index.bytes);
    }
  }

  wrote(storedKey: Uint8Array, deleted: boolean): void {
    if (!deleted && this.isEmpty) return;
    this.#wroteIn(storedKey, statePrefixLength(storedKey), deleted);
    const length = keyPrefixLength(storedKey);
    if (length !== undefined) this.#wroteIn(storedKey, length, deleted);
  }

  /** Call after range deletes, given by key group. Their runs get a new index when they are next read. */
  cleared(runs: ReadonlyMap<number, Run>): void {
    for (const [hash, { prefix }] of this.#indexes) {
      const run = runs.get(readKeyGroup(prefix));
      if (run && overlap(run, startingWith(prefix))) this.#remove(hash);
    }
    for (const { prefix } of runs.values())
      this.#deletes[this.#hash(prefix, prefix.length) % DELETE_COUNTERS] = DELETES_FOR_INDEX;
  }

  clear(): void {
    this.#indexes.clear();
    this.#bytes = 0;
  }

  #wroteIn(storedKey: Uint8Array, prefixLength: number, deleted: boolean): void {
    const hash = this.#hash(storedKey, prefixLength);
    const index = this.#find(hash, storedKey, prefixLength);
    if (!index) {
      const counter = hash % DELETE_COUNTERS;
      if (deleted && this.#deletes[counter]! < DELETES_FOR_INDEX) this.#deletes[counter]!++;
      return;
    }
    if (index instanceof ListFloor) return deleted ? undefined : index.put(storedKey);
    const { buffer, byteOffset, length } = storedKey;
    const id = Buffer.from(buffer, byteOffset, length).toString('latin1', prefixLength);
    const before = index.bytes;
    if (deleted) index.delete(id);
    else index.put(id);
    this.#grow(index.bytes - before);
  }

  /** Over the budget, it frees a quarter at once: first from long lists, then by dropping idle indexes. */
  #grow(bytes: number): void {
    this.#bytes += bytes;
    if (this.#bytes <= this.#maxBytes) return;
    const target = 0.75 * this.#maxBytes;
    const share = target / this.#indexes.size;
    for (const index of this.#indexes.values()) {
      if (this.#bytes <= target) return;
      if (index.bytes <= share || index instanceof ListFloor) continue;
      this.#bytes -= index.bytes;
      index.shorten();
      this.#bytes += index.bytes;
    }
    for (const hash of this.#indexes.keys()) {
      if (this.#bytes <= target) return;
      this.#remove(hash);
    }
  }

  #remove(hash: number): void {
    this.#bytes -= this.#indexes.get(hash)?.bytes ?? 0;
    this.#indexes.delete(hash);
  }

  #find(hash: number, storedKey: Uint8Array, prefixLength: number): Index | undefined {
    const index = this.#indexes.get(hash);
    if (index?.prefix.length !== prefixLength) return undefined;
    for (let at = 0; at < prefixLength; at++) if (index.prefix[at] !== storedKey[at]) return undefined;
    return index;
  }

  #hash(storedKey: Uint8Array, prefixLength: number): number {
    return hashBytes(this.#seed, storedKey, prefixLength) >>> 2;
  }
}

function newIndex(prefix: Buffer): Index {
  const own = Buffer.allocUnsafeSlow(prefix.length); // A pooled buffer would keep its whole pool alive.
  prefix.copy(own);
  return isList(own) ? new ListFloor(own) : new RunIndex(own);
}
