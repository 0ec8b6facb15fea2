// Finds the store and the checkpoint that were typed. The library reads a missing store as an empty one,
// which suits a new job; here it is a mistake, and gets a message that names the cause.
import { readdir, stat } from 'node:fs/promises';
import { basename, dirname, isAbsolute, join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import pLimit from 'p-limit';
import type { StoredCheckpoint } from '../admin/stored-rows.js';
import { invalid, KeyGroupsError, describe, messageOf } from '../base/errors.js';
import { ignoreRejection } from '../base/user-code.js';
import { fileChangelog } from '../changelog/file-changelog.js';
import type { Changelog } from '../changelog/types.js';
import { type CheckpointRecord, operatorsOf, unknownOperator } from '../format/checkpoint.js';
import { findCheckpoint, readHead, type Head } from '../format/head.js';
import { FOLDERS, idInName } from '../format/objects.js';
import type { KafkaClient } from '../kafka/client/types.js';
import { storedSource } from '../kafka/stored-job.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Context, StoreOptions } from './define.js';
import {
  choosePartitions,
  CONCURRENT_READS,
  findPartitions,
  holdsStore,
  type Located,
  type Place,
} from './partitions.js';

/** How many entries of a folder are tried when looking for the store that was meant. */
const MAX_NEIGHBOURS = 100;

/** The store itself, or else the partitions of the Kafka job under it. Each has heads or checkpoints. */
export async function locate(location: string, options: StoreOptions, context: Context): Promise<Located> {
  const store = resolveStore(location);
  if (await holdsStore(store, context.signal)) {
    if (options.partition === undefined && options.topic === undefined)
      return { places: [{ store }], lacking: [] };
    throw invalid(`${store.location} is one store, with no partitions; leave out --partition and --topic`);
  }
  const partitions = await findPartitions(store, context.signal);
  if (partitions.length === 0) throw await noStore(store);
  const located = choosePartitions(store, partitions, options);
  if (located.lacking.length > 0) {
    context.terminal.note(
      `${store.location} lacks partition ${located.lacking.join(', ')} of its job; unless the job has never run there, put it back from a backup`,
    );
  }
  return located;
}

export async function locateHead(store: ObjectStore, signal: AbortSignal): Promise<Head> {
  const head = await readHead(store, signal);
  if (!head) throw await noStore(store);
  return head;
}

export async function locateCheckpoint(
  store: ObjectStore,
  id: number | undefined,
  signal: AbortSignal,
): Promise<{ head: Head; checkpoint: CheckpointRecord }> {
  const { head, checkpoint } = await findCheckpoint(store, id, signal);
  if (!head || !checkpoint) throw noCheckpoint(store);
  return { head, checkpoint };
}

export type PlacedCheckpoint = Place & StoredCheckpoint;

/** The chosen checkpoint of each place, with its changelogs. */
export async function locateCheckpoints(
  places: readonly Place[],
  options: StoreOptions,
  signal: AbortSignal,
): Promise<PlacedCheckpoint[]> {
  const changelogsOf = await openChangelogs(options.changelog);
  return pLimit(CONCURRENT_READS).map(places, async (place) => {
    const { checkpoint } = await locateCheckpoint(place.store, options.checkpoint, signal);
    return { ...place, checkpoint, changelogs: changelogsOf(checkpoint), signal };
  });
}

/** For commands that read a checkpoint's state. Its snapshot never stands in for a light one unasked. */
export function assertReadable({ partition, checkpoint, changelogs }: PlacedCheckpoint): void {
  if (checkpoint.snapshotId === undefined || changelogs?.length) return;
  const [of, choice] =
    partition === undefined ? ['', ''] : [` of partition ${partition}`, `--partition ${partition} `];
  throw invalid(
    `Checkpoint ${checkpoint.id}${of} is light, so part of its state is only in a changelog; name that with ` +
      `--changelog, or pass ${choice}--checkpoint ${checkpoint.snapshotId} for its snapshot, which has older state and offsets`,
  );
}

export function noCheckpoint(store: ObjectStore): KeyGroupsError {
  return new KeyGroupsError(
    'NOT_FOUND',
    `The job in ${store.location} has committed no checkpoint yet; try again when it has`,
  );
}

/** The one that was asked for, or else all. */
export function chooseOperators(checkpoint: CheckpointRecord, operator: string | undefined): string[] {
  const operators = operatorsOf(checkpoint.handles);
  if (operator === undefined) return operators;
  if (!operators.includes(operator)) throw unknownOperator(operator, operators);
  return [operator];
}

async function noStore({ location }: ObjectStore): Promise<KeyGroupsError> {
  const fault = isAbsolute(location) ? await explainDirectory(location) : explainPrefix(location);
  return new KeyGroupsError('NOT_FOUND', `${location} ${fault}`);
}

function explainPrefix(location: string): string {
  const inside = (FOLDERS as readonly string[]).includes(basename(location));
  const hint = inside ? `, which may be ${dirname(location)}` : '';
  return `holds no store; check the bucket and give the job's whole prefix${hint}`;
}

async function explainDirectory(path: string): Promise<string> {
  const exists = await stat(path).catch(() => undefined);
  const parent = dirname(path);
  const meant = (await isStore(parent)) ? [parent] : await storesIn(exists ? path : parent);
  const remedy = meant.length > 0 ? `did you mean ${meant.slice(0, 3).join(' or ')}?` : 'check the path';
  return `${exists ? 'holds no store' : 'does not exist'}; ${remedy}`;
}

async function storesIn(folder: string): Promise<string[]> {
  const paths = (await entriesOf(folder)).slice(0, MAX_NEIGHBOURS).map((entry) => join(folder, entry));
  const found = await Promise.all(paths.map(isStore));
  return paths.filter((_, index) => found[index]);
}

async function isStore(path: string): Promise<boolean> {
  return (await entriesOf(join(path, 'heads'))).some((entry) => idInName(`heads/${entry}`) !== undefined);
}

function entriesOf(folder: string): Promise<string[]> {
  return readdir(folder).catch(() => []);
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
