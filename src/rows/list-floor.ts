import { readInteger, writeInteger } from '../format/key-encoding.js';
import type { Rows } from '../shards/engine.js';
import type { RowSource } from './read-run.js';
import type { Run } from './runs.js';

const POSITION_BYTES = 8;
/** An estimate of heap use, without the prefix. */
const FLOOR_BYTES = 300;

/**
 * The index of a list. Items are pushed at the end and expire or are cleared from the front, so all that a
 * read needs is the position at which the live ones start.
 */
export class ListFloor {
  readonly prefix: Buffer;
  readonly bytes: number;
  /** No live item has a lower position. */
  #floor = Number.MIN_SAFE_INTEGER;

  constructor(prefix: Buffer) {
    this.prefix = prefix;
    this.bytes = FLOOR_BYTES + prefix.length;
  }

  put(storedKey: Uint8Array): void {
    const bytes = Buffer.from(storedKey.buffer, storedKey.byteOffset, storedKey.length);
    this.#floor = Math.min(this.#floor, readInteger(bytes, this.prefix.length));
  }

  /** `run` is the whole list, or what is left of it after an earlier read. */
  read(source: RowSource, run: Run, limit: number, values: boolean): Rows {
    const { length } = this.prefix;
    if (run.gte.length > length) return source.query(run, limit, values);
    const gte = Buffer.concat([this.prefix], length + POSITION_BYTES);
    writeInteger(gte, length, this.#floor);
    const found = source.query({ gte, lt: run.lt }, limit, values);
    const [first] = found.rows;
    this.#floor = first ? readInteger(first, length) : Number.MAX_SAFE_INTEGER;
    return found;
  }
}
