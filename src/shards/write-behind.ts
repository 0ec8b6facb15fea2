import { availableParallelism } from 'node:os';
import { Worker } from 'node:worker_threads';
import type { KeyGroupsError } from '../base/errors.js';
import { fileOf, type WorkerFailure } from '../base/worker-pool.js';
import { type Database, stuckWrite, WAIT_LIMIT_MS } from '../rocksdb/database.js';

// A batch of rows in one run of words, which moves between threads with a single copy. Each row is
//
//   | key length: i32 | value length: i32, negative for a delete | key | value | padding to 4 bytes |

export type PackedRows = Int32Array;

export const ROW_HEADER_BYTES = 8;

export function packedRowBytes(keyLength: number, valueLength: number): number {
  return (ROW_HEADER_BYTES + keyLength + Math.max(valueLength, 0) + 3) & ~3;
}

export interface RowSink {
  /** Without a value, it is a delete. The bytes are only valid during the call. */
  add(key: Uint8Array, value: Uint8Array | undefined): void;
}

export function unpackRows(rows: PackedRows, sink: RowSink): void {
  const { buffer, byteOffset, length } = rows;
  for (let at = 0; at < length;) {
    const keyLength = rows[at]!;
    const valueLength = rows[at + 1]!;
    const keyAt = byteOffset + 4 * at + ROW_HEADER_BYTES;
    const value = valueLength < 0 ? undefined : new Uint8Array(buffer, keyAt + keyLength, valueLength);
    sink.add(new Uint8Array(buffer, keyAt, keyLength), value);
    at += packedRowBytes(keyLength, valueLength) >> 2;
  }
}

/** The bytes of the keys and values alone. */
export function bytesIn(rows: PackedRows): number {
  let bytes = 0;
  for (let at = 0; at < rows.length; at += packedRowBytes(rows[at]!, rows[at + 1]!) >> 2)
    bytes += rows[at]! + Math.max(0, rows[at + 1]!);
  return bytes;
}

// Inserting into a memtable is nearly half of what a put costs the event loop. Under a steady stream of writes,
// one thread does that for all the databases of this event loop.

/** A job that writes less than this in all never starts the thread. */
const BATCHES_BEFORE_START = 512;
/** A barrier may have to wait for this many batches. More would lengthen its pause, and add little speed. */
export const USUAL_SLOTS = 8;
/** A batch takes well under a millisecond, so after this long the thread is waiting for the disk. */
const PATIENCE_MS = 10;

export const SLOTS = 64;
const SLOT_BYTES = 64 * 1024;

/** Places in `counters`. The counts wrap around, which is safe because `SLOTS` divides 2^32. */
export const SENT = 0;
export const DONE = 16;
export const STARTED = 32;

/** Stands for a database's path in the thread's errors. */
export const SOME_PATH = '<path>';

/**
 * The shared memory between an event loop and its writer thread: a ring of slots that hold one batch each.
 * The event loop fills a slot and counts it as sent. The thread writes it and counts it as done.
 */
const ring = {
  counters: new Int32Array(new SharedArrayBuffer(4 * (STARTED + 1))),
  /** For each slot, the native handle of its database. */
  handles: new BigInt64Array(new SharedArrayBuffer(8 * SLOTS)),
  /** For each slot, the words of its `PackedRows`. If the write failed, minus the bytes of a `WorkerFailure` as JSON. */
  lengths: new Int32Array(new SharedArrayBuffer(4 * SLOTS)),
  memory: new SharedArrayBuffer(SLOTS * SLOT_BYTES),
};
export type WriteRing = typeof ring;

export function wordsOf({ memory }: WriteRing, slot: number, length: number): Int32Array {
  return new Int32Array(memory, slot * SLOT_BYTES, length);
}

export function bytesOf({ memory }: WriteRing, slot: number): Buffer {
  return Buffer.from(memory, slot * SLOT_BYTES, SLOT_BYTES);
}

