// Whether a checkpoint and the number of shards level off over many uneven rescales of constant state.
import { join } from 'node:path';
import { openJob } from 'keygroups';
import { Cluster } from '../cluster.js';
import { progress } from '../measure.js';
import type { Row } from '../table.js';
import type { Workload } from '../workload.js';

const PARALLELISMS = [7, 3, 13, 5, 1];
const REPORTS = 5;

export interface LivesFlags extends Workload {
  readonly rescales: number;
  /** Whether each life awaits `idle()`. */
  readonly wait: boolean;
}

/** Each life rewrites 1% of the keys, takes one checkpoint and ends. */
export async function benchLives(flags: LivesFlags, scratch: string): Promise<Row[]> {
  const store = join(scratch, 'store');
  const job = await openJob({ store, retain: 1 });
  const rows: Row[] = [];
  let firstBytes = 0;
  let worst = 0;
  for (let life = 0; life <= flags.rescales; life++) {
    const cluster = await Cluster.open(scratch, PARALLELISMS.at((life % PARALLELISMS.length) - 1)!, {
      store,
    });
    if (life === 0) await cluster.write(flags, 0);
    else await cluster.write(flags, life, life % 100, 100);
    if (flags.wait) await Promise.all(cluster.backends.map((backend) => backend.idle()));
    const { bytes } = await job.checkpoint(cluster.backends);
    firstBytes ||= bytes;
    worst = Math.max(worst, bytes / firstBytes);
    progress(`life ${life}: ${(bytes / firstBytes).toFixed(2)} times the first checkpoint`);
    if (life % Math.ceil(flags.rescales / REPORTS) === 0) {
      rows.push({
        rescales: life,
        subtasks: cluster.backends.length,
        shards: cluster.sum((backend) => backend.stats().shards),
        'checkpoint, MB': bytes / 1e6,
        'over the first': bytes / firstBytes,
        'worst since the row above': worst,
      });
      worst = 0;
    }
    const lastWrite = (index: number): number => Math.max(0, life - ((((life - index) % 100) + 100) % 100));
    if (life === flags.rescales) await cluster.verify(flags, lastWrite);
    await cluster.discard();
  }
  await job.close();
  return rows;
}
