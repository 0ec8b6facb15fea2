// What `openBackend` and `warm` settle before they touch a file: their options, the checkpoint, the plan.
import { availableParallelism } from 'node:os';
import { resolve } from 'node:path';
import { checkInteger, checkOptional, checkSignal } from '../base/arguments.js';
import { checkChangelog } from '../changelog/log.js';
import type { Changelog } from '../changelog/types.js';
import { type CheckpointRecord, operatorsOf, parseCheckpoint } from '../checkpoint/checkpoint.js';
import type { HandleRecord } from '../checkpoint/handle.js';
import { type Head, readHead } from '../checkpoint/head.js';
import { findCheckpoint, whileRetained } from '../checkpoint/read.js';
import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import {
  checkKeyGroups,
  checkRange,
  DEFAULT_KEY_GROUPS,
  intersect,
  type KeyGroupRange,
} from '../key-groups/range.js';
import { cellsOf, makePlan, type PlanSettings, planSettings, unknownOperator } from '../restore/plan.js';
import type { RestorePlan } from '../restore/types.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import { DEFAULT_MEMORY_BYTES, MAX_WRITE_BACK_ROWS, MIN_MEMORY_BYTES } from './memory.js';
import type { BackendOptions } from './types.js';

export interface Settings extends PlanSettings {
  readonly store: ObjectStore;
  /** Where the checkpoint to restore lives. */
  readonly source: ObjectStore;
  /** Absolute. */
  readonly dir: string;
  readonly memoryBytes: number;
  readonly cleanStart: boolean;
  readonly changelog: Changelog | undefined;
  readonly fromChangelog: Changelog | undefined;
  readonly adoptChangelog: boolean;
  readonly bestEffort: boolean;
  readonly workers: number;
  readonly writeBackRows: number;
  readonly now: () => number;
  readonly signal: AbortSignal | undefined;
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
  const { changelog, fromChangelog, adoptChangelog = false, bestEffort = false } = options;
  checkChangelog('changelog', changelog);
  checkChangelog('fromChangelog', fromChangelog);
  checkOptional('adoptChangelog', adoptChangelog, 'boolean');
  checkOptional('bestEffort', bestEffort, 'boolean');
  if (adoptChangelog && !changelog)
    throw invalid('adoptChangelog needs a changelog; pass the log as changelog');
  checkSignal(signal);
  const store = resolveStore(options.store);
  return {
    ...planned,
    store,
    source: fromStore === undefined ? store : resolveStore(fromStore),
    dir: resolve(dir),
    memoryBytes: checkInteger('memoryBytes', memoryBytes, MIN_MEMORY_BYTES, Number.MAX_SAFE_INTEGER),
    cleanStart,
    changelog,
    fromChangelog,
    adoptChangelog,
    bestEffort,
    writeBackRows: checkInteger('writeBackRows', options.writeBackRows ?? 0, 0, MAX_WRITE_BACK_ROWS),
    workers: checkInteger('workers', workers, 1, 64),
    now,
    signal,
  };
}

/** What is to be restored. */
export interface Choice {
  readonly checkpoint: CheckpointRecord | undefined;
  /** Its handles that own some of the range. */
  readonly sources: readonly HandleRecord[];
  /** Of the backend's own store. Without a changelog, it is read only if there is a need. */
  readonly job: Head | undefined;
  readonly keyGroups: number;
  readonly cells: number;
  readonly range: KeyGroupRange;
}

export async function choose(options: BackendOptions, settings: Settings): Promise<Choice> {
  const { store, operator } = settings;
  const { checkpoint, job } = await chooseCheckpoint(options, settings);

  const keyGroups = checkpoint?.keyGroups ?? job?.keyGroups ?? options.keyGroups ?? DEFAULT_KEY_GROUPS;
  const asked = options.keyGroups ?? keyGroups;
  if (asked !== keyGroups || (job && job.keyGroups !== keyGroups)) {
    const other =
      asked !== keyGroups ? `keyGroups is ${asked}` : `the job in ${store.location} has ${job?.keyGroups}`;
    throw invalid(
      `The ${checkpoint ? 'checkpoint' : 'job'} has ${keyGroups} key groups but ${other}; the number cannot change`,
    );
  }
  // An operator that the job has gained since the checkpoint starts empty. Any other name is a mistake.
  const operators = [...new Set([...operatorsOf(checkpoint?.handles ?? []), ...(job?.operators ?? [])])];
  if (checkpoint && !operators.includes(operator)) throw unknownOperator(operator, operators);

  const range = checkRange(
    options.range === undefined ? { start: 0, end: keyGroups } : options.range,
    keyGroups,
  );
  const sources = (checkpoint?.handles ?? []).filter(
    (handle) => handle.operator === operator && intersect(handle.range, range),
  );
  return { checkpoint, sources, job, keyGroups, cells: cellsOf(checkpoint, keyGroups, settings), range };
}

/** `snapshot` is the chosen checkpoint, or what a changelog is replayed over. */
export function planFor(
  settings: Settings,
  choice: Choice,
  snapshot: CheckpointRecord | undefined,
): RestorePlan {
  return makePlan(snapshot, choice.keyGroups, choice.range, { ...settings, shards: choice.cells });
}

async function chooseCheckpoint(
  { from, fromStore, changelog }: BackendOptions,
  { store, source, operator, signal }: Settings,
): Promise<{ checkpoint: CheckpointRecord | undefined; job: Head | undefined }> {
  if (from === null) return { checkpoint: undefined, job: await readHead(store, signal) };
  if (from !== undefined) {
    const checkpoint = parseCheckpoint(from);
    const selfEvident =
      fromStore === undefined && !changelog && operatorsOf(checkpoint.handles).includes(operator);
    return { checkpoint, job: selfEvident ? undefined : await readHead(store, signal) };
  }
  const { head, checkpoint } = await findCheckpoint(source, undefined, signal);
  if (fromStore === undefined) return { checkpoint, job: head };
  if (!checkpoint)
    throw new KeyGroupsError('NOT_FOUND', `${source.location} has no checkpoint; check fromStore`);
  return { checkpoint, job: await readHead(store, signal) };
}

/** Runs `read`, which reads the objects of a checkpoint, if there is one. */
export function fromSource<T>(
  settings: Settings,
  checkpoint: CheckpointRecord | undefined,
  read: () => Promise<T>,
): Promise<T> {
  return checkpoint ? whileRetained(settings.source, checkpoint, settings.signal, read) : read();
}
