// Which checkpoints a head retains, and which snapshot a light one builds on. Nothing here does I/O.
import { type CheckpointRecord, isSnapshot, marksOf } from '../checkpoint/checkpoint.js';
import type { CheckpointSummary } from '../checkpoint/types.js';

/**
 * The last `retain` checkpoints and the last `retain` snapshots. A light checkpoint builds on the latest
 * snapshot before it, and keeping snapshots by their own count makes sure that this one is still there.
 */
export function retainedAfter<T extends CheckpointSummary>(
  earlier: readonly T[],
  added: T,
  retain: number,
): T[] {
  const all = [...earlier, added];
  const kept = new Set([...all.slice(-retain), ...all.filter(isSnapshot).slice(-retain)]);
  return all.filter((checkpoint) => kept.has(checkpoint));
}

/** The changelog writers of a checkpoint's handles, each with the sum of its offsets, which only rises. */
export function writersOf(checkpoint: CheckpointRecord | undefined): Map<string, number> {
  return new Map(
    marksOf(checkpoint).map(({ writer, positions }) => [
      writer,
      positions.reduce((sum, { offset }) => sum + offset, 0),
    ]),
  );
}
