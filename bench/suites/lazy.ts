// Lazy restores from a distant MinIO, beside eager ones, by the size of the state.
import { s3Store } from 'keygroups';
import type { Rescale } from '../flags.js';
import { inNewProcess, median, MiB, progress } from '../measure.js';
import { withMinio } from '../minio-bucket.js';
import { storeJob } from '../stored-job.js';
import { empty } from '../stores.js';
import { formatNumber, type Row } from '../table.js';
import * as trials from './lazy-trials.js';

export interface LazyFlags {
  readonly keys: readonly number[];
  readonly rescale: Rescale;
  readonly valueBytes: number;
  readonly runs: number;
  readonly firstReadOnly?: true;
}

type Trials = typeof trials;
type TrialName = 'firstRead' | 'secondFirstRead' | 'manyReads' | 'catchUp' | 'allLocal';

const TRIALS = new URL('lazy-trials.js', import.meta.url).href;

function run<Name extends TrialName>(
  name: Name,
  trial: Parameters<Trials[Name]>[0],
): ReturnType<Trials[Name]> {
  return inNewProcess(TRIALS, name, trial) as ReturnType<Trials[Name]>;
}

export function benchLazy(flags: LazyFlags, scratch: string): Promise<Row[]> {
  return withMinio(async ({ bucket, direct, delayedEndpoint: endpoint }) => {
    const { valueBytes, rescale } = flags;
    const columns: [string, Record<string, number>][] = [];
    for (const keys of flags.keys) {
      const store = s3Store({ bucket, prefix: 'job', client: direct });
      try {
        await storeJob(scratch, { keys, valueBytes }, rescale.from, { store, memoryBytes: 512 * MiB });
        const trial = { keys, valueBytes, store: store.location, endpoint, scratch, parallelism: rescale.to };
        columns.push([`${formatNumber(keys)} keys`, await measure(trial, flags)]);
      } finally {
        await empty(store);
      }
    }
    const [, smallest] = columns[0]!;
    for (const [, column] of columns) {
      for (const name of Object.keys(column).filter((name) => /^First read, lazy.*\(ms\)$/.test(name)))
        column[name.replace(' (ms)', ', over the first size')] = column[name]! / smallest[name]!;
    }
    return Object.keys(smallest).map((name) => ({
      Measure: name,
      ...Object.fromEntries(columns.map(([heading, column]) => [heading, column[name]!])),
    }));
  });
}

/** The kinds of restore take turns, so that a noisy moment spoils neither side alone. */
async function measure(trial: Omit<trials.Trial, 'lazy'>, flags: LazyFlags): Promise<Record<string, number>> {
  const [lazy, eager] = [
    { ...trial, lazy: true },
    { ...trial, lazy: false },
  ];
  const samples = new Map<string, number[]>();
  const note = (name: string, value: number): void =>
    void samples.set(name, [...(samples.get(name) ?? []), value]);
  for (let round = 1; round <= flags.runs; round++) {
    progress(`restoring, run ${round} of ${flags.runs}`);
    note('first', await run('firstRead', lazy));
    note('second', await run('secondFirstRead', lazy));
    if (flags.firstReadOnly) continue;
    note('many', await run('manyReads', lazy));
    for (const side of [eager, lazy]) {
      const job = await run('catchUp', side);
      note(side.lazy ? 'lazy batch' : 'eager batch', job.firstBatchMs);
      note(side.lazy ? 'lazy records' : 'eager records', job.ms);
      if (side.lazy) note('delay', job.delayMs);
      const { ms, readsPerSecond } = await run('allLocal', side);
      note(side.lazy ? 'local' : 'eager', ms);
      note(side.lazy ? 'lazy reads' : 'eager reads', readsPerSecond);
    }
  }
  const of = (name: string): number => median(samples.get(name)!);
  const firstReads = {
    'First read, lazy (ms)': of('first'),
    'First read, lazy, thread running (ms)': of('second'),
  };
  if (flags.firstReadOnly) return firstReads;
  const many = `One lazy batch of ${formatNumber(trials.READY_KEYS)} records`;
  const both = (measure: string, name: string): Record<string, number> => ({
    [`${measure}, eager (ms)`]: of(`eager ${name}`),
    [`${measure}, lazy (ms)`]: of(`lazy ${name}`),
    [`${measure}, lazy over eager`]: of(`lazy ${name}`) / of(`eager ${name}`),
  });
  return {
    'Eager restore (ms)': of('eager'),
    ...firstReads,
    'First read over an eager restore': of('first') / of('eager'),
    ...both(`First batch of ${trials.BATCH_KEYS} records`, 'batch'),
    ...both(`${formatNumber(trials.RECORDS)} records`, 'records'),
    [`${many} (ms)`]: of('many'),
    [`${many}, over an eager restore`]: of('many') / of('eager'),
    'Longest event-loop delay until all is local (ms)': Math.max(...samples.get('delay')!),
    'All local with nothing read, over an eager restore': of('local') / of('eager'),
    'Reads per second after an eager restore': of('eager reads'),
    'Reads per second after a lazy one has arrived': of('lazy reads'),
  };
}
