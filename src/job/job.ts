// The one writer of a store: how it opens, and how it takes a checkpoint.
import { isDeepStrictEqual } from 'node:util';
import * as v from 'valibot';
import { checkBarrierOptions } from '../backend/barrier.js';
import type { Backend, CheckpointOptions } from '../backend/types.js';
import { untilAborted } from '../base/abort.js';
import { publish } from '../base/diagnostics.js';
import { describe, hasCode, invalid, KeyGroupsError, typed } from '../base/errors.js';
import {
  CheckedLater,
  choice,
  integer,
  Name,
  parseOptions,
  type Schemas,
  SHARED_OPTIONS,
  Signal,
} from '../base/options.js';
import { InFlight, inTaskGroup } from '../base/task-group.js';
import { type DraftOptions, ON_DRAFT } from '../files/snapshot.js';
import { type CheckpointRecord, MAX_WAITING_CHECKPOINTS } from '../format/checkpoint.js';
import { findCheckpoint, readCheckpoint, readHead, type Head } from '../format/head.js';
import { DEFAULT_KEY_GROUPS, MAX_KEY_GROUPS } from '../format/key-groups.js';
import { Liveness } from '../format/liveness.js';
import { epochOf, IDS_PER_EPOCH, nonce } from '../format/objects.js';
import type { Checkpoint, Handle } from '../format/types.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore, StoreLocation } from '../store/object-store.js';
import { Collector, type CollectReport } from './collector.js';
import { assembleCheckpoint, checkCoverage, Committer } from './commit.js';
import { assertCanFence, claimEpoch, fenced, publishHead } from './fencing.js';

/** `keyGroups`, `retain` and `operators` are stored with the job, and omitting one keeps its stored value. */
export interface JobOptions {
  store: StoreLocation;
  /** Default 128. Only a copy can have another: see `copyCheckpoint`. */
  keyGroups?: number | undefined;
  /** How many checkpoints are kept, up to 1,000, and as many snapshots if some are light. Default 3. */
  retain?: number | undefined;
  /** Default `['default']`. A new one starts empty. For one that is left out, see `onOperatorRemoved`. */
  operators?: readonly string[] | undefined;
  /**
   * What to do if `operators` leaves out one that has state in the latest checkpoint. By default, `'fail'`, the
   * opening is INVALID. With `'drop'` its state is gone from the next checkpoint. It is not stored.
   */
  onOperatorRemoved?: 'drop' | 'fail' | undefined;
  /** Aborts the opening. It has no effect on the job afterwards. */
  signal?: AbortSignal | undefined;
}

/** The one writer that numbers, commits and expires the checkpoints in a store. */
export interface Job extends AsyncDisposable {
  readonly keyGroups: number;
  latest(): Promise<Checkpoint | undefined>;
  /** For backends in other threads or processes: take an id, have each snapshot, commit the handles. */
  nextCheckpointId(): number;
  /** Safe to retry. */
  commit(handles: readonly Handle[]): Promise<Checkpoint>;
  /** For backends in this thread: all of that, then confirm. The cut is made before this returns. */
  checkpoint(backends: readonly Backend[], options?: CheckpointOptions): Promise<Checkpoint>;
  /** Deletes what no retained checkpoint needs, orphans included. Commits trigger it as well. */
  collect(): Promise<CollectReport>;
  /** Waits for commits in progress, and briefly for collection. */
  close(): Promise<void>;
}

type Settings = Omit<JobOptions, 'store'>;

export const DEFAULT_RETAIN = 3;
export const MAX_RETAIN = 1000;

/** Becomes the store's one writer, and fences every earlier job. */
export async function openJob(options: JobOptions): Promise<Job> {
  const settings = checkOptions(options);
  const { signal } = settings;
  const store = resolveStore(options.store);
  try {
    // A mistake in the options, or a store that this release cannot use, must not fence a running job.
    const before = await readHead(store, signal);
    await checkRemovedOperators(store, before, settings);
    const known = await Liveness.read(store, headFor(store, 0, before, settings), undefined, signal);
    await assertCanFence(store, signal);
    const epoch = await claimEpoch(store, epochOf(before?.id ?? 0), signal);

    // Read the head again: the previous job could still commit until we claimed the epoch.
    const previous = await readHead(store, signal);
    const head = headFor(store, epoch * IDS_PER_EPOCH, previous, settings);
    if (previous && previous.id >= head.id) throw fenced(store);
    await checkRemovedOperators(store, previous, settings);
    const liveness = await Liveness.read(store, head, known, signal);
    await publishHead(store, head, signal);
    return new StoreJob(store, liveness, previous !== undefined && previous.id % IDS_PER_EPOCH === 0);
  } catch (error) {
    throw typed(error, `open a job in ${store.location}`, signal);
  }
}

