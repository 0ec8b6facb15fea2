// A small job runtime: it starts subtasks in processes, routes records to them and takes checkpoints.
import { join } from 'node:path';
import {
  type BackendOptions,
  type Checkpoint,
  type Job,
  type Key,
  type Offsets,
  openJob,
  rangeOf,
  subtaskOf,
} from 'keygroups';
import type { Place } from './command.js';
import { checkpointLine, restoreLine } from './report.js';
import { SubtaskProcess } from './subtask-process.js';

/**
 * One life of a job, from its latest checkpoint until `work` ends. Then every subtask is killed, and
 * nothing but the store and the local caches carries over to the next life.
 */
export async function runJob<T>(
  place: Place,
  operators: string[],
  log: (line: string) => void,
  work: (coordinator: Coordinator) => Promise<T>,
): Promise<T> {
  const job = await openJob({ store: place.store, operators, signal: place.signal });
  let coordinator: Coordinator | undefined;
  try {
    return await work((coordinator = new Coordinator(place, job, await job.latest(), log)));
  } finally {
    await coordinator?.kill();
    await job.close();
  }
}

export class Coordinator {
  /** What every subtask restores, and where the sources resume. */
  readonly restored: Checkpoint | undefined;
  readonly #place: Place;
  readonly #job: Job;
  readonly #log: (line: string) => void;
  readonly #subtasks: SubtaskProcess<unknown>[] = [];

  constructor(place: Place, job: Job, restored: Checkpoint | undefined, log: (line: string) => void) {
    this.restored = restored;
    this.#place = place;
    this.#job = job;
    this.#log = log;
  }

  /** Starts an operator's subtasks, each with its own range of key groups. */
  async start<T>(
    operator: string,
    module: URL,
    parallelism: number,
    options: Pick<BackendOptions, 'lazy'> = {},
  ): Promise<SubtaskProcess<T>[]> {
    const { store, tempDir, signal } = this.#place;
    signal.throwIfAborted();
    const subtasks = Array.from({ length: parallelism }, () => new SubtaskProcess<unknown>(module, signal));
    this.#subtasks.push(...subtasks);
    const reports = await Promise.all(
      subtasks.map((subtask, index) =>
        subtask.call('open', {
          ...options,
          store,
          operator,
          dir: join(tempDir, `${operator}-${index}`),
          from: this.restored ?? null,
          range: rangeOf(index, parallelism, this.#job.keyGroups),
          memoryBytes: 32 * 2 ** 20,
          workers: 1,
        }),
      ),
    );
    if (this.restored) for (const report of reports) this.#log(restoreLine(report));
    return subtasks as SubtaskProcess<T>[];
  }

  /** Divides records among an operator's subtasks by key, in their order. */
  route<R>(records: Iterable<R>, keyOf: (record: R) => Key, parallelism: number): R[][] {
    const batches = Array.from({ length: parallelism }, (): R[] => []);
    for (const record of records)
      batches[subtaskOf(keyOf(record), parallelism, this.#job.keyGroups)]!.push(record);
    return batches;
  }

  /** The barrier. Call it when every record before `offsets`, and none after, has gone through every operator. */
  async checkpoint(offsets: Offsets, position: string): Promise<void> {
    const checkpointId = this.#job.nextCheckpointId();
    const handles = await Promise.all(
      this.#subtasks.map((subtask) => subtask.call('snapshot', { checkpointId, offsets })),
    );
    const checkpoint = await this.#job.commit(handles);
    await Promise.all(this.#subtasks.map((subtask) => subtask.call('confirm', checkpointId)));
    this.#log(checkpointLine(checkpoint, position));
  }

  async kill(): Promise<void> {
    await Promise.all(this.#subtasks.map((subtask) => subtask.kill()));
  }
}
