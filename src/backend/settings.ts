import { availableParallelism } from 'node:os';
import { resolve } from 'node:path';
import { checkInteger, checkOptional, checkSignal } from '../base/arguments.js';
import { describe, invalid } from '../base/errors.js';
import { type ChangelogSettings, checkChangelogOptions } from '../changelog/options.js';
import { checkKeyGroups } from '../key-groups/range.js';
import { type PlanSettings, planSettings } from '../shards/plan.js';
import { type LazyTuning, obstacleToLazy } from '../shards/remote/lazy-restore.js';
import { DEFAULT_LIMITS, type UpkeepLimits } from '../shards/upkeep/policy.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import { DEFAULT_MEMORY_BYTES, MAX_WRITE_BACK_ROWS, MIN_MEMORY_BYTES } from './memory.js';
import type { BackendOptions } from './types.js';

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
  readonly upkeep: UpkeepLimits;
  readonly now: () => number;
  readonly signal: AbortSignal | undefined;
  /** If `lazy` was asked for but is false here, why. */
  readonly eagerBecause: string | undefined;
  readonly lazyTuning: LazyTuning;
}

export function checkOptions(options: BackendOptions): Settings {
  const planned = planSettings(options);
  const { dir, fromStore, signal, cleanStart = false, memoryBytes = DEFAULT_MEMORY_BYTES } = options;
  const { now = () => Date.now(), workers = Math.min(4, availableParallelism()) } = options;
  if (typeof dir !== 'string' || dir === '' || dir.includes('\0') || /^[a-z0-9]+:\/\//i.test(dir)) {
    throw invalid(`dir must be the path of a local directory, not ${describe(dir)}`);
  }
  if (options.keyGroups !== undefined) checkKeyGroups(options.keyGroups);
  checkOptional('now', now, 'function');
  checkOptional('onProgress', options.onProgress, 'function');
  checkOptional('cleanStart', cleanStart, 'boolean');
  const changelogs = checkChangelogOptions(options);
  checkSignal(signal);
  const store = resolveStore(options.store);
  const source = fromStore === undefined ? store : resolveStore(fromStore);
  const eagerBecause = planned.lazy ? obstacleToLazy(source, planned.strategy) : undefined;
  return {
    ...planned,
    lazy: planned.lazy && eagerBecause === undefined,
    eagerBecause,
    lazyTuning: options.lazyTuning ?? {},
    store,
    source,
    dir: resolve(dir),
    memoryBytes: checkInteger('memoryBytes', memoryBytes, MIN_MEMORY_BYTES, Number.MAX_SAFE_INTEGER),
    cleanStart,
    changelogs,
    writeBackRows: checkInteger('writeBackRows', options.writeBackRows ?? 0, 0, MAX_WRITE_BACK_ROWS),
    workers: checkInteger('workers', workers, 1, 64),
    upkeep: { ...DEFAULT_LIMITS, ...options.upkeep },
    now,
    signal,
  };
}
