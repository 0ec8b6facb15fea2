// A backend's clock, and the sweep that deletes the rows whose deadlines have passed. Reads hide such rows by
// themselves, so the sweep only wins space. It works in short steps: writes pay for some, and a timer takes others.
import { setImmediate } from 'node:timers/promises';
import { publish } from '../base/diagnostics.js';
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { ignoreRejection } from '../base/user-code.js';
import type { StoredState } from '../format/handle.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import { deadlineOf, hasPassed, NEVER, restAfter, type Run, type StateKeys } from '../format/rows.js';
import type { Keyspace } from '../rows/keyspace.js';
import { GroupWalk } from '../rows/scan.js';
import { READ_BYTES } from '../shards/engine.js';
import type { Catalog } from './catalog.js';

/** The sweep's work is counted in rows read. This many take a millisecond or two. */
const STEP_ROWS = 512;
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
/** The most that one turn of the event loop reads, over all states together. */
const TURN_ROWS = 2 * STEP_ROWS;
/** A state's first step is this short, so that one with nothing to delete does not keep the others waiting. */
const SAMPLE_ROWS = 64;
/** What it costs, in rows, to find that a state has nothing due. */
const IDLE_STATE_ROWS = 1 / 16;
/** A step in which this share of the rows had expired is worth following at once with another. */
const FRUITFUL_SHARE = 0.25;

/** Pauses between turns: while it deletes much, while it reads and deletes nothing, and while nothing is due. */
const FRUITFUL_MS = 1;
const FRUITLESS_MS = 40;
const IDLE_MS = 1000;

export class Expiry {
  readonly #keyspace: Keyspace;
  readonly #catalog: Catalog;
  readonly #ownClock: (() => number) | undefined;
  /** By the name of the state, in the order in which they are to be visited. */
  readonly #sweeps = new Map<string, StateSweep>();
  /** How many visits in a row have found nothing due. */
  #idleVisits = 0;
  #timer: NodeJS.Timeout | undefined;

  constructor(keyspace: Keyspace, catalog: Catalog, clock: (() => number) | undefined) {
    this.#keyspace = keyspace;
    this.#catalog = catalog;
    this.#ownClock = clock === Date.now ? undefined : clock;
  }

