// `npm run bench:kafka`: the Kafka runtime and Kafka Streams on one broker. docs/benchmarks.md has the method.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { tmpdir } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { CreateBucketCommand, S3Client } from '@aws-sdk/client-s3';
import { Command } from 'commander';
import { count, listOf, oneOf, runProgram } from './flags.js';
import { type Counter, countStoreRequests, measureLatency, ourCounter } from './kafka-latency.js';
import type { KafkaBench } from './kafka-setup.js';
import { measureTakeovers, type Takeovers } from './kafka-takeover.js';
import { measureOutput, measureThroughput, type Throughput } from './kafka-throughput.js';
import { hardware, progress, runForJson, scratchFolder, start } from './measure.js';
import { markdownTable, type Row } from './table.js';

const PEER = fileURLToPath(new URL('../../bench/kafka-streams-peer/run', import.meta.url));
/** The default of both sides. */
const COMMIT_INTERVAL_MS = 100;
const PARTS = ['throughput', 'commits', 'takeover', 'latency'] as const;

interface Flags extends Omit<KafkaBench, 'store'> {
  readonly only: readonly (typeof PARTS)[number][];
  readonly peer: boolean;
  readonly json?: true;
}

interface PeerReport {
  readonly throughput?: Partial<Record<'atLeastOnce' | 'exactlyOnceWithOutput', { perSecond: number }>>;
  readonly takeover?: Takeovers;
}

async function createBucket(): Promise<string> {
  const { KEYGROUPS_TEST_S3_ENDPOINT: endpoint, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY } = process.env;
  if (!endpoint || !AWS_ACCESS_KEY_ID || !AWS_SECRET_ACCESS_KEY) {
    throw new Error('There is no MinIO; run `npm run bench:kafka`');
  }
  const credentials = { accessKeyId: AWS_ACCESS_KEY_ID, secretAccessKey: AWS_SECRET_ACCESS_KEY };
  const client = new S3Client({ endpoint, credentials, forcePathStyle: true });
  const bucket = `bench-${randomUUID()}`;
  await client.send(new CreateBucketCommand({ Bucket: bucket }));
  client.destroy();
  return `s3://${bucket}`;
}

function runPeer({ messages, keys, stateMb, runs, dir }: KafkaBench, only: string): Promise<PeerReport> {
  progress(`Kafka Streams, ${only}`);
  const flags = { only, messages, keys, 'state-mb': stateMb, runs, dir };
  return runForJson(
    PEER,
    Object.entries(flags).flatMap(([flag, value]) => [`--${flag}`, String(value)]),
  );
}

function peerCounter({ dir }: KafkaBench): Counter {
  return (input, output) => {
    const flags = ['--input', input, '--output', output, '--dir', dir];
    const child = start(PEER, [
      '--only',
      'serve',
      ...flags,
      '--set',
      `commit.interval.ms=${COMMIT_INTERVAL_MS}`,
    ]);
    const closed = once(child, 'exit');
    return {
      async until(condition) {
        for (; !condition(); await sleep(5))
          if (child.exitCode !== null) throw new Error(`${PEER} failed; its own message is above`);
      },
      async stop() {
        child.kill();
        await closed;
      },
    };
  };
}

function row(measure: string, ours: number, theirs: number = NaN): Row {
  return { measure, keygroups: ours, 'Kafka Streams': theirs, ratio: ours / theirs };
}

function throughputRows(ours: Throughput, theirs: PeerReport['throughput']): Row[] {
  return [
    row("kafkajs's own `eachBatch`, no state, messages/s", ours.kafkajs),
    row('No state, messages/s', ours.stateless),
    row('Counting, messages/s', ours.counting, theirs?.atLeastOnce?.perSecond),
  ];
}

