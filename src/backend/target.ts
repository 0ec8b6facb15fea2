// From a backend's options to the checkpoint and the key groups that it restores. Nothing here touches a local file.
import { availableParallelism } from 'node:os';
import { resolve } from 'node:path';
import * as v from 'valibot';
import { describe, hasCode, invalid, KeyGroupsError } from '../base/errors.js';
import {
  callback,
  CheckedLater,
  Flag,
  integer,
  LocalDirectory,
  type Parsed,
  parseOptions,
  type Schemas,
  SHARED_OPTIONS,
  Signal,
} from '../base/options.js';
import { latestCommit } from '../changelog/commits.js';
import { CHANGELOG_OPTIONS, type ChangelogSettings, checkChangelogOptions } from '../changelog/open.js';
import {
  type CheckpointRecord,
  operatorsOf,
  parseCheckpoint,
  seedOf,
  unknownOperator,
} from '../format/checkpoint.js';
import type { HandleRecord } from '../format/handle.js';
import { findCheckpoint, readHead, type Head } from '../format/head.js';
import {
  MAX_KEY_GROUPS,
  checkRanges,
  DEFAULT_KEY_GROUPS,
  intersectAll,
  type KeyGroupRange,
} from '../format/key-groups.js';
import { PLAN_OPTIONS, type PlanSettings, planSettings, cellsOf } from '../shards/plan.js';
import { DEFAULT_LIMITS, type MaintenanceLimits } from '../shards/policy.js';
import { type LazyOptions, obstacleToLazy } from '../shards/remote/lazy-restore.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import type { BackendOptions } from './types.js';

export const DEFAULT_MEMORY_BYTES = 256 * 2 ** 20;
export const MIN_MEMORY_BYTES = 64 * 1024;
export const MAX_WRITE_BACK_ROWS = 2 ** 24;

/** A backend's options, checked and with their defaults. */
export interface Settings
  extends
    PlanSettings,
    Pick<
      Parsed<typeof BACKEND_OPTIONS>,
      'memoryBytes' | 'cleanStart' | 'workers' | 'writeBackRows' | 'now' | 'signal' | 'onProgress'
    > {
  readonly store: ObjectStore;
  /** Where the checkpoint to restore lives. */
  readonly source: ObjectStore;
  /** An absolute path. */
  readonly dir: string;
  readonly changelogs: ChangelogSettings | undefined;
  readonly upkeep: MaintenanceLimits;
  /** If `lazy` was asked for but is false here, why. */
  readonly eagerBecause: string | undefined;
  readonly lazyOptions: LazyOptions;
}

const BACKEND_OPTIONS = {
  ...PLAN_OPTIONS,
  ...CHANGELOG_OPTIONS,
  store: CheckedLater,
  dir: LocalDirectory,
  from: CheckedLater,
  fromStore: CheckedLater,
  range: CheckedLater,
  keyGroups: v.optional(integer(1, MAX_KEY_GROUPS)),
  memoryBytes: v.optional(integer(MIN_MEMORY_BYTES), DEFAULT_MEMORY_BYTES),
  writeBackRows: v.optional(integer(0, MAX_WRITE_BACK_ROWS), 0),
  cleanStart: Flag,
  workers: v.optional(integer(1, 64), () => Math.min(4, availableParallelism())),
  now: v.optional(callback<() => number>()),
  signal: Signal,
  onProgress: v.optional(callback<BackendOptions['onProgress']>()),
  upkeep: CheckedLater,
  onDemand: Flag,
  lazyTuning: CheckedLater,
} satisfies Schemas<BackendOptions>;

export function checkOptions(options: BackendOptions): Settings {
  const given = parseOptions('options', options, BACKEND_OPTIONS, SHARED_OPTIONS);
  const { dir, signal, fromStore } = options;
  const planned = planSettings(options);
  const changelogs = checkChangelogOptions(options);
  signal?.throwIfAborted();
  const store = resolveStore(options.store);
  const source = fromStore === undefined ? store : resolveStore(fromStore);
  const eagerBecause = planned.lazy ? obstacleToLazy(source, planned.strategy) : undefined;
  return {
    ...given,
    ...planned,
    lazy: planned.lazy && eagerBecause === undefined,
    eagerBecause,
    lazyOptions: { ...options.lazyTuning, onDemand: given.onDemand, signal },
    store,
    source,
    dir: resolve(dir),
    changelogs,
    upkeep: { ...DEFAULT_LIMITS, ...options.upkeep },
  };
}

/** Its settings are those in force, which for a fork that has a checkpoint are without `fromStore`. */
export interface Target extends Settings {
  /** Undefined if the backend starts empty. */
  readonly checkpoint: CheckpointRecord | undefined;
  /** The checkpoint's handles that own some of the ranges. */
  readonly sources: readonly HandleRecord[];
  /** The head of the backend's own store. Undefined if it has none, or if there was no need to read it. */
  readonly job: Head | undefined;
  readonly keyGroups: number;
  readonly cells: number;
  readonly ranges: readonly KeyGroupRange[];
}

