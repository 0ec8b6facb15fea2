// Hands batches to RocksDB in the order that they were sent, so that a busy event loop need not.
import { setImmediate } from 'node:timers/promises';
import { workerData } from 'node:worker_threads';
import { workerFailure } from '../src/base/worker-pool.js';
import { loadBinding } from '../src/rocksdb/binding.js';
import { type Borrowed, Database, NO_GATE } from '../src/rocksdb/database.js';
import {
  unpackRows,
  bytesOf,
  DONE,
  SENT,
  SLOTS,
  SOME_PATH,
  STARTED,
  wordsOf,
  type WriteRing,
} from '../src/shards/write-behind.js';

/** The binding frees what was borrowed only when the event loop turns. */
const BATCHES_PER_TURN = 4096;

const ring = workerData as WriteRing;
const { counters, handles, lengths } = ring;
/** A borrowed database is only its handle, so an entry stays right if a later database gets the same one. */
const borrowed = new Map<bigint, Borrowed>();

loadBinding();
Atomics.store(counters, STARTED, 1);
for (let done = 0; ;) {
  while (Atomics.load(counters, SENT) === done) Atomics.wait(counters, SENT, done);
  const slot = done & (SLOTS - 1);
  try {
    const handle = handles[slot]!;
    // The owner waits for this thread before it cuts.
    const db = borrowed.get(handle) ?? Database.borrow({ path: SOME_PATH, handle, gate: NO_GATE });
    borrowed.set(handle, db);
    unpackRows(wordsOf(ring, slot, lengths[slot]!), db);
    db.write();
  } catch (error) {
    borrowed.clear(); // Rows of the failed batch must not reach a later database with the same handle.
    lengths[slot] = -bytesOf(ring, slot).write(JSON.stringify(workerFailure(error, 'write to a shard')));
  }
  Atomics.store(counters, DONE, (done = (done + 1) | 0));
  Atomics.notify(counters, DONE);
  if (done % BATCHES_PER_TURN !== 0) continue;
  borrowed.clear();
  await setImmediate();
}
