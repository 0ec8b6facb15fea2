import assert from 'node:assert/strict';
import { readdirSync, readlinkSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { assign, rangesOf } from 'keygroups';
import { UPKEEP_ON_REQUEST } from '../../support/background.js';
import { Cluster, noise } from '../../support/cluster.js';
import { bytesUnder } from '../../support/rig.js';
import { scratchDir } from '../../support/scratch-dir.js';
import { Random } from '../simulation/random.js';

const [KEYS, VALUE_BYTES] = [2000, 500];
/** The least garbage that is worth a rebuild is scaled down with the state. */
const upkeep = { ...UPKEEP_ON_REQUEST.upkeep, minGarbageBytes: 4096 };
const TOLERATED_GROWTH = 1.3;

type Usage = Record<'shards' | 'openFiles' | 'storedBytes' | 'localBytes' | 'recordBytes', number>;

/**
 * Rescales a job in place by `assign`, between 2 and `most` subtasks, and throws if it takes more and more to hold
 * the same state. Resolves to the peaks of the first and the second half.
 */
export async function levelOff(seed: number, rescales: number, most: number): Promise<[Usage, Usage]> {
  const [random, root] = [new Random(seed), scratchDir()];
  const cluster = new Cluster(root, { shards: Math.min(most, 8), memoryBytes: 2 ** 20, upkeep });
  const versions = new Map<number, number>();
  const write = (key: number, version: number): void => {
    cluster
      .ownerOf(key)
      .value('v')
      .set(key, noise(key + version, VALUE_BYTES));
    versions.set(key, version);
  };
  const samples: Usage[] = [];
  try {
    let [parallelism, direction] = [2, 1];
    const backends = await cluster.restart(most, {}, assign({ parallelism }));
    for (let key = 0; key < KEYS; key++) write(key, 0);
    for (let step = 1; step <= rescales; step++) {
      // Up and down by one or two, so that both halves have every size of job.
      if (parallelism === (direction > 0 ? most : 2)) direction = -direction;
      parallelism = Math.max(2, Math.min(most, parallelism + direction * (1 + random.below(2))));
      const next = assign({ parallelism, from: cluster.assignment });
      const from = cluster.checkpoint();
      await Promise.all(backends.map((backend, at) => backend.rescale({ range: rangesOf(at, next), from })));
      cluster.assignment = next;
      for (let count = 0; count < KEYS / 20; count++) write(random.below(KEYS), step);
      await Promise.all(backends.map((backend) => backend.idle()));
      const checkpoint = await cluster.checkpoint();
      samples.push({
        shards: backends.reduce((sum, backend) => sum + backend.stats().shards, 0),
        openFiles: openFilesUnder(root),
        storedBytes: checkpoint.bytes,
        localBytes: backends.reduce((sum, _, at) => sum + bytesUnder(join(root, `subtask-${at}`)), 0),
        recordBytes: JSON.stringify(checkpoint).length,
      });
    }
    for (const [key, version] of versions) {
      const found = cluster.ownerOf(key).value<Uint8Array>('v').get(key)!;
      assert(noise(key + version, VALUE_BYTES).equals(found), `key ${key} is wrong`);
    }
  } finally {
    await cluster.close();
    await rm(root, { recursive: true });
  }

  const [first, second] = [peaksOf(samples.slice(0, rescales >> 1)), peaksOf(samples.slice(rescales >> 1))];
  for (const name of Object.keys(first) as (keyof Usage)[])
    assert(
      second[name] <= TOLERATED_GROWTH * first[name],
      `${name} went from ${first[name]} to ${second[name]}`,
    );
  assert(second.storedBytes < 2 * KEYS * VALUE_BYTES, `a checkpoint took ${second.storedBytes} bytes`);
  return [first, second];
}

function peaksOf(samples: Usage[]): Usage {
  const peaks = { ...samples[0]! };
  for (const name of Object.keys(peaks) as (keyof Usage)[])
    peaks[name] = Math.max(...samples.map((sample) => sample[name]));
  return peaks;
}

function openFilesUnder(root: string): number {
  return readdirSync('/proc/self/fd').filter((fd) => {
    try {
      return readlinkSync(`/proc/self/fd/${fd}`).startsWith(root);
    } catch {
      return false; // It was closed meanwhile.
    }
  }).length;
}