  now(): number {
    if (!this.#ownClock) return Date.now();
    let now: unknown;
    try {
      now = this.#ownClock();
    } catch (cause) {
      throw new KeyGroupsError('INVALID', `now() threw: ${messageOf(cause)}; fix the backend's clock`, {
        cause,
      });
    }
    if (typeof now === 'number' && !Number.isNaN(now)) return now;
    ignoreRejection(now);
    throw invalid(`now() must return a number, not ${describe(now)}`);
  }

  isRecordedIn({ expiring, clock }: StoredState): boolean {
    return expiring && (clock === 'own' || (clock === 'wall' && !this.#ownClock));
  }

  /** Call before a deadline is written to the state. */
  recordClock(state: StoredState): void {
    this.#catalog.add({ ...state, expiring: true, clock: this.#ownClock ? 'own' : 'wall' });
    this.opened(state.name);
  }

  /** Sweeps these key groups of a state, whose rows may have any deadline. */
  restored(keys: StateKeys, ranges: readonly KeyGroupRange[]): void {
    (this.#sweeps.get(keys.name) ?? this.#add(keys, false)).restored(ranges);
  }

  opened(name: string): void {
    const sweep = this.#sweeps.get(name);
    if (sweep) sweep.wasOpened = true;
  }

  dropped(name: string): void {
    this.#sweeps.delete(name);
  }

  /** Writes pay for the sweep, so that it keeps up even if the event loop never turns. */
  wrote(keys: StateKeys, group: number, bytes: number, deadline: number, now: number): void {
    const sweep = this.#sweeps.get(keys.name) ?? this.#add(keys, true);
    sweep.lower(group, deadline);
    try {
      for (sweep.writes += 1 + bytes / BYTES_PER_ROW; sweep.writes >= WRITES_PER_STEP;) {
        sweep.writes -= WRITES_PER_STEP;
        this.#step(sweep, this.#keyspace.supervisor?.sweepTime ?? now, STEP_ROWS);
      }
    } catch (error) {
      this.#report(error); // The write was made. If its caller heard of this and repeated it, a push would count twice.
    }
  }

  /** Deletes all that has expired by now, without pausing, but lets the event loop turn between steps. */
  async sweepAll(signal: AbortSignal | undefined): Promise<void> {
    if (this.#sweeps.size === 0) return;
    const now = this.#sweepTime();
    for (const [name, sweep] of Array.from(this.#sweeps)) {
      // A state that is dropped meanwhile leaves the map.
      while (this.#sweeps.get(name) === sweep && !this.#step(sweep, now, TURN_ROWS).idle) {
        await setImmediate();
        signal?.throwIfAborted();
      }
    }
  }

  close(): void {
    clearTimeout(this.#timer);
  }

  #add(keys: StateKeys, wasOpened: boolean): StateSweep {
    const sweep = new StateSweep(this.#keyspace, keys, wasOpened);
    this.#sweeps.set(keys.name, sweep);
    this.#idleVisits = 0;
    this.#timer ??= this.#turnIn(FRUITLESS_MS);
    return sweep;
  }

  #sweepTime(): number {
    return this.#keyspace.supervisor?.sweepTime ?? this.now();
  }

  #step(sweep: StateSweep, now: number, budget: number): SweepStep {
    const time = this.#timeFor(sweep, now);
    return time === -Infinity ? { idle: true, cost: 0, expired: 0 } : sweep.step(time, budget);
  }

  /**
   * A deadline means something only on the clock that set it: by the wall clock, all of an old event time has passed.
   * Where the catalog does not name the clock, a program that opens the state is taken to have the right one.
   */
  #timeFor({ keys, wasOpened }: StateSweep, now: number): number {
    const { clock } = this.#catalog.get(keys.name)!;
    if (this.#ownClock) return clock === 'own' || wasOpened ? now : Math.min(now, Date.now());
    return clock === 'wall' || (clock === undefined && wasOpened) ? now : -Infinity;
  }

  #turnIn(delayMs: number): NodeJS.Timeout {
    return setTimeout(() => {
      let pauseMs = IDLE_MS;
      try {
        pauseMs = this.#turn(this.#sweepTime());
      } catch (error) {
        this.#report(error);
      }
      this.#timer = this.#turnIn(pauseMs);
    }, delayMs).unref();
  }

  /** Returns how long to pause afterwards. */
  #turn(now: number): number {
    let cost = 0;
    let expired = 0;
    // A Map's iterator also reaches what is added on the way, so this goes round and round.
    for (const [name, sweep] of this.#sweeps) {
      if (this.#idleVisits >= this.#sweeps.size) break;
      let idle = true;
      for (let budget = SAMPLE_ROWS; ; budget = Math.min(STEP_ROWS, TURN_ROWS - cost)) {
        // A state that is still worth sweeping stays at the front for the next turn.
        if (cost >= TURN_ROWS) return pauseAfter(expired / cost);
        const step = this.#step(sweep, now, budget);
        idle &&= step.idle;
        cost += step.cost;
        expired += step.expired;
        if (step.expired <= FRUITFUL_SHARE * step.cost) break;
      }
      this.#idleVisits = idle ? this.#idleVisits + 1 : 0;
      cost += IDLE_STATE_ROWS;
      this.#sweeps.delete(name);
      this.#sweeps.set(name, sweep);
    }
    this.#idleVisits = 0;
    return IDLE_MS;
  }

  #report(error: unknown): void {
    // Subscribers may use the backend, so they must not run in the middle of a write.
    queueMicrotask(() =>
      publish('keygroups:background-error', { task: 'expire', where: this.#keyspace.dir, error }),
    );
  }
}

/** The more of its reading leads to deletes, the more of the event loop the sweep may take. */
function pauseAfter(expiredShare: number): number {
  return Math.max(FRUITFUL_MS, FRUITLESS_MS * (1 - expiredShare / FRUITFUL_SHARE));
}

/** What one step did. `cost` and `expired` are in rows, and a large row counts as several. */
interface SweepStep {
  /** Whether there was nothing to read. */
  idle: boolean;
  cost: number;
  expired: number;
}

/** Deletes one state's expired rows, going round the owned key groups a bounded step at a time. */
class StateSweep {
  readonly keys: StateKeys;
  /** Whether this backend has opened the state. */
  wasOpened: boolean;
  /** Writes that have yet to pay for a step, in rows. */
  writes = 0;
  readonly #keyspace: Keyspace;
  /** Per key group of the job, no deadline is below this, so a group with nothing to expire is not read. */
  readonly #earliestIn: Float64Array;
  /** The same for the whole state, so that thousands of idle states cost next to nothing. */
  #earliest = NEVER;
  #group = 0;
  /** What is left of the group being read. */
  #rest: Run | undefined;

  constructor(keyspace: Keyspace, keys: StateKeys, wasOpened: boolean) {
    this.keys = keys;
    this.wasOpened = wasOpened;
    this.#keyspace = keyspace;
    this.#earliestIn = new Float64Array(keyspace.keyGroups).fill(NEVER);
  }

  restored(ranges: readonly KeyGroupRange[]): void {
    for (const { start, end } of ranges) this.#earliestIn.fill((this.#earliest = -Infinity), start, end);
  }

  lower(group: number, deadline: number): void {
    if (deadline < this.#earliestIn[group]!) this.#earliestIn[group] = deadline;
    if (deadline < this.#earliest) this.#earliest = deadline;
  }

  /** Works until it has spent `budget` rows. */
  step(now: number, budget: number): SweepStep {
    const step = { idle: true, cost: 0, expired: 0 };
    if (!this.#keyspace.shards.owns(this.#group)) this.#rest = undefined;
    while (step.cost < budget) {
      const run = this.#rest ?? this.#nextGroup(now, step);
      if (!run) break;
      const limit = Math.max(SEEK_ROWS, Math.floor(budget - step.cost));
      const { rows, finished } = this.#keyspace.read(run, limit, true);
      step.idle = false;
      step.cost += SEEK_ROWS;
      for (let at = 0; at < rows.length; at += 2) this.#inspect(rows[at]!, rows[at + 1]!, now, step);
      this.#rest = finished ? undefined : restAfter(run, rows.at(-2)!);
      if (rows.length === 0 && this.#earliestIn[this.#group + 1] === -Infinity) this.#passEmptyGroups();
    }
    return step;
  }

  #inspect(storedKey: Buffer, storedValue: Buffer, now: number, step: SweepStep): void {
    const cost = 1 + (storedKey.length + storedValue.length) / BYTES_PER_ROW;
    const deadline = deadlineOf(storedValue, 0);
    step.cost += cost;
    if (!hasPassed(deadline, now)) return this.lower(this.#group, deadline);
    this.#keyspace.deleteExpired(storedKey, storedKey.length);
    this.#keyspace.counts.keysExpired++;
    step.expired += cost;
  }

  /** After a restore every key group has to be looked at, and there may be very many with nothing in them. */
  #passEmptyGroups(): void {
    const later = { start: this.#group + 1, end: this.#keyspace.endOfPart(this.#group) };
    this.#earliestIn.fill(NEVER, later.start, new GroupWalk(this.#keyspace, later).next() ?? later.end);
  }

  /** Looks at the groups after the last one read, and then at those up to it. */
  #nextGroup(now: number, step: SweepStep): Run | undefined {
    if (!hasPassed(this.#earliest, now)) return undefined;
    const { shards, keyGroups } = this.#keyspace;
    const earliestIn = this.#earliestIn;
    let earliest = NEVER;
    for (const { start, end } of [
      { start: this.#group + 1, end: keyGroups },
      { start: 0, end: this.#group + 1 },
    ]) {
      for (const range of shards.ranges) {
        for (let group = Math.max(start, range.start); group < Math.min(end, range.end); group++) {
          step.cost += 1 / GROUPS_PER_ROW;
          // Reading a remote shard would hold the event loop for the store, and only to win disk space.
          if (hasPassed(earliestIn[group]!, now) && shards.isLocal(group)) {
            earliestIn[group] = NEVER; // Reading the group lowers it again.
            this.#group = group;
            return (this.#rest = this.keys.inGroup(group));
          }
          earliest = Math.min(earliest, earliestIn[group]!);
        }
      }
    }
    this.#earliest = earliest;
    return undefined;
  }
}
