// `list`, `inspect` and `plan`, which describe checkpoints from their records alone.
import { isDeepStrictEqual } from 'node:util';
import { InvalidArgumentError } from 'commander';
import { invalid } from '../../base/errors.js';
import { assign, type Assignment, rangesOf } from '../../format/assignment.js';
import { assignmentOf, type CheckpointRecord, summarize } from '../../format/checkpoint.js';
import { filesOf, type HandleRecord, objectsOf, storedBytesOf } from '../../format/handle.js';
import {
  formatRange,
  groupsIn,
  intersect,
  type KeyGroupRange,
  split,
  widthOf,
} from '../../format/key-groups.js';
import { makePlan, planSettings } from '../../shards/plan.js';
import type { PlannedSource, RestorePlan, ShardPlan } from '../../shards/report.js';
import { Catalog } from '../../state/catalog.js';
import { chooseOperators, noCheckpoint, sourceAt } from '../choose.js';
import { type Call, checkpointOption, type Definition, option, wholeNumber } from '../command.js';
import { locateHead, type Place } from '../locate.js';
import { count, formatBytes, formatTime, indent, jsonText, type Report, table } from '../terminal.js';

const META_COLUMNS = 60;
const MIN_BARS = 16;
const MAX_BARS = 64;
const BAR_COLUMNS = 40;
const ONE_OPERATOR = option('--operator <name>', 'only this operator');

export const list: Definition = {
  summary: 'list the retained checkpoints',
  description: 'List the retained checkpoints, oldest first. NEW is what each one uploaded.',
  examples: ['list ./checkpoints', "list s3://bucket/jobs/clicks --json | jq '.[-1].id'"],
  async each(place, { options, signal }) {
    const { checkpoints } = await locateHead(place.store, signal);
    const json = checkpoints.map(summarize);
    if (checkpoints.length === 0)
      return { json, lines: [], note: options.json ? undefined : noCheckpoint(place).message };
    const rows = checkpoints.map(({ id, createdAt, bytes, bytesUploaded, snapshotId }) => [
      String(id),
      formatTime(createdAt),
      formatBytes(bytes),
      formatBytes(bytesUploaded),
      snapshotId === undefined ? '' : `light, on ${snapshotId}`,
    ]);
    return { json, lines: table([['CHECKPOINT', 'CREATED', 'SIZE', 'NEW'], ...rows], [2, 3]) };
  },
};

export const inspect: Definition = {
  summary: "show a checkpoint's offsets, states, handles and skew",
  description:
    "Show a checkpoint's offsets and, for each operator, its states, its handles and its size across " +
    'key groups. No state is downloaded.',
  examples: ['inspect ./checkpoints', 'inspect s3://bucket/jobs/clicks --checkpoint 1000000007 --json'],
  options: [checkpointOption(), ONE_OPERATOR],
  async each(place, call) {
    const { checkpoint, retain } = await sourceAt(place, call);
    const { id, createdAt, keyGroups, offsets, snapshotId } = checkpoint;
    const sizes = sizesOf(checkpoint);
    const [all, uploaded, shared] = Object.values(sizes).map(formatBytes);
    const size =
      snapshotId === undefined
        ? `${all}: ${uploaded} new, ${shared} shared with earlier checkpoints`
        : `none here: it is light, so its state is checkpoint ${snapshotId} plus a changelog`;
    const reports = chooseOperators(checkpoint, call.options).map((own) => inspectOperator(checkpoint, own));
    const lines = [
      ...table([
        ['Checkpoint', String(id)],
        ['Created', formatTime(createdAt)],
        ['Size', size],
        ['Key groups', String(keyGroups)],
        ['Retain', String(retain)],
      ]),
      '',
      ...(Object.keys(offsets).length > 0
        ? table([['SOURCE', 'OFFSET'], ...Object.entries(offsets)])
        : ['No offsets.']),
      ...reports.flatMap(({ lines }) => lines),
    ];
    const operators = reports.map(({ json }) => json);
    return { json: { ...summarize(checkpoint), ...sizes, keyGroups, retain, offsets, operators }, lines };
  },
};

function sizesOf({ bytes, bytesUploaded }: CheckpointRecord | HandleRecord): Record<string, number> {
  return { bytes, bytesUploaded, bytesShared: Math.max(0, bytes - bytesUploaded) };
}

