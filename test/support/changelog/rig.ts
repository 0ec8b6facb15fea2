import { join } from 'node:path';
import {
  type Backend,
  type BackendOptions,
  type Changelog,
  type ChangelogConnection,
  type ChangelogRecord,
  type Checkpoint,
  fileChangelog,
  type Job,
  type JobOptions,
  openBackend,
  openJob,
  rangeOf,
} from 'keygroups';
import { onTestFinished } from 'vitest';
import { tempDir } from '../temp-dir.js';

/** A new empty log of one implementation. */
export interface TestLog {
  readonly changelog: Changelog;
  /** Moves a partition's start, as retention does. */
  readonly dropBefore: (partition: number, offset: number) => Promise<void>;
}
export type MakeLog = (partitions: number) => Promise<TestLog>;

export const LOG_ID = '0080'.padEnd(32, 'a');

export const makeFileLog: MakeLog = async (partitions) => {
  const changelog = fileChangelog(join(tempDir(), 'log'), { partitions });
  return {
    changelog,
    dropBefore: async (partition, offset) => (await connect(changelog)).truncate!(partition, offset),
  };
};

/** Closed when the running test ends. */
export async function connect(changelog: Changelog, id?: string): Promise<ChangelogConnection> {
  const connection = await changelog.connect({ id });
  onTestFinished(() => connection.close());
  return connection;
}

export async function readAll(
  log: ChangelogConnection,
  partition: number,
  from?: number,
): Promise<ChangelogRecord[]> {
  const bounds = await log.bounds(partition);
  const records: ChangelogRecord[] = [];
  for (let start = from ?? bounds.start; start < bounds.end;) {
    const batch = (await log.read(partition, { start, end: bounds.end }))!;
    records.push(...batch.records);
    start = batch.end;
  }
  return records;
}

/** The same log, with some of each connection's members replaced. */
export function altered(
  changelog: Changelog,
  alter: (real: ChangelogConnection) => Partial<ChangelogConnection>,
): Changelog {
  return {
    location: changelog.location,
    async connect(options) {
      const real = await changelog.connect(options);
      return { ...real, ...alter(real) };
    },
  };
}

/** A job and its backends. Starting another run fences this one, but does not close it. */
export class Run {
  constructor(
    readonly job: Job,
    readonly backends: Backend[],
  ) {}

  get backend(): Backend {
    return this.backends[0]!;
  }

  /** Sets values of the state 'v', or deletes them. One backend must own all the keys. */
  write(values: Record<string, unknown>): this {
    const state = this.backend.value('v');
    for (const [key, value] of Object.entries(values)) {
      if (value === undefined) state.delete(key);
      else state.set(key, value);
    }
    return this;
  }

  values(): Record<string, unknown> {
    return Object.fromEntries(
      this.backends.flatMap((backend) => [...backend.value<unknown, string>('v').entries()]),
    );
  }

  snapshot(offset?: string): Promise<Checkpoint> {
    return this.job.checkpoint(this.backends, { offsets: offset ? { source: offset } : {} });
  }

  light(offset?: string): Promise<Checkpoint> {
    return this.job.checkpoint(this.backends, { light: true, offsets: offset ? { source: offset } : {} });
  }

  /** Sends the changes to the log, and commits nothing. */
  async flush(): Promise<void> {
    await Promise.all(this.backends.map((backend) => backend.snapshot({ checkpointId: 1, light: true })));
  }

  async close(): Promise<void> {
    await this.job.close();
    await Promise.all(this.backends.map((backend) => backend.close()));
  }
}

export class Rig {
  readonly root = tempDir();
  readonly store = join(this.root, 'store');
  #runs = 0;

  constructor(
    readonly changelog: Changelog,
    readonly jobOptions: Partial<JobOptions> = {},
  ) {}

  /** In new directories, unless `dir` is given. */
  async start(options: Partial<BackendOptions> = {}, parallelism = 1): Promise<Run> {
    const { store, changelog } = this;
    const run = new Run(await openJob({ store, ...this.jobOptions }), []);
    onTestFinished(() => run.close());
    this.#runs++;
    for (let subtask = 0; subtask < parallelism; subtask++) {
      const dir = join(this.root, `run-${this.#runs}-${subtask}`);
      const range = rangeOf(subtask, parallelism, run.job.keyGroups);
      run.backends.push(
        await openBackend({ store, dir, range, changelog, shards: 1, workers: 1, ...options }),
      );
    }
    return run;
  }

  /** What a restore gives, without fencing anyone or writing anything. */
  async peek(
    options: Partial<BackendOptions> = {},
  ): Promise<{ values: Record<string, unknown> } & Backend['restored']> {
    const dir = join(this.root, 'peek');
    const backend = await openBackend({
      store: this.store,
      dir,
      fromChangelog: this.changelog,
      workers: 1,
      ...options,
    });
    try {
      return {
        ...backend.restored,
        values: Object.fromEntries(backend.value<unknown, string>('v').entries()),
      };
    } finally {
      await backend.close();
    }
  }

  /** The state 'v' of a reader that keeps each key's last record, which is all that compaction leaves. */
  async lastRecords(): Promise<Record<string, unknown>> {
    const store = join(tempDir(), 'store');
    await (await openJob({ store, ...this.jobOptions })).close();
    const options = { store, dir: tempDir(), changelog: this.changelog, adoptChangelog: true, shards: 1 };
    const backend = await openBackend(options);
    try {
      return Object.fromEntries(backend.value<unknown, string>('v').entries());
    } finally {
      await backend.close();
    }
  }
}

export function keysTo(count: number, value: unknown): Record<string, unknown> {
  return Object.fromEntries(Array.from({ length: count }, (_, index) => [`key-${index}`, value]));
}
