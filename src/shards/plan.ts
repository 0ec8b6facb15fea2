// The plan step of a move: which pieces each new shard opens, clips and merges. Nothing here does I/O.
import * as v from 'valibot';
import { choice, Flag, integer, Name, parseOptions, type Schemas, SHARED_OPTIONS } from '../base/options.js';
import { distinctFiles } from '../files/cache.js';
import { type Cut, cutOf } from '../files/cut.js';
import {
  assertSnapshot,
  type CheckpointRecord,
  operatorsOf,
  parseCheckpoint,
  unknownOperator,
} from '../format/checkpoint.js';
import { filesOf, MAX_SHARDS, type StoredFile, type StoredShard, storedBytesOf } from '../format/handle.js';
import {
  checkRanges,
  DEFAULT_CELLS,
  hull,
  intersect,
  type KeyGroupRange,
  intersectAll,
  type Ranges,
  split,
  subtract,
  widthOf,
} from '../format/key-groups.js';
import type { Checkpoint } from '../format/types.js';
import type { PlannedSource, PlanOptions, RestorePlan, ShardPlan } from './report.js';

/** Under `auto`, a piece up to this size is merged: about 10,000 keys, or 50 ms. */
const QUICK_MERGE_BYTES = 2 ** 20;

export interface PlanSettings {
  readonly operator: string;
  readonly strategy: RestorePlan['strategy'];
  readonly clip: RestorePlan['clip'];
  readonly overlapThreshold: number;
  readonly shards: number | undefined;
  readonly lazy: boolean;
}

/** What `openBackend` would do to restore this range of a checkpoint. */
export function planRestore(from: Checkpoint, range: Ranges, options: PlanOptions = {}): RestorePlan {
  const checkpoint = parseCheckpoint(from);
  const settings = planSettings(options);
  const operators = operatorsOf(checkpoint.handles);
  if (!operators.includes(settings.operator)) throw unknownOperator(settings.operator, operators);
  return makePlan(checkpoint, checkpoint.keyGroups, checkRanges(range, checkpoint.keyGroups), settings);
}

export const PLAN_OPTIONS = {
  operator: v.optional(Name, 'default'),
  strategy: choice('auto', 'merge', 'copy'),
  clip: choice('point', 'range'),
  overlapThreshold: v.optional(
    v.custom<number>(
      (score) => typeof score === 'number' && score >= 0 && score <= 1,
      'a number from 0 to 1',
    ),
  ),
  shards: v.optional(integer(1, MAX_SHARDS)),
  lazy: Flag,
} satisfies Schemas<PlanOptions>;

export function planSettings(options: PlanOptions): PlanSettings {
  const settings = parseOptions('options', options, PLAN_OPTIONS, SHARED_OPTIONS);
  // A delete costs about what a copy does, so clipping pays only for a source that is at least half wanted.
  const { overlapThreshold = settings.strategy === 'merge' ? 0.5 : 0 } = settings;
  return { ...settings, overlapThreshold };
}

/** How many cells the new backend's grid has. */
export function cellsOf(
  checkpoint: CheckpointRecord | undefined,
  keyGroups: number,
  settings: PlanSettings,
): number {
  const recorded = checkpoint?.handles.find((handle) => handle.operator === settings.operator)?.cells;
  return Math.min(keyGroups, settings.shards ?? recorded ?? DEFAULT_CELLS);
}

/** For each cell of the grid within the ranges, chooses which stored shards to open and which to merge. */
export function makePlan(
  checkpoint: CheckpointRecord | undefined,
  keyGroups: number,
  ranges: readonly KeyGroupRange[],
  settings: PlanSettings,
): RestorePlan {
  const { operator, strategy, clip, overlapThreshold } = settings;
  const grid = split({ start: 0, end: keyGroups }, cellsOf(checkpoint, keyGroups, settings));
  const cells = intersectAll(grid, ranges);
  const asked = { operator, range: hull(ranges), ranges, strategy, clip };
  if (!checkpoint) return { ...asked, bytes: 0, shards: cells.map(emptyShard) };
  assertSnapshot(checkpoint);

  // 1. Score each stored shard that overlaps a cell: the key groups that the cell takes, over those it owned.
  const sources = cells.map((cell) => sourcesOf(checkpoint, operator, cell));
  const ranked = sources.map((pieces) =>
    pieces
      .filter((piece) => strategy !== 'copy' && piece.score >= overlapThreshold)
      .sort((a, b) => b.score - a.score || widthOf(b.overlap) - widthOf(a.overlap)),
  );
  // 2. Open the best of each cell. Under `auto`, also open the runners-up that would take long to merge, as
  //    shards of their own. They are joined in the background later, and at most double the number of shards.
  const opened = new Set(ranked.flatMap((pieces) => pieces.slice(0, 1)));
  if (strategy === 'auto') {
    const runnersUp = ranked.flatMap((pieces) => pieces.slice(1));
    // A merge has to wait for files, so a lazy restore opens small pieces too.
    const worthOpening = settings.lazy
      ? biggerThan(-1, checkpoint, runnersUp).slice(0, Math.max(cells.length, DEFAULT_CELLS))
      : biggerThan(QUICK_MERGE_BYTES, checkpoint, runnersUp).slice(0, cells.length);
    for (const piece of worthOpening) opened.add(piece);
  }
  // 3. What an opened shard's files hold beyond its new range is to be clipped, and every other piece merged.
  const shards = cells.flatMap((cell, index) => shardsOf(checkpoint, cell, sources[index]!, opened));
  return {
    ...asked,
    bytes: storedBytesOf(distinctFiles(filesToFetch(checkpoint, shards))),
    shards,
  };
}

