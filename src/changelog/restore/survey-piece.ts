// Reads from a changelog what plan.ts has to know about each piece.
import { hasCode } from '../../base/errors.js';
import {
  partitionsOf,
  type ChangelogMark,
  type ChangelogPosition,
  type HandleRecord,
} from '../../format/handle.js';
import { intersect, type KeyGroupRange } from '../../format/key-groups.js';
import type { Connection } from '../connection.js';
import { checksumOf, isIn } from '../records.js';
import { isOverdue, type Piece, uncommittedOf } from './plan.js';

/** A piece as its handle records it. */
export interface MarkedPiece {
  readonly range: KeyGroupRange;
  readonly mark: ChangelogMark;
  readonly position: ChangelogPosition;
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

export function positionIn(
  mark: ChangelogMark | undefined,
  partition: number,
): ChangelogPosition | undefined {
  return mark?.positions.find((position) => position.partition === partition);
}

export async function surveyPiece(
  connection: Connection,
  { range, mark, position }: MarkedPiece,
  signal: AbortSignal | undefined,
): Promise<Piece> {
  const { partition, offset, skip, last } = position;
  const piece = {
    partition,
    range,
    offset,
    skip,
    bounds: undefined,
    rewritten: false,
    uncommittedSince: undefined,
  };
  if (mark.log !== connection.id || partition >= connection.partitions) return piece;
  const bounds = await connection.bounds(partition, signal);
  const found = { ...piece, bounds };
  if (offset < bounds.start || offset > bounds.end) return found;
  return {
    ...found,
    rewritten:
      last !== undefined && last.start >= bounds.start && !(await holds(connection, partition, last, signal)),
    uncommittedSince: connection.compaction && (await uncommittedSince(connection, found, signal)),
  };
}

/** Whether compaction may have removed a tombstone that was appended after a snapshot. */
export async function mayMissDeletes(
  connection: Connection,
  pieces: readonly Piece[],
  snapshot: { readonly offsets: readonly number[]; readonly cutAt: number },
  signal: AbortSignal | undefined,
): Promise<boolean> {
  const { compaction } = connection;
  if (
    !compaction ||
    !isOverdue(snapshot.cutAt, Date.now(), Math.max(compaction.lagMs, compaction.tombstoneMs))
  )
    return false;
  for (const [index, { partition, offset: end, bounds }] of pieces.entries()) {
    const start = snapshot.offsets[index]!;
    if (!bounds || start < bounds.start || end > bounds.end) continue; // The plan refuses it anyway.
    for await (const batch of connection.read(partition, { start, end }, signal))
      if (batch.compacted) return true;
  }
  return false;
}

/** Whether the last committed batch is still there. A changelog that lost its end may have grown again. */
async function holds(
  connection: Connection,
  partition: number,
  last: NonNullable<ChangelogPosition['last']>,
  signal: AbortSignal | undefined,
): Promise<boolean> {
  let checksum = 0;
  try {
    for await (const batch of connection.read(partition, last, signal)) {
      if (batch.compacted) return true; // Compaction changes the checksum, so it proves nothing.
      checksum = checksumOf(batch.records, checksum);
    }
  } catch (error) {
    if (hasCode(error, 'CORRUPT')) return false;
    throw error;
  }
  return checksum === last.crc32;
}

/** When the first uncommitted record was appended. If that one is too young to be compacted, all are. */
async function uncommittedSince(
  connection: Connection,
  piece: Piece,
  signal: AbortSignal | undefined,
): Promise<number | undefined> {
  for (const { partition, start, end } of uncommittedOf(piece)) {
    if (start < piece.bounds!.start) return -Infinity;
    for await (const batch of connection.read(partition, { start, end }, signal)) {
      if (batch.compacted) return -Infinity;
      const first = batch.records.find((record) => isIn(piece.range, record));
      if (first) return first.timestamp;
    }
  }
  return undefined;
}
