import type { KeyGroupRange } from '../key-groups/range.js';
import type { Cut } from './cut.js';
import type { Bounds, Engine, Remote, RowIterator, Rows } from './engine.js';
import type { Journal } from './journal.js';
import { type PackedRows, unpackRows } from './packed-rows.js';

/**
 * Answers for a contiguous part of a backend's key groups. State, snapshots, restores and replay read, write
 * and cut through it, so its engine can be replaced between two calls. `Engine` describes the methods.
 */
export class Shard {
  /** For src/shard alone. */
  engine: Engine;
  /** For src/shard alone. While a successor is being built, this notes the writes that it will need. */
  journal: Journal | undefined;
  /** Key groups of others that its files hold, and that are yet to be clipped. */
  strays: readonly KeyGroupRange[] = [];

  constructor(engine: Engine) {
    this.engine = engine;
  }

  get range(): KeyGroupRange {
    return this.engine.lastCut.range;
  }

  get lastCut(): Cut {
    return this.engine.lastCut;
  }

  get needsDrain(): boolean {
    return this.engine.needsDrain;
  }

  /** Undefined if all its files are local. */
  get remote(): Remote | undefined {
    return this.engine.remote;
  }

  get(key: Uint8Array): Buffer | undefined {
    return this.engine.get(key);
  }

  query(bounds: Bounds, limit: number, values?: boolean): Rows {
    return this.engine.query(bounds, limit, values);
  }

  iterator(bounds: Bounds, values?: boolean): RowIterator {
    return this.engine.iterator(bounds, values);
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.engine.add(key, value);
    this.journal?.add(key, value);
  }

  write(): void {
    this.engine.write();
  }

  /** Writes the rows as one batch. With `behind`, another thread may do so after this returns. */
  writePacked(rows: PackedRows, behind: boolean): void {
    if (this.journal) unpackRows(rows, this.journal);
    if (behind && this.engine.writeBehind?.(rows)) return;
    unpackRows(rows, this.engine);
    this.engine.write();
  }

  settle(): void {
    this.engine.settle?.();
  }

  deleteRange(bounds: Bounds): void {
    this.engine.deleteRange(bounds);
    this.journal?.deleteRange(bounds);
  }

  cut(): Cut {
    return this.engine.cut();
  }

  close(): Promise<void> {
    return this.engine.close();
  }
}
