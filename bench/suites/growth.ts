// How pauses, restores, event-loop delay and memory change as the state grows. Each size runs in a process
// of its own, with the default 256 MiB, and one backend open at a time.
import { mkdtempSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { openBackend, openJob, rangeOf, warm } from 'keygroups';
import { Cluster, placeOf } from '../cluster.js';
import {
  inNewProcess,
  longestDelay,
  median,
  peakResidentMiB,
  progress,
  timed,
  timedCheckpoint,
} from '../measure.js';
import type { Row } from '../table.js';
import type { Workload } from '../workload.js';

const ROUNDS = 5;

interface GrowthSettings extends Workload {
  readonly runs: number;
  readonly scratch: string;
}

export async function benchGrowth(
  sizes: readonly number[],
  settings: Omit<GrowthSettings, 'keys'>,
): Promise<Row[]> {
  const results: Record<string, number>[] = [];
  for (const keys of sizes)
    results.push(await inNewProcess(import.meta.url, 'measureSize', { ...settings, keys }));
  return Object.keys(results[0]!).map((measure) => ({
    measure,
    ...Object.fromEntries(
      sizes.map((keys, at) => [`${keys.toLocaleString('en-US')} keys`, results[at]![measure]!]),
    ),
    'last / first': results.at(-1)![measure]! / results[0]![measure]!,
  }));
}

export async function measureSize(settings: GrowthSettings): Promise<Record<string, number>> {
  const scratch = mkdtempSync(join(settings.scratch, 'growth-'));
  const store = join(scratch, 'checkpoints');
  const job = await openJob({ store });
  progress(`filling ${settings.keys.toLocaleString('en-US')} keys`);
  const filled = await Cluster.open(scratch, 1, { store });
  let fillMs = 0;
  const fillDelayMs = await longestDelay(async () => (fillMs = await timed(() => filled.write(settings, 0))));
  const fillResidentMiB = peakResidentMiB();
  const first = job.checkpoint(filled.backends);
  const uploadDelayMs = await longestDelay(() => first);
  const pauses: number[] = [];
  for (let round = 1; round <= ROUNDS; round++) {
    await filled.write(settings, round, round, 100);
    pauses.push((await timedCheckpoint(job, filled.backends)).syncMs);
  }
  const stallMs = filled.sum((backend) => backend.stats().stallMs);
  await filled.discard();
  const { bytes } = (await job.latest())!;
  await job.close();

  progress('restoring');
  const cold: number[] = [];
  const warmed: number[] = [];
  let restoreDelayMs = 0;
  const restore = async (times: number[], dir?: string): Promise<void> => {
    let cluster: Cluster | undefined;
    const delayMs = await longestDelay(
      async () => (cluster = await Cluster.open(scratch, 1, { store }, dir)),
    );
    restoreDelayMs = Math.max(restoreDelayMs, delayMs);
    times.push(cluster!.restoreMs[0]!);
    await cluster!.discard();
  };
  for (let run = 0; run < settings.runs; run++) {
    await restore(cold);
    const dir = join(scratch, 'warmed');
    await warm({ store, ...placeOf(dir, 0, 1) });
    await restore(warmed, dir);
  }
  const residentMiB = peakResidentMiB();

  progress('clipping');
  const third = await openBackend({ store, dir: join(scratch, 'third'), range: rangeOf(1, 3) });
  const clipDelayMs = await longestDelay(() => third.idle());
  await third.close();

  progress('verifying');
  const last = await Cluster.open(scratch, 1, { store });
  await last.verify(settings, (index) => (index % 100 <= ROUNDS ? index % 100 : 0));
  await last.close();
  await rm(scratch, { recursive: true });
  return {
    'state, MB': bytes / 1e6,
    'puts per second': (1000 * settings.keys) / fillMs,
    'write stalls in all, ms': stallMs,
    'pause after a 1% update, ms': median(pauses),
    'cold restore, ms': median(cold),
    'warmed restore, ms': median(warmed),
    'longest event-loop delay in the fill, ms': fillDelayMs,
    'longest event-loop delay in the first upload, ms': uploadDelayMs,
    'longest event-loop delay in a restore, ms': restoreDelayMs,
    'longest event-loop delay in background clipping, ms': clipDelayMs,
    'peak resident memory in the fill, MiB': fillResidentMiB,
    'peak resident memory in fill, checkpoints and restores, MiB': residentMiB,
    'the same with clipping and a full scan, MiB': peakResidentMiB(),
  };
}
