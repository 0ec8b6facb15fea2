// Inserting into a memtable is nearly half of what a put costs the event loop. Under a steady stream of writes,
// one thread does that for all the databases of this event loop.
import assert from 'node:assert';
import { createRequire } from 'node:module';
import { availableParallelism } from 'node:os';
import { Worker } from 'node:worker_threads';
import { KeyGroupsError } from '../base/errors.js';
import type { WorkerFailure } from '../base/worker-pool.js';
import type { Database } from '../rocksdb/database.js';
import { WAIT_LIMIT_MS } from '../rocksdb/write-gate.js';
import { DELETE, entryBytes, PUT, writeEntry } from './entries.js';
import { DONE, newRing, SENT, SLOT_BYTES, SLOTS, slotsOf, STARTED } from './write-ring.js';

/** A job that writes less than this in all never starts the thread. */
const BATCHES_BEFORE_START = 512;

const ring = newRing();
const slots = slotsOf(ring);
/** By slot. This also keeps a database from being collected while the thread writes to it. */
const senders: (WriteBehind | undefined)[] = [];
let [sent, reaped, offered, lastId] = [0, 0, 0, 0];

/** One database's batches on their way through the writer thread. */
export class WriteBehind {
  readonly #db: Database;
  readonly #id = ++lastId;
  #unwritten = 0;
  /** Bytes in the slot that is being filled, or -1 if rows go straight to the database. */
  #used = -1;
  /** How many batches had been sent when that slot was taken. */
  #takenAt = 0;
  #failure: KeyGroupsError | undefined;

  constructor(db: Database) {
    this.#db = db;
  }

  /** Lets the thread have the next batch, unless it has enough to do. The event loop then shares the work. */
  offer(): void {
    if (++offered === BATCHES_BEFORE_START && availableParallelism() > 1) startThread();
    if (Atomics.load(ring.counters, STARTED) === 0 || this.#failure) return;
    WriteBehind.#reap();
    // A batch must not overtake an earlier one, and room for it comes no later than that one is written.
    if (this.#unwritten > 0) WriteBehind.#waitUntil(() => ((sent - reaped) | 0) < SLOTS);
    if (((sent - reaped) | 0) < SLOTS) [this.#used, this.#takenAt] = [0, sent];
  }

  /** Returns false if the row is for the caller to write, after `settle`. */
  add(key: Uint8Array, value: Uint8Array | undefined): boolean {
    if (this.#used < 0) return false;
    const bytes = entryBytes(key, value);
    if (this.#used + bytes > SLOT_BYTES) {
      this.send();
      if (bytes <= SLOT_BYTES) this.offer();
      if (this.#used < 0) return false;
    }
    writeEntry(slots[sent & (SLOTS - 1)]!, this.#used, value ? PUT : DELETE, key, value);
    this.#used += bytes;
    return true;
  }

  /** Returns false if the batch is for the caller to write. */
  send(): boolean {
    const [used, slot] = [this.#used, sent & (SLOTS - 1)];
    this.#used = -1;
    if (used <= 0) return used === 0;
    assert.equal(this.#takenAt, sent, 'no other batch is sent while one is being filled');
    ring.handles[slot] = this.#db.lend().handle;
    ring.ids[slot] = this.#id;
    ring.lengths[slot] = used;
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
      if (Atomics.wait(ring.counters, DONE, reaped, WAIT_LIMIT_MS) === 'timed-out')
        throw new KeyGroupsError('UNAVAILABLE', 'A background write is stuck; check the local disk');
    }
  }

  static #reap(): void {
    for (const done = Atomics.load(ring.counters, DONE); reaped !== done; reaped = (reaped + 1) | 0) {
      const slot = reaped & (SLOTS - 1);
      const [sender, length] = [senders[slot]!, ring.lengths[slot]!];
      senders[slot] = undefined;
      sender.#unwritten--;
      if (length >= 0) continue;
      const { code, message } = JSON.parse(slots[slot]!.toString('utf8', 0, -length)) as WorkerFailure;
      sender.#failure ??= new KeyGroupsError(code, message);
      sender.#db.damaged ||= code === 'CORRUPT';
    }
  }
}

/** If it cannot start, it never says that it has, and the event loop goes on writing by itself. */
function startThread(): void {
  const filename = createRequire(import.meta.url).resolve('#workers/write');
  try {
    const resourceLimits = { maxYoungGenerationSizeMb: 4 };
    new Worker(filename, { workerData: ring, execArgv: [], resourceLimits }).on('error', () => {}).unref();
  } catch {
    // As above.
  }
}
