// Turns the runs of keygroups and its peers into the table of ratios.
import { nameOf } from './flags.js';
import { median } from './measure.js';
import type { PeerReport, TwinReport } from './twin.js';

/** Flink's RocksDB backend as it comes and tuned for rescaling, and its ForSt backend. */
export const PEERS = ['default', 'ingest', 'forst'] as const;
export type Peer = (typeof PEERS)[number];

/** One run of the workload on each engine, from one parallelism. */
export interface Scenario {
  readonly from: number;
  readonly to: readonly number[];
  readonly prefetch: boolean;
  readonly ours: TwinReport;
  readonly peers: Partial<Record<Peer, PeerReport>>;
}

export interface Comparison {
  /** The peer's figure. */
  readonly value: number;
  /** Ours over the peer's. */
  readonly ratio: number;
  /** The lowest and highest ratio, where several scenarios measure the same thing. */
  readonly spread: readonly [number, number] | undefined;
}

export interface Ratio {
  readonly measure: string;
  readonly better: 'lower' | 'higher';
  readonly ours: number;
  readonly rocksdb: Comparison | undefined;
  readonly forst: Comparison | undefined;
}

interface Measure {
  readonly measure: string;
  readonly scenarios: readonly Scenario[];
  readonly read: (report: PeerReport) => number | undefined;
  /** Default: `read`. */
  readonly readOurs?: (report: TwinReport) => number | undefined;
  readonly better?: Ratio['better'];
}

export function ratiosOf(scenarios: readonly Scenario[]): Ratio[] {
  const megabytes = (bytes: number | undefined): number | undefined => bytes && bytes / 1e6;
  const rescales = scenarios.flatMap((scenario) =>
    scenario.to.map((to) => ({
      name: nameOf({ from: scenario.from, to }),
      to,
      scenarios: [scenario],
      read: (report: PeerReport) => report.restores[to]!.maxMs,
    })),
  );
  const rewrites = { read: (run: PeerReport) => run.readModifyWrite.opsPerSecond, better: 'higher' } as const;
  const checkpointMs = ({ checkpoint2 }: PeerReport): number => checkpoint2.syncMs + checkpoint2.asyncMs;
  const measures: Measure[] = [
    // Flink restarts its job to rescale. Only the checkpoint and the restore count, not stopping or scheduling tasks.
    ...rescales.map((rescale): Measure => ({
      ...rescale,
      measure: `Wait of a key that moves ${rescale.name}, ms`,
      read: (report) => checkpointMs(report) + rescale.read(report),
      readOurs: (report) => report.liveRescales[rescale.to]!.maxMs,
    })),
    ...rescales.map((rescale): Measure => ({
      ...rescale,
      measure: `Lazy restore ${rescale.name}, ms`,
      readOurs: (report) => report.lazyRestores[rescale.to]!.maxMs,
    })),
    ...rescales.map((rescale) => ({
      ...rescale,
      measure: `Eager restore ${rescale.name}, ms`,
    })),
    { measure: 'Pause at the barrier, ms', scenarios, read: (run) => run.checkpoint2.syncMs },
    { measure: 'Whole checkpoint, ms', scenarios, read: checkpointMs },
    {
      measure: 'Checkpoint once idle, MB',
      scenarios,
      read: (run) => megabytes(run.checkpointWhenIdle?.bytesTotal),
    },
    {
      measure: 'Upload after a rescale, MB',
      scenarios,
      read: (run) => megabytes(run.checkpointAfterRescale.bytesUploaded),
    },
    {
      measure: 'Puts per second',
      scenarios,
      read: (run) => run.fill.opsPerSecond,
      better: 'higher',
    },
    {
      ...rewrites,
      measure: 'Read-modify-writes per second, with prefetch',
      scenarios: scenarios.filter(({ prefetch }) => prefetch),
    },
    {
      ...rewrites,
      measure: 'Read-modify-writes per second, without',
      scenarios: scenarios.filter(({ prefetch }) => !prefetch),
    },
  ];
  return measures.flatMap(compare);
}

/** In each scenario the RocksDB backend gets its better mode. Over several, each column is a median. */
function compare(spec: Measure): Ratio[] {
  const { measure, scenarios, read, readOurs = read, better = 'lower' } = spec;
  const best = better === 'lower' ? Math.min : Math.max;
  const ours = scenarios.flatMap((scenario) => readOurs(scenario.ours) ?? []);
  if (ours.length === 0) return [];

  function beside(...modes: Peer[]): Comparison | undefined {
    const values = scenarios.flatMap(({ peers }) => {
      const figures = modes.flatMap((mode) => (peers[mode] && read(peers[mode])) ?? []);
      return figures.length > 0 ? [best(...figures)] : [];
    });
    if (values.length === 0) return undefined;
    const ratios = ours.map((value, at) => value / values[at]!);
    const spread = ratios.length > 1 ? ([Math.min(...ratios), Math.max(...ratios)] as const) : undefined;
    return { value: median(values), ratio: median(ratios), spread };
  }

  const peers = { rocksdb: beside('default', 'ingest'), forst: beside('forst') };
  return [{ measure, better, ours: median(ours), ...peers }];
}
