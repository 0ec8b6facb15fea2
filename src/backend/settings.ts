import { availableParallelism } from 'node:os';
import { resolve } from 'node:path';
import * as v from 'valibot';
import {
  callback,
  CheckedLater,
  Flag,
  integer,
  LocalDirectory,
  parseOptions,
  type Schemas,
  SHARED_OPTIONS,
  Signal,
} from '../base/options.js';
import { CHANGELOG_OPTIONS, type ChangelogSettings, checkChangelogOptions } from '../changelog/open.js';
import { MAX_KEY_GROUPS } from '../format/key-groups.js';
import { PLAN_OPTIONS, type PlanSettings, planSettings } from '../shards/plan.js';
import { type LazyOptions, obstacleToLazy } from '../shards/remote/lazy-restore.js';
import { DEFAULT_LIMITS, type MaintenanceLimits } from '../shards/policy.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import type { BackendOptions } from './types.js';

export const DEFAULT_MEMORY_BYTES = 256 * 2 ** 20;
export const MIN_MEMORY_BYTES = 64 * 1024;
export const MAX_WRITE_BACK_ROWS = 2 ** 24;

/** A backend's options, checked and with their defaults. */
export interface Settings extends PlanSettings {
  readonly store: ObjectStore;
  /** Where the checkpoint to restore lives. */
  readonly source: ObjectStore;
  /** An absolute path. */
  readonly dir: string;
  readonly memoryBytes: number;
  readonly cleanStart: boolean;
  readonly changelogs: ChangelogSettings | undefined;
  readonly workers: number;
  readonly writeBackRows: number;
  readonly upkeep: MaintenanceLimits;
  /** Undefined stands for the wall clock. */
  readonly now: (() => number) | undefined;
  readonly signal: AbortSignal | undefined;
  /** If `lazy` was asked for but is false here, why. */
  readonly eagerBecause: string | undefined;
  readonly lazyOptions: LazyOptions;
  readonly onProgress: BackendOptions['onProgress'];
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
  onProgress: v.optional(callback()),
  upkeep: CheckedLater,
  onDemand: Flag,
  lazyTuning: CheckedLater,
} satisfies Schemas<BackendOptions>;

export function checkOptions(options: BackendOptions): Settings {
  const given = parseOptions('options', options, BACKEND_OPTIONS, SHARED_OPTIONS);
  const { dir, signal, cleanStart, memoryBytes, writeBackRows, workers, now } = given;
  const { fromStore } = options;
  const planned = planSettings(options);
  const changelogs = checkChangelogOptions(options);
  signal?.throwIfAborted();
  const store = resolveStore(options.store);
  const source = fromStore === undefined ? store : resolveStore(fromStore);
  const eagerBecause = planned.lazy ? obstacleToLazy(source, planned.strategy) : undefined;
  return {
    ...planned,
    lazy: planned.lazy && eagerBecause === undefined,
    eagerBecause,
    lazyOptions: { ...options.lazyTuning, onDemand: given.onDemand, signal },
    store,
    source,
    dir: resolve(dir),
    memoryBytes,
    cleanStart,
    changelogs,
    writeBackRows,
    workers,
    upkeep: { ...DEFAULT_LIMITS, ...options.upkeep },
    now,
    onProgress: options.onProgress,
    signal,
  };
}
