// `npm run bench`: what is measured on our side alone. docs/benchmarks.md has the results.
import { Command } from 'commander';
import {
  type CommonFlags,
  count,
  listOf,
  oneOf,
  type Rescale,
  rescale,
  rescalesOption,
  runProgram,
  withCommonFlags,
} from './flags.js';
import { hardware, scratchFolder } from './measure.js';
import { type AssignFlags, benchAssign } from './suites/assign.js';
import { benchChurn } from './suites/churn.js';
import { CHURN_WORKLOADS } from './suites/churn-workloads.js';
import { benchCollections } from './suites/collections.js';
import { benchExpiry, type ExpiryFlags } from './suites/expiry.js';
import { benchGrowth } from './suites/growth.js';
import { benchIncremental } from './suites/incremental.js';
import { benchLazy, type LazyFlags } from './suites/lazy.js';
import { benchLive, type LiveFlags } from './suites/live.js';
import { METHODS } from './suites/live-trial.js';
import { benchLives, type LivesFlags } from './suites/lives.js';
import { benchMinio } from './suites/minio.js';
import { benchSpace, REMOVALS, type SpaceFlags } from './suites/space.js';
import { benchStrategies, type StrategyFlags } from './suites/strategies.js';
import { benchTransfer, type TransferFlags } from './suites/transfer.js';
import { markdownTable, type Row } from './table.js';

const program = new Command('npm run bench --').description(
  'Benchmarks. Progress goes to stderr, results to stdout.',
);

function print(suite: string, flags: CommonFlags, rows: readonly object[], text: string): void {
  const report = { suite, hardware: hardware(), rows };
  console.log(flags.json ? JSON.stringify(report, null, 2) : `${text}\n\n${report.hardware}`);
}

function suite<Flags>(
  name: string,
  description: string,
  run: (flags: Flags & CommonFlags, scratch: string) => Promise<Row[]>,
): Command {
  return withCommonFlags(program.command(name))
    .description(description)
    .action(async (flags: Flags & CommonFlags) => {
      const rows = await run(flags, scratchFolder(flags.dir));
      print(name, flags, rows, markdownTable(rows));
    });
}

const STORE = 'a directory or s3://bucket/prefix to work under (default: the scratch folder)';

withCommonFlags(program.command('live', { isDefault: true }), 1)
  .description('rescale a job under load, in place and by three kinds of restart (the default)')
  .option('--keys <list>', 'numbers of keys', listOf(count), [100_000, 1_000_000])
  .addOption(rescalesOption('2:3,3:2'))
  .option('--method <list>', METHODS.join(', '), listOf(oneOf(...METHODS)), [...METHODS])
  .option('--rate <n>', 'records per second', count, 5000)
  .option('--store <location>', `${STORE}; under scripts/with-minio, a distant MinIO`)
  .option('--chart <file>', 'draw records per second through the first rescale of the last size')
  .option('--seconds <n>', 'how long the chart goes on after the barrier', count, 8)
  .action(async (flags: LiveFlags) => {
    const { rows, text } = await benchLive(flags, scratchFolder(flags.dir));
    print('live', flags, rows, text);
  });

suite<AssignFlags>(
  'assign',
  'what a rescale downloads, and what routing costs, beside even ranges',
  benchAssign,
)
  .option('--keys <n>', 'number of keys', count, 1_000_000)
  .addOption(rescalesOption('4:5,10:11'));

const STRATEGIES = ['auto', 'merge', 'copy'];

suite<StrategyFlags>('strategies', 'restores under every combination of options', benchStrategies)
  .option('--keys <list>', 'numbers of keys', listOf(count), [250_000])
  .addOption(rescalesOption('1:4,4:5,4:1'))
  .option('--store <location>', STORE)
  .option('--strategy <list>', STRATEGIES.join(', '), listOf(oneOf(...STRATEGIES)), STRATEGIES)
  .option('--clip <list>', 'point, range', listOf(oneOf('point', 'range')), ['point'])
  .option('--shards <list>', 'cells in the shard grid', listOf(count), [16, 1])
  .option('--workers <list>', 'worker threads', listOf(count), [2]);

suite<{ keys: number; store?: string }>(
  'incremental',
  'bytes moved when 1% of the keys change',
  (flags, scratch) => benchIncremental(flags, scratch, flags.store ?? scratch),
)
  .option('--keys <n>', 'number of keys', count, 5_000_000)
  .option('--store <location>', STORE);

suite<{ keys: number[] }>('growth', 'pause, restore, event-loop delay and memory by size', (flags, scratch) =>
  benchGrowth(flags.keys, { valueBytes: flags.valueBytes, runs: flags.runs, scratch }),
).option('--keys <list>', 'numbers of keys', listOf(count), [5_000_000, 50_000_000]);

suite<{ items: number; timers: number }>(
  'collections',
  'huge lists and maps, many timers',
  (flags, scratch) => benchCollections(flags.items, flags.timers, flags.valueBytes, scratch),
)
  .option('--items <n>', 'items under one key', count, 1_000_000)
  .option('--timers <n>', 'pending timers', count, 10_000_000);

const workloads = Object.keys(CHURN_WORKLOADS);

suite<{ rows: number; workload: string[] }>(
  'churn',
  'queues, windows, timers and scans, after many rows have come and gone',
  (flags, scratch) => benchChurn(flags.workload, flags.rows, scratch),
)
  .option('--rows <n>', 'rows that pass', count, 1_000_000)
  .option('--workload <list>', 'workloads to run', listOf(oneOf(...workloads)), workloads);

suite<ExpiryFlags>('expiry', 'how soon expired rows are deleted, and the event-loop delay', benchExpiry)
  .option('--keys <n>', 'rows that expire', count, 600_000)
  .option('--states <n>', 'states with a ttlMs', count, 3000);

suite<{ keys: number; rescale: Rescale[] }>('minio', 'cold restores beside plain SDK downloads', benchMinio)
  .option('--keys <n>', 'number of keys', count, 5_000_000)
  .addOption(rescalesOption('1:4,1:8,4:1,2:3,3:2'));

suite<SpaceFlags>('space', 'how soon the space of removed state comes back', benchSpace)
  .option('--megabytes <list>', 'sizes of the values removed', listOf(count), [60, 600])
  .option('--removal <list>', REMOVALS.join(', '), listOf(oneOf(...REMOVALS)), [...REMOVALS]);

suite<LivesFlags>('lives', 'checkpoint size and shard count over many uneven rescales', benchLives)
  .option('--keys <n>', 'number of keys', count, 600_000)
  .option('--rescales <n>', 'number of rescales', count, 100)
  .option('--no-wait', 'end each life without awaiting idle()');

suite<LazyFlags>('lazy', 'lazy restores from a distant MinIO, beside eager ones', benchLazy)
  .option('--keys <list>', 'numbers of keys', listOf(count), [2_000_000, 20_000_000])
  .option('--rescale <from:to>', 'parallelisms; the first subtask is restored', rescale, rescale('4:1'))
  .option('--first-read-only', 'time only the first read of a lazy restore');

suite<TransferFlags>(
  'transfer',
  'time and memory of import, copy --key-groups and export, by size',
  benchTransfer,
).option('--keys <list>', 'numbers of keys', listOf(count), [5_000_000, 50_000_000]);

await runProgram(program);
