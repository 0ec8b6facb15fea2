import { KeyGroupsError } from '../../base/errors.js';
import type { StoredShard } from '../../format/handle.js';
import { type Hole, holeOf } from '../../rocksdb/table.js';

/** Tells the holes that one read meets from damage. A block that fails again after its fetch is damaged. */
export class HoleWatch {
  readonly #fetched = new Set<string>();
  readonly #shard: StoredShard;
  readonly #location: string;

  constructor(shard: StoredShard, location: string) {
    this.#shard = shard;
    this.#location = location;
  }

  /** The hole to fill before the read is tried again. Throws if the error has another cause. */
  holeBehind(error: unknown): Hole {
    const hole = holeOf(error);
    const table = this.#shard.tables.find(({ number }) => number === hole?.table);
    if (!hole || !table) throw error;
    const id = `${hole.table} ${hole.start}`;
    if (this.#fetched.has(id)) {
      const what = `${table.parts[0]?.object} in ${this.#location}, or its local copy,`;
      const message = `${what} fails its checksum at byte ${hole.start}; restore again, or an earlier checkpoint`;
      throw new KeyGroupsError('CORRUPT', message, { cause: error });
    }
    this.#fetched.add(id);
    return hole;
  }
}
