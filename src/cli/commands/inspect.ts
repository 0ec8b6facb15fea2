// `list` and `inspect`, which describe checkpoints from their records alone.
import type { Command } from 'commander';
import { summarize, type CheckpointRecord } from '../../format/checkpoint.js';
import { type HandleRecord, objectsOf, filesOf, storedBytesOf } from '../../format/handle.js';
import { formatRange, type KeyGroupRange, intersect, split, widthOf } from '../../format/key-groups.js';
import type { CheckpointSummary, Json, Offsets, StateKind } from '../../format/types.js';
import { statesAcross } from '../choose-states.js';
import { type Context, defineCommand, type StoreOptions, checkpointOption } from '../define.js';
import { locateHead, noCheckpoint, chooseOperators, locateCheckpoint } from '../locate.js';
import { reportEach } from '../report.js';
import { formatBytes, formatTime, table, indent, jsonText } from '../terminal.js';

export function addList(program: Command, context: Context): void {
  defineCommand(program, 'list', {
    summary: 'list the retained checkpoints',
    description: 'List the retained checkpoints, oldest first. NEW is what each one uploaded.',
    examples: ['list ./checkpoints', "list s3://bucket/jobs/clicks --json | jq '.[-1].id'"],
  }).action((location: string, options: StoreOptions) =>
    reportEach(location, options, context, async ({ store }) => {
      const { checkpoints } = await locateHead(store, context.signal);
      const json = checkpoints.map(summarize);
      if (checkpoints.length === 0)
        return { json, lines: [], note: options.json ? undefined : noCheckpoint(store).message };
      const rows = checkpoints.map(({ id, createdAt, bytes, bytesUploaded, snapshotId }) => [
        String(id),
        formatTime(createdAt),
        formatBytes(bytes),
        formatBytes(bytesUploaded),
        snapshotId === undefined ? '' : `light, on ${snapshotId}`,
      ]);
      return { json, lines: table([['CHECKPOINT', 'CREATED', 'SIZE', 'NEW'], ...rows], [2, 3]) };
    }),
  );
}

const META_COLUMNS = 60;

interface Options extends StoreOptions {
  operator?: string;
}

interface Inspection extends CheckpointSummary {
  readonly bytesShared: number;
  readonly keyGroups: number;
  readonly retain: number;
  readonly offsets: Offsets;
  readonly operators: readonly OperatorInspection[];
}

interface OperatorInspection {
  readonly name: string;
  readonly states: readonly StateInspection[];
  readonly handles: readonly HandleInspection[];
  readonly sizes: readonly RangeSize[];
}

interface StateInspection {
  readonly name: string;
  readonly kind: StateKind;
  readonly ttl: boolean;
  readonly customCodec: boolean;
  readonly codecIds: readonly string[] | undefined;
}

interface HandleInspection {
  readonly range: KeyGroupRange;
  readonly shards: number;
  readonly objects: number;
  readonly bytes: number;
  readonly bytesUploaded: number;
  readonly bytesShared: number;
  readonly meta: Json | undefined;
}

export function addInspect(program: Command, context: Context): void {
  defineCommand(program, 'inspect', {
    summary: "show a checkpoint's offsets, states, handles and skew",
    description:
      "Show a checkpoint's offsets and, for each operator, its states, its handles and its size across " +
      'key groups. No state is downloaded.',
    examples: ['inspect ./checkpoints', 'inspect s3://bucket/jobs/clicks --checkpoint 1000000007 --json'],
  })
    .addOption(checkpointOption())
    .option('--operator <name>', 'only this operator')
    .action((location: string, options: Options) =>
      reportEach(location, options, context, async ({ store }) => {
        const { head, checkpoint } = await locateCheckpoint(store, options.checkpoint, context.signal);
        const inspection: Inspection = {
          ...summarize(checkpoint),
          bytesShared: sharedBytes(checkpoint),
          keyGroups: checkpoint.keyGroups,
          retain: head.retain,
          offsets: checkpoint.offsets,
          operators: chooseOperators(checkpoint, options.operator).map((name) =>
            inspectOperator(checkpoint, name),
          ),
        };
        return { json: inspection, lines: render(inspection) };
      }),
    );
}

