// Decides how a backend with a changelog is restored. Nothing here does I/O.
import type { KeyGroupRange } from '../format/key-groups.js';
import type { ChangelogCompaction, OffsetSpan } from './types.js';

/** The share of a broker's time limit that is relied on. The rest is for clocks that disagree. */
const MARGIN = 0.9;

/** The records for some key groups between two offsets of a partition. */
export interface RecordSpan extends OffsetSpan {
  readonly partition: number;
  readonly range: KeyGroupRange;
}

/** Key groups of the range that one backend wrote to one partition. Each piece is replayed by itself. */
export interface Piece {
  readonly partition: number;
  readonly range: KeyGroupRange;
  /** The committed offset, and the spans below it that are not committed. Without a checkpoint: 0, and none. */
  readonly offset: number;
  readonly skip: readonly OffsetSpan[];
  /** What the partition holds now. Undefined if this is not the changelog that the checkpoint was written to. */
  readonly bounds: OffsetSpan | undefined;
  /** Whether the last committed batch is damaged, or has other records in its place. */
  readonly rewritten: boolean;
  /** When the first uncommitted record was appended, or -Infinity if compaction has already reached it. */
  readonly uncommittedSince?: number | undefined;
}

/** A snapshot that the replay could start from. */
export interface Candidate {
  readonly id: number;
  /** Where each piece's partition stood when the snapshot was cut. */
  readonly offsets: readonly number[];
  /** Whether all its files are in the local cache. */
  readonly local: boolean;
  /** Whether compaction may have removed a later tombstone. A replay would then leave a deleted key alive. */
  readonly mayMissDeletes: boolean;
}

/** What was found in the store and the changelog, and the options that bear on the plan. */
export interface Survey {
  readonly now: number;
  readonly compaction: ChangelogCompaction | undefined;
  /** Whether a checkpoint has state for this range. */
  readonly committed: boolean;
  /** Whether the changelog, from offset 0, gives the committed state. */
  readonly complete: boolean;
  readonly pieces: readonly Piece[];
  /** The checkpoint itself if it is a snapshot, and earlier ones by its writers. */
  readonly snapshots: readonly Candidate[];
  readonly cleanStart: boolean;
  readonly adopt: boolean;
  readonly bestEffort: boolean;
}

export interface ReplayPlan {
  /** The snapshot to open first. Undefined to start from empty shards. */
  readonly snapshotId: number | undefined;
  readonly replay: readonly RecordSpan[];
  /** Records that were never committed. They are not applied, and their keys' restored values are appended. */
  readonly trim: readonly RecordSpan[];
  readonly exact: boolean;
  /** Whether the changelog, once trimmed, gives the restored state from offset 0. */
  readonly complete: boolean;
}

export interface Refusal {
  /** Why exactness cannot be proved. */
  readonly fault: string;
}

export function lengthOfAll(spans: readonly OffsetSpan[]): number {
  return spans.reduce((sum, span) => sum + span.end - span.start, 0);
}

/** Whether something that began `since` has used up most of a limit. */
export function isOverdue(since: number, now: number, limitMs: number): boolean {
  return now - since > MARGIN * limitMs;
}

export function planReplay(survey: Survey): ReplayPlan | Refusal {
  if (!survey.committed) return planUncommitted(survey);
  const { pieces, cleanStart, complete } = survey;
  // Prefer the snapshot with the least to replay. `undefined` stands for the whole changelog, with no snapshot.
  const height = ({ offsets }: Candidate): number => offsets.reduce((a, b) => a + b, 0);
  const ranked = survey.snapshots.toSorted(
    (a, b) => height(b) - height(a) || Number(b.local) - Number(a.local) || b.id - a.id,
  );
  const bases = cleanStart ? [undefined, ...ranked] : [...ranked, undefined];
  for (const base of bases) {
    if (faultOf(survey, base)) continue;
    return {
      snapshotId: base?.id,
      replay: pieces.flatMap((piece, index) => committedOf(piece, base?.offsets[index] ?? 0)),
      trim: pieces.filter(holdsOffset).flatMap(uncommittedOf),
      exact: true,
      complete: complete && pieces.every((piece) => holdsOffset(piece) && !piece.rewritten),
    };
  }
  const [best] = ranked;
  // No plan is exact. Even a best effort needs a snapshot or a whole changelog: the tail of a changelog
  // alone may hold almost none of the state.
  const hasBase = best !== undefined || (complete && pieces.every(({ bounds }) => bounds?.start === 0));
  if (!survey.bestEffort || !hasBase) return { fault: faultOf(survey, best)! };
  const replay = pieces.flatMap((piece, index) => toEnd(piece, best?.offsets[index] ?? 0));
  return { snapshotId: best?.id, replay, trim: [], exact: false, complete: false };
}

/** The spans that a checkpoint skips, and all above its offset. */
export function uncommittedOf({ partition, range, offset, skip, bounds }: Piece): RecordSpan[] {
  return [...skip, { start: offset, end: bounds?.end ?? offset }]
    .map(({ start, end }) => ({ partition, range, start, end }))
    .filter((span) => span.start < span.end);
}

function planUncommitted({ pieces, adopt, bestEffort }: Survey): ReplayPlan | Refusal {
  const all = pieces.flatMap((piece) => toEnd(piece, 0));
  const cut = pieces.find(({ bounds }) => bounds?.start !== 0);
  if (!adopt) return { snapshotId: undefined, replay: [], trim: all, exact: true, complete: !cut };
  if (cut && !bestEffort) return { fault: `partition ${cut.partition} no longer starts at offset 0` };
  return { snapshotId: undefined, replay: all, trim: [], exact: !cut && all.length === 0, complete: !cut };
}

/** Why a replay over this snapshot, or else from the changelog's start, may not give the committed state. */
function faultOf(survey: Survey, base: Candidate | undefined): string | undefined {
  const { pieces, compaction, now } = survey;
  if (!base && !survey.complete)
    return 'it has no usable snapshot, and the changelog does not hold all the state';
  for (const [index, { partition, offset, bounds, rewritten, uncommittedSince }] of pieces.entries()) {
    const from = base?.offsets[index] ?? 0;
    if (from === offset) continue; // Nothing is replayed, so nothing that happened to the changelog matters.
    if (!bounds) return 'it was written to another changelog, or the changelog was deleted';
    if (from < bounds.start || from > offset || offset > bounds.end)
      return `it needs offsets [${from}, ${offset}) of partition ${partition}, which holds [${bounds.start}, ${bounds.end})`;
    if (rewritten) return `partition ${partition} no longer holds what was committed below offset ${offset}`;
    if (compaction && uncommittedSince !== undefined && isOverdue(uncommittedSince, now, compaction.lagMs))
      return `partition ${partition} has uncommitted records old enough for compaction to keep them in place of committed ones`;
  }
  return base?.mayMissDeletes
    ? 'compaction may have removed tombstones that are newer than its snapshot'
    : undefined;
}

function holdsOffset({ bounds, offset }: Piece): boolean {
  return bounds !== undefined && bounds.start <= offset && offset <= bounds.end;
}

function committedOf({ partition, range, offset, skip }: Piece, from: number): RecordSpan[] {
  const starts = [from, ...skip.map(({ end }) => Math.max(from, end))];
  return starts
    .map((start, index) => ({ partition, range, start, end: skip[index]?.start ?? offset }))
    .filter((span) => span.start < span.end);
}

function toEnd({ partition, range, bounds }: Piece, from: number): RecordSpan[] {
  const start = Math.max(from, bounds?.start ?? 0);
  return bounds && start < bounds.end ? [{ partition, range, start, end: bounds.end }] : [];
}