function inspectOperator(checkpoint: CheckpointRecord, own: readonly HandleRecord[]): Report {
  const { operator: name } = own[0]!;
  const states = new Catalog(own).states.map(
    ({ name, kind, expiring: ttl, customCodec = false, codecIds }) => {
      const codec = codecIds ? `custom codec (${codecIds.join(', ')})` : 'custom codec';
      const row = [name, [kind, ...(ttl ? ['TTL'] : []), ...(customCodec ? [codec] : [])].join(', ')];
      return { json: { name, kind, ttl, customCodec, codecIds }, row };
    },
  );
  const assignment = assignmentOf(checkpoint, name);
  const handles = own.map((handle) => {
    const { range, ranges, meta } = handle;
    const subtask = assignment[range.start];
    const counts = { subtask, shards: handle.shards.length, objects: objectsOf([handle]).size };
    const row = [
      formatRange(ranges),
      ...Object.values(counts).map(String),
      ...Object.values(sizesOf(handle)).map(formatBytes),
      meta === undefined ? '' : shortened(jsonText(meta)),
    ];
    return { json: { range, ranges, ...counts, ...sizesOf(handle), meta }, row };
  });
  const sizes = checkpoint.snapshotId === undefined ? estimateSizes(own) : [];
  const heading = ['HANDLE', 'SUBTASK', 'SHARDS', 'OBJECTS', 'SIZE', 'NEW', 'SHARED', 'META'];
  const lines = [
    ...(states.length > 0 ? table([['STATE', 'KIND'], ...states.map(({ row }) => row)]) : ['No states.']),
    '',
    ...table([heading, ...handles.map(({ row }) => row)], [1, 2, 3, 4, 5, 6]),
    ...(sizes.length > 0 ? ['', ...sizeChart(sizes)] : []),
  ];
  return {
    json: { name, states: states.map(({ json }) => json), handles: handles.map(({ json }) => json), sizes },
    lines: ['', `Operator ${name}`, ...indent(lines)],
  };
}

function shortened(text: string): string {
  return text.length > META_COLUMNS ? `${text.slice(0, META_COLUMNS - 1)}…` : text;
}

interface RangeSize {
  readonly range: KeyGroupRange;
  readonly bytes: number;
}

/**
 * Even ranges that follow the shard grid, each with an estimate of its bytes. A file is taken to be spread
 * evenly over its key groups, and the part of it that its shard does not own is left out.
 */
function estimateSizes(handles: readonly HandleRecord[]): RangeSize[] {
  const { keyGroups, cells } = handles[0]!;
  const shards = handles.flatMap((handle) => handle.shards);
  const bars = Math.min(MAX_BARS, Math.max(MIN_BARS, cells));
  return split({ start: 0, end: keyGroups }, bars).map((range) => {
    let bytes = 0;
    for (const shard of shards) {
      const owned = intersect(shard.range, range);
      if (!owned) continue;
      for (const file of filesOf([shard])) {
        const shared = intersect(file.range, owned);
        if (shared) bytes += (storedBytesOf([file]) * widthOf(shared)) / widthOf(file.range);
      }
    }
    return { range, bytes: Math.round(bytes) };
  });
}

/** A bar shows bytes per key group, so that a wider range does not look like skew. */
function sizeChart(sizes: readonly RangeSize[]): string[] {
  const densities = sizes.map(({ range, bytes }) => bytes / widthOf(range));
  const highest = Math.max(...densities);
  if (highest === 0) return ['Nothing is stored.'];
  const mean = sizes.reduce((sum, { bytes }) => sum + bytes, 0) / sizes.at(-1)!.range.end;
  const rows = sizes.map(({ range, bytes }, index) => [
    formatRange(range),
    formatBytes(bytes),
    '█'.repeat(Math.ceil((densities[index]! / highest) * BAR_COLUMNS)),
  ]);
  return [
    `Size by key group (the fullest range has ${(highest / mean).toFixed(1)} times the mean)`,
    ...table(rows, [1]),
  ];
}

export const plan: Definition = {
  summary: 'show what another parallelism would move, and what a restore would do',
  description:
    'Show the key groups and bytes that would change subtask, with even ranges and with assign(). Then show, ' +
    'for each new even range, the stored shards that it opens, clips and merges. No state is downloaded.',
  examples: [
    'plan ./checkpoints --parallelism 3',
    'plan s3://bucket/jobs/clicks --parallelism 8 --strategy merge --json',
  ],
  options: [
    option('--parallelism <n>', 'the new number of subtasks', wholeNumber).makeOptionMandatory(),
    checkpointOption(),
    ONE_OPERATOR,
    option('--strategy <name>', 'as in openBackend').choices(['auto', 'merge', 'copy']).default('auto'),
    option('--clip <how>', 'as in openBackend').choices(['point', 'range']).default('point'),
    option('--overlap-threshold <score>', 'the score, from 0 to 1, that a shard needs to be opened', score),
    option('--shards <n>', "cells in the shard grid (default: the checkpoint's)", wholeNumber),
  ],
  each: planRescale,
};