function sharedBytes({ bytes, bytesUploaded }: { bytes: number; bytesUploaded: number }): number {
  return Math.max(0, bytes - bytesUploaded);
}

function inspectOperator(checkpoint: CheckpointRecord, name: string): OperatorInspection {
  const handles = checkpoint.handles
    .filter(({ operator }) => operator === name)
    .sort((a, b) => a.range.start - b.range.start);
  return {
    name,
    states: inspectStates(handles),
    handles: handles.map(inspectHandle),
    sizes: checkpoint.snapshotId === undefined ? estimateSizes(handles) : [],
  };
}

function inspectStates(handles: readonly HandleRecord[]): StateInspection[] {
  return statesAcross(handles, []).map(({ name, kind, expiring, customCodec, codecIds }) => ({
    name,
    kind,
    ttl: expiring,
    customCodec: customCodec === true,
    codecIds,
  }));
}

function inspectHandle(handle: HandleRecord): HandleInspection {
  const { range, shards, bytes, bytesUploaded, meta } = handle;
  const objects = objectsOf([handle]).size;
  return {
    range,
    shards: shards.length,
    objects,
    bytes,
    bytesUploaded,
    bytesShared: sharedBytes(handle),
    meta,
  };
}

function render(checkpoint: Inspection): string[] {
  const offsets = Object.entries(checkpoint.offsets);
  return [
    ...table([
      ['Checkpoint', String(checkpoint.id)],
      ['Created', formatTime(checkpoint.createdAt)],
      ['Size', renderSize(checkpoint)],
      ['Key groups', String(checkpoint.keyGroups)],
      ['Retain', String(checkpoint.retain)],
    ]),
    '',
    ...(offsets.length > 0 ? table([['SOURCE', 'OFFSET'], ...offsets]) : ['No offsets.']),
    ...checkpoint.operators.flatMap(renderOperator),
  ];
}

function renderSize({ bytes, bytesUploaded, bytesShared, snapshotId }: Inspection): string {
  if (snapshotId !== undefined)
    return `none here: it is light, so its state is checkpoint ${snapshotId} plus a changelog`;
  return `${formatBytes(bytes)}: ${formatBytes(bytesUploaded)} new, ${formatBytes(bytesShared)} shared with earlier checkpoints`;
}

function renderOperator(operator: OperatorInspection): string[] {
  const states = operator.states.map(({ name, kind, ttl, customCodec, codecIds }) => {
    const codec = codecIds ? `custom codec (${codecIds.join(', ')})` : 'custom codec';
    return [name, [kind, ...(ttl ? ['TTL'] : []), ...(customCodec ? [codec] : [])].join(', ')];
  });
  const handles = operator.handles.map((handle) => [
    formatRange(handle.range),
    String(handle.shards),
    String(handle.objects),
    ...[handle.bytes, handle.bytesUploaded, handle.bytesShared].map(formatBytes),
    handle.meta === undefined ? '' : shortened(jsonText(handle.meta)),
  ]);
  const heading = ['HANDLE', 'SHARDS', 'OBJECTS', 'SIZE', 'NEW', 'SHARED', 'META'];
  return [
    '',
    `Operator ${operator.name}`,
    ...indent(states.length > 0 ? table([['STATE', 'KIND'], ...states]) : ['No states.']),
    '',
    ...indent(table([heading, ...handles], [1, 2, 3, 4, 5])),
    ...(operator.sizes.length > 0 ? ['', ...indent(sizeChart(operator.sizes))] : []),
  ];
}

function shortened(text: string): string {
  return text.length > META_COLUMNS ? `${text.slice(0, META_COLUMNS - 1)}…` : text;
}

// Where an operator's bytes are, from its handles alone.

const MIN_BARS = 16;
const MAX_BARS = 64;
const BAR_COLUMNS = 40;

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
