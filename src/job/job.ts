import { checkBarrierOptions } from '../backend/barrier-options.js';
import type { Backend, CheckpointOptions } from '../backend/types.js';
import { MAX_WAITING_CHECKPOINTS } from '../checkpoint/limits.js';
import type { Head } from '../checkpoint/head.js';
import type { Liveness } from '../checkpoint/liveness.js';
import { IDS_PER_EPOCH } from '../checkpoint/names.js';
import { readCheckpoint } from '../checkpoint/read.js';
import type { Checkpoint, Handle } from '../checkpoint/types.js';
import { publish } from '../base/diagnostics.js';
import { hasCode, invalid, KeyGroupsError, typed } from '../base/errors.js';
import { untilAborted } from '../base/abort.js';
import type { ObjectStore } from '../store/object-store.js';
import { InFlight, inTaskGroup } from '../base/task-group.js';
import { assembleCheckpoint, checkCoverage } from './assemble.js';
import { ChangelogFloor } from './changelog-floor.js';
import { Collector } from './collector.js';
import { Committer } from './committer.js';
import type { CollectReport, Job } from './types.js';

/** A job whose opening head has been acknowledged. */
export class StoreJob implements Job {
  readonly keyGroups: number;
  readonly #store: ObjectStore;
  /** The head that it was opened with, for its settings. */
  readonly #opened: Head;
  readonly #committer: Committer;
  readonly #collector: Collector;
  readonly #commits = new InFlight();
  /** The last full checkpoint that `checkpoint` began, which light ones build on. Cleared if it fails. */
  #snapshot: { backends: WeakSet<Backend>; settled: Promise<unknown> } | undefined;
  #lastId: number;
  #closed: Promise<void> | undefined;

  constructor(store: ObjectStore, liveness: Liveness) {
    this.keyGroups = liveness.head.keyGroups;
    this.#store = store;
    this.#opened = liveness.head;
    this.#committer = new Committer(store, liveness, new ChangelogFloor(() => this.#lastId));
    this.#collector = new Collector(store, liveness);
    this.#lastId = liveness.head.id;
  }

  async latest(): Promise<Checkpoint | undefined> {
    this.#assertOpen();
    return readCheckpoint(this.#store);
  }

  nextCheckpointId(): number {
    this.#assertOpen();
    if ((this.#lastId + 1) % IDS_PER_EPOCH === 0)
      throw invalid('This job has run out of checkpoint ids; open a new one');
    return ++this.#lastId;
  }

  async commit(handles: readonly Handle[]): Promise<Checkpoint> {
    this.#assertOpen();
    return this.#commits.track(this.#commit(handles, undefined));
  }

  async checkpoint(backends: readonly Backend[], options: CheckpointOptions = {}): Promise<Checkpoint> {
    this.#assertOpen();
    this.#committer.assertNotFenced();
    const isBackend = (backend: Backend | undefined): boolean => typeof backend?.snapshot === 'function';
    if (!Array.isArray(backends) || !Array.from(backends).every(isBackend))
      throw invalid('checkpoint takes an array of backends');
    checkCoverage(backends, this.#opened);
    const checked = checkBarrierOptions(options);
    if (checked.light && backends.some(({ hasChangelog }) => hasChangelog === false))
      throw invalid('A backend has no changelog; open it with one, or leave out light');
    const base = this.#snapshot;
    const light = checked.light && backends.every((backend) => base?.backends.has(backend));
    if (light && this.#commits.size >= MAX_WAITING_CHECKPOINTS)
      throw new KeyGroupsError(
        'UNAVAILABLE',
        `${this.#commits.size} checkpoints are waiting to be committed to ${this.#store.location}; retry later`,
      );
    const result = this.#checkpoint([...backends], { ...checked, light }, light ? base?.settled : undefined);
    const settled: Promise<unknown> = result.catch((error: unknown) => {
      // If the snapshot failed, or a light checkpoint could not build on it, make the next checkpoint a full
      // one. That is not needed if a newer snapshot has begun meanwhile.
      if ((light ? base?.settled : settled) !== this.#snapshot?.settled) return;
      if (!light || hasCode(error, 'SUPERSEDED')) this.#snapshot = undefined;
    });
    if (!light) this.#snapshot = { backends: new WeakSet(backends), settled };
    return this.#commits.track(result);
  }

  async collect(): Promise<CollectReport> {
    this.#assertOpen();
    this.#committer.assertNotFenced();
    return this.#collector.sweep();
  }

  close(): Promise<void> {
    return (this.#closed ??= this.#commits.settled().then(() => this.#collector.close()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** A light checkpoint commits only `after` its snapshot. It uploads nothing, so it would overtake it. */
  async #checkpoint(
    backends: readonly Backend[],
    options: CheckpointOptions,
    after: Promise<unknown> | undefined,
  ): Promise<Checkpoint> {
    const checkpointId = this.nextCheckpointId();
    // Each task runs up to its first `await` at once, so every cut is made before this returns.
    const handles = await inTaskGroup(options.signal, (group) =>
      Promise.all(
        backends.map((backend) =>
          group.run(() => backend.snapshot({ ...options, checkpointId, signal: group.signal })),
        ),
      ),
    );
    if (after) await untilAborted(after, options.signal);
    const checkpoint = await this.#commit(handles, options.signal);
    for (const backend of backends) {
      try {
        backend.confirm(checkpointId);
      } catch (error) {
        if (!hasCode(error, 'CLOSED', 'UNAVAILABLE', 'CORRUPT')) throw error; // The commit stands all the same.
      }
    }
    return checkpoint;
  }

  async #commit(handles: readonly Handle[], signal: AbortSignal | undefined): Promise<Checkpoint> {
    const start = performance.now();
    const store = this.#store.location;
    const offered = assembleCheckpoint(handles, this.#opened, store);
    const checkpointId = offered.id;
    if (checkpointId > this.#lastId)
      throw invalid(`This job never gave out id ${checkpointId}; use nextCheckpointId()`);
    try {
      const checkpoint = await this.#committer.commit(offered, signal);
      this.#collector.advance(this.#committer.liveness);
      publish('keygroups:commit', { store, checkpointId, durationMs: performance.now() - start });
      return structuredClone(checkpoint);
    } catch (cause) {
      const error = typed(cause, `commit checkpoint ${checkpointId} to ${store}`, signal);
      publish('keygroups:commit', { store, checkpointId, durationMs: performance.now() - start, error });
      throw error;
    }
  }

  #assertOpen(): void {
    if (this.#closed)
      throw new KeyGroupsError('CLOSED', `The job in ${this.#store.location} is closed; open a new one`);
  }
}