export async function findTarget(options: BackendOptions, settings: Settings): Promise<Target> {
  const { store, operator } = settings;
  if (await hasOutgrownSeed(options, settings)) {
    const own = { ...options, fromStore: undefined, fromChangelog: undefined };
    return findTarget(own, checkOptions(own));
  }
  const { checkpoint, job } = await chooseCheckpoint(options, settings);

  const keyGroups = checkpoint?.keyGroups ?? job?.keyGroups ?? options.keyGroups ?? DEFAULT_KEY_GROUPS;
  const asked = options.keyGroups ?? keyGroups;
  if (asked !== keyGroups || (job && job.keyGroups !== keyGroups)) {
    const other =
      asked !== keyGroups ? `keyGroups is ${asked}` : `the job in ${store.location} has ${job?.keyGroups}`;
    throw invalid(
      `The ${checkpoint ? 'checkpoint' : 'job'} has ${keyGroups} key groups but ${other}; the number cannot change in place, so use \`keygroups copy --key-groups\``,
    );
  }
  // An operator that the job has gained since the checkpoint starts empty. Any other name is a mistake.
  const operators = [...new Set([...operatorsOf(checkpoint?.handles ?? []), ...(job?.operators ?? [])])];
  if (checkpoint && !operators.includes(operator)) throw unknownOperator(operator, operators);

  const ranges = checkRanges(
    options.range === undefined ? { start: 0, end: keyGroups } : options.range,
    keyGroups,
  );
  return targetIn(
    { ...settings, job, keyGroups, cells: cellsOf(checkpoint, keyGroups, settings) },
    checkpoint,
    ranges,
  );
}

export function targetIn(
  backend: Omit<Target, 'checkpoint' | 'sources' | 'ranges'>,
  checkpoint: CheckpointRecord | undefined,
  ranges: readonly KeyGroupRange[],
): Target {
  const sources = (checkpoint?.handles ?? []).filter(
    (handle) => handle.operator === backend.operator && intersectAll(handle.ranges, ranges).length > 0,
  );
  return { ...backend, checkpoint, sources, ranges };
}

/** If the target's checkpoint expires under `use`, and `find` then gives another, it goes on to that one. */
export async function followingLatest<T>(
  find: () => Promise<Target>,
  use: (target: Target) => Promise<T>,
): Promise<T> {
  for (let target = await find(); ;) {
    try {
      return await use(target);
    } catch (error) {
      const next = hasCode(error, 'NOT_FOUND') ? await find() : target;
      if (next.checkpoint?.id === target.checkpoint?.id) throw error;
      target = next;
    }
  }
}

/**
 * Another store only seeds an empty one, or each restart of a fork would go back to its savepoint. Says whether the
 * fork has a checkpoint of its own to go on from, and throws if that would not be what the caller asked for.
 */
async function hasOutgrownSeed(
  { from, fromStore }: BackendOptions,
  { store, source, operator, signal }: Settings,
): Promise<boolean> {
  if (fromStore === undefined || from === null) return false;
  const own = await readHead(store, signal);
  if (!own?.checkpoints.length) return false;
  const refused = (why: string): Error =>
    invalid(
      `fromStore only seeds an empty store, and ${store.location} has checkpoints ${why}; ` +
        'leave out fromStore to go on from them, or start again in a new store',
    );
  const seedId = (await readHead(source, signal))?.storeId;
  if (seedId === own.storeId) return false; // It is the backend's own store.
  if (from !== undefined) {
    if (parseCheckpoint(from).storeId === own.storeId) return true;
    throw refused('that `from` is not among');
  }
  // A seed that has since been deleted is no reason to stop.
  const { checkpoint } = await findCheckpoint(store, undefined, signal);
  const seededFrom = seedOf(checkpoint);
  if (!seededFrom || seededFrom !== (seedId ?? seededFrom))
    throw refused(`that are not known to stem from ${source.location}`);
  if (!operatorsOf(checkpoint!.handles).includes(operator))
    throw refused(`without operator ${describe(operator)}`);
  return true;
}

async function chooseCheckpoint(
  { from, fromStore, changelog, fromChangelog, bestEffort = false }: BackendOptions,
  { store, source, operator, signal }: Settings,
): Promise<{ checkpoint: CheckpointRecord | undefined; job: Head | undefined }> {
  if (from === null) return { checkpoint: undefined, job: await readHead(store, signal) };
  if (from !== undefined) {
    const checkpoint = parseCheckpoint(from);
    // A checkpoint of this store that names the operator says all that the head would, so save the request.
    const selfEvident =
      fromStore === undefined && !changelog && operatorsOf(checkpoint.handles).includes(operator);
    return { checkpoint, job: selfEvident ? undefined : await readHead(store, signal) };
  }
  const { head, checkpoint: stored } = await findCheckpoint(source, undefined, signal);
  const log = fromChangelog ?? changelog;
  const checkpoint = stored && log ? await latestCommit(stored, log, { bestEffort, signal }) : stored;
  if (fromStore === undefined) return { checkpoint, job: head };
  if (!checkpoint)
    throw new KeyGroupsError('NOT_FOUND', `${source.location} has no checkpoint; check fromStore`);
  return { checkpoint, job: await readHead(store, signal) };
}
