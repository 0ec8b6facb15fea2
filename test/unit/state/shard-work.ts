import { onTestFinished, vi } from 'vitest';
import type { Bounds } from '../../../src/shards/engine.js';
import { Shard } from '../../../src/shards/layout.js';
import { unpackRows } from '../../../src/shards/packed-rows.js';

/** What has been asked of every shard, from now until the test ends. */
export interface ShardWork {
  gets: number;
  queries: number;
  rowsRead: number;
  iterators: number;
  /** The deleted keys that range reads stepped over, as they would if RocksDB never compacted. */
  tombstones(during: () => void): number;
}

export function watchShards(): ShardWork {
  const { add, writePacked, get, query, iterator } = Object.getOwnPropertyDescriptors(Shard.prototype);
  const deleted = new Set<string>();
  let crossed: number | undefined;
  const text = (key: Uint8Array): string => Buffer.from(key).toString('latin1');
  const cross = (bounds: Bounds): void => {
    const [gte, lt] = [text(bounds.gte), text(bounds.lt)];
    for (const key of deleted) if (key >= gte && key < lt) crossed!++;
  };
  const work: ShardWork = {
    gets: 0,
    queries: 0,
    rowsRead: 0,
    iterators: 0,
    tombstones(during) {
      crossed = 0;
      during();
      const count = crossed;
      crossed = undefined;
      return count;
    },
  };
  const wrote = (key: Uint8Array, value: Uint8Array | undefined): void => {
    if (value) deleted.delete(text(key));
    else deleted.add(text(key));
  };
  // Plain replacements: a spy would keep the arguments of every call.
  Shard.prototype.add = function (key, value) {
    wrote(key, value);
    add.value!.call(this, key, value);
  };
  Shard.prototype.writePacked = function (rows, behind) {
    unpackRows(rows, { add: wrote });
    writePacked.value!.call(this, rows, behind);
  };
  Shard.prototype.get = function (key) {
    work.gets++;
    return get.value!.call(this, key);
  };
  Shard.prototype.query = function (bounds, limit, values) {
    const found = query.value!.call(this, bounds, limit, values);
    work.queries++;
    work.rowsRead += found.rows.length / 2;
    if (crossed !== undefined) {
      // RocksDB goes on to the next live row before it stops.
      const stop = query.value!.call(this, bounds, limit + 1, false).rows[2 * limit];
      cross(!stop ? bounds : bounds.reverse ? { ...bounds, gte: stop } : { ...bounds, lt: stop });
    }
    return found;
  };
  Shard.prototype.iterator = function (bounds, values) {
    work.iterators++;
    if (crossed !== undefined) cross(bounds);
    return iterator.value!.call(this, bounds, values);
  };
  onTestFinished(() => {
    Object.defineProperties(Shard.prototype, { add, writePacked, get, query, iterator });
    vi.useRealTimers();
  });
  return work;
}
