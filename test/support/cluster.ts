import { createCipheriv } from 'node:crypto';
import { join } from 'node:path';
import {
  type Assignment,
  type Backend,
  type BackendOptions,
  type Checkpoint,
  type CheckpointOptions,
  type Job,
  type Key,
  openBackend,
  openJob,
  rangeOf,
  type Ranges,
  rangesOf,
  subtaskOf,
} from 'keygroups';
import { onTestFinished } from 'vitest';
import { UPKEEP_ON_REQUEST } from './background.js';
import { tempDir } from './temp-dir.js';

export type ClusterOptions = Partial<BackendOptions>;

/** A job and its subtasks' backends in this thread, on a directory store under `root`. */
export class Cluster {
  readonly store: string;
  backends: Backend[] = [];
  /** Undefined while the backends have even ranges. */
  assignment: Assignment | undefined;
  readonly #root: string;
  readonly #options: ClusterOptions;
  #job: Job | undefined;

  constructor(root: string, options: ClusterOptions = {}) {
    this.#root = root;
    this.#options = { ...UPKEEP_ON_REQUEST, ...options };
    this.store = join(root, 'store');
  }

  /** Drops what was written since the latest checkpoint, and restores that. */
  async restart(
    parallelism: number,
    options: ClusterOptions = {},
    assignment?: Assignment,
  ): Promise<Backend[]> {
    await this.#closeBackends();
    const { keyGroups } = (this.#job ??= await openJob({
      store: this.store,
      keyGroups: this.#options.keyGroups,
    }));
    this.assignment = assignment;
    for (let subtask = 0; subtask < parallelism; subtask++)
      await this.add(
        assignment ? rangesOf(subtask, assignment) : rangeOf(subtask, parallelism, keyGroups),
        options,
      );
    return this.backends;
  }

  /** Opens the backend of one more subtask. */
  async add(range: Ranges, options: ClusterOptions): Promise<void> {
    const dir = join(this.#root, `subtask-${this.backends.length}`);
    this.backends.push(
      await openBackend({ store: this.store, dir, range, workers: 1, ...this.#options, ...options }),
    );
  }

  checkpoint(options?: CheckpointOptions): Promise<Checkpoint> {
    return this.#job!.checkpoint(this.backends, options);
  }

  async rescale(parallelism: number, options: ClusterOptions = {}): Promise<Backend[]> {
    await this.checkpoint();
    return this.restart(parallelism, options);
  }

  ownerOf(key: Key): Backend {
    if (this.assignment) return this.backends[subtaskOf(key, this.assignment)]!;
    return this.backends[subtaskOf(key, this.backends.length, this.#job!.keyGroups)]!;
  }

  async close(): Promise<void> {
    await this.#closeBackends();
    await this.#job?.close();
  }

  async #closeBackends(): Promise<void> {
    await Promise.all(this.backends.map((backend) => backend.close()));
    this.backends = [];
  }
}

/** A running cluster that is closed and removed when the running test ends. */
export async function startCluster(parallelism: number, options: ClusterOptions = {}): Promise<Cluster> {
  const cluster = new Cluster(tempDir(), { shards: 2, ...options });
  onTestFinished(() => cluster.close());
  await cluster.restart(parallelism);
  return cluster;
}

/** An empty backend without a job, closed and removed when the running test ends. */
export async function emptyBackend(options: ClusterOptions = {}): Promise<Backend> {
  const root = tempDir();
  const backend = await openBackend({
    store: join(root, 'store'),
    dir: join(root, 'state'),
    shards: 2,
    ...options,
  });
  onTestFinished(() => backend.close());
  return backend;
}

const NOISE = createCipheriv('aes-128-ctr', Buffer.alloc(16), Buffer.alloc(16)).update(Buffer.alloc(2 ** 23));

/** Up to 4 MiB that do not compress, the same for the same seed. */
export function noise(seed: number, bytes: number): Buffer {
  const start = (seed * 104_729) % 2 ** 22;
  return NOISE.subarray(start, start + bytes);
}
