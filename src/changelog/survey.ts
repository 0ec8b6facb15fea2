// Finds out what plan.ts has to know about a log.
import { type ChangelogMark, type LogPosition, partitionsOf } from '../checkpoint/changelog-mark.js';
import type { HandleRecord } from '../checkpoint/handle.js';
import { hasCode } from '../base/errors.js';
import { intersect, type KeyGroupRange } from '../key-groups/range.js';
import type { Log } from './log.js';
import { isOverdue, type Piece, uncommittedOf } from './plan.js';
import { checksumOf, isIn } from './records.js';

/** A piece as its handle records it. */
export interface MarkedPiece {
  readonly range: KeyGroupRange;
  readonly mark: ChangelogMark;
  readonly position: LogPosition;
}

/** The handles must all have marks, and reach into `wanted`. */
export function markedPieces(handles: readonly HandleRecord[], wanted: KeyGroupRange): MarkedPiece[] {
  return handles.flatMap((handle) => {
    const mark = handle.changelog!;
    return partitionsOf(intersect(handle.range, wanted)!, mark.partitions, handle.keyGroups).map(
      ({ partition, range }) => ({ range, mark, position: positionIn(mark, partition)! }),
    );
  });
}

export function positionIn(mark: ChangelogMark | undefined, partition: number): LogPosition | undefined {
  return mark?.positions.find((position) => position.partition === partition);
}

export async function surveyPiece(
  log: Log,
  { range, mark, position }: MarkedPiece,
  signal: AbortSignal | undefined,
): Promise<Piece> {
  const { partition, offset, skip, last } = position;
  const piece = {
    partition,
    range,
    offset,
    skip,
    log: undefined,
    rewritten: false,
    uncommittedSince: undefined,
  };
  if (mark.log !== log.id || partition >= log.partitions) return piece;
  const bounds = await log.bounds(partition, signal);
  const found = { ...piece, log: bounds };
  if (offset < bounds.start || offset > bounds.end) return found;
  return {
    ...found,
    rewritten:
      last !== undefined && last.start >= bounds.start && !(await holds(log, partition, last, signal)),
    uncommittedSince: log.compaction && (await uncommittedSince(log, found, signal)),
  };
}

/** Whether a tombstone appended since a snapshot may have come and gone. */
export async function mayMissDeletes(
  log: Log,
  pieces: readonly Piece[],
  snapshot: { readonly offsets: readonly number[]; readonly cutAt: number },
  signal: AbortSignal | undefined,
): Promise<boolean> {
  const { compaction } = log;
  if (
    !compaction ||
    !isOverdue(snapshot.cutAt, Date.now(), Math.max(compaction.lagMs, compaction.tombstoneMs))
  )
    return false;
  for (const [index, { partition, offset: end, log: bounds }] of pieces.entries()) {
    const start = snapshot.offsets[index]!;
    if (!bounds || start < bounds.start || end > bounds.end) continue; // The plan refuses it anyway.
    for await (const batch of log.read(partition, { start, end }, signal)) if (batch.compacted) return true;
  }
  return false;
}

async function holds(
  log: Log,
  partition: number,
  last: NonNullable<LogPosition['last']>,
  signal: AbortSignal | undefined,
): Promise<boolean> {
  let checksum = 0;
  try {
    for await (const batch of log.read(partition, last, signal)) {
      if (batch.compacted) return true; // There is no telling.
      checksum = checksumOf(batch.records, checksum);
    }
  } catch (error) {
    if (hasCode(error, 'CORRUPT')) return false;
    throw error;
  }
  return checksum === last.crc32;
}

/** Compaction works from the start of a log, so while the first such record is too young, all are. */
async function uncommittedSince(
  log: Log,
  piece: Piece,
  signal: AbortSignal | undefined,
): Promise<number | undefined> {
  for (const { partition, start, end } of uncommittedOf(piece)) {
    if (start < piece.log!.start) return -Infinity;
    for await (const batch of log.read(partition, { start, end }, signal)) {
      if (batch.compacted) return -Infinity;
      const first = batch.records.find((record) => isIn(piece.range, record));
      if (first) return first.timestamp;
    }
  }
  return undefined;
}
