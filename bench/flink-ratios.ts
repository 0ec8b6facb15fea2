// Turns the runs of keygroups and its peers into the table of ratios, and holds the target for each.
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
  /** Which of the two ratios the target is for. */
  readonly against: 'rocksdb' | 'forst';
  readonly target: number | undefined;
  readonly met: boolean | undefined;
}

interface Measure {
  readonly measure: string;
  readonly scenarios: readonly Scenario[];
  readonly read: (report: PeerReport) => number | undefined;
  /** Default: `read`. */
  readonly readOurs?: (report: TwinReport) => number | undefined;
  readonly target?: number | undefined;
  readonly better?: Ratio['better'];
  readonly against?: Ratio['against'];
}

const EAGER_TARGETS: Record<string, number> = { '1→4': 0.5, '1→8': 0.35, '4→1': 1, '2→3': 1, '3→2': 1 };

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
  const measures: Measure[] = [
    ...rescales.map((rescale): Measure => ({
      ...rescale,
      measure: `Lazy restore ${rescale.name}, ms`,
      readOurs: (report) => report.lazyRestores[rescale.to]!.maxMs,
      against: 'forst',
      target: 1,
    })),
    ...rescales.map((rescale) => ({
      ...rescale,
      measure: `Eager restore ${rescale.name}, ms`,
      target: EAGER_TARGETS[rescale.name],
    })),
    { measure: 'Pause at the barrier, ms', scenarios, read: (run) => run.checkpoint2.syncMs, target: 0.1 },
    {
      measure: 'Whole checkpoint, ms',
      scenarios,
      read: ({ checkpoint2 }) => checkpoint2.syncMs + checkpoint2.asyncMs,
      target: 0.7,
    },
    {
      measure: 'Checkpoint once idle, MB',
      scenarios,
      read: (run) => megabytes(run.checkpointWhenIdle?.bytesTotal),
      target: 1.15,
    },
    {
      measure: 'Upload after a rescale, MB',
      scenarios,
      read: (run) => megabytes(run.checkpointAfterRescale.bytesUploaded),
      target: 0.15,
    },
    {
      measure: 'Puts per second',
      scenarios,
      read: (run) => run.fill.opsPerSecond,
      better: 'higher',
      target: 1.2,
    },
    {
      ...rewrites,
      measure: 'Read-modify-writes per second, with prefetch',
      scenarios: scenarios.filter(({ prefetch }) => prefetch),
      target: 1.8,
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
  const { measure, scenarios, read, readOurs = read, target, better = 'lower', against = 'rocksdb' } = spec;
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
  const ratio = peers[against]?.ratio;
  const met = target === undefined || ratio === undefined ? undefined : best(ratio, target) === ratio;
  return [{ measure, better, ours: median(ours), ...peers, against, target, met }];
}
