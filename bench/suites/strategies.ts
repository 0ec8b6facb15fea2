// Times scale-out and scale-in under each combination of options, and verifies every key afterwards.
import type { ObjectStore } from 'keygroups';
import { Bench } from 'tinybench';
import { Cluster, type SubtaskOptions } from '../cluster.js';
import { type CommonFlags, nameOf, type Rescale } from '../flags.js';
import { progress, timed } from '../measure.js';
import { storedRoundOf, storeJob } from '../stored-job.js';
import { freshStore } from '../stores.js';
import type { Row } from '../table.js';
import type { Workload } from '../workload.js';

export interface StrategyFlags extends CommonFlags {
  readonly keys: readonly number[];
  readonly rescale: readonly Rescale[];
  readonly store?: string;
  readonly strategy: readonly ('auto' | 'merge' | 'copy')[];
  readonly clip: readonly ('point' | 'range')[];
  readonly shards: readonly number[];
  readonly workers: readonly number[];
}

interface StoredJob extends Workload {
  readonly store: ObjectStore;
  readonly bytes: number;
  readonly runs: number;
  readonly scratch: string;
}

interface RestoreCost {
  /** Until the first read: summed over the subtasks. It is the median of the runs. */
  readonly totalMs: number;
  readonly bytesDownloaded: number;
  readonly backgroundMs: number;
  readonly keysClipped: number;
  readonly keysMerged: number;
}

export async function benchStrategies(settings: StrategyFlags, scratch: string): Promise<Row[]> {
  const { strategy, clip, workers } = settings;
  const variants = strategy.flatMap((strategy) =>
    clip.flatMap((clip) => workers.map((workers) => ({ strategy, clip, workers }))),
  );
  const rows: Row[] = [];
  for (const keys of settings.keys) {
    for (const shards of settings.shards) {
      await withStoredJob(settings, keys, shards, scratch, async (job, rescale) => {
        for (const variant of variants) {
          const labels = { keys, rescale: nameOf(rescale), shards, ...variant };
          progress(`restoring ${JSON.stringify(labels)}`);
          const cost = await timeRestore(job, rescale.to, variant);
          rows.push({
            ...labels,
            'all subtasks, ms': cost.totalMs,
            'then until idle, ms': Math.round(cost.backgroundMs),
            'downloaded / state': cost.bytesDownloaded / job.bytes,
            'keys clipped': cost.keysClipped,
            'keys merged': cost.keysMerged,
          });
        }
      });
    }
  }
  return rows;
}

/** Calls `measure` for each rescale, with a stored job of its old parallelism. */
async function withStoredJob(
  settings: StrategyFlags,
  keys: number,
  shards: number,
  scratch: string,
  measure: (job: StoredJob, rescale: Rescale) => Promise<void>,
): Promise<void> {
  const workload = { keys, valueBytes: settings.valueBytes };
  for (const from of new Set(settings.rescale.map((rescale) => rescale.from))) {
    const { store, remove } = freshStore(settings.store ?? scratch);
    try {
      const { bytes } = await storeJob(scratch, workload, from, { store, shards });
      for (const rescale of settings.rescale.filter((rescale) => rescale.from === from))
        await measure({ ...workload, store, bytes, runs: settings.runs, scratch }, rescale);
    } finally {
      await remove();
    }
  }
}

async function timeRestore(
  job: StoredJob,
  parallelism: number,
  options: Partial<SubtaskOptions>,
): Promise<RestoreCost> {
  let cluster: Cluster | undefined;
  const bench = new Bench({ iterations: job.runs, time: 0, warmup: false, throws: true });
  bench.add(
    'restore',
    async () => {
      cluster = await Cluster.open(job.scratch, parallelism, { ...options, store: job.store });
    },
    { async: true, beforeEach: () => cluster?.discard() },
  );
  const [task] = await bench.run();
  if (!cluster || task?.result.state !== 'completed') throw new Error('The restore did not complete');

  const last = cluster;
  const backgroundMs = await timed(() => last.idle());
  await last.verify(job, storedRoundOf);
  const cost = {
    totalMs: task.result.latency.p50,
    bytesDownloaded: last.bytesByFirstRead,
    backgroundMs,
    keysClipped: last.sum(({ restored }) => restored.keysClipped),
    keysMerged: last.sum(({ restored }) => restored.keysMerged),
  };
  await last.discard();
  return cost;
}
