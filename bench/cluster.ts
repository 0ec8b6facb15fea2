import { mkdtempSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import {
  assign,
  type Assignment,
  type Backend,
  type BackendOptions,
  type Checkpoint,
  openBackend,
  rangeOf,
  rangesOf,
  type RestoreReport,
  subtaskOf,
  type ValueState,
} from 'keygroups';
import { indexOf, keyOf, valueOf, type Workload } from './workload.js';

/** As many messages as one poll of a busy source returns. */
export const BATCH_KEYS = 1000;

export type SubtaskOptions = Omit<BackendOptions, 'dir' | 'range'>;

/** The subtasks of one operator, all driven by this thread, each with the workload's one value state. */
export class Cluster {
  readonly backends: Backend[] = [];
  /** Per subtask, from the start of its restore until it had answered one read. */
  readonly restoreMs: number[] = [];
  /** What the subtasks had downloaded, each when it answered that read. */
  bytesByFirstRead = 0;
  readonly dir: string;
  readonly #states: ValueState<Buffer, string>[] = [];
  readonly #options: SubtaskOptions;
  #assignment: Assignment;

  private constructor(dir: string, options: SubtaskOptions, parallelism: number) {
    this.dir = dir;
    this.#options = options;
    this.#assignment = assign({ parallelism });
  }

  /** Restores the subtasks one after another, into empty directories unless `dir` is given. */
  static async open(
    scratch: string,
    parallelism: number,
    options: SubtaskOptions,
    dir: string = mkdtempSync(join(scratch, 'local-')),
  ): Promise<Cluster> {
    const cluster = new Cluster(dir, options, parallelism);
    for (let subtask = 0; subtask < parallelism; subtask++) {
      let probe = 0;
      while (subtaskOf(keyOf(probe), parallelism) !== subtask) probe++;
      const start = performance.now();
      const backend = await openBackend({ ...options, ...placeOf(dir, subtask, parallelism) });
      if (options.lazy && !backend.restored.lazy)
        throw new Error(`The restore was not lazy: ${backend.restored.eagerBecause}`);
      const state = backend.value<Buffer, string>('v');
      state.get(keyOf(probe));
      cluster.restoreMs.push(performance.now() - start);
      cluster.bytesByFirstRead += backend.restored.bytesDownloaded;
      cluster.backends.push(backend);
      cluster.#states.push(state);
    }
    return cluster;
  }

  /** Opens the subtasks that `next` adds, with no key groups. */
  async grow(next: Assignment, from: Checkpoint): Promise<void> {
    while (this.backends.length <= Math.max(...next)) {
      const dir = join(this.dir, String(this.backends.length));
      const backend = await openBackend({ ...this.#options, from, dir, range: [] });
      this.backends.push(backend);
      this.#states.push(backend.value('v'));
    }
  }

  async prepare(next: Assignment, from: Checkpoint): Promise<void> {
    await this.grow(next, from);
    await Promise.all(
      this.backends.map((backend, at) => backend.prepare({ range: rangesOf(at, next), from })),
    );
  }

  /** Rescales in place, after `grow` or `prepare`. There is one promise for each subtask. */
  rescale(next: Assignment, from: Checkpoint | Promise<Checkpoint>): Promise<RestoreReport>[] {
    this.#assignment = next;
    return this.backends.map((backend, at) => backend.rescale({ range: rangesOf(at, next), from }));
  }

  stateOf(key: string): ValueState<Buffer, string> {
    return this.#states[subtaskOf(key, this.#assignment)]!;
  }

  /**
   * Writes keys `first`, `first + stride`, and so on. Like a real job, it lets the event loop turn between
   * batches of input, and waits when a backend asks it to.
   */
  async write(workload: Workload, round: number, first = 0, stride = 1): Promise<void> {
    for (let index = first, written = 0; index < workload.keys; index += stride) {
      if (++written % BATCH_KEYS === 0) await setImmediate();
      const key = keyOf(index);
      const subtask = subtaskOf(key, this.#assignment);
      this.#states[subtask]!.set(key, valueOf(workload, index, round));
      if (this.backends[subtask]!.needsDrain) await this.backends[subtask]!.drain();
    }
  }

  async idle(): Promise<void> {
    await Promise.all(this.backends.map((backend) => backend.idle()));
  }

  async prefetch(keys: readonly string[]): Promise<void> {
    const bySubtask = this.#states.map((): string[] => []);
    for (const key of keys) bySubtask[subtaskOf(key, this.#assignment)]!.push(key);
    await Promise.all(this.#states.map((state, subtask) => state.prefetch(bySubtask[subtask]!)));
  }

  /**
   * Throws unless each key is there once, in its own subtask, with the value of its round, and no other is.
   * With a `stride`, it only reads every such key.
   */
  async verify(workload: Workload, roundOf: (index: number) => number, stride = 1): Promise<void> {
    const check = (index: number, value: Buffer | undefined): void => {
      if (!value?.equals(valueOf(workload, index, roundOf(index))))
        throw new Error(`${keyOf(index)} has a wrong value`);
    };
    await Promise.all(this.backends.map((backend) => backend.ready()));
    if (stride > 1) {
      for (let index = 0; index < workload.keys; index += stride)
        check(index, this.stateOf(keyOf(index)).get(keyOf(index)));
      return;
    }
    const seen = new Uint8Array(workload.keys);
    let count = 0;
    for (const state of this.#states) {
      for (const [key, value] of state.entries()) {
        const index = indexOf(key);
        if (seen[index] !== 0 || this.stateOf(key) !== state) throw new Error(`${key} should not be there`);
        check(index, value);
        seen[index] = 1;
        if (++count % 100_000 === 0) await setImmediate();
      }
    }
    if (count !== workload.keys) throw new Error(`Found ${count} keys of ${workload.keys}`);
  }

  sum(read: (backend: Backend) => number): number {
    return this.backends.reduce((sum, backend) => sum + read(backend), 0);
  }

  async close(): Promise<void> {
    await Promise.all(this.backends.map((backend) => backend.close()));
  }

  /** Closes, and deletes the local directories. */
  async discard(): Promise<void> {
    await this.close();
    await rm(this.dir, { recursive: true, force: true });
  }
}

export function placeOf(
  dir: string,
  subtask: number,
  parallelism: number,
): Pick<BackendOptions, 'dir' | 'range'> {
  return { dir: join(dir, String(subtask)), range: rangeOf(subtask, parallelism) };
}
