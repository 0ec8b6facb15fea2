// A checkpoint as it is stored, what makes a set of handles one, and what a backend takes over from it.
import * as v from 'valibot';
import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import {
  Format,
  HandleSchema,
  isLight,
  isOffsets,
  isPlainObject,
  owning,
  RUNTIME_FIELD,
  KeyGroups,
  type ChangelogMark,
  type HandleRecord,
} from './handle.js';
import { type KeyGroupRange, tilingFault } from './key-groups.js';
import { checkFormat, Count, encodeRecord, FORMAT_WITH_GAPS, Nonce, parseOr } from './objects.js';
import type { Assignment } from './assignment.js';
import type { Checkpoint, CheckpointSummary, Json, Offsets } from './types.js';

/** How many checkpoints may wait for a store or a changelog that hangs. Each holds its offsets and `meta`. */
export const MAX_WAITING_CHECKPOINTS = 256;

export const summaryFields = {
  id: Count,
  createdAt: Count,
  bytes: Count,
  bytesUploaded: Count,
  snapshotId: v.optional(Count),
};

export const CheckpointSchema = v.pipe(
  v.object({
    format: Format,
    storeId: Nonce,
    ...summaryFields,
    keyGroups: KeyGroups,
    offsets: v.custom<Offsets>(isOffsets, 'not offsets'),
    handles: v.pipe(v.array(HandleSchema), v.minLength(1)),
    /** For each handle, its place among its operator's as they were committed. Absent if that is their order here. */
    subtasks: v.optional(v.array(Count)),
  }),
  v.check(
    ({ handles, keyGroups }) => handles.every((handle) => handle.keyGroups === keyGroups),
    'handles with another number of key groups',
  ),
  v.check(
    ({ handles, keyGroups }) => !coverageFault(handles, operatorsOf(handles), keyGroups),
    'handles that do not cover the key groups exactly once',
  ),
  v.check(
    ({ handles, snapshotId }) => handles.every((handle) => isLight(handle) === (snapshotId !== undefined)),
    'light handles without a snapshot, or the reverse',
  ),
);

export type CheckpointRecord = v.InferOutput<typeof CheckpointSchema>;

/** Checks a checkpoint that a caller passed in. */
export function parseCheckpoint(checkpoint: unknown): CheckpointRecord {
  checkFormat(
    (checkpoint as { format?: unknown } | null | undefined)?.format,
    'The checkpoint',
    FORMAT_WITH_GAPS,
  );
  return parseOr(CheckpointSchema, checkpoint, (fault) =>
    invalid(`Not a checkpoint (${fault}); pass what readCheckpoint() or commit() resolved to, whole`),
  );
}

export function encodeCheckpoint(checkpoint: CheckpointRecord): Buffer {
  const handles = checkpoint.handles.map(({ ranges, ...rest }) =>
    ranges.length === 1 ? rest : { ...rest, ranges },
  );
  return encodeRecord({ ...checkpoint, handles }, checkpoint.format);
}

/** The assignment that a checkpoint was taken under. Subtasks are numbered in the order of the handles committed. */
export function assignmentOf(checkpoint: Checkpoint, operator: string = 'default'): Assignment {
  const { handles, subtasks, keyGroups } = parseCheckpoint(checkpoint);
  const first = handles.findIndex((handle) => handle.operator === operator);
  if (first < 0) throw unknownOperator(operator, operatorsOf(handles));
  const assignment = Array.from({ length: keyGroups }, () => 0);
  for (const [at, handle] of handles.entries()) {
    if (handle.operator !== operator) continue;
    for (const { start, end } of handle.ranges) assignment.fill(subtasks?.[at] ?? at - first, start, end);
  }
  return assignment;
}

/**
 * Puts successors of the checkpoint's handles, given in the same order, in the order for a commit that keeps the
 * subtasks' numbers. A subtask that owned nothing gets an empty handle to hold its place.
 */
export function inSubtaskOrder({ subtasks }: CheckpointRecord, handles: HandleRecord[]): HandleRecord[] {
  if (!subtasks) return handles;
  const nothing = { ...owning([]), shards: [], offsets: [], bytesUploaded: 0, changelog: undefined };
  return operatorsOf(handles).flatMap((operator) => {
    const own: HandleRecord[] = [];
    for (const [at, handle] of handles.entries())
      if (handle.operator === operator) own[subtasks[at]!] = handle;
    return Array.from(own, (handle) => handle ?? { ...own.at(-1)!, ...nothing });
  });
}

export function unknownOperator(operator: string, operators: readonly string[]): Error {
  return invalid(
    `There is no operator ${describe(operator)}; choose one of ${operators.map(describe).join(', ')}`,
  );
}

export function operatorsOf(handles: readonly { operator: string }[]): string[] {
  return [...new Set(handles.map((handle) => handle.operator))];
}

