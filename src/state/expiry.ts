import type { Keyspace } from '../rows/keyspace.js';
import { restAfter, type Run } from '../rows/runs.js';
import { deadlineOf, NEVER } from '../rows/stored-value.js';
import { widthOf } from '../format/key-groups.js';
import { READ_BYTES } from '../shards/engine.js';
import type { StateKeys } from './stored-key.js';

/** The sweep's work is counted in rows read. This many take a millisecond or two. */
export const STEP_ROWS = 512;
/** What starting a read costs, in rows. */
const SEEK_ROWS = 8;
/** Reading this many bytes costs as much as one more row. */
const BYTES_PER_ROW = READ_BYTES / STEP_ROWS;
/** Looking at this many key groups' earliest deadlines costs as much as one row. */
const GROUPS_PER_ROW = 256;
/**
 * Reading two rows for each one written takes the sweep round the state before the state has grown by
 * half, so expired rows never outnumber live ones by much, however fast they are written.
 */
const WRITES_PER_STEP = STEP_ROWS / 2;

/** What one step did. `cost` and `expired` are in rows, and a large row counts as several. */
export interface SweepStep {
  /** Whether there was nothing to read. */
  idle: boolean;
  cost: number;
  expired: number;
}

/** Deletes one state's expired rows, going round its key groups a bounded step at a time. */
export class ExpirySweep {
  readonly #keyspace: Keyspace;
  readonly #keys: StateKeys;
  readonly #tally: { keysExpired: number };
  /** Per key group, no deadline is below this, so a group with nothing to expire is not read. */
  readonly #earliestIn: Float64Array;
  /** The same for the whole state, so that thousands of idle states cost next to nothing. */
  #earliest: number;
  #index = 0;
  /** What is left of the group being read. */
  #rest: Run | undefined;
  #writes = 0;

  /** No row that the state already holds expires before `earliest`. */
  constructor(keyspace: Keyspace, keys: StateKeys, tally: { keysExpired: number }, earliest: number) {
    this.#keyspace = keyspace;
    this.#keys = keys;
    this.#tally = tally;
    this.#earliest = earliest;
    this.#earliestIn = new Float64Array(widthOf(keyspace.range)).fill(earliest);
  }

  /** Writes pay for the sweep, so that it keeps up even if the event loop never turns. */
  wrote(keyGroup: number, bytes: number, deadline: number, now: number): void {
    this.#lower(keyGroup - this.#keyspace.range.start, deadline);
    this.#writes += 1 + bytes / BYTES_PER_ROW;
    for (; this.#writes >= WRITES_PER_STEP; this.#writes -= WRITES_PER_STEP) this.step(now, STEP_ROWS);
  }

  /** Works until it has spent `budget` rows. */
  step(now: number, budget: number): SweepStep {
    const step = { idle: true, cost: 0, expired: 0 };
    while (step.cost < budget) {
      const run = this.#rest ?? this.#nextGroup(now, step);
      if (!run) break;
      const limit = Math.max(SEEK_ROWS, Math.floor(budget - step.cost));
      const { rows, finished } = this.#keyspace.scansOf(run.prefix).read(run, limit, true);
      step.idle = false;
      step.cost += SEEK_ROWS;
      for (let at = 0; at < rows.length; at += 2) this.#inspect(rows[at]!, rows[at + 1]!, now, step);
      this.#rest = finished ? undefined : restAfter(run, rows.at(-2)!);
    }
    return step;
  }

  #inspect(storedKey: Buffer, storedValue: Buffer, now: number, step: SweepStep): void {
    const cost = 1 + (storedKey.length + storedValue.length) / BYTES_PER_ROW;
    const deadline = deadlineOf(storedValue, 0);
    step.cost += cost;
    if (!hasPassed(deadline, now)) return this.#lower(this.#index, deadline);
    this.#keyspace.delete(storedKey, storedKey.length);
    this.#tally.keysExpired++;
    step.expired += cost;
  }

  #nextGroup(now: number, step: SweepStep): Run | undefined {
    if (!hasPassed(this.#earliest, now)) return undefined;
    const { range, shards } = this.#keyspace;
    const earliestIn = this.#earliestIn;
    let earliest = NEVER;
    for (let tried = 0; tried < earliestIn.length; tried++) {
      this.#index = (this.#index + 1) % earliestIn.length;
      step.cost += 1 / GROUPS_PER_ROW;
      const group = range.start + this.#index;
      // Reading a remote shard would hold the event loop for the store, and only to win disk space.
      if (hasPassed(earliestIn[this.#index]!, now) && shards.isLocal(group)) {
        earliestIn[this.#index] = NEVER; // Reading the group lowers it again.
        return (this.#rest = this.#keys.inGroup(group));
      }
      earliest = Math.min(earliest, earliestIn[this.#index]!);
    }
    this.#earliest = earliest;
    return undefined;
  }

  #lower(index: number, deadline: number): void {
    if (deadline < this.#earliestIn[index]!) this.#earliestIn[index] = deadline;
    if (deadline < this.#earliest) this.#earliest = deadline;
  }
}

export function hasPassed(deadline: number, now: number): boolean {
  return deadline <= now && deadline !== NEVER;
}
