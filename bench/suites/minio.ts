// Cold restores from MinIO, beside the time that the plain SDK takes to download the same objects to disk.
import { createWriteStream, mkdtempSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { GetObjectCommand, type S3Client } from '@aws-sdk/client-s3';
import { type ObjectStore, openBackend, readCheckpoint, s3Store } from 'keygroups';
import pLimit from 'p-limit';
import { Cluster, placeOf } from '../cluster.js';
import { nameOf, type Rescale } from '../flags.js';
import { median, MiB, progress } from '../measure.js';
import { DELAY_MS, type MinioBucket, withMinio } from '../minio-bucket.js';
import { storedRoundOf, storeJob } from '../stored-job.js';
import { empty } from '../stores.js';
import type { Row } from '../table.js';
import type { Workload } from '../workload.js';

/** For a restore's time over the SDK's. */
/** The SDK's figure is its best among these. */
const SDK_CONCURRENCIES = [16, 48];

interface Settings extends Workload {
  readonly rescale: readonly Rescale[];
  readonly runs: number;
}

interface Cost {
  readonly ms: number;
  /** Of all this process's threads, which leaves out MinIO. */
  readonly cpuMs: number;
}

interface Place {
  readonly client: S3Client;
  readonly bucket: string;
  readonly prefix: string;
}

export function benchMinio(settings: Settings, scratch: string): Promise<Row[]> {
  return withMinio((minio) => compareAll(minio, settings, scratch));
}

async function compareAll(
  { bucket, direct, delayed }: MinioBucket,
  settings: Settings,
  scratch: string,
): Promise<Row[]> {
  const froms = new Set(settings.rescale.map((rescale) => rescale.from));
  const rows: Row[] = [];
  try {
    for (const from of froms) {
      const prefix = `from-${from}`;
      await storeJob(scratch, settings, from, {
        store: s3Store({ bucket, prefix, client: direct }),
        memoryBytes: 512 * MiB,
      });
      for (const rescale of settings.rescale.filter((rescale) => rescale.from === from)) {
        for (const [delayMs, client] of [
          [0, direct],
          [DELAY_MS, delayed],
        ] as const) {
          progress(`restoring ${nameOf(rescale)} with ${delayMs} ms added`);
          const times = await compare({ client, bucket, prefix }, rescale.to, settings, scratch);
          rows.push({ rescale: nameOf(rescale), 'added ms': delayMs, ...times });
        }
      }
    }
  } finally {
    for (const from of froms) await empty(s3Store({ bucket, prefix: `from-${from}`, client: direct }));
  }
  return rows;
}

/** Both sides take the subtasks one after another. Times are summed over them. */
async function compare(place: Place, parallelism: number, settings: Settings, scratch: string): Promise<Row> {
  const store = s3Store(place);
  const objects = await objectsPerSubtask(store, parallelism, scratch);
  const ours: Cost[] = [];
  const sdk = SDK_CONCURRENCIES.map((): Cost[] => []);
  for (let run = 1; run <= settings.runs; run++) {
    for (const [at, concurrency] of SDK_CONCURRENCIES.entries()) {
      sdk[at]!.push(await download(place, objects, concurrency, scratch));
    }
    const stop = startMeasuring();
    const from = await readCheckpoint(store); // Once, as a coordinator does.
    const cluster = await Cluster.open(scratch, parallelism, { store, from, memoryBytes: 512 * MiB });
    ours.push(stop());
    if (run === settings.runs) await cluster.verify(settings, storedRoundOf);
    await cluster.discard();
  }
  const medianOf = (costs: Cost[]): Cost => ({
    ms: median(costs.map(({ ms }) => ms)),
    cpuMs: median(costs.map(({ cpuMs }) => cpuMs)),
  });
  const restore = medianOf(ours);
  const limit = sdk.map(medianOf).sort((a, b) => a.ms - b.ms)[0]!;
  const ratio = restore.ms / limit.ms;
  return {
    'restore, ms': restore.ms,
    'SDK download, ms': limit.ms,
    ratio,
    'restore, CPU ms': restore.cpuMs,
    'SDK, CPU ms': limit.cpuMs,
  };
}

function startMeasuring(): () => Cost {
  const [startMs, startCpu] = [performance.now(), process.cpuUsage()];
  return () => {
    const { user, system } = process.cpuUsage(startCpu);
    return { ms: performance.now() - startMs, cpuMs: (user + system) / 1000 };
  };
}

/** Learns the names of the data objects by watching a restore, which also warms both sides up. */
async function objectsPerSubtask(
  store: ObjectStore,
  parallelism: number,
  scratch: string,
): Promise<string[][]> {
  const dir = mkdtempSync(join(scratch, 'watched-'));
  const objects: string[][] = [];
  for (let subtask = 0; subtask < parallelism; subtask++) {
    const names: string[] = [];
    const get: ObjectStore['get'] = (name, options) => {
      names.push(name);
      return store.get(name, options);
    };
    const backend = await openBackend({ store: { ...store, get }, ...placeOf(dir, subtask, parallelism) });
    await backend.close();
    objects.push(names.filter((name) => name.startsWith('data/')));
  }
  await rm(dir, { recursive: true });
  return objects;
}

async function download(
  { client, bucket, prefix }: Place,
  objects: string[][],
  concurrency: number,
  scratch: string,
): Promise<Cost> {
  const dir = mkdtempSync(join(scratch, 'sdk-'));
  let files = 0;
  const save = async (name: string): Promise<void> => {
    const { Body } = await client.send(new GetObjectCommand({ Bucket: bucket, Key: `${prefix}/${name}` }));
    await pipeline(Body as Readable, createWriteStream(join(dir, String(files++)), { highWaterMark: MiB }));
  };
  const stop = startMeasuring();
  for (const names of objects) await pLimit(concurrency).map(names, save);
  const cost = stop();
  await rm(dir, { recursive: true });
  return cost;
}