function score(text: string): number {
  if (/^\d*\.?\d+$/.test(text) && Number(text) <= 1) return Number(text);
  throw new InvalidArgumentError('Give a number from 0 to 1.');
}

async function planRescale(place: Place, call: Call): Promise<Report> {
  const { checkpoint } = await sourceAt(place, call);
  const { parallelism = 0, strategy, clip, overlapThreshold, shards } = call.options;
  const { id, keyGroups, snapshotId } = checkpoint;
  if (snapshotId !== undefined)
    throw invalid(
      `Checkpoint ${id} is light, and has no files to plan with; pass --checkpoint ${snapshotId} for its snapshot`,
    );
  if (parallelism < 1 || parallelism > keyGroups)
    throw invalid(`The job has ${keyGroups} key groups; give --parallelism from 1 to ${keyGroups}`);

  const even = assign({ parallelism, keyGroups });
  const operators = chooseOperators(checkpoint, call.options).map((handles) => {
    const { operator } = handles[0]!;
    const settings = planSettings({ operator, strategy, clip, overlapThreshold, shards });
    /** What each subtask restores to own its key groups under `to`, if it has those under `from` already. */
    const plansOf = (to: Assignment, from: Assignment = []): RestorePlan[] => {
      const gained = to.map((subtask, group) => (subtask === from[group] ? -1 : subtask));
      return Array.from({ length: parallelism }, (_, subtask) =>
        makePlan(checkpoint, keyGroups, rangesOf(subtask, gained), settings),
      );
    };
    // Even ranges are numbered by key group, in whatever order their handles were committed.
    const from = assignmentOf(checkpoint, operator);
    const evenBefore = assign({ parallelism: handles.length, keyGroups });
    const wasEven = handles.every(({ ranges }, at) => isDeepStrictEqual(ranges, rangesOf(at, evenBefore)));
    const move = {
      operator,
      even: totalOf(plansOf(even, wasEven ? evenBefore : from)),
      assign: totalOf(plansOf(assign({ parallelism, from }), from)),
    };
    return { move, subtasks: plansOf(even).map((restore, subtask) => ({ subtask, ...restore })) };
  });
  const moves = operators.map(({ move }) => move);
  const subtasks = operators.flatMap(({ subtasks }) => subtasks);
  const { bytes } = totalOf(subtasks);
  const rows = moves.map(({ operator, even, assign }) => [
    operator,
    ...[even, assign].map((moved) => `${count(moved.keyGroups, 'key group')}, ${formatBytes(moved.bytes)}`),
  ]);
  const lines = [
    `Checkpoint ${id} at parallelism ${parallelism}: what would move to another subtask`,
    ...indent(table([['OPERATOR', 'WITH EVEN RANGES', 'WITH ASSIGN'], ...rows])),
    '',
    `A restore of even ranges into empty directories has ${formatBytes(bytes)} to download in all`,
    ...subtasks.flatMap(renderSubtask),
  ];
  return { json: { checkpointId: id, parallelism, bytes, moves, subtasks }, lines };
}

function totalOf(plans: readonly RestorePlan[]): { keyGroups: number; bytes: number } {
  const keyGroups = groupsIn(plans.flatMap(({ ranges }) => ranges));
  return { keyGroups, bytes: plans.reduce((sum, { bytes }) => sum + bytes, 0) };
}

function renderSubtask(restore: RestorePlan & { subtask: number }): string[] {
  const { operator, subtask, range, bytes, shards } = restore;
  const heading = ['SHARD', 'ACTION', 'TAKES', 'FROM', 'SCORE', 'SIZE', 'CLIPS'];
  return [
    '',
    `Operator ${operator}, subtask ${subtask}: key groups ${formatRange(range)}, ${formatBytes(bytes)} to download`,
    ...indent(table([heading, ...shards.flatMap(renderShard)], [4, 5])),
  ];
}

function renderShard({ range, open, clip, merge }: ShardPlan): string[][] {
  const source = ({ overlap, handle, range, score, bytes }: PlannedSource): string[] => [
    formatRange(overlap),
    `${formatRange(range)} of handle ${handle}`,
    score.toFixed(2),
    formatBytes(bytes),
  ];
  const base = open ? ['open', ...source(open), clip.map(formatRange).join(' ')] : ['create'];
  return [[formatRange(range), ...base], ...merge.map((piece) => ['', 'merge', ...source(piece)])];
}
