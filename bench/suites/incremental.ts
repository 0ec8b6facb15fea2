// What a checkpoint uploads, and what a warmed cut-over downloads, when 1% of the keys change per round.
import { join } from 'node:path';
import { openJob, warm } from 'keygroups';
import { Cluster, placeOf } from '../cluster.js';
import { mean, progress, timedCheckpoint } from '../measure.js';
import { freshStore } from '../stores.js';
import type { Row } from '../table.js';
import type { Workload } from '../workload.js';

/** The first window also pays for the compactions that the bulk load left waiting. */
const WINDOWS = 3;
const WINDOW_ROUNDS = 20;
const ROUNDS = WINDOWS * WINDOW_ROUNDS;
const NEXT_PARALLELISM = 4;

export async function benchIncremental(
  workload: Workload,
  scratch: string,
  location: string,
): Promise<Row[]> {
  const { store, remove } = freshStore(location);
  const job = await openJob({ store });
  const cluster = await Cluster.open(scratch, 1, { store });
  const warmed = join(scratch, 'warmed');
  progress('filling');
  await cluster.write(workload, 0);
  await job.checkpoint(cluster.backends);

  const uploaded: number[] = [];
  const downloaded: number[] = [];
  const pauses: number[] = [];
  const wholes: number[] = [];
  for (let round = 1; round <= ROUNDS; round++) {
    progress(`round ${round} of ${ROUNDS}`);
    for (let subtask = 0; subtask < NEXT_PARALLELISM; subtask++) {
      await warm({ store, ...placeOf(warmed, subtask, NEXT_PARALLELISM) });
    }
    await cluster.write(workload, round, round, 100);
    const { syncMs, asyncMs, checkpoint } = await timedCheckpoint(job, cluster.backends);
    pauses.push(syncMs);
    wholes.push(syncMs + asyncMs);
    uploaded.push((100 * checkpoint.bytesUploaded) / checkpoint.bytes);

    const next = await Cluster.open(scratch, NEXT_PARALLELISM, { store }, warmed);
    const coldBytes = next.sum(({ restored }) => restored.plan.bytes);
    downloaded.push((100 * next.sum(({ restored }) => restored.bytesDownloaded)) / coldBytes);
    if (round === ROUNDS) await next.verify(workload, (index) => (index % 100 <= ROUNDS ? index % 100 : 0));
    await next.close();
  }
  await cluster.discard();
  await job.close();
  await remove();

  const row = (measure: string, values: number[]): Row => ({
    measure,
    ...Object.fromEntries(
      Array.from({ length: WINDOWS }, (_, window) => {
        const [start, end] = [window * WINDOW_ROUNDS, (window + 1) * WINDOW_ROUNDS];
        return [`mean of ${start + 1} to ${end}`, mean(values.slice(start, end))];
      }),
    ),
    'mean of all': mean(values),
    worst: Math.max(...values),
  });
  return [
    row('uploaded, % of the state', uploaded),
    row('downloaded at a warmed 1→4 cut-over, % of a cold one', downloaded),
    row('pause at the barrier, ms', pauses),
    row('whole checkpoint, ms', wholes),
  ];
}