/** The source's shard with only the files that reach into the key groups taken from it. */
function neededOf(
  checkpoint: CheckpointRecord,
  source: Pick<PlannedSource, 'handle' | 'shard' | 'overlap'>,
): StoredShard {
  const shard = checkpoint.handles[source.handle]!.shards[source.shard]!;
  return { ...shard, tables: shard.tables.filter((table) => intersect(table.range, source.overlap)) };
}

/** In the order that the shards need them. */
export function filesToFetch(
  checkpoint: CheckpointRecord | undefined,
  shards: readonly ShardPlan[],
): StoredFile[] {
  const sources = shards.flatMap((shard) => (shard.open ? [shard.open, ...shard.merge] : shard.merge));
  return filesOf(sources.map((source) => neededOf(checkpoint!, source)));
}

/** A `ShardPlan` whose pieces are cuts. Each piece's range is what is taken from it. */
export interface Recipe {
  readonly range: KeyGroupRange;
  readonly open: Cut | undefined;
  readonly clip: readonly KeyGroupRange[];
  readonly merge: readonly Cut[];
}

export function recipeFor(checkpoint: CheckpointRecord | undefined, shard: ShardPlan): Recipe {
  const pieceOf = (source: PlannedSource): Cut => cutOf(neededOf(checkpoint!, source), source.overlap);
  return { ...shard, open: shard.open && pieceOf(shard.open), merge: shard.merge.map(pieceOf) };
}

/** One shard for the key groups of neighbouring ones. All of each is wanted, so the widest is the best to open. */
export function planJoin(pieces: readonly Cut[]): Recipe {
  const [open, ...merge] = pieces.toSorted((a, b) => widthOf(b.range) - widthOf(a.range));
  const range = hull(pieces.map((piece) => piece.range));
  return { range, open, clip: straysOf(open!, range), merge };
}

/** The key groups beyond `range` that a piece's files reach into. */
function straysOf({ tables, logs }: StoredShard | Cut, range: KeyGroupRange): KeyGroupRange[] {
  return subtract([hull([range, ...[...tables, ...logs].map((file) => file.range)])], [range]);
}

function emptyShard(range: KeyGroupRange): ShardPlan {
  return { range, open: undefined, clip: [], merge: [] };
}

/** In key-group order. Ownership comes from the handles, never from what their files hold. */
function sourcesOf(checkpoint: CheckpointRecord, operator: string, cell: KeyGroupRange): PlannedSource[] {
  const sources: PlannedSource[] = [];
  for (const [handle, owner] of checkpoint.handles.entries()) {
    if (owner.operator !== operator || !intersect(owner.range, cell)) continue;
    for (const [shard, { range }] of owner.shards.entries()) {
      const overlap = intersect(range, cell);
      if (!overlap) continue;
      const bytes = storedBytesOf(filesOf([neededOf(checkpoint, { handle, shard, overlap })]));
      sources.push({ handle, shard, range, overlap, score: widthOf(overlap) / widthOf(range), bytes });
    }
  }
  return sources.sort((a, b) => a.overlap.start - b.overlap.start);
}

/** Biggest first. A file's bytes are taken to be spread evenly over its key groups. */
function biggerThan(
  limit: number,
  checkpoint: CheckpointRecord,
  pieces: readonly PlannedSource[],
): PlannedSource[] {
  const estimate = (piece: PlannedSource): number =>
    filesOf([neededOf(checkpoint, piece)]).reduce((sum, { size, range }) => {
      const shared = intersect(range, piece.overlap);
      return sum + (shared ? (size * widthOf(shared)) / widthOf(range) : 0);
    }, 0);
  return pieces
    .map((piece) => ({ piece, bytes: estimate(piece) }))
    .filter(({ bytes }) => bytes > limit)
    .sort((a, b) => b.bytes - a.bytes)
    .map(({ piece }) => piece);
}

/** One shard for each opened piece of the cell. Any other piece is merged into a neighbour. */
function shardsOf(
  checkpoint: CheckpointRecord,
  cell: KeyGroupRange,
  pieces: readonly PlannedSource[],
  opened: ReadonlySet<PlannedSource>,
): ShardPlan[] {
  const bases = pieces.filter((piece) => opened.has(piece));
  if (bases.length === 0) return [{ ...emptyShard(cell), merge: pieces }];
  return bases.map((open, index) => {
    const range = {
      start: index === 0 ? cell.start : open.overlap.start,
      end: bases[index + 1]?.overlap.start ?? cell.end,
    };
    const merge = pieces.filter((piece) => piece !== open && intersect(piece.overlap, range));
    return { range, open, clip: straysOf(neededOf(checkpoint, open), range), merge };
  });
}
