import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import { basename } from 'node:path';
import {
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
  /** None until they are restored. */
  backends: readonly Backend[] = [];
  closed = false;
  /** Whether they have met a local fault. From then on they may fail, but never be wrong. */
  harmed = false;
  /** The checkpoint that they are restored from lazily. */
  fetchesFrom: number | undefined;
  /** Whether others have committed past that one before its files arrived, which may then be collected. */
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

  constructor(link: Link, dirs: string[]) {
    this.link = link;
    this.dirs = dirs;
  }

  get remote(): boolean {
    return !this.closed && this.#stats().some(({ shardsRemote }) => shardsRemote > 0);
  }

  toString(): string {
    const marks = (['remote', 'harmed', 'overtaken'] as const).filter((mark) => this[mark]);
    return [this.dirs.map((dir) => basename(dir)).join('+'), ...marks].join(' ');
  }

  begin(backends: Backend[], from: Barrier): void {
    this.backends = backends;
    this.#watched = backends.map((backend) => {
      const { operator, keyGroups, ranges } = backend;
      const snapshot: Backend['snapshot'] = (given) => (
        this.#onId(given.checkpointId),
        backend.snapshot(given)
      );
      return { operator, keyGroups, ranges, snapshot, confirm: (id) => backend.confirm(id) } as Backend;
    });
    this.#state = new Map(from.state);
    this.#offset = from.offset;
  }

  /** A write that throws must have no effect on any later checkpoint. */
  write(random: Random, big: boolean): void {
    for (let count = big ? 6 : 1 + random.below(3); count > 0; count--) {
      const key = random.below(KEYS);
      const state = this.backends[subtaskOf(key, this.backends.length, KEY_GROUPS)]!.value<string>('v');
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

  /** The id is the job's to take, so `onId` is told it as it reaches a backend. */
  checkpoint(job: Job, options: CheckpointOptions, onId: (id: number) => void): Promise<Checkpoint> {
    this.#onId = onId;
    this.uploading++;
    return job.checkpoint(this.#watched, options).finally(() => this.uploading--);
  }

  /** Reads every key by itself, as a job does. */
  read(): void {
    for (let key = 0; key < KEYS; key++) {
      const state = this.backends[subtaskOf(key, this.backends.length, KEY_GROUPS)]!.value<string>('v');
      assert(state.get(key) === this.#state.get(key), `key ${key} was read wrong`);
    }
  }

  check(what: string): void {
    const entries = this.backends.flatMap((backend) => [...backend.value<string, number>('v').entries()]);
    const same =
      entries.length === this.#state.size && entries.every(([key, value]) => this.#state.get(key) === value);
    assert(same, `${what}: the state is not the model's`);
  }

  async close(): Promise<void> {
    this.closed = true;
    await Promise.all(this.backends.map((backend) => backend.close()));
    await Promise.all(this.chores);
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
