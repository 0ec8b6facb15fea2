// What `assign` saves when a job is rescaled in place, and what routing by it costs, beside even ranges.
import { join } from 'node:path';
import { assign, type Assignment, subtaskOf } from 'keygroups';
import { Cluster } from '../cluster.js';
import { type CommonFlags, nameOf, type Rescale } from '../flags.js';
import { median, progress } from '../measure.js';
import { storedRoundOf, storeJob } from '../stored-job.js';
import type { Row } from '../table.js';
import { keyOf } from '../workload.js';

export interface AssignFlags extends CommonFlags {
  readonly keys: number;
  readonly rescale: readonly Rescale[];
}

const ROUTED_KEYS = 100_000;
const ROUTING_ROUNDS = 15;

export async function benchAssign(flags: AssignFlags, scratch: string): Promise<Row[]> {
  const rows = [routingCost(flags.rescale.at(-1)!, Math.min(flags.keys, ROUTED_KEYS))];
  for (const [at, rescale] of flags.rescale.entries()) {
    const store = join(scratch, `store-${at}`);
    const from = await storeJob(scratch, flags, rescale.from, { store });
    const before = assign({ parallelism: rescale.from });

    async function download(next: Assignment): Promise<number> {
      progress(`rescaling ${nameOf(rescale)}`);
      const cluster = await Cluster.open(scratch, rescale.from, { store, from });
      await cluster.grow(next, from);
      const reports = await Promise.all(cluster.rescale(next, from));
      await cluster.verify(flags, storedRoundOf);
      await cluster.discard();
      return reports.reduce((sum, report) => sum + report.bytesDownloaded, 0);
    }

    const both = [assign({ parallelism: rescale.to }), assign({ parallelism: rescale.to, from: before })];
    const groups = both.map((next) => next.filter((owner, group) => owner !== before[group]).length);
    const bytes = [await download(both[0]!), await download(both[1]!)];
    const name = nameOf(rescale);
    rows.push(
      rowOf(`${name}: key groups moved, of ${before.length}`, groups),
      rowOf(
        `${name}: downloaded, MB`,
        bytes.map((each) => each / 1e6),
      ),
      rowOf(
        `${name}: downloaded, % of the state`,
        bytes.map((each) => (100 * each) / from.bytes),
      ),
    );
  }
  return rows;
}

/** The two forms take turns, each in a loop of its own, as in a program that uses only one. */
function routingCost({ from, to }: Rescale, count: number): Row {
  const keys = Array.from({ length: count }, (_, index) => keyOf(index));
  const assignment = assign({ parallelism: to, from: assign({ parallelism: from }) });
  const routed = new Uint32Array(to);
  const loops = [
    (): void => keys.forEach((key) => routed[subtaskOf(key, to)]!++),
    (): void => keys.forEach((key) => routed[subtaskOf(key, assignment)]!++),
  ];
  const samples = loops.map((): number[] => []);
  for (let round = 0; round < ROUTING_ROUNDS; round++) {
    for (const [at, loop] of loops.entries()) {
      const start = performance.now();
      loop();
      samples[at]!.push(((performance.now() - start) * 1e6) / count);
    }
  }
  return rowOf('`subtaskOf`, ns a key', samples.map(median));
}

function rowOf(measure: string, [even, assigned]: number[]): Row {
  return { Measure: measure, 'Even ranges': even!, '`assign`': assigned!, Ratio: assigned! / even! };
}