/** Says why the owners do not cover each operator's key groups exactly once, or returns undefined. */
export function coverageFault(
  owners: readonly { operator: string; ranges: readonly KeyGroupRange[] }[],
  operators: readonly string[],
  keyGroups: number,
): string | undefined {
  const stranger = owners.find((owner) => !operators.includes(owner.operator));
  if (stranger) return `the job has no operator ${describe(stranger.operator)}`;
  for (const operator of operators) {
    const ranges = owners.filter((owner) => owner.operator === operator).flatMap((owner) => owner.ranges);
    const fault = tilingFault(ranges, { start: 0, end: keyGroups });
    if (fault) return `operator ${describe(operator)} ${ranges.length ? `has ${fault}` : 'is missing'}`;
  }
  return undefined;
}

type OffsetEntry = HandleRecord['offsets'][number];

/** For each source, the entry that was given last. Two different offsets given at once are INVALID. */
function latestEntries(handles: readonly HandleRecord[]): Map<string, OffsetEntry> {
  const given = handles.flatMap((handle) => handle.offsets).sort((a, b) => b.givenAt - a.givenAt);
  const latest = new Map<string, OffsetEntry>();
  for (const entry of given) {
    const known = latest.get(entry.source) ?? entry;
    if (known.givenAt === entry.givenAt && known.offset !== entry.offset) {
      throw invalid(
        `Source ${describe(entry.source)} has two offsets, ${describe(known.offset)} and ` +
          `${describe(entry.offset)}; give every backend the same one, or give it to only one`,
      );
    }
    latest.set(entry.source, known);
  }
  return latest;
}

/** For each source, the offset that was given last. */
export function mergeOffsets(handles: readonly HandleRecord[]): Offsets {
  const latest = latestEntries(handles);
  return Object.fromEntries([...latest.keys()].sort().map((source) => [source, latest.get(source)!.offset]));
}

/**
 * Leaves each source's offset in one handle only. Every backend reports all the offsets that it restored, so
 * without this a checkpoint would grow with its sources times its backends.
 */
export function withEachOffsetOnce(handles: readonly HandleRecord[]): HandleRecord[] {
  const kept = new Set(latestEntries(handles).values());
  return handles.map((handle) => ({ ...handle, offsets: handle.offsets.filter((entry) => kept.has(entry)) }));
}

/** What the runtime that drives the backends recorded about its sources. Only it knows what that means. */
export function runtimeMetaOf(checkpoint: CheckpointRecord | undefined): Json | undefined {
  return checkpoint?.handles
    .map((handle) => runtimeMetaIn(handle.meta) ?? handle[RUNTIME_FIELD])
    .find(Boolean);
}

function runtimeMetaIn(meta: Json | undefined): Json | undefined {
  const record = isPlainObject(meta) ? meta[RUNTIME_FIELD] : undefined;
  return isPlainObject(record) ? (record as Json) : undefined;
}

export function seedOf(checkpoint: CheckpointRecord | undefined): string | undefined {
  return checkpoint?.handles.find(({ seededFrom }) => seededFrom)?.seededFrom;
}

/**
 * The fields that a new handle takes over from the checkpoint that its backend restored. The runtime's record
 * outlives the rest of `meta`, so that it still guards the state after a tool has made a checkpoint.
 */
export function handedOn(
  restored: CheckpointRecord | undefined,
  storeId: string | null,
  meta: Json | undefined,
): Pick<HandleRecord, typeof RUNTIME_FIELD | 'seededFrom'> {
  const record = runtimeMetaIn(meta) ? undefined : runtimeMetaOf(restored);
  const seededFrom = restored?.storeId === storeId ? seedOf(restored) : restored?.storeId;
  return { ...(record && { [RUNTIME_FIELD]: record }), ...(seededFrom && { seededFrom }) };
}

export function marksOf(checkpoint: CheckpointRecord | undefined): ChangelogMark[] {
  return checkpoint?.handles.flatMap(({ changelog }) => changelog ?? []) ?? [];
}

export function isSnapshot(checkpoint: CheckpointSummary): boolean {
  return checkpoint.snapshotId === undefined;
}

export function summarize(checkpoint: CheckpointSummary): CheckpointSummary {
  const { id, createdAt, bytes, bytesUploaded, snapshotId } = checkpoint;
  return { id, createdAt, bytes, bytesUploaded, ...(snapshotId === undefined ? {} : { snapshotId }) };
}

/** Call this before reading a checkpoint's files. A light one lists none, and would pass for empty state. */
export function assertSnapshot({ id, snapshotId }: CheckpointSummary): void {
  if (snapshotId === undefined) return;
  throw new KeyGroupsError(
    'INVALID',
    `Checkpoint ${id} is light, so part of its state is only in a changelog; open a backend on it with ` +
      `changelog or fromChangelog, or use its snapshot, checkpoint ${snapshotId}, which has its own offsets`,
    { snapshotId },
  );
}
