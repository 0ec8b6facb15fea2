// A source that sends records at a steady rate whether or not the job keeps up, and the job's loop that handles them.
// Each record reads a random key, checks its value and writes the next one.
import { setImmediate as nextTurn, setTimeout } from 'node:timers/promises';
import { type Assignment, type Backend, keyGroupOf } from 'keygroups';
import { KEY_PICKER_SEED, keyOf, valueOf, type Workload, xorshift32 } from '../workload.js';

const BATCH_RECORDS = 100;
/** Besides every key that was written, `verify` reads about this many, evenly spread. */
const SAMPLED_KEYS = 10_000;

/** The records of the key groups that belong to subtask `from` before the rescale, and to `to` after it. */
interface Lane {
  readonly from: number;
  readonly to: number;
  readonly waiting: { readonly index: number; readonly sentAt: number }[];
  /** Records wait while there is none. */
  backend: Backend | undefined;
  /** When `backend` handled its first record. */
  firstWriteAt: number | undefined;
  /** It starts at one and doubles, so that a lazy backend's first write waits for one key and not for a batch. */
  batchRecords: number;
}

export class Load {
  readonly lanes: Lane[] = [];
  readonly handled: { readonly sentAt: number; readonly at: number; readonly moves: boolean }[] = [];
  /** The records of each batch whose keys a lazy backend first had to fetch. */
  readsThatWaited = 0;
  readonly #workload: Workload & { readonly rate: number };
  readonly #laneOfGroup: Lane[];
  /** By key index, for the keys that were written. */
  readonly #rounds = new Map<number, number>();
  #random = KEY_PICKER_SEED;
  #nextAt = 0;
  #stopped = false;

  constructor(workload: Workload & { readonly rate: number }, before: Assignment, after: Assignment) {
    this.#workload = workload;
    this.#laneOfGroup = before.map((from, group) => {
      const to = after[group]!;
      const known = this.lanes.find((lane) => lane.from === from && lane.to === to);
      if (known) return known;
      this.lanes.push({
        from,
        to,
        waiting: [],
        backend: undefined,
        firstWriteAt: undefined,
        batchRecords: 1,
      });
      return this.lanes.at(-1)!;
    });
  }

  /** Handles records for as long as `work` runs. */
  async during<T>(work: () => Promise<T>): Promise<T> {
    this.#nextAt = performance.now();
    const lanes = Promise.all(this.lanes.map((lane) => this.#run(lane)));
    return (await Promise.all([work().finally(() => (this.#stopped = true)), lanes]))[0];
  }

  /** Gives a lane to a backend, or to none. */
  direct(lane: Lane, backend: Backend | undefined): void {
    Object.assign(lane, { backend, firstWriteAt: undefined, batchRecords: 1 });
  }

  /** Whether every lane is being handled, and has no more than a batch to do. */
  get hasCaughtUp(): boolean {
    return this.lanes.every((lane) => lane.firstWriteAt && lane.waiting.length <= BATCH_RECORDS);
  }

  verify(): void {
    const { keys } = this.#workload;
    for (const index of this.#rounds.keys()) this.#check(index);
    for (let index = 0; index < keys; index += Math.ceil(keys / SAMPLED_KEYS)) this.#check(index);
  }

  async #run(lane: Lane): Promise<void> {
    while (!this.#stopped) {
      this.#receive();
      const { backend } = lane;
      if (!backend || lane.waiting.length === 0) {
        await setTimeout(1);
        continue;
      }
      const batch = lane.waiting.splice(0, lane.batchRecords);
      lane.batchRecords = Math.min(BATCH_RECORDS, 2 * lane.batchRecords);
      if (backend.restored.lazy) {
        const waited = setImmediate(() => (this.readsThatWaited += batch.length));
        await backend.ready(batch.map(({ index }) => keyOf(index)));
        clearImmediate(waited);
      }
      const state = backend.value('v');
      for (const { index, sentAt } of batch) {
        const round = this.#check(index) + 1;
        state.set(keyOf(index), valueOf(this.#workload, index, round));
        this.#rounds.set(index, round);
        const at = performance.now();
        lane.firstWriteAt ??= at;
        this.handled.push({ sentAt, at, moves: lane.from !== lane.to });
      }
      await (backend.needsDrain ? backend.drain() : nextTurn());
    }
  }

  /** A record is timed from when it was due, so a blocked event loop counts against the job. */
  #receive(): void {
    const { keys, rate } = this.#workload;
    for (const now = performance.now(); this.#nextAt <= now; this.#nextAt += 1000 / rate) {
      const index = ((this.#random = xorshift32(this.#random)) >>> 0) % keys;
      this.#laneOfGroup[keyGroupOf(keyOf(index))]!.waiting.push({ index, sentAt: this.#nextAt });
    }
  }

  /** Throws unless the key has the value that it was last given. Returns that value's round. */
  #check(index: number): number {
    const key = keyOf(index);
    const round = this.#rounds.get(index) ?? 0;
    const value = this.#laneOfGroup[keyGroupOf(key)]!.backend!.value<Buffer>('v').get(key);
    if (!value?.equals(valueOf(this.#workload, index, round))) throw new Error(`${key} has a wrong value`);
    return round;
  }
}
