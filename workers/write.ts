// Hands batches to RocksDB in the order that they were sent, so that a busy event loop need not.
import { setImmediate } from 'node:timers/promises';
import { workerData } from 'node:worker_threads';
import { workerFailure } from '../src/base/worker-pool.js';
import { loadBinding } from '../src/rocksdb/binding.js';
import { Database } from '../src/rocksdb/database.js';
import { applyEntries } from '../src/shard/entries.js';
import { DONE, SENT, SLOTS, slotsOf, STARTED, type WriteRing } from '../src/shard/write-ring.js';

/** The binding frees what was borrowed only when the event loop turns. */
const BATCHES_PER_TURN = 4096;

const ring = workerData as WriteRing;
const { counters, handles, ids, lengths } = ring;
const slots = slotsOf(ring);
const borrowed = new Map<number, Omit<Database, 'close'>>();
/** The owner waits for this thread before it cuts, so no write gate is needed. */
const gate = new Int32Array(1);

loadBinding();
Atomics.store(counters, STARTED, 1);
for (let done = 0; ;) {
  while (Atomics.load(counters, SENT) === done) Atomics.wait(counters, SENT, done);
  const slot = done & (SLOTS - 1);
  try {
    const id = ids[slot]!;
    if (!borrowed.has(id))
      borrowed.set(id, Database.borrow({ path: 'the local directory', handle: handles[slot]!, gate }));
    applyEntries(slots[slot]!.subarray(0, lengths[slot]), borrowed.get(id)!);
  } catch (error) {
    lengths[slot] = -slots[slot]!.write(JSON.stringify(workerFailure(error, 'write to a shard')));
  }
  Atomics.store(counters, DONE, (done = (done + 1) | 0));
  Atomics.notify(counters, DONE);
  if (done % BATCHES_PER_TURN !== 0) continue;
  borrowed.clear();
  await setImmediate();
}
