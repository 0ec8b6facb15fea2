// `npm run bench:flink`: real Flink and its twin on keygroups, in turn, each in a process of its own.
import { writeFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { Command, Option } from 'commander';
import { drawChart } from './chart.js';
import {
  type CommonFlags,
  count,
  listOf,
  oneOf,
  type Rescale,
  rescalesOption,
  runProgram,
  withCommonFlags,
} from './flags.js';
import { type Peer, PEERS, type Ratio, ratiosOf, type Scenario } from './flink-ratios.js';
import { hardware, inNewProcess, progress, runForJson, scratchFolder } from './measure.js';
import { formatNumber, markdownTable, type Row } from './table.js';
import type { PeerReport, PeerSettings, TwinReport } from './twin.js';

const PEER = fileURLToPath(new URL('../../bench/flink-peer/run', import.meta.url));
const TWIN = new URL('twin.js', import.meta.url).href;
/** The workload has one pass of read-modify-writes, so the scenario from this parallelism omits `prefetch`. */
const WITHOUT_PREFETCH = 2;

interface Flags extends CommonFlags {
  readonly keys: number;
  readonly rescale: readonly Rescale[];
  readonly peers: readonly Peer[];
  readonly rewrites: number;
  readonly verifyEvery: number;
  readonly idle: boolean;
  readonly chart?: string;
}

function runPeer(mode: Peer, settings: PeerSettings): Promise<PeerReport> {
  const { keys, valueBytes, from, to, runs, rewrites, verifyEvery, idle, dir } = settings;
  const flags = {
    keys,
    'value-bytes': valueBytes,
    from,
    runs,
    rewrites,
    'verify-every': verifyEvery,
    idle: Number(idle),
    mode,
    dir,
  };
  return runForJson(PEER, [
    ...Object.entries(flags).flatMap(([flag, value]) => [`--${flag}`, String(value)]),
    ...to.flatMap((parallelism) => ['--to', String(parallelism)]),
  ]);
}

/** The rescales from one parallelism share a run, because filling the state takes most of its time. */
async function runScenario(flags: Flags, from: number, dir: string): Promise<Scenario> {
  const to = [...new Set(flags.rescale.filter((each) => each.from === from).map((each) => each.to))];
  const settings = { ...flags, from, to, dir, prefetch: from !== WITHOUT_PREFETCH };
  const announce = (engine: string): void =>
    progress(`${Math.round(process.uptime())} s: ${from}→${to.join(', ')} on ${engine}`);
  announce('keygroups');
  const ours = await inNewProcess<TwinReport>(TWIN, 'runTwin', settings);
  const peers: Scenario['peers'] = {};
  for (const mode of new Set(flags.peers)) {
    announce(`Flink, ${mode} mode`);
    peers[mode] = await runPeer(mode, settings);
  }
  return { from, to, prefetch: settings.prefetch, ours, peers };
}

function rowOf({ measure, ours, rocksdb, forst }: Ratio): Row {
  return {
    Measure: measure,
    keygroups: ours,
    'Flink RocksDB': rocksdb?.value ?? '',
    'Flink ForSt': forst?.value ?? '',
    'Over RocksDB': rocksdb?.ratio ?? '',
    'Over ForSt': forst?.ratio ?? '',
    'Range over RocksDB': rocksdb?.spread?.map(formatNumber).join(' to ') ?? '',
  };
}

const program = withCommonFlags(new Command('npm run bench:flink --'))
  .description('Compares with Apache Flink. It needs a JDK, and micromamba or FLINK_LIB.')
  .option('--keys <n>', 'number of keys', count, 5_000_000)
  .addOption(rescalesOption('1:4,1:8,4:1,2:3,3:2'))
  .addOption(
    new Option('--peers <list>', "Flink's RocksDB backend in default or ingest mode, and forst")
      .argParser(listOf(oneOf(...PEERS)))
      .default(PEERS, PEERS.join()),
  )
  .option('--rewrites <n>', 'read-modify-writes after the fill', count, 1_000_000)
  .option('--verify-every <n>', 'check only every nth key after a restore', count, 1)
  .option('--no-idle', 'skip the checkpoint that waits for compactions to end')
  .option('--chart <file>', 'draw the ratios into an SVG file')
  .action(async (flags: Flags) => {
    const scratch = scratchFolder(flags.dir);
    const title = `keygroups beside Apache Flink, ${formatNumber(flags.keys)} keys of ${flags.valueBytes} bytes`;
    const scenarios: Scenario[] = [];
    for (const from of new Set(flags.rescale.map((each) => each.from))) {
      // A whole run is long, so an interrupted one should still have shown something.
      if (scenarios.length > 0) progress(`So far:\n${markdownTable(ratiosOf(scenarios).map(rowOf))}`);
      scenarios.push(await runScenario(flags, from, scratch));
      if (flags.chart) writeFileSync(flags.chart, drawChart(ratiosOf(scenarios), title));
    }
    const ratios = ratiosOf(scenarios);
    if (flags.json) console.log(JSON.stringify({ hardware: hardware(), ratios, scenarios }, null, 2));
    else console.log(`${markdownTable(ratios.map(rowOf))}\n\n${title}; ${hardware()}`);
  });

await runProgram(program);
