// One restore each, in a process of its own, so that a lazy one pays for starting its thread.
import { mkdtempSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { type Backend, type Checkpoint, openBackend, readCheckpoint, subtaskOf } from 'keygroups';
import { placeOf } from '../cluster.js';
import { longestDelay, MiB, timed } from '../measure.js';
import { storedRoundOf } from '../stored-job.js';
import { KEY_PICKER_SEED, keyOf, valueOf, type Workload, xorshift32 } from '../workload.js';

export const READY_KEYS = 1000;
export const BATCH_KEYS = 200;
export const RECORDS = 20_000;
const LOCAL_READS = 100_000;

export interface Trial extends Workload {
  readonly store: string;
  readonly endpoint: string;
  readonly scratch: string;
  /** The first subtask is restored. */
  readonly parallelism: number;
  readonly lazy: boolean;
}

class Restore {
  readonly #trial: Trial;
  readonly #from: Checkpoint;
  readonly #dir: string;
  #random = KEY_PICKER_SEED;
  backend!: Backend;

  private constructor(trial: Trial, from: Checkpoint) {
    this.#trial = trial;
    this.#from = from;
    this.#dir = mkdtempSync(join(trial.scratch, 'lazy-'));
  }

  /** The checkpoint is read first, as a coordinator does. */
  static async run<T>(trial: Trial, measure: (restore: Restore) => Promise<T>): Promise<T> {
    process.env.AWS_ENDPOINT_URL = trial.endpoint;
    const restore = new Restore(trial, (await readCheckpoint(trial.store))!);
    const result = await measure(restore);
    await restore.backend.close();
    await rm(restore.#dir, { recursive: true });
    return result;
  }

  async open(): Promise<void> {
    const { store, lazy, parallelism } = this.#trial;
    const place = placeOf(this.#dir, 0, parallelism);
    this.backend = await openBackend({ store, from: this.#from, lazy, memoryBytes: 512 * MiB, ...place });
    if (this.backend.restored.lazy !== lazy)
      throw new Error(`Not lazy: ${this.backend.restored.eagerBecause}`);
  }

  /** Random keys of the subtask, by index. */
  pick(count: number): number[] {
    const { keys, parallelism } = this.#trial;
    const picked: number[] = [];
    while (picked.length < count) {
      const index = ((this.#random = xorshift32(this.#random)) >>> 0) % keys;
      if (subtaskOf(keyOf(index), parallelism) === 0) picked.push(index);
    }
    return picked;
  }

  /** Handles a record for each key, which reads its value and writes it back. */
  async handle(indexes: readonly number[]): Promise<void> {
    await this.backend.ready(indexes.map(keyOf));
    for (const index of indexes) this.backend.value<Buffer, string>('v').set(keyOf(index), this.read(index));
  }

  /** Throws if the value is wrong. */
  read(index: number): Buffer {
    const value = this.backend.value<Buffer, string>('v').get(keyOf(index));
    if (value?.equals(valueOf(this.#trial, index, storedRoundOf(index)))) return value;
    throw new Error(`${keyOf(index)} has a wrong value`);
  }
}

function untilFirstRead(restore: Restore): Promise<number> {
  return timed(async () => {
    await restore.open();
    restore.read(restore.pick(1)[0]!);
  });
}

export function firstRead(trial: Trial): Promise<number> {
  return Restore.run(trial, untilFirstRead);
}

/** The second restore of a process, as when a consumer is given another partition. */
export async function secondFirstRead(trial: Trial): Promise<number> {
  await firstRead(trial);
  return firstRead(trial);
}

export function manyReads(trial: Trial): Promise<number> {
  return Restore.run(trial, (restore) => {
    const picked = restore.pick(READY_KEYS);
    return timed(() => restore.open().then(() => restore.handle(picked)));
  });
}

/** A job that catches up. The times are from the start of the restore. */
export function catchUp(trial: Trial): Promise<{ firstBatchMs: number; ms: number; delayMs: number }> {
  return Restore.run(trial, async (restore) => {
    const picked = restore.pick(RECORDS);
    const endsMs: number[] = [];
    const delayMs = await longestDelay(async () => {
      const start = performance.now();
      await restore.open();
      for (let at = 0; at < RECORDS; at += BATCH_KEYS) {
        await restore.handle(picked.slice(at, at + BATCH_KEYS));
        endsMs.push(performance.now() - start);
        await setImmediate();
      }
      await restore.backend.ready();
    });
    return { firstBatchMs: endsMs[0]!, ms: endsMs.at(-1)!, delayMs };
  });
}

export function allLocal(trial: Trial): Promise<{ ms: number; readsPerSecond: number }> {
  return Restore.run(trial, async (restore) => {
    const ms = await timed(() => restore.open().then(() => restore.backend.ready()));
    const picked = restore.pick(LOCAL_READS);
    const readMs = await timed(() => picked.forEach((index) => restore.read(index)));
    return { ms, readsPerSecond: (1000 * LOCAL_READS) / readMs };
  });
}
