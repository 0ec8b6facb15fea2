// `npm run bench` without flags: how long scale-out and scale-in stop a job, under each way to restore.
import type { SubtaskOptions } from '../cluster.js';
import { nameOf, type Rescale } from '../flags.js';
import { progress } from '../measure.js';
import { formatNumber, plainTable } from '../table.js';
import { type RescaleSettings, timeRestore, withStoredJob } from './rescale.js';

const METHODS = {
  lazy: {
    options: { lazy: true },
    legend: 'lazy: true. Fetches only what it reads, and downloads the rest in the background.',
  },
  eager: {
    options: {},
    legend: 'The default. Downloads the files that its keys are in, and opens them as they are.',
  },
  copy: {
    options: { strategy: 'copy' },
    legend: "strategy: 'copy'. Downloads them, and copies each key into a new database.",
  },
} satisfies Record<string, { options: Partial<SubtaskOptions>; legend: string }>;

type Method = keyof typeof METHODS;
const NAMES = Object.keys(METHODS) as Method[];

const BAR_COLUMNS = 40;

export interface OverviewRow extends Rescale {
  readonly keys: number;
  readonly stateBytes: number;
  readonly method: Method;
  readonly firstReadMs: number;
  readonly bytesDownloaded: number;
}

export async function benchOverview(settings: RescaleSettings, scratch: string): Promise<OverviewRow[]> {
  const rows: OverviewRow[] = [];
  for (const keys of settings.keys) {
    await withStoredJob(settings, keys, undefined, scratch, async (job, rescale) => {
      for (const method of NAMES) {
        progress(`restoring ${nameOf(rescale)}, ${method}`);
        const { slowestMs, bytesDownloaded } = await timeRestore(job, rescale.to, METHODS[method].options);
        rows.push({
          keys,
          stateBytes: job.bytes,
          ...rescale,
          method,
          firstReadMs: slowestMs,
          bytesDownloaded,
        });
      }
    });
  }
  return rows;
}

export function describeOverview(rows: readonly OverviewRow[], settings: RescaleSettings): string {
  const where = /^s3:/i.test(settings.store ?? '') ? 'S3' : 'a directory';
  const longestMs = Math.max(...rows.map((row) => row.firstReadMs));
  const table = plainTable(
    rows.map(({ keys, from, to, method, firstReadMs, bytesDownloaded }) => ({
      Keys: method === NAMES[0] ? keys : '',
      Rescale: method === NAMES[0] ? `${nameOf({ from, to })} ${directionOf({ from, to })}` : '',
      Restore: method,
      'Fetched, MB': bytesDownloaded / 1e6,
      'First read, ms': firstReadMs,
      '': '█'.repeat(Math.round((BAR_COLUMNS * firstReadMs) / longestMs)) || '▏',
    })),
  );
  const legend = {
    '1→4': 'A job of 1 subtask is checkpointed, and restored as 4 with nothing on their disks.',
    ...Object.fromEntries(Object.entries(METHODS).map(([method, { legend }]) => [method, legend])),
    Fetched: 'What all the new subtasks had downloaded, each by its first read.',
    'First read': `The downtime: how long the slowest subtask took to answer a read. Median of ${settings.runs}.`,
  };
  const largest = rows.filter((row) => row.keys === Math.max(...settings.keys));
  return [
    `Rescaling up to ${formatNumber(largest[0]!.stateBytes / 1e6)} MB of state, checkpointed to ${where}`,
    table,
    Object.entries(legend)
      .map(([word, meaning]) => `${word.padEnd(12)}${meaning}`)
      .join('\n'),
    [...conclusions(largest), 'After each kind of restore, every key was checked and had its value.'].join(
      '\n',
    ),
  ].join('\n\n');
}

function directionOf({ from, to }: Rescale): string {
  return from < to ? 'scale-out' : from > to ? 'scale-in' : 'restart';
}

/** For each direction: the fastest method, and how the others compare with it. */
function conclusions(rows: readonly OverviewRow[]): string[] {
  return [...new Set(rows.map(directionOf))].map((direction) => {
    const [fastest, ...others] = NAMES.map((method) => {
      const runs = rows.filter((row) => row.method === method && directionOf(row) === direction);
      return { method, ms: Math.max(...runs.map((row) => row.firstReadMs)) };
    }).sort((a, b) => a.ms - b.ms);
    const slower = others.map(({ method, ms }) => `${method} ${(ms / fastest!.ms).toFixed(1)}×`);
    const best = `${fastest!.method} is fastest (${formatNumber(fastest!.ms)} ms at worst)`;
    return `For a ${direction}, ${best}. The others take longer: ${slower.join(', ')}.`;
  });
}
