import { type Command, InvalidArgumentError, Option } from 'commander';
import { invalid } from '../../base/errors.js';
import { formatRange, rangeOf } from '../../format/key-groups.js';
import { makePlan, planSettings } from '../../shards/plan.js';
import type { PlannedSource, PlanOptions, RestorePlan, ShardPlan } from '../../shards/report.js';
import { checkpointOption, type Context, defineCommand, type StoreOptions, wholeNumber } from '../define.js';
import { formatBytes, indent, table } from '../terminal.js';
import { chooseOperators, locateCheckpoint } from '../locate.js';
import { reportEach } from '../report.js';

interface Options extends PlanOptions, StoreOptions {
  parallelism: number;
}

interface SubtaskPlan extends RestorePlan {
  readonly subtask: number;
}

export function addPlan(program: Command, context: Context): void {
  defineCommand(program, 'plan', {
    summary: 'show what a restore at another parallelism would do',
    description:
      'Show, for each new subtask, the score of each stored shard that it takes key groups from, what it ' +
      'opens, clips and merges, and the bytes to download. No state is downloaded.',
    examples: [
      'plan ./checkpoints --parallelism 3',
      'plan s3://bucket/jobs/clicks --parallelism 8 --strategy merge --json',
    ],
  })
    .requiredOption('--parallelism <n>', 'the new number of subtasks', wholeNumber)
    .addOption(checkpointOption())
    .option('--operator <name>', 'only this operator')
    .addOption(
      new Option('--strategy <name>', 'as in openBackend').choices(['auto', 'merge', 'copy']).default('auto'),
    )
    .addOption(new Option('--clip <how>', 'as in openBackend').choices(['point', 'range']).default('point'))
    .option('--overlap-threshold <score>', 'the score, from 0 to 1, that a shard needs to be opened', score)
    .option('--shards <n>', "cells in the shard grid (default: the checkpoint's)", wholeNumber)
    .action((location: string, options: Options) =>
      reportEach(location, options, context, async ({ store }) => {
        const { checkpoint } = await locateCheckpoint(store, options.checkpoint, context.signal);
        const { id, keyGroups, snapshotId } = checkpoint;
        if (snapshotId !== undefined)
          throw invalid(
            `Checkpoint ${id} is light, and has no files to plan with; pass --checkpoint ${snapshotId} for its snapshot`,
          );
        const { parallelism } = options;
        if (parallelism < 1 || parallelism > keyGroups) {
          throw invalid(`The job has ${keyGroups} key groups; give --parallelism from 1 to ${keyGroups}`);
        }
        const subtasks = chooseOperators(checkpoint, options.operator).flatMap((operator) => {
          const { strategy, clip, overlapThreshold, shards } = options;
          const settings = planSettings({ operator, strategy, clip, overlapThreshold, shards });
          return Array.from({ length: parallelism }, (_, subtask): SubtaskPlan => {
            const range = rangeOf(subtask, parallelism, keyGroups);
            return { subtask, ...makePlan(checkpoint, keyGroups, [range], settings) };
          });
        });
        const bytes = subtasks.reduce((sum, plan) => sum + plan.bytes, 0);
        const lines = [
          `Checkpoint ${id} at parallelism ${parallelism}: ${formatBytes(bytes)} to download in all`,
          ...subtasks.flatMap(renderSubtask),
        ];
        return { json: { checkpointId: id, parallelism, bytes, subtasks }, lines };
      }),
    );
}

function score(text: string): number {
  if (/^\d*\.?\d+$/.test(text) && Number(text) <= 1) return Number(text);
  throw new InvalidArgumentError('Give a number from 0 to 1.');
}

function renderSubtask({ operator, subtask, range, bytes, shards }: SubtaskPlan): string[] {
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
