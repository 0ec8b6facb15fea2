import type { Command } from 'commander';
import { type CheckpointRecord, summarize } from '../../format/checkpoint.js';
import { type HandleRecord, objectsOf } from '../../format/handle.js';
import { formatRange, type KeyGroupRange } from '../../format/key-groups.js';
import type { CheckpointSummary, Json, Offsets, StateKind } from '../../format/types.js';
import { statesAcross } from '../choose-states.js';
import { checkpointOption, type Context, defineCommand, type StoreOptions } from '../define.js';
import { formatBytes, formatTime, indent, jsonText, table } from '../format.js';
import { chooseOperators, locateCheckpoint } from '../locate.js';
import { reportEach } from '../report.js';
import { estimateSizes, type RangeSize, sizeChart } from '../sizes.js';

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
