// A Kafka job's location holds no store itself. It has one for each partition, named `<topic>-<partition>`.
import pLimit from 'p-limit';
import { describe, hasCode, invalid, KeyGroupsError } from '../base/errors.js';
import { findCheckpoint, listIds } from '../format/head.js';
import { storedSource } from '../kafka/stored-job.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import type { StoreOptions } from './define.js';

export const CONCURRENT_READS = 16;

/** A store to work on: the one that was typed, or one of the partitions under it. */
export interface Place {
  readonly store: ObjectStore;
  readonly partition?: number;
  /** Under the job's location. */
  readonly name?: string;
}

export interface Located {
  readonly places: readonly Place[];
  /** Partitions that the job has, but that have no store. */
  readonly lacking: readonly number[];
}

interface Folder extends Required<Place> {
  readonly topic: string;
}

interface Partition extends Folder {
  /** Of the job, as its checkpoint says. It is 0 if that is not known. */
  readonly partitionCount: number;
}

/** Whether it has heads or checkpoints, damaged or not. */
export async function holdsStore(store: ObjectStore, signal: AbortSignal): Promise<boolean> {
  if ((await listIds(store, 'heads', signal)).length > 0) return true;
  return (await listIds(store, 'checkpoints', signal)).length > 0;
}

export function storeUnder(root: ObjectStore, name: string): ObjectStore {
  return resolveStore(`${root.location}/${name}`);
}

/** Every folder with a partition's name. A job with several topics has some that only point to another. */
export async function partitionFolders(root: ObjectStore, signal: AbortSignal): Promise<Folder[]> {
  const folders = ((await root.children?.({ signal })) ?? []).sort().flatMap((name) => {
    const [, topic, number] = /^([\w.-]+)-(0|[1-9]\d{0,8})$/.exec(name) ?? [];
    return topic ? [{ name, topic, partition: Number(number), store: storeUnder(root, name) }] : [];
  });
  return folders.sort((a, b) => a.partition - b.partition);
}

export async function findPartitions(root: ObjectStore, signal: AbortSignal): Promise<Partition[]> {
  const found = await pLimit(CONCURRENT_READS).map(await partitionFolders(root, signal), async (folder) => {
    try {
      const { head, checkpoint } = await findCheckpoint(folder.store, undefined, signal);
      if (!checkpoint) return head ? [{ ...folder, partitionCount: 0 }] : [];
      // A store that only happens to be named like a partition, such as `backup-1`, lacks the offset.
      if (checkpoint.offsets[`${folder.topic}/${folder.partition}`] === undefined) return [];
      return [{ ...folder, partitionCount: storedSource(checkpoint)?.partitionCount ?? 0 }];
    } catch (error) {
      if (hasCode(error, 'CORRUPT')) return [{ ...folder, partitionCount: 0 }]; // The command will say so.
      if (hasCode((error as Error).cause, 'ENOTDIR')) return [];
      throw error;
    }
  });
  return found.flat();
}

export function choosePartitions(
  root: ObjectStore,
  all: readonly Partition[],
  options: StoreOptions,
): Located {
  const topics = [...new Set(all.map(({ topic }) => topic))].map(describe).join(', ');
  const job = all.filter(({ topic }) => topic === (options.topic ?? topic));
  if (job.length === 0)
    throw new KeyGroupsError('NOT_FOUND', `${root.location} has no such topic; choose one of ${topics}`);
  const numbers = new Set(job.map(({ partition }) => partition));
  if (numbers.size < job.length)
    throw invalid(`${root.location} holds the jobs of the topics ${topics}; choose one with --topic`);
  const places = job.filter(({ partition }) => partition === (options.partition ?? partition));
  if (places.length === 0) {
    const message = `${root.location} has no partition ${options.partition}; choose one of ${[...numbers].join(', ')}`;
    throw new KeyGroupsError('NOT_FOUND', message);
  }
  if (options.checkpoint !== undefined && places.length > 1)
    throw invalid('Each partition numbers its own checkpoints; give --partition with --checkpoint');
  const length = options.partition === undefined ? Math.max(...job.map((one) => one.partitionCount)) : 0;
  return { places, lacking: Array.from({ length }, (_, at) => at).filter((at) => !numbers.has(at)) };
}
