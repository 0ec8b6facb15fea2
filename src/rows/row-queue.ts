/** Rows of the cache's young table that wait to be written to one shard. */
export class RowQueue {
  bytes = 0;
  /** Each as `key group * 2^32 + offset`, so that they sort by group. */
  readonly #entries: Float64Array;
  #count = 0;

  constructor(capacity: number) {
    this.#entries = new Float64Array(capacity);
  }

  get isEmpty(): boolean {
    return this.#count === 0;
  }

  get isFull(): boolean {
    return this.#count === this.#entries.length;
  }

  push(keyGroup: number, row: number, bytes: number): void {
    this.#entries[this.#count++] = keyGroup * 2 ** 32 + row;
    this.bytes += bytes;
  }

  /**
   * Empties the queue and returns its entries, of which `entry >>> 0` is the row. They are sorted by key group,
   * because RocksDB inserts a key faster when it is near the one before.
   */
  take(): Float64Array {
    const entries = this.#entries.subarray(0, this.#count).sort();
    this.#count = this.bytes = 0;
    return entries;
  }
}
