// Finds the store and the changelogs that were typed. The library reads a missing store as an empty one, which suits
// a new job; here it is a mistake, and gets a message that names the cause.
// A Kafka job's location holds no store itself. It has one for each partition, named `<topic>-<partition>`.
import { readdir, stat } from 'node:fs/promises';
import { basename, dirname, isAbsolute, join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import pLimit from 'p-limit';
import { describe, hasCode, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { ignoreRejection } from '../base/user-code.js';
import { fileChangelog } from '../changelog/file-changelog.js';
import type { Changelog } from '../changelog/types.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { findCheckpoint, type Head, listIds, readHead } from '../format/head.js';
import { FOLDERS } from '../format/objects.js';
import type { KafkaClient } from '../kafka/client/types.js';
import { storedSource } from '../kafka/stored-job.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Options } from './command.js';
import { EXIT, type Terminal } from './terminal.js';

export const CONCURRENT_READS = 16;
/** How many entries of a folder are tried when looking for the store that was meant. */
const MAX_NEIGHBOURS = 100;

/** A store to work on: the one that was typed, or one of the partitions under it. */
export interface Place {
  readonly store: ObjectStore;
  readonly topic?: string;
  readonly partition?: number;
  /** Of the job, as its checkpoint says. */
  readonly partitionCount?: number | undefined;
}

/** The store itself, or else the chosen partitions of the Kafka job under it. */
export async function locate(
  location: string,
  options: Options,
  terminal: Terminal,
  needsAll: boolean,
): Promise<Place[]> {
  const root = resolveStore(location);
  if (await holdsStore(root, terminal.signal)) {
    if (options.partition === undefined && options.topic === undefined) return [{ store: root }];
    throw invalid(`${root.location} is one store, with no partitions; leave out --partition and --topic`);
  }
  const all = await findPartitions(root, terminal.signal);
  if (all.length === 0) throw await noStore(root, terminal.signal);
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
  const length = options.partition === undefined ? Math.max(...job.map((one) => one.partitionCount ?? 0)) : 0;
  const lacking = Array.from({ length }, (_, at) => at).filter((at) => !numbers.has(at));
  if (lacking.length > 0) {
    terminal.note(
      `${root.location} lacks partition ${lacking.join(', ')} of its job; unless the job has never run there, put it back from a backup`,
    );
    if (needsAll) terminal.fail(EXIT.damaged);
  }
  return places;
}

export async function locateHead(store: ObjectStore, signal: AbortSignal): Promise<Head> {
  const head = await readHead(store, signal);
  if (!head) throw await noStore(store, signal);
  return head;
}

/** Whether it has heads or checkpoints, damaged or not. */
async function holdsStore(store: ObjectStore, signal: AbortSignal): Promise<boolean> {
  if ((await listIds(store, 'heads', signal)).length > 0) return true;
  return (await listIds(store, 'checkpoints', signal)).length > 0;
}

/** Where a place belongs under another location. */
export function storeUnder(location: string, { topic, partition }: Place): ObjectStore {
  const root = resolveStore(location);
  return topic === undefined ? root : resolveStore(`${root.location}/${topic}-${partition}`);
}

/** Every folder with a partition's name. A job with several topics has some that only point to another. */
export async function partitionFolders(root: ObjectStore, signal: AbortSignal): Promise<Place[]> {
  const folders = ((await root.children?.({ signal })) ?? []).sort().flatMap((name) => {
    const [, topic, number] = /^([\w.-]+)-(0|[1-9]\d{0,8})$/.exec(name) ?? [];
    return topic
      ? [{ topic, partition: Number(number), store: resolveStore(`${root.location}/${name}`) }]
      : [];
  });
  return folders.sort((a, b) => a.partition - b.partition);
}

export async function findPartitions(root: ObjectStore, signal: AbortSignal): Promise<Place[]> {
  const found = await pLimit(CONCURRENT_READS).map(await partitionFolders(root, signal), async (folder) => {
    try {
      const { head, checkpoint } = await findCheckpoint(folder.store, undefined, signal);
      if (!checkpoint) return head ? [folder] : [];
      // A store that only happens to be named like a partition, such as `backup-1`, lacks the offset.
      if (checkpoint.offsets[`${folder.topic}/${folder.partition}`] === undefined) return [];
      return [{ ...folder, partitionCount: storedSource(checkpoint)?.partitionCount }];
    } catch (error) {
      if (hasCode(error, 'CORRUPT')) return [folder]; // The command will say so.
      if (hasCode((error as Error).cause, 'ENOTDIR')) return [];
      throw error;
    }
  });
  return found.flat();
}

async function noStore({ location }: ObjectStore, signal: AbortSignal): Promise<KeyGroupsError> {
  const fault = isAbsolute(location) ? await explainDirectory(location, signal) : explainPrefix(location);
  return new KeyGroupsError('NOT_FOUND', `${location} ${fault}`);
}

function explainPrefix(location: string): string {
  const inside = (FOLDERS as readonly string[]).includes(basename(location));
  const hint = inside ? `, which may be ${dirname(location)}` : '';
  return `holds no store; check the bucket and give the job's whole prefix${hint}`;
}

async function explainDirectory(path: string, signal: AbortSignal): Promise<string> {
  const exists = await stat(path).catch(() => undefined);
  const folder = exists ? path : dirname(path);
  const entries = (await readdir(folder).catch(() => [])).slice(0, MAX_NEIGHBOURS);
  const meant: string[] = [];
  for (const near of [dirname(path), ...entries.map((entry) => join(folder, entry))])
    if (await holdsStore(resolveStore(near), signal).catch(() => false)) meant.push(near);
  const remedy = meant.length > 0 ? `did you mean ${meant.slice(0, 3).join(' or ')}?` : 'check the path';
  return `${exists ? 'holds no store' : 'does not exist'}; ${remedy}`;
}

// What `--changelog` names: a directory, a Kafka topic, or a module for anything that needs code.

/** `partition` is the input partition, if the checkpoint is a Kafka consumer's. */
type ChangelogOf = (partition: number | undefined) => Changelog;

export async function openChangelogs(
  locations: readonly string[] = [],
): Promise<(checkpoint: CheckpointRecord) => Changelog[]> {
  const named = await Promise.all(locations.map(changelogAt));
  return (checkpoint) => named.map((changelogOf) => changelogOf(partitionOf(checkpoint)));
}

/** A consumer's offsets are all named `<topic>/<partition>`. */
function partitionOf(checkpoint: CheckpointRecord): number | undefined {
  const [source] = storedSource(checkpoint) ? Object.keys(checkpoint.offsets) : [];
  const number = /\/(\d+)$/.exec(source ?? '')?.[1];
  return number === undefined ? undefined : Number(number);
}

async function changelogAt(location: string): Promise<ChangelogOf> {
  if (/^kafka:/i.test(location)) return inKafka(location);
  if (/\.[cm]?js$/.test(location)) return fromModule(location);
  const changelog = fileChangelog(location);
  return () => changelog;
}

async function inKafka(location: string): Promise<ChangelogOf> {
  const [, brokers, topic, own] = /^kafka:\/\/([^/@]+)\/([\w.-]+)(?:\/(\d+))?\/?$/i.exec(location) ?? [];
  // The message leaves the location out, because it may hold a secret.
  if (!brokers || !topic)
    throw invalid('The changelog is not kafka://host:port/topic; for TLS or a password, name a .js module');
  const { kafkaChangelog, kafkajsClient, platformaticClient } = await import('../kafka/index.js');
  // Both clients are optional, so use the one that the project has.
  const client: KafkaClient = await import('kafkajs').then(
    ({ default: { Kafka, logLevel } }) =>
      kafkajsClient(
        new Kafka({ brokers: brokers.split(','), connectionTimeout: 10_000, logLevel: logLevel.NOTHING }),
      ),
    () => platformaticClient({ bootstrapBrokers: brokers.split(',') }),
  );
  return (partition) =>
    kafkaChangelog({ client, topic, partition: own === undefined ? partition : Number(own) });
}

async function fromModule(path: string): Promise<ChangelogOf> {
  const module = (await import(pathToFileURL(resolve(path)).href).catch((cause: unknown) => {
    throw new KeyGroupsError('INVALID', `Could not load ${path}: ${messageOf(cause)}; check the module`, {
      cause,
    });
  })) as { default?: Changelog | ChangelogOf };
  return (partition) => {
    const changelog = typeof module.default === 'function' ? module.default(partition) : module.default;
    if (typeof changelog?.connect === 'function') return changelog;
    ignoreRejection(changelog);
    throw invalid(
      `${path} gave ${describe(changelog)}; make its default export a Changelog, or a function from a partition to one`,
    );
  };
}
