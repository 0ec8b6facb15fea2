import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import { basename } from 'node:path';
import {
  type Assignment,
  type Backend,
  type BackendStats,
  type Checkpoint,
  type CheckpointOptions,
  type Job,
  subtaskOf,
} from 'keygroups';
import { HeldArrival } from '../../support/background.js';
import type { Link } from './network.js';
import type { Random } from './random.js';

export const KEY_GROUPS = 4;
const KEYS = 12;
/** A few of these fill a shard's write buffers, so that flushes and compactions happen. */
const BIG_VALUE = createHash('shake256', { outputLength: 40_000 })
  .update('')
  .digest('latin1' as 'hex');

/** The state and source position at a barrier. */
export interface Barrier {
  readonly state: ReadonlyMap<number, string>;
  readonly offset: number;
  readonly of?: Pipeline;
  /** The background work that the cut fell into. */
  readonly during?: 'Arrival' | 'Rebuild' | undefined;
}

export const START: Barrier = { state: new Map(), offset: 0 };

/** Real backends that cover all key groups, beside the Map that they must equal. */
export class Pipeline {
  readonly link: Link;
  readonly dirs: readonly string[];
  assignment: Assignment;
  /** While they are being rescaled. Keys that change owners are then neither read nor written. */
  next: Assignment | undefined;
  /** The first checkpoint that they were rescaled from. */
  rescaledFrom: number | undefined;
  /** The last one. */
  gainedFrom = 0;
  /** None until they are restored. */
  backends: readonly Backend[] = [];
  closed = false;
  /** Whether they have met a local fault. From then on they may fail, but never be wrong. */
  harmed = false;
  /** The checkpoint that they are restored from lazily. */
  fetchesFrom: number | undefined;
  /**
   * Whether others have committed past that one before its files arrived, which may then be collected.
   * After a rescale in place, any commit by others does it, since what they gained is then out of date.
   */
  overtaken = false;
  /** Snapshots under way. */
  uploading = 0;
  readonly arrival = new HeldArrival();
  /** Calls of `compact` and `idle`, which the schedule does not wait for. */
  readonly chores: Promise<void>[] = [];
  #state = new Map<number, string>();
  #offset = 0;
  #watched: Backend[] = [];
  #onId: (id: number) => void = () => {};

  constructor(link: Link, dirs: string[], assignment: Assignment) {
    this.assignment = assignment;
    this.link = link;
    this.dirs = dirs;
  }

  get remote(): boolean {
    return !this.closed && this.#stats().some(({ shardsRemote }) => shardsRemote > 0);
  }

  toString(): string {
    const marks = (['remote', 'harmed', 'overtaken'] as const).filter((mark) => this[mark]);
    return [this.dirs.map((dir) => basename(dir)).join('+'), this.assignment.join(''), ...marks].join(' ');
  }

  begin(backends: Backend[], from: Barrier): void {
    this.backends = backends;
    this.#watched = backends.map((backend) => {
      const { operator, keyGroups } = backend;
      const snapshot: Backend['snapshot'] = (given) => (
        this.#onId(given.checkpointId),
        this.willSnapshot(given.checkpointId),
        backend.snapshot(given)
      );
      const confirm: Backend['confirm'] = (id) => backend.confirm(id);
      return {
        operator,
        keyGroups,
        snapshot,
        confirm,
        get ranges() {
          return backend.ranges;
        },
      } as Backend;
    });
    this.#state = new Map(from.state);
    this.#offset = from.offset;
  }

  /** A write that throws must have no effect on any later checkpoint. */
  write(random: Random, big: boolean): void {
    for (let count = big ? 6 : 1 + random.below(3); count > 0; count--) {
      const key = random.below(KEYS);
      if (this.#isMoving(key)) continue;
      const state = this.backends[subtaskOf(key, this.assignment)]!.value<string>('v');
      const value = `${this.#offset++}:${random.below(1e6)}${big ? BIG_VALUE : ''}`;
      if (random.percent(25)) assert(state.get(key) === this.#state.get(key), `key ${key} was read wrong`);
      if (random.percent(20)) {
        state.delete(key);
        this.#state.delete(key);
      } else {
        state.set(key, value);
        this.#state.set(key, value);
      }
    }
  }

  barrier(): Barrier {
    const rebuilding = this.#stats().some(({ rebuilding }) => rebuilding);
    const during = this.remote ? 'Arrival' : rebuilding ? 'Rebuild' : undefined;
    return { state: new Map(this.#state), offset: this.#offset, of: this, during };
  }

  /** Under a fenced job's id, a snapshot cannot rely on what was gained since. It waits for those files, to upload them. */
  willSnapshot(id: number): void {
    if (id < this.gainedFrom) this.arrival.release();
  }

  /** The id is the job's to take, so `onId` is told it as it reaches a backend. */
  checkpoint(job: Job, options: CheckpointOptions, onId: (id: number) => void): Promise<Checkpoint> {
    this.#onId = onId;
    this.uploading++;
    return job.checkpoint(this.#watched, options).finally(() => this.uploading--);
  }

  /** Reads every key by itself, as a job does. */
  read(): void {
    for (let key = 0; key < KEYS; key++) {
      if (this.#isMoving(key)) continue;
      const state = this.backends[subtaskOf(key, this.assignment)]!.value<string>('v');
      assert(state.get(key) === this.#state.get(key), `key ${key} was read wrong`);
    }
  }

  check(what: string): void {
    const stays = ([key]: [number, string]): boolean => !this.#isMoving(key);
    const entries = this.backends
      .flatMap((backend) => [...backend.value<string, number>('v').entries()])
      .filter(stays);
    const same =
      entries.length === [...this.#state].filter(stays).length &&
      entries.every(([key, value]) => this.#state.get(key) === value);
    assert(same, `${what}: the state is not the model's`);
  }

  async close(): Promise<void> {
    this.closed = true;
    await Promise.all(this.backends.map((backend) => backend.close()));
    await Promise.all(this.chores);
  }

  #isMoving(key: number): boolean {
    return this.next !== undefined && subtaskOf(key, this.next) !== subtaskOf(key, this.assignment);
  }

  /** None of a backend that has failed. */
  #stats(): BackendStats[] {
    try {
      return this.backends.map((backend) => backend.stats());
    } catch (error) {
      if (this.closed || this.harmed || this.overtaken) return [];
      throw error;
    }
  }
}