/** By slot. This also keeps a database from being collected while the thread writes to it. */
const senders: (WriteBehind | undefined)[] = [];
let [sent, reaped, offered] = [0, 0, 0];
/** Once a wait has timed out, the thread gets no more batches and nobody waits for it again. */
let isStuck = false;
/** The last batch that outlasted `PATIENCE_MS`. Until it is done, all slots are used, so that writes need not block. */
let lateBatch: number | undefined;

const inRing = (): number => (sent - reaped) | 0;

/** One database's batches on their way through the writer thread. */
export class WriteBehind {
  readonly #db: Database;
  #unwritten = 0;
  #failure: KeyGroupsError | undefined;

  constructor(db: Database) {
    this.#db = db;
  }

  /** Whether its batches wait behind one that the disk holds up. */
  get isHeldUp(): boolean {
    if (this.#unwritten === 0) return false;
    WriteBehind.#reap();
    return this.#unwritten > 0 && lateBatch === reaped;
  }

  /** Gives the thread the batch once it has fewer than `slots`, or returns false: the caller then writes it, after `settle`. */
  offer(rows: PackedRows, slots: number): boolean {
    if (++offered === BATCHES_BEFORE_START && availableParallelism() > 1) startThread();
    const isRunning = Atomics.load(ring.counters, STARTED) !== 0 && !isStuck;
    if (!isRunning || this.#failure || rows.byteLength > SLOT_BYTES) return false;
    // A wait has a limit. A write has none: it may have to create a log file on a busy disk.
    for (WriteBehind.#reap(); inRing() >= slots && lateBatch !== reaped; WriteBehind.#reap()) {
      if (Atomics.wait(ring.counters, DONE, reaped, PATIENCE_MS) === 'timed-out') lateBatch = reaped;
    }
    if (inRing() === SLOTS) WriteBehind.#waitUntil(() => inRing() < SLOTS);
    const slot = sent & (SLOTS - 1);
    wordsOf(ring, slot, rows.length).set(rows);
    ring.handles[slot] = this.#db.lend().handle;
    ring.lengths[slot] = rows.length;
    senders[slot] = this;
    this.#unwritten++;
    Atomics.store(ring.counters, SENT, (sent = (sent + 1) | 0));
    Atomics.notify(ring.counters, SENT);
    return true;
  }

  /** Waits until the database has every batch. Once one has failed this always throws, since writes were lost. */
  settle(): void {
    if (this.#unwritten > 0) this.wait();
    if (this.#failure) throw this.#failure;
  }

  /** Waits until the thread no longer uses the database. */
  wait(): void {
    WriteBehind.#waitUntil(() => this.#unwritten === 0);
  }

  static #waitUntil(isDone: () => boolean): void {
    for (WriteBehind.#reap(); !isDone(); WriteBehind.#reap()) {
      isStuck ||= Atomics.wait(ring.counters, DONE, reaped, WAIT_LIMIT_MS) === 'timed-out';
      if (isStuck) throw stuckWrite();
    }
  }

  static #reap(): void {
    for (const done = Atomics.load(ring.counters, DONE); reaped !== done; reaped = (reaped + 1) | 0) {
      const slot = reaped & (SLOTS - 1);
      const [sender, length] = [senders[slot]!, ring.lengths[slot]!];
      senders[slot] = undefined;
      sender.#unwritten--;
      if (length >= 0) continue;
      const { code, message } = JSON.parse(bytesOf(ring, slot).toString('utf8', 0, -length)) as WorkerFailure;
      const db = sender.#db;
      const failure = db.failedInBorrower({ code, message: message.replace(SOME_PATH, () => db.path) });
      sender.#failure ??= failure;
    }
  }
}

/** If it cannot start, it never says that it has, and the event loop goes on writing by itself. */
function startThread(): void {
  try {
    const resourceLimits = { maxYoungGenerationSizeMb: 4 };
    new Worker(fileOf('write'), { workerData: ring, execArgv: [], resourceLimits })
      .on('error', () => {})
      .unref();
  } catch {
    // As above.
  }
}