const DIFFERENT_NAMES = 'an array of one or more different names';
const JOB_OPTIONS = {
  store: CheckedLater,
  keyGroups: v.optional(integer(1, MAX_KEY_GROUPS)),
  retain: v.optional(integer(1, MAX_RETAIN)),
  operators: v.optional(
    v.pipe(
      v.array(Name, DIFFERENT_NAMES),
      v.check((names) => names.length > 0 && new Set(names).size === names.length, DIFFERENT_NAMES),
    ),
  ),
  onOperatorRemoved: choice('fail', 'drop'),
  signal: Signal,
} satisfies Schemas<JobOptions>;

function checkOptions(options: JobOptions): Settings {
  const settings = parseOptions('options', options, JOB_OPTIONS, SHARED_OPTIONS);
  // In an object that is not also a backend's, `operator` is a slip for `operators`.
  if ('operator' in options && !('dir' in options) && !settings.operators)
    throw invalid('options cannot have the field "operator"; did you mean "operators"?');
  settings.signal?.throwIfAborted();
  return settings;
}

/** Refuses a job whose first checkpoint would drop an operator's state, unless it says that it means to. */
async function checkRemovedOperators(
  store: ObjectStore,
  head: Head | undefined,
  { operators, onOperatorRemoved, signal }: Settings,
): Promise<void> {
  const leftOut = head?.operators.filter((operator) => operators && !operators.includes(operator)) ?? [];
  if (leftOut.length === 0 || onOperatorRemoved === 'drop') return;
  const { checkpoint } = await findCheckpoint(store, undefined, signal);
  const removed = checkpoint?.handles.find(
    ({ operator, states }) => states.length > 0 && leftOut.includes(operator),
  );
  if (!removed) return;
  throw invalid(
    `Operator ${describe(removed.operator)} has state in ${store.location} but is not among the operators; ` +
      "add it to operators, or give its state up with onOperatorRemoved: 'drop'",
  );
}

function headFor(store: ObjectStore, id: number, previous: Head | undefined, options: Settings): Head {
  const keyGroups = options.keyGroups ?? previous?.keyGroups ?? DEFAULT_KEY_GROUPS;
  if (previous && previous.keyGroups !== keyGroups) {
    throw invalid(
      `The job in ${store.location} has ${previous.keyGroups} key groups but keyGroups is ${keyGroups}; the number cannot change in place, so use \`keygroups copy --key-groups\``,
    );
  }
  return {
    id,
    storeId: previous?.storeId ?? nonce(),
    keyGroups,
    retain: options.retain ?? previous?.retain ?? DEFAULT_RETAIN,
    operators: [...(options.operators ?? previous?.operators ?? ['default'])],
    checkpoints: previous?.checkpoints ?? [],
    unverified: previous?.unverified,
    missing: previous?.missing,
  };
}

/** A job whose opening head has been acknowledged. */
class StoreJob implements Job {
  readonly keyGroups: number;
  readonly #store: ObjectStore;
  readonly #committer: Committer;
  readonly #collector: Collector;
  readonly #commits = new InFlight();
  /**
   * The last full checkpoint that `checkpoint` began, which light ones build on, and what each backend owned in it.
   * Cleared if it fails.
   */
  #snapshot: { owned: WeakMap<Backend, Backend['ranges']>; settled: Promise<unknown> } | undefined;
  /** Until the first id is given out: whether the job before this one never committed, and so never collected. */
  #followsFailure: boolean;
  #closed: Promise<void> | undefined;

  constructor(store: ObjectStore, liveness: Liveness, followsFailure: boolean) {
    this.#followsFailure = followsFailure;
    this.keyGroups = liveness.head.keyGroups;
    this.#store = store;
    this.#committer = new Committer(store, liveness);
    this.#collector = new Collector(store, this.#committer);
  }

