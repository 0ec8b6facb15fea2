// One rescale of a job under load, in place or by a restart.
//
// A restart is given every advantage: it needs no new process, nobody waits for the old backends to close, the new ones
// open side by side and are handed the checkpoint, and each takes its records as soon as it is open.
import { mkdtempSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import {
  assign,
  type Backend,
  type BackendOptions,
  type Checkpoint,
  type Job,
  openBackend,
  type RestoreReport,
  type StoreLocation,
  warm,
} from 'keygroups';
import { Cluster, placeOf } from '../cluster.js';
import type { Rescale } from '../flags.js';
import { timedCheckpoint } from '../measure.js';
import type { Workload } from '../workload.js';
import { Load } from './live-load.js';

export const METHODS = ['live', 'warmed', 'lazy', 'cold'] as const;
export type Method = (typeof METHODS)[number];

export const LATE_MS = 50;
export const BUCKET_MS = 100;
/** How much of the time before the barrier a timeline has. */
export const LEAD_MS = 1000;

export interface Trial extends Workload, Rescale {
  readonly method: Method;
  readonly job: Job;
  readonly store: StoreLocation;
  /** The state to start from, at parallelism `from`. */
  readonly base: Checkpoint;
  readonly scratch: string;
  /** Records per second. */
  readonly rate: number;
  /** The load lasts at least this long after the barrier. */
  readonly afterMs: number;
  /** Between checkpoints, unless preparing takes longer. */
  readonly intervalMs: number;
}

export interface Figures {
  /** From the barrier until every new owner has written a key that moved. */
  readonly movedWaitMs: number;
  /** The longest from a record's arrival to its write, for keys that stay, from the preparation to the end. */
  readonly stayedWaitMs: number;
  /** The longest that the two checkpoints before the rescale held the event loop. */
  readonly ordinaryPauseMs: number;
  readonly lateRecords: number;
  readonly readsThatWaited: number;
  /** The barrier's checkpoint, and then the phases of the slowest restore, which overlap. */
  readonly checkpointMs: number;
  readonly fetchMs: number;
  readonly openMs: number;
}

/** The timeline has the records per second in each `BUCKET_MS`, from `LEAD_MS` before the barrier. */
export async function runTrial(trial: Trial): Promise<{ figures: Figures; timeline: number[] }> {
  const { method, job, store, scratch } = trial;
  const after = assign({ parallelism: trial.to });
  const cluster = await Cluster.open(scratch, trial.from, { store, from: trial.base });
  await cluster.idle();
  const load = new Load(trial, assign({ parallelism: trial.from }), after);
  for (const lane of load.lanes) load.direct(lane, cluster.backends[lane.from]);

  const restartDir = mkdtempSync(join(scratch, 'restart-'));
  const restarts = Array.from({ length: trial.to }, (_, subtask): BackendOptions => ({
    store,
    lazy: method === 'lazy',
    ...placeOf(restartDir, subtask, trial.to),
  }));
  // The thread that fetches for lazy backends ends when it has been idle. This starts it before anything is timed.
  if (method === 'lazy') await (await openBackend({ ...restarts[0]!, range: [], from: trial.base })).close();
  const owners: Backend[] = [];

  /** Every method takes the same checkpoints, so the barrier's has as much to upload. Resolves to the pause. */
  async function checkpointAndPrepare(onPrepare?: () => void): Promise<number> {
    const interval = setTimeout(trial.intervalMs);
    const { syncMs, checkpoint: from } = await timedCheckpoint(job, cluster.backends);
    onPrepare?.();
    if (method === 'live') await cluster.prepare(after, from);
    if (method === 'warmed') await Promise.all(restarts.map((options) => warm({ ...options, from })));
    await interval;
    return syncMs;
  }

  /** Call it in the turn of the barrier. */
  function handOver(from: Promise<Checkpoint>): Promise<RestoreReport[]> {
    const held = load.lanes.filter((lane) => method !== 'live' || lane.from !== lane.to);
    for (const lane of held) load.direct(lane, undefined);
    const resume = (subtask: number, backend: Backend, report: RestoreReport): RestoreReport => {
      owners.push(backend);
      for (const lane of held) if (lane.to === subtask) load.direct(lane, backend);
      return report;
    };
    if (method === 'live') {
      const moves = cluster.rescale(after, from);
      return Promise.all(moves.map(async (move, at) => resume(at, cluster.backends[at]!, await move)));
    }
    return Promise.all(
      restarts.map(async (options, subtask) => {
        const backend = await openBackend({ ...options, from: await from });
        if (backend.restored.lazy !== options.lazy)
          throw new Error(`The restore was not lazy: ${backend.restored.eagerBecause}`);
        return resume(subtask, backend, backend.restored);
      }),
    );
  }

  let preparedFrom = 0;
  const { barrierAt, reports, ...times } = await load.during(async () => {
    await setTimeout(trial.intervalMs / 2);
    const firstPauseMs = await checkpointAndPrepare(() => (preparedFrom = performance.now()));
    const ordinaryPauseMs = Math.max(firstPauseMs, await checkpointAndPrepare());

    const barrierAt = performance.now();
    const from = job.checkpoint(cluster.backends);
    const committed = from.then(() => performance.now() - barrierAt);
    const [checkpointMs, reports] = await Promise.all([committed, handOver(from), setTimeout(trial.afterMs)]);
    await Promise.all(owners.map((backend) => backend.ready()));
    while (!load.hasCaughtUp) await setTimeout(BUCKET_MS);
    return { barrierAt, reports, checkpointMs, ordinaryPauseMs };
  });

  const blockingReads = owners.reduce((sum, backend) => sum + backend.stats().blockingReads, 0);
  load.verify();
  await Promise.all(owners.map((backend) => backend.close()));
  await cluster.discard();
  await rm(restartDir, { recursive: true });

  const timeline = Array.from({ length: Math.floor((LEAD_MS + trial.afterMs) / BUCKET_MS) }, () => 0);
  let [stayedWaitMs, lateRecords] = [0, 0];
  for (const { sentAt, at, moves } of load.handled) {
    const bucket = Math.floor((at - barrierAt + LEAD_MS) / BUCKET_MS);
    if (bucket in timeline) timeline[bucket]! += 1000 / BUCKET_MS;
    if (sentAt < preparedFrom) continue;
    if (!moves) stayedWaitMs = Math.max(stayedWaitMs, at - sentAt);
    if (at - sentAt > LATE_MS) lateRecords++;
  }
  const firstWrites = load.lanes.filter((lane) => lane.from !== lane.to).map((lane) => lane.firstWriteAt!);
  const slowest = reports.reduce((a, b) => (b.ms.total > a.ms.total ? b : a));
  const figures = {
    movedWaitMs: Math.max(...firstWrites) - barrierAt,
    stayedWaitMs,
    lateRecords,
    readsThatWaited: load.readsThatWaited + blockingReads,
    ...times,
    fetchMs: slowest.ms.fetch,
    openMs: slowest.ms.open,
  };
  return { figures, timeline };
}
