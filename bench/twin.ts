// The Flink peer's eight steps on the public API, with default options and 512 MiB per subtask. The
// report has the peer's shape. flink-peer/README.md defines both.
import { mkdtempSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { assign, type Checkpoint, keyGroupOf, openJob, type RestoreReport } from 'keygroups';
import { BATCH_KEYS, Cluster, type SubtaskOptions } from './cluster.js';
import { median, MiB, timed, timedCheckpoint } from './measure.js';
import { KEY_PICKER_SEED, keyOf, valueOf, type Workload, xorshift32 } from './workload.js';

const REHEARSAL_KEYS = 50_000;
const UPDATE_STRIDE = 100;

/** The peer's flags. */
export interface PeerSettings extends Workload {
  readonly from: number;
  readonly to: readonly number[];
  readonly runs: number;
  readonly rewrites: number;
  readonly verifyEvery: number;
  readonly idle: boolean;
  readonly dir: string;
}

export interface TwinSettings extends PeerSettings {
  readonly prefetch: boolean;
}

export interface CheckpointReport {
  syncMs: number;
  asyncMs: number;
  bytesUploaded: number;
  bytesTotal: number;
}

/** By the new parallelism: the median over the runs of the slowest subtask. */
type Restores = Record<number, { maxMs: number }>;

export interface PeerReport {
  fill: { opsPerSecond: number };
  readModifyWrite: { opsPerSecond: number };
  checkpoint1: CheckpointReport;
  checkpoint2: CheckpointReport;
  checkpointWhenIdle?: CheckpointReport | undefined;
  restores: Restores;
  checkpointAfterRescale: CheckpointReport;
}

export interface TwinReport extends PeerReport {
  lazyRestores: Restores;
  /** From the barrier of a prepared rescale in place until every new owner has written a key that moved. */
  liveRescales: Restores;
}

export async function runTwin(settings: TwinSettings): Promise<TwinReport> {
  await measure({ ...settings, keys: Math.min(settings.keys, REHEARSAL_KEYS), runs: 1, idle: false });
  return measure(settings);
}

async function measure(settings: TwinSettings): Promise<TwinReport> {
  const { keys } = settings;
  const scratch = mkdtempSync(join(settings.dir, 'twin-'));
  const options = { store: join(scratch, 'checkpoints'), memoryBytes: 512 * MiB };
  const job = await openJob({ store: options.store, retain: 1000 }); // One checkpoint is restored throughout.
  let cluster = await Cluster.open(scratch, settings.from, options);
  const rewritten = new Uint8Array(keys);

  const roundOf = (index: number): number => (index % UPDATE_STRIDE === 0 ? 2 : rewritten[index]!);

  async function checkpoint(): Promise<CheckpointReport> {
    const { syncMs, asyncMs, checkpoint } = await timedCheckpoint(job, cluster.backends);
    return { syncMs, asyncMs, bytesUploaded: checkpoint.bytesUploaded, bytesTotal: checkpoint.bytes };
  }

  async function restore(from: Checkpoint, how: Partial<SubtaskOptions>): Promise<Restores> {
    const restores: Restores = {};
    for (const to of settings.to) {
      const slowest: number[] = [];
      for (let run = 0; run <= settings.runs; run++) {
        await cluster.discard();
        cluster = await Cluster.open(scratch, to, { ...options, ...how, from });
        if (run > 0) slowest.push(Math.max(...cluster.restoreMs));
      }
      restores[to] = { maxMs: median(slowest) };
      await cluster.verify(settings, roundOf, settings.verifyEvery);
    }
    return restores;
  }

  /** Like the peer's second checkpoint, the barrier's follows an update of 1% of the keys, which is not prepared. */
  async function rescaleInPlace(from: Checkpoint): Promise<Restores> {
    const rescales: Restores = {};
    for (const to of settings.to) {
      const next = assign({ parallelism: to });
      const waits: number[] = [];
      for (let run = 0; run < settings.runs; run++) {
        await cluster.discard();
        cluster = await Cluster.open(scratch, settings.from, { ...options, from });
        await cluster.prepare(next, await job.checkpoint(cluster.backends));
        await cluster.write(settings, 2, 0, UPDATE_STRIDE);
        const writeGainedKey = ({ plan: { ranges } }: RestoreReport): void => {
          if (ranges.length === 0) return;
          let index = 0;
          while (keyGroupOf(keyOf(index)) !== ranges[0]!.start) index++;
          const [key, state] = [keyOf(index), cluster.stateOf(keyOf(index))];
          const value = state.get(key);
          if (value) state.set(key, value);
        };
        const move = (): Promise<unknown> =>
          Promise.all(
            cluster.rescale(next, job.checkpoint(cluster.backends)).map((each) => each.then(writeGainedKey)),
          );
        waits.push(await timed(move));
      }
      rescales[to] = { maxMs: median(waits) };
      await cluster.verify(settings, roundOf, settings.verifyEvery);
    }
    return rescales;
  }

  const fillMs = await timed(() => cluster.write(settings, 0));
  const operations = Math.min(keys, settings.rewrites);
  const rewriteMs = await timed(() => readModifyWrite(cluster, settings, operations, rewritten));
  const checkpoint1 = await checkpoint();
  await cluster.write(settings, 2, 0, UPDATE_STRIDE);
  const checkpoint2 = await checkpoint();
  const from = (await job.latest())!; // Flink's subtasks are handed their handles too.
  const report = {
    fill: { opsPerSecond: (keys * 1000) / fillMs },
    readModifyWrite: { opsPerSecond: (operations * 1000) / rewriteMs },
    checkpoint1,
    checkpoint2,
    checkpointWhenIdle: settings.idle ? await cluster.idle().then(checkpoint) : undefined,
    lazyRestores: await restore(from, { lazy: true }),
    restores: await restore(from, {}),
    checkpointAfterRescale: await checkpoint(),
    liveRescales: await rescaleInPlace(from),
  };
  await cluster.close();
  await job.close();
  await rm(scratch, { recursive: true });
  return report;
}

async function readModifyWrite(
  cluster: Cluster,
  settings: TwinSettings,
  operations: number,
  rewritten: Uint8Array,
): Promise<void> {
  let picker = KEY_PICKER_SEED;
  for (let done = 0; done < operations; done += BATCH_KEYS) {
    const length = Math.min(BATCH_KEYS, operations - done);
    const indexes = Array.from({ length }, () => ((picker = xorshift32(picker)) >>> 0) % settings.keys);
    if (settings.prefetch) await cluster.prefetch(indexes.map(keyOf));
    for (const index of indexes) {
      const key = keyOf(index);
      const state = cluster.stateOf(key);
      if (state.get(key) === undefined) throw new Error(`${key} is missing`);
      state.set(key, valueOf(settings, index, 1));
      rewritten[index] = 1;
    }
  }
}