  async latest(): Promise<Checkpoint | undefined> {
    this.#assertOpen();
    return readCheckpoint(this.#store);
  }

  nextCheckpointId(): number {
    this.#assertOpen();
    // Jobs that keep crashing before their first commit would otherwise pile up their uploads.
    if (this.#followsFailure) this.#collector.start();
    this.#followsFailure = false;
    return this.#committer.nextId();
  }

  async commit(handles: readonly Handle[]): Promise<Checkpoint> {
    this.#assertOpen();
    return this.#commits.track(this.#commit(this.#assemble(handles), undefined));
  }

  async checkpoint(backends: readonly Backend[], options: CheckpointOptions = {}): Promise<Checkpoint> {
    this.#assertOpen();
    this.#committer.assertNotFenced();
    const isBackend = (backend: Backend | undefined): boolean => typeof backend?.snapshot === 'function';
    if (!Array.isArray(backends) || !Array.from(backends).every(isBackend))
      throw invalid('checkpoint takes an array of backends');
    checkCoverage(backends, this.#committer.liveness.head);
    const checked = checkBarrierOptions(options);
    if (checked.light && backends.some(({ hasChangelog }) => hasChangelog === false))
      throw invalid('A backend has no changelog; open it with one, or leave out light');
    const base = this.#snapshot;
    const light =
      checked.light &&
      !this.#committer.lostSnapshot &&
      backends.every((backend) => base?.owned.get(backend) === backend.ranges);
    if (light && this.#commits.size >= MAX_WAITING_CHECKPOINTS)
      throw new KeyGroupsError(
        'UNAVAILABLE',
        `${this.#commits.size} checkpoints are waiting to be committed to ${this.#store.location}; retry later`,
      );
    const result = this.#checkpoint([...backends], { ...checked, light }, light ? base?.settled : undefined);
    const settled = result.catch((error: unknown) => {
      // If the snapshot failed, or a light checkpoint could not build on it, make the next checkpoint a full
      // one. That is not needed if a newer snapshot has begun meanwhile.
      if (this.#snapshot === snapshot && (!light || hasCode(error, 'SUPERSEDED'))) this.#snapshot = undefined;
    });
    if (!light)
      this.#snapshot = { owned: new WeakMap(backends.map((backend) => [backend, backend.ranges])), settled };
    const snapshot = this.#snapshot;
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
    const drafts: Handle[] = [];
    let drafted = 0;
    let draft: CheckpointRecord | undefined;
    // 1. Snapshots. Each task runs up to its first `await` at once, so every cut is made before this returns.
    const handles = await inTaskGroup(options.signal, (group) => {
      const { signal } = group;
      // 2. Beside their uploads, the record. Whatever goes wrong with it, the commit meets again and reports.
      const writeDraft = async (): Promise<void> =>
        this.#committer.draft((draft = this.#assemble(drafts)), signal);
      const snapshot = (backend: Backend, index: number): Promise<Handle> => {
        const onDraft: DraftOptions = {
          [ON_DRAFT]: (handle) => {
            drafts[index] = handle;
            if (++drafted === backends.length) void group.run(() => writeDraft().catch(() => {}));
          },
        };
        return group.run(() => backend.snapshot({ ...options, ...onDraft, checkpointId, signal }));
      };
      return Promise.all(backends.map(snapshot));
    });
    if (after) await untilAborted(after, options.signal);
    // 3. The head, and the check that this job is not fenced.
    const offered = draft && isDeepStrictEqual(drafts, handles) ? draft : this.#assemble(handles);
    const checkpoint = await this.#commit(offered, options.signal);
    for (const backend of backends) {
      try {
        backend.confirm(checkpointId);
      } catch (error) {
        if (!hasCode(error, 'CLOSED', 'UNAVAILABLE', 'CORRUPT')) throw error; // The commit stands all the same.
      }
    }
    return checkpoint;
  }

  #assemble(handles: readonly Handle[]): CheckpointRecord {
    return assembleCheckpoint(handles, this.#committer.liveness.head, this.#store.location);
  }

  async #commit(offered: CheckpointRecord, signal: AbortSignal | undefined): Promise<Checkpoint> {
    const start = performance.now();
    const store = this.#store.location;
    const checkpointId = offered.id;
    if (checkpointId > this.#committer.lastId)
      throw invalid(`This job never gave out id ${checkpointId}; use nextCheckpointId()`);
    try {
      const checkpoint = await this.#committer.commit(offered, signal);
      this.#collector.advance();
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
