// `npm run bench`: how long keys wait when a job under load is rescaled, in place and by three kinds of restart.
import { writeFileSync } from 'node:fs';
import { type Checkpoint, type Job, openJob, s3Store, type StoreLocation } from 'keygroups';
import { Cluster } from '../cluster.js';
import { type CommonFlags, nameOf, type Rescale } from '../flags.js';
import { median, progress } from '../measure.js';
import { DELAY_MS, withMinio } from '../minio-bucket.js';
import { empty, freshStore } from '../stores.js';
import { formatNumber, plainTable } from '../table.js';
import type { Workload } from '../workload.js';
import { drawTimelines, type Timeline } from './live-chart.js';
import { type Figures, LATE_MS, LEAD_MS, type Method, runTrial } from './live-trial.js';

export interface LiveFlags extends CommonFlags {
  readonly keys: readonly number[];
  readonly rescale: readonly Rescale[];
  readonly method: readonly Method[];
  readonly rate: number;
  readonly store?: string;
  readonly chart?: string;
  readonly seconds: number;
}

interface LiveRow extends Figures {
  readonly keys: number;
  readonly rescale: string;
  readonly method: Method;
}

const AFTER_MS = 1500;
/** Every trial starts from one of the first checkpoints, so none may expire. */
const RETAIN = 1000;

const LEGEND = `live        prepare, then rescale in place. Keys that stay go on being handled.
warmed      A restart into directories that warm has filled.
lazy        A restart that fetches what it reads, and downloads the rest in the background.
cold        A restart into empty directories. No restart is charged for starting or stopping a process.
Moves       The wait of a key that moves: from the barrier to its first write, at the slowest new owner.
Stays       The longest wait of a record whose key stays, from the preparation to the end.
Pause       How long an ordinary barrier held the event loop, which all the subtasks share here.
Late        Records handled more than ${LATE_MS} ms after they arrived.
Remote      Reads afterwards that waited for the store, alone or with their batch.
Checkpoint  Where the wait goes: the barrier's checkpoint, then fetching and opening, which overlap.
            A lazy restart's fetching goes on after its first write.`;

export async function benchLive(
  flags: LiveFlags,
  scratch: string,
): Promise<{ rows: LiveRow[]; text: string }> {
  if (flags.rescale.some(({ from, to }) => from === to))
    throw new Error('--rescale needs two different parallelisms, such as 2:3');
  const usesMinio = flags.store === undefined && process.env.KEYGROUPS_TEST_S3_ENDPOINT;
  const own = /^s3:/i.test(flags.store ?? '') ? 'S3' : 'a directory';
  const where = usesMinio ? `MinIO ${DELAY_MS} ms away` : own;
  const rows: LiveRow[] = [];
  for (const keys of flags.keys) {
    const measure = (store: StoreLocation): Promise<LiveRow[]> =>
      measureSize(flags, keys, store, where, scratch);
    rows.push(...(await (usesMinio ? inDistantMinio(measure) : inFolderOf(flags.store ?? scratch, measure))));
  }
  const text = [
    `Rescaling a job that handles ${formatNumber(flags.rate)} records a second, with checkpoints in ${where}`,
    tableOf(rows),
    `${LEGEND}\nTimes are in milliseconds${flags.runs > 1 ? `, and figures are medians of ${flags.runs} runs` : ''}.`,
    ratiosOf(rows),
    'Every read was checked. So, after each rescale, were all the keys that were written and a sample of the rest.',
    usesMinio || flags.store
      ? ''
      : 'For a distant store, run `scripts/with-minio npm run bench`, or pass --store.',
  ];
  return { rows, text: text.filter(Boolean).join('\n\n') };
}

function inDistantMinio<T>(use: (store: StoreLocation) => Promise<T>): Promise<T> {
  return withMinio(async ({ bucket, direct, delayedEndpoint }) => {
    const store = s3Store({ bucket, prefix: 'job', client: direct });
    process.env.AWS_ENDPOINT_URL = delayedEndpoint; // A lazy restore's thread cannot be given a client.
    return use(s3Store({ bucket, prefix: 'job' })).finally(() => empty(store));
  });
}

function inFolderOf<T>(location: string, use: (store: StoreLocation) => Promise<T>): Promise<T> {
  const { store, remove } = freshStore(location);
  return use(store).finally(remove);
}

