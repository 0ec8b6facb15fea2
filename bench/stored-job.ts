import { type Checkpoint, openJob } from 'keygroups';
import { Cluster, type SubtaskOptions } from './cluster.js';
import { progress } from './measure.js';
import type { Workload } from './workload.js';

/** The round that `storeJob` leaves each key in. */
export const storedRoundOf = (index: number): number => (index % 100 === 0 ? 1 : 0);

/** Fills a job, checkpoints it, rewrites 1% of its keys, checkpoints again and stops. */
export async function storeJob(
  scratch: string,
  workload: Workload,
  parallelism: number,
  options: SubtaskOptions,
): Promise<Checkpoint> {
  progress(`filling ${workload.keys.toLocaleString('en-US')} keys at parallelism ${parallelism}`);
  const job = await openJob({ store: options.store });
  const cluster = await Cluster.open(scratch, parallelism, options);
  await cluster.write(workload, 0);
  await job.checkpoint(cluster.backends);
  await cluster.write(workload, 1, 0, 100);
  const checkpoint = await job.checkpoint(cluster.backends);
  await cluster.discard();
  await job.close();
  return checkpoint;
}
