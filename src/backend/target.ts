// Which checkpoint and which key groups `openBackend` and `warm` restore. Nothing here touches a local file.
import { invalid, KeyGroupsError } from '../base/errors.js';
import { type CheckpointRecord, operatorsOf, parseCheckpoint } from '../format/checkpoint.js';
import type { HandleRecord } from '../format/handle.js';
import { findCheckpoint, readHead, whileRetained, type Head } from '../format/head.js';
import { checkRange, DEFAULT_KEY_GROUPS, intersect, type KeyGroupRange } from '../format/key-groups.js';
import { cellsOf, makePlan, unknownOperator } from '../shards/plan.js';
import type { RestorePlan } from '../shards/report.js';
import type { Settings } from './settings.js';
import type { BackendOptions } from './types.js';

export interface Target {
  /** Undefined if the backend starts empty. */
  readonly checkpoint: CheckpointRecord | undefined;
  /** The checkpoint's handles that own some of the range. */
  readonly sources: readonly HandleRecord[];
  /** The head of the backend's own store. Undefined if it has none, or if there was no need to read it. */
  readonly job: Head | undefined;
  readonly keyGroups: number;
  readonly cells: number;
  readonly range: KeyGroupRange;
}

export async function findTarget(options: BackendOptions, settings: Settings): Promise<Target> {
  const { store, operator } = settings;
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

  const range = checkRange(
    options.range === undefined ? { start: 0, end: keyGroups } : options.range,
    keyGroups,
  );
  const sources = (checkpoint?.handles ?? []).filter(
    (handle) => handle.operator === operator && intersect(handle.range, range),
  );
  return { checkpoint, sources, job, keyGroups, cells: cellsOf(checkpoint, keyGroups, settings), range };
}

/** `snapshot` is the target's checkpoint, or the earlier one that a changelog is replayed over. */
export function planFor(request: Settings & Target, snapshot: CheckpointRecord | undefined): RestorePlan {
  return makePlan(snapshot, request.keyGroups, request.range, { ...request, shards: request.cells });
}

async function chooseCheckpoint(
  { from, fromStore, changelog }: BackendOptions,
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
  const { head, checkpoint } = await findCheckpoint(source, undefined, signal);
  if (fromStore === undefined) return { checkpoint, job: head };
  if (!checkpoint)
    throw new KeyGroupsError('NOT_FOUND', `${source.location} has no checkpoint; check fromStore`);
  return { checkpoint, job: await readHead(store, signal) };
}

/** Runs `read`. If it misses an object because the checkpoint has expired, that is NOT_FOUND, not CORRUPT. */
export function fromSource<T>(
  settings: Settings,
  checkpoint: CheckpointRecord | undefined,
  read: () => Promise<T>,
): Promise<T> {
  return checkpoint ? whileRetained(settings.source, checkpoint, settings.signal, read) : read();
}