/** The state is filled once. The methods take turns, so that a noisy moment spoils none of them alone. */
async function measureSize(
  flags: LiveFlags,
  keys: number,
  store: StoreLocation,
  where: string,
  scratch: string,
): Promise<LiveRow[]> {
  const { valueBytes, rate, chart } = flags;
  const job = await openJob({ store, retain: RETAIN });
  const rows: LiveRow[] = [];
  let base: Checkpoint | undefined;
  for (const rescale of flags.rescale) {
    base = await settle(job, { store, scratch, base }, { keys, valueBytes }, rescale.from);
    const common = { keys, valueBytes, ...rescale, job, store, base, scratch, rate };
    if (keys === flags.keys[0] && rescale === flags.rescale[0]) {
      progress('rehearsing, untimed'); // Otherwise the first trials would pay for compiling and for starting threads.
      for (const method of flags.method.filter((method) => method === 'live' || method === 'lazy'))
        await runTrial({ ...common, method, rate: 100, intervalMs: 0, afterMs: 0 });
    }
    const samples = new Map(flags.method.map((method): [Method, Figures[]] => [method, []]));
    const timelines: Timeline[] = [];
    for (let run = 1; run <= flags.runs; run++) {
      const isCharted = chart && run === 1 && keys === flags.keys.at(-1) && rescale === flags.rescale[0];
      const afterMs = isCharted ? 1000 * flags.seconds : AFTER_MS;
      for (const [method, figures] of samples) {
        progress(
          `${Math.round(process.uptime())} s: ${nameOf(rescale)}, ${method}, run ${run} of ${flags.runs}`,
        );
        const result = await runTrial({ ...common, method, intervalMs: LEAD_MS, afterMs });
        figures.push(result.figures);
        if (isCharted) timelines.push({ method, ...result });
      }
    }
    const title = `From ${rescale.from} subtasks to ${rescale.to}, with ${formatNumber(keys)} keys in ${where}`;
    if (timelines.length > 0) writeFileSync(chart!, drawTimelines(timelines, rate, title));
    for (const [method, figures] of samples)
      rows.push({ keys, rescale: nameOf(rescale), method, ...mediansOf(figures) });
  }
  await job.close();
  return rows;
}

/** A checkpoint of the state at this parallelism, with no background work left. Without `base`, it fills the state. */
async function settle(
  job: Job,
  { store, scratch, base }: { store: StoreLocation; scratch: string; base: Checkpoint | undefined },
  workload: Workload,
  parallelism: number,
): Promise<Checkpoint> {
  progress(
    `${Math.round(process.uptime())} s: storing ${formatNumber(workload.keys)} keys at parallelism ${parallelism}`,
  );
  const cluster = await Cluster.open(scratch, parallelism, { store, from: base ?? null });
  if (!base) await cluster.write(workload, 0);
  await cluster.idle();
  const checkpoint = await job.checkpoint(cluster.backends);
  await cluster.discard();
  return checkpoint;
}

function mediansOf(runs: readonly Figures[]): Figures {
  const medians = { ...runs[0]! };
  for (const name of Object.keys(medians) as (keyof Figures)[])
    medians[name] = median(runs.map((run) => run[name]));
  return medians;
}

function tableOf(rows: readonly LiveRow[]): string {
  return plainTable(
    rows.map((row) => ({
      Keys: row.keys,
      Rescale: row.rescale,
      Method: row.method,
      Moves: Math.round(row.movedWaitMs),
      Stays: Math.round(row.stayedWaitMs),
      Pause: Math.round(row.ordinaryPauseMs),
      Late: row.lateRecords,
      Remote: row.readsThatWaited,
      Checkpoint: Math.round(row.checkpointMs),
      Fetch: Math.round(row.fetchMs),
      Open: Math.round(row.openMs),
    })),
  );
}

/** The wait of a key that moves in a live rescale, over that in each restart and that at the first size. */
function ratiosOf(rows: readonly LiveRow[]): string {
  const ratios = rows
    .filter((row) => row.method === 'live')
    .map((live, _, lives) => {
      const alike = (row: LiveRow): boolean => row.rescale === live.rescale;
      const restarts = rows.filter((row) => alike(row) && row.keys === live.keys && row !== live);
      const first = lives.find(alike)!;
      return {
        Keys: live.keys,
        Rescale: live.rescale,
        ...Object.fromEntries(
          restarts.map((row) => [`Over ${row.method}`, live.movedWaitMs / row.movedWaitMs]),
        ),
        [`Over live at ${formatNumber(first.keys)} keys`]: live.movedWaitMs / first.movedWaitMs,
      };
    });
  return ratios.length > 0
    ? `The wait of a key that moves in a live rescale, as a ratio\n${plainTable(ratios)}`
    : '';
}