async function commitRows(bench: KafkaBench, theirs: PeerReport['throughput']): Promise<Row[]> {
  const rates = await measureOutput(bench);
  const rate = theirs?.exactlyOnceWithOutput?.perSecond;
  const ours = await measureLatency(bench, 'changelog', ourCounter(bench, { changelog: true }));
  const peer = theirs && (await measureLatency(bench, 'Kafka Streams', peerCounter(bench)));
  const latency = `From input to a reader, commits every ${COMMIT_INTERVAL_MS} ms`;
  return [
    row('Exactly-once output with a changelog, until all is sent, messages/s', rates.changelog, rate),
    row('Exactly-once output without one, until all is sent, messages/s', rates.outbox, rate),
    row(`${latency}, median, ms`, ours.medianMs, peer?.medianMs),
    row(`${latency}, 99th percentile, ms`, ours.p99Ms, peer?.p99Ms),
    row('Store requests between two snapshots', await countStoreRequests(bench)),
  ];
}

/** The other settings, which Kafka Streams is not compared with. */
async function latencyRows(bench: KafkaBench): Promise<Row[]> {
  const rows: Row[] = [];
  for (const [setting, options, runMs] of [
    ['no changelog, defaults', {}, 20_000],
    ['no changelog, checkpoints every 1,000 ms', { checkpointIntervalMs: 1000 }, 5000],
    ['changelog, commits every 20 ms', { changelog: { commitIntervalMs: 20 } }, 5000],
  ] as const) {
    const { medianMs, p99Ms } = await measureLatency(bench, setting, ourCounter(bench, options), { runMs });
    rows.push({ 'from input to a reader': setting, 'median, ms': medianMs, '99th percentile, ms': p99Ms });
  }
  return rows;
}

function takeoverRows(ours: Takeovers, theirs: Takeovers | undefined, stateMb: number): Row[] {
  const wait = (what: string, change: keyof Takeovers, of: 'movedMs' | 'stayedMs'): Row =>
    row(`Wait of ${what}, ${stateMb} MB of state, ms`, ours[change][of], theirs?.[change][of]);
  return [
    wait('a partition that moves on a join', 'join', 'movedMs'),
    wait('a partition that stays on a join', 'join', 'stayedMs'),
    wait('a partition that moves on a clean stop', 'stop', 'movedMs'),
    wait('a partition that stays on a clean stop', 'stop', 'stayedMs'),
  ];
}

async function run(flags: Flags): Promise<void> {
  const bench = { ...flags, store: await createBucket(), dir: scratchFolder(flags.dir) };
  const peer = async (part: string): Promise<PeerReport> => (flags.peer ? runPeer(bench, part) : {});
  const rows: Row[] = [];
  const add = (...more: Row[]): void => {
    rows.push(...more);
    progress(`So far:\n${markdownTable(rows)}`); // A whole run is long, and may be interrupted.
  };
  if (flags.only.includes('throughput')) {
    add(...throughputRows(await measureThroughput(bench), (await peer('throughput')).throughput));
  }
  if (flags.only.includes('commits'))
    add(...(await commitRows(bench, (await peer('exactly-once')).throughput)));
  if (flags.only.includes('takeover')) {
    add(...takeoverRows(await measureTakeovers(bench), (await peer('takeover')).takeover, flags.stateMb));
  }
  const latencies = flags.only.includes('latency') ? await latencyRows(bench) : [];
  if (flags.json)
    return console.log(JSON.stringify({ hardware: hardware(), flags, rows, latencies }, null, 2));
  for (const table of [rows, latencies]) if (table.length > 0) console.log(`${markdownTable(table)}\n`);
  console.log(`Measured with ${flags.client}Client on ${hardware()}.`);
}

await runProgram(
  new Command('npm run bench:kafka --')
    .description('Compares with Kafka Streams. It needs a JDK, Maven and micromamba.')
    .option('--only <list>', `some of ${PARTS.join(', ')}`, listOf(oneOf(...PARTS)), [...PARTS])
    .option('--client <name>', 'platformatic or kafkajs', oneOf('platformatic', 'kafkajs'), 'platformatic')
    .option('--messages <n>', 'throughput, commits: size of the backlog', count, 1_000_000)
    .option('--keys <n>', 'throughput, commits: number of keys', count, 100_000)
    .option('--state-mb <n>', 'takeover: size of the state, such as 2000', count, 200)
    .option('--runs <n>', 'timed runs; Kafka Streams has one of the takeover', count, 3)
    .option('--no-peer', 'leave Kafka Streams out')
    .option('--dir <path>', 'parent of the scratch folder', tmpdir())
    .option('--json', 'print JSON instead of tables')
    .action(run),
);
