// A small job runtime: it starts subtasks in processes, takes checkpoints and rescales in place.
import { join } from 'node:path';
import {
  assign,
  type Assignment,
  assignmentOf,
  type BackendOptions,
  type Checkpoint,
  type Handle,
  type Job,
  type Offsets,
  openJob,
  rangesOf,
  type RestoreReport,
} from 'keygroups';
import type { Place } from './command.js';
import { checkpointLine, moveLine, restoreLine } from './report.js';
import { Stage } from './stage.js';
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
  readonly #stages: Stage<unknown>[] = [];
  /** Every process that was started. */
  readonly #processes: SubtaskProcess<unknown>[] = [];

  constructor(place: Place, job: Job, restored: Checkpoint | undefined, log: (line: string) => void) {
    this.restored = restored;
    this.#place = place;
    this.#job = job;
    this.#log = log;
  }

  /** Starts an operator's subtasks. Each keeps what it can of its key groups, since it has their files on its disk. */
  async start<T>(
    operator: string,
    module: URL,
    parallelism: number,
    options: Pick<BackendOptions, 'lazy'> = {},
  ): Promise<Stage<T>> {
    const from = this.restored && assignmentOf(this.restored, operator);
    const assignment = assign({ parallelism, keyGroups: this.#job.keyGroups, from });
    const stage = new Stage<unknown>(operator, module, assignment);
    this.#stages.push(stage);
    const started = await Promise.all(
      Array.from({ length: parallelism }, (_, index) =>
        this.#startSubtask(stage, index, {
          ...options,
          from: this.restored ?? null,
          range: rangesOf(index, assignment),
        }),
      ),
    );
    for (const { subtask, report } of started) {
      stage.subtasks.push(subtask);
      if (this.restored) this.#log(restoreLine(report));
    }
    return stage as Stage<T>;
  }

  /** The barrier. Call it when every record before `offsets`, and none after, has gone through every operator. */
  async checkpoint(offsets: Offsets, position: string): Promise<void> {
    const checkpointId = this.#job.nextCheckpointId();
    const subtasks = this.#stages.flatMap((stage) => stage.subtasks);
    const handles = await Promise.all(
      subtasks.map((subtask) => subtask.call('snapshot', { checkpointId, offsets })),
    );
    await this.#commit(handles, position);
  }

  /** Starts any new subtasks, and has each download what it will gain. Records flow meanwhile. */
  async prepare(stage: Stage<unknown>, parallelism: number): Promise<Assignment> {
    const next = assign({ parallelism, from: stage.assignment });
    const added = Array.from({ length: Math.max(0, parallelism - stage.subtasks.length) }, (_, index) =>
      this.#startSubtask(stage, stage.subtasks.length + index, { range: [] }),
    );
    for (const { subtask } of await Promise.all(added)) stage.subtasks.push(subtask);
    await Promise.all(stage.subtasks.map((subtask, index) => subtask.call('prepare', rangesOf(index, next))));
    return next;
  }

  /**
   * A barrier, as for `checkpoint`, at which key groups change hands. Go on sending records as soon as it is called,
   * and await it before the next barrier. If anything fails, the next life starts from the latest checkpoint.
   */
  async rescale(stage: Stage<unknown>, next: Assignment, offsets: Offsets, position: string): Promise<void> {
    const checkpointId = this.#job.nextCheckpointId();
    const handles = this.#stages.flatMap((each) =>
      each.subtasks.map((subtask, index) =>
        subtask.call(
          'snapshot',
          { checkpointId, offsets },
          each === stage ? rangesOf(index, next) : undefined,
        ),
      ),
    );
    const arrived = Promise.all(handles).then(async (all) => {
      const checkpoint = await this.#commit(all, position);
      await Promise.all(stage.subtasks.map((subtask) => subtask.call('finishRescale', checkpoint)));
    });
    const before = stage.assignment;
    this.#log(moveLine(before, next, await stage.moveTo(next, arrived)));
  }

  async kill(): Promise<void> {
    await Promise.all(this.#processes.map((subtask) => subtask.kill()));
  }

  async #startSubtask(
    { operator, module }: Stage<unknown>,
    index: number,
    options: Pick<BackendOptions, 'from' | 'lazy' | 'range'>,
  ): Promise<{ subtask: SubtaskProcess<unknown>; report: RestoreReport }> {
    const { store, tempDir, signal } = this.#place;
    signal.throwIfAborted();
    const subtask = new SubtaskProcess<unknown>(module, signal);
    this.#processes.push(subtask);
    const dir = join(tempDir, `${operator}-${index}`);
    const settings = { ...options, store, operator, dir, memoryBytes: 32 * 2 ** 20, workers: 1 };
    return { subtask, report: await subtask.call('open', settings) };
  }

  /** The order of the handles is what `assignmentOf` numbers the subtasks by. */
  async #commit(handles: Handle[], position: string): Promise<Checkpoint> {
    const checkpoint = await this.#job.commit(handles);
    const subtasks = this.#stages.flatMap((stage) => stage.subtasks);
    await Promise.all(subtasks.map((subtask) => subtask.call('confirm', checkpoint.id)));
    this.#log(checkpointLine(checkpoint, position));
    return checkpoint;
  }
}
