// What reading state costs RocksDB, from now until the test ends.
import { expect } from 'vitest';
import {
  ABOUT_TO_STALL,
  binding,
  interceptRocksDB,
  reportedProperties,
} from '../../support/intercepted-calls.js';

export interface Reads {
  gets: number;
  queries: number;
  rowsRead: number;
  iterators: number;
}

export function watchReads(): Reads {
  const reads = { gets: 0, queries: 0, rowsRead: 0, iterators: 0 };
  interceptRocksDB('db_get_many_sync', (real, ...args) => (reads.gets++, real(...args)));
  interceptRocksDB('iterator_init', (real, ...args) => (reads.iterators++, real(...args)));
  interceptRocksDB('db_query', (real, ...args) => {
    const found = real(...args);
    reads.queries++;
    reads.rowsRead += found.rows.length / 2;
    return found;
  });
  return reads;
}

interface RangeRead {
  gte: Uint8Array;
  lt: Uint8Array;
  reverse: boolean;
  limit: number;
}

const text = (key: Uint8Array): string => Buffer.from(key).toString('latin1');

/**
 * For a test with one shard. The result counts the deleted keys that range reads step over while its argument
 * runs, as they would if RocksDB never compacted.
 */
export function watchTombstones(): (during: () => void) => number {
  // The writer thread's deletes cannot be seen from here, and it gets none from a shard that is about to stall.
  reportedProperties({ ...ABOUT_TO_STALL });
  const deleted = new Set<string>();
  let writesSeen = 0;
  interceptRocksDB('batch_put', (real, batch, key, value) => {
    writesSeen++;
    deleted.delete(text(key));
    return real(batch, key, value);
  });
  interceptRocksDB('batch_del', (real, batch, key) => {
    writesSeen++;
    deleted.add(text(key));
    return real(batch, key);
  });
  interceptRocksDB('db_clear', (real, ...args) => (writesSeen++, real(...args)));

  return (during) => {
    let crossed = 0;
    const cross = (db: unknown, read: RangeRead): void => {
      expect(binding.db_get_latest_sequence(db), 'writes that were not seen').toBeLessThanOrEqual(writesSeen);
      const [gte, lt] = [text(read.gte), text(read.lt)];
      for (const key of deleted) if (key >= gte && key < lt) crossed++;
    };
    const ends = [
      interceptRocksDB('iterator_init', (real, db, read: RangeRead) => (cross(db, read), real(db, read))),
      interceptRocksDB('db_query', (real, db, read: RangeRead) => {
        // RocksDB goes on to the next live row before it stops.
        const stop = real(db, { ...read, limit: read.limit + 1, values: false }).rows[2 * read.limit];
        cross(db, !stop ? read : read.reverse ? { ...read, gte: stop } : { ...read, lt: stop });
        return real(db, read);
      }),
    ];
    during();
    for (const end of ends) end();
    return crossed;
  };
}
