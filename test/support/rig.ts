// A store with jobs and backends on it, for tests of durability. All of it is closed when the test ends.
import { createHash } from 'node:crypto';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { readdirSync, statSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { expect, onTestFinished } from 'vitest';
import {
  type Backend,
  type BackendOptions,
  type Checkpoint,
  type DiagnosticEvents,
  directoryStore,
  type ErrorCode,
  type Handle,
  type Job,
  type JobOptions,
  listCheckpoints,
  type ObjectStore,
  openBackend,
  openJob,
  readCheckpoint,
  s3Store,
} from 'keygroups';
import { idInName } from '../../src/format/objects.js';
import { listAll, readObject } from '../../src/store/object-store.js';
import { UPKEEP_ON_REQUEST } from './background.js';
import { intercepted, type InterceptedStore } from './intercepted-store.js';
import { memoryStore, streamOf } from './memory-store.js';
import { freshBucket, hasMinio } from './minio.js';
import { scratchDir } from './scratch-dir.js';

export type Contents = Record<string, string>;

/** For `describe.each`. The global setup announces that MinIO is missing, and refuses that in CI. */
export const realStores: [string, () => Promise<Rig>][] = [['a directory', async () => new Rig('directory')]];
if (hasMinio) realStores.push(['MinIO', async () => new Rig(s3Store(await freshBucket()))]);

export class Rig {
  /** What jobs and backends use unless they are given another. */
  readonly store: InterceptedStore;
  /** The same objects, with no interception. */
  readonly raw: ObjectStore;
  readonly #root = scratchDir();
  readonly #owned: (Job | Backend)[] = [];
  #dirs = 0;

  constructor(raw: ObjectStore | 'directory' = memoryStore()) {
    this.raw = raw === 'directory' ? directoryStore(this.dir()) : raw;
    this.store = intercepted(this.raw);
    onTestFinished(async () => {
      await Promise.all(this.#owned.map((owner) => owner.close()));
      await rm(this.#root, { recursive: true });
    });
  }

  /** A path that does not exist yet. */
  dir(): string {
    return join(this.#root, String(this.#dirs++));
  }

  async job(options: Partial<JobOptions> = {}): Promise<Job> {
    const job = await openJob({ store: this.store, ...options });
    this.#owned.push(job);
    return job;
  }

  /** One shard with the smallest write buffers, so that a few hundred kilobytes make table files. */
  async backend(options: Partial<BackendOptions> = {}): Promise<Backend> {
    const backend = await openBackend({
      store: this.store,
      dir: this.dir(),
      shards: 1,
      memoryBytes: 2 ** 16,
      workers: 1,
      ...UPKEEP_ON_REQUEST,
      ...options,
    });
    this.#owned.push(backend);
    return backend;
  }

  async start(options: Partial<JobOptions> = {}): Promise<{ job: Job; backend: Backend; dir: string }> {
    const dir = this.dir();
    return { job: await this.job(options), backend: await this.backend({ dir }), dir };
  }

  /** What a checkpoint, by default the latest, restores to in a new directory. */
  async restore(from?: Checkpoint, options: Partial<BackendOptions> = {}): Promise<Contents> {
    const backend = await this.backend({ store: this.raw, from, ...options });
    const contents = contentsOf(backend);
    await backend.close();
    return contents;
  }

  async names(...folders: string[]): Promise<string[]> {
    const listings = await Promise.all(folders.map((folder) => listAll(this.raw, folder)));
    return listings
      .flat()
      .map(({ name }) => name)
      .sort();
  }

  async read(name: string): Promise<Buffer> {
    return (await readObject(this.raw, name, { maxBytes: Infinity }))!;
  }

  write(name: string, bytes: Uint8Array | string): Promise<void> {
    return this.raw.put(name, streamOf(Buffer.from(bytes)), { size: Buffer.byteLength(bytes) });
  }

  async retained(): Promise<number[]> {
    return (await listCheckpoints(this.raw)).map(({ id }) => id);
  }

  /** The objects, epochs aside, other than the head and what it retains. */
  async garbage(): Promise<string[]> {
    const needed = new Set((await this.names('heads')).slice(-1));
    const ids = await this.retained();
    for (const id of ids) for (const name of dataOf((await readCheckpoint(this.raw, id))!)) needed.add(name);
    const names = await this.names('heads', 'checkpoints', 'data');
    return names.filter(
      (name) => !needed.has(name) && !(name.startsWith('checkpoints/') && ids.includes(idInName(name)!)),
    );
  }
}

/** The names of the data objects that it refers to. */
export function dataOf(owner: Checkpoint | Handle, kind: 'sst' | 'log' | '' = ''): string[] {
  return [...new Set(JSON.stringify(owner).match(/data\/[\w.-]+/g))].filter((name) => name.endsWith(kind));
}

export function contentsOf(...backends: Backend[]): Contents {
  return Object.fromEntries(backends.flatMap((backend) => [...backend.value<string, string>('v').entries()]));
}

export function set(backend: Backend, contents: Contents): Contents {
  for (const [key, value] of Object.entries(contents)) backend.value('v').set(key, value);
  return contents;
}

/** Rows of 1,000 characters that compress by half at most, and depend only on `version`. */
export function rows(count: number, version: string | number = 0, first = 0): Contents {
  const row = (key: number): string =>
    createHash('shake256', { outputLength: 500 }).update(`${version} ${key}`).digest('hex');
  return Object.fromEntries(
    Array.from({ length: count }, (_, index) => [`key ${first + index}`, row(first + index)]),
  );
}

/** Writes 400 rows until RocksDB has flushed some to a table file. */
export async function fill(backend: Backend, version: string | number = 0): Promise<Contents> {
  const before = backend.stats().tableBytes;
  const contents = rows(400, version);
  const writeAgain = (): number => {
    set(backend, contents);
    return backend.stats().tableBytes;
  };
  await expect.poll(writeAgain, patiently).not.toBe(before);
  return contents;
}

export const patiently = { interval: 10, timeout: 60_000 };

export function snapshot(job: Job, backend: Backend): Promise<Handle> {
  return backend.snapshot({ checkpointId: job.nextCheckpointId() });
}

/** For `rejects.toMatchObject`. */
export function failure(code: ErrorCode, naming = ''): object {
  return { name: 'KeyGroupsError', code, message: expect.stringContaining(naming) };
}

export function cacheOf(dir: string, kind = ''): string[] {
  const cache = join(dir, 'keygroups-local', 'cache');
  return readdirSync(cache)
    .filter((name) => name !== 'seal' && name.endsWith(kind))
    .map((name) => join(cache, name));
}

/** The lengths of the files under `dir`, counting hard links once. */
export function bytesUnder(dir: string): number {
  const stats = readdirSync(dir, { recursive: true, encoding: 'utf8' }).map((name) =>
    statSync(join(dir, name), { throwIfNoEntry: false }),
  );
  const sizes = new Map(stats.flatMap((file) => (file?.isFile() ? [[file.ino, file.size]] : [])));
  return [...sizes.values()].reduce((sum, size) => sum + size, 0);
}

/** The messages on a diagnostics channel, from now until the test ends. */
export function recorded<Name extends keyof DiagnosticEvents>(name: Name): DiagnosticEvents[Name][] {
  const events: DiagnosticEvents[Name][] = [];
  const record = (event: unknown): void => void events.push(event as DiagnosticEvents[Name]);
  subscribe(name, record);
  onTestFinished(() => void unsubscribe(name, record));
  return events;
}
