import { widthOf } from '../key-groups/range.js';
import { type Bounds, READ_BYTES } from '../shard/engine.js';
import type { Keyspace } from '../buffer/keyspace.js';
import { successorOf } from '../key-groups/key-encoding.js';
import type { StateKeys } from './stored-key.js';
import { deadlineOf, NEVER } from '../buffer/stored-value.js';

/** Rows read in one step: about a millisecond of work. */
const STEP_ROWS = 512;
/** What a seek costs, in rows. */
const SEEK_ROWS = 16;
/**
 * Reading two rows for each one written takes the sweep round the state before the state has grown by
 * half, so expired rows never outnumber live ones by much, however fast they are written.
 */
const WRITES_PER_STEP = STEP_ROWS / 2;
/** A step also ends at `READ_BYTES`, so a large value counts as one write more for each of these. */
const BYTES_PER_WRITE = READ_BYTES / STEP_ROWS;

/** Deletes one state's expired rows, going round its key groups a bounded step at a time. */
export class ExpirySweep {
  readonly #keyspace: Keyspace;
  readonly #keys: StateKeys;
  readonly #tally: { keysExpired: number };
  /** Per key group, no deadline is below this, so a group with nothing to expire is not read. */
  readonly #earliest: Float64Array;
  #index = 0;
  /** What is left of the group being read. */
  #rest: Bounds | undefined;
  #writes = 0;

  constructor(keyspace: Keyspace, keys: StateKeys, tally: { keysExpired: number }) {
    this.#keyspace = keyspace;
    this.#keys = keys;
    this.#tally = tally;
    this.#earliest = new Float64Array(widthOf(keyspace.range)).fill(-Infinity);
  }

  /** Writes pay for the sweep, so that it keeps up even if the event loop never turns. */
  wrote(keyGroup: number, bytes: number, deadline: number, now: number): void {
    this.#lower(keyGroup - this.#keyspace.range.start, deadline);
    this.#writes += 1 + bytes / BYTES_PER_WRITE;
    for (; this.#writes >= WRITES_PER_STEP; this.#writes -= WRITES_PER_STEP) this.step(now);
  }

  /** Returns false if there was nothing left to look at. */
  step(now: number): boolean {
    for (let budget = STEP_ROWS; budget > 0;) {
      const bounds = this.#rest ?? this.#nextGroup(now);
      if (!bounds) return false;
      const { rows, finished } = this.#keyspace.settled(bounds.gte).query(bounds, budget);
      for (let at = 0; at < rows.length; at += 2) {
        const deadline = deadlineOf(rows[at + 1]!, 0);
        if (hasPassed(deadline, now)) {
          this.#keyspace.delete(rows[at]!, rows[at]!.length);
          this.#tally.keysExpired++;
        } else {
          this.#lower(this.#index, deadline);
        }
      }
      this.#rest = finished ? undefined : { gte: successorOf(rows.at(-2)!), lt: bounds.lt };
      if (!finished) break;
      budget -= SEEK_ROWS + rows.length / 2;
    }
    return true;
  }

  #nextGroup(now: number): Bounds | undefined {
    const earliest = this.#earliest;
    for (let tried = 0; tried < earliest.length; tried++) {
      this.#index = (this.#index + 1) % earliest.length;
      if (!hasPassed(earliest[this.#index]!, now)) continue;
      // Reading a remote shard would hold the event loop for the store, and only to win disk space.
      if (this.#keyspace.shards.of(this.#keyspace.range.start + this.#index).remote) continue;
      earliest[this.#index] = NEVER; // Reading the group lowers it again.
      return (this.#rest = this.#keys.inGroup(this.#keyspace.range.start + this.#index));
    }
    return undefined;
  }

  #lower(index: number, deadline: number): void {
    if (deadline < this.#earliest[index]!) this.#earliest[index] = deadline;
  }
}

export function hasPassed(deadline: number, now: number): boolean {
  return deadline <= now && deadline !== NEVER;
}
