import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { readKeyGroup } from '../format/key-encoding.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import { nonce } from '../format/objects.js';
import { LogFile, WriteCursor } from '../rocksdb/write-log.js';
import type { Bounds, Engine } from './engine.js';

/** A slice takes about 10 ms to apply. */
export const SLICE_BYTES = 256 * 1024;

/**
 * The writes that shards take while their successor is being built, in a log that has a record for each slice.
 * Its failures never reach the writer.
 */
export class Journal {
  readonly #log: LogFile;
  /** Where the slices that are yet to be applied end. */
  readonly #ends: number[] = [];
  #applied = 0;
  #successor: Engine | undefined;
  #failure: { readonly error: unknown } | undefined;

  constructor(dir: string) {
    this.#log = new LogFile(join(dir, `journal-${nonce()}`), 0);
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    if (this.#failure) return;
    this.#log.add(key, value);
    if (this.#log.unwrittenBytes >= SLICE_BYTES) this.#spill();
  }

  deleteRange(bounds: Bounds): void {
    if (!this.#failure) this.#log.deleteRange(bounds);
  }

  /** Applies the oldest slice. Returns true if the successor now has every write. */
  catchUp(successor: Engine): boolean {
    if (this.#failure) throw this.#failure.error;
    this.#successor = successor;
    const isLast = this.#ends.length === 0;
    if (isLast) this.#endSlice();
    this.#applySlice();
    return isLast;
  }

  close(): void {
    this.#log.close();
    rmSync(this.#log.path, { force: true });
  }

  #spill(): void {
    try {
      this.#endSlice();
      // Two slices leave for each that arrives, so the successor catches up with a writer that never pauses.
      this.#applySlice();
      this.#applySlice();
    } catch (error) {
      this.#failure = { error };
    }
  }

  #endSlice(): void {
    if (this.#log.write()) this.#ends.push(this.#log.size);
  }

  #applySlice(): void {
    const engine = this.#successor;
    if (!engine || this.#ends.length === 0) return;
    applyRecord(this.#log.read(this.#applied, (this.#applied = this.#ends.shift()!)), engine);
  }
}

/** Makes the writes of a log's record. With a `range`, it leaves out the puts and deletes of other key groups. */
export function applyRecord(record: Buffer, engine: Engine, range?: KeyGroupRange): void {
  const cursor = new WriteCursor(record);
  const offsets: number[] = [];
  cursor.listInto(offsets, 0, record.length);
  for (const offset of offsets) {
    const { kind, keyAt, keyEnd, valueAt, end } = cursor.moveTo(offset);
    const [first, second] = [record.subarray(keyAt, keyEnd), record.subarray(valueAt, end)];
    if (kind === 'deleteRange') {
      engine.write();
      engine.deleteRange({ gte: first, lt: second });
    } else if (!range || (range.start <= readKeyGroup(first) && readKeyGroup(first) < range.end)) {
      engine.add(first, kind === 'put' ? second : undefined);
    }
  }
  engine.write();
}
