// Finds the store and the checkpoint that were typed. The library reads a missing store as an empty one,
// which suits a new job; here it is a mistake, and gets a message that names the cause.
import { readdir, stat } from 'node:fs/promises';
import { basename, dirname, isAbsolute, join } from 'node:path';
import { type CheckpointRecord, operatorsOf } from '../checkpoint/checkpoint.js';
import { type Head, listIds, readHead } from '../checkpoint/head.js';
import { FOLDERS, idInName } from '../checkpoint/names.js';
import { findCheckpoint } from '../checkpoint/read.js';
import { invalid, KeyGroupsError } from '../base/errors.js';
import { unknownOperator } from '../restore/plan.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';

/** How many entries of a folder are tried when looking for the store that was meant. */
const MAX_NEIGHBOURS = 100;

/** A store that has heads or checkpoints, damaged or not. */
export async function locateStore(location: string, signal: AbortSignal): Promise<ObjectStore> {
  const store = resolveStore(location);
  if ((await listIds(store, 'heads', signal)).length > 0) return store;
  if ((await listIds(store, 'checkpoints', signal)).length > 0) return store;
  throw await noStore(store);
}

export async function locateHead(
  location: string,
  signal: AbortSignal,
): Promise<{ store: ObjectStore; head: Head }> {
  const store = resolveStore(location);
  const head = await readHead(store, signal);
  if (!head) throw await noStore(store);
  return { store, head };
}

export async function locateCheckpoint(
  location: string,
  id: number | undefined,
  signal: AbortSignal,
): Promise<{ store: ObjectStore; head: Head; checkpoint: CheckpointRecord }> {
  const store = await locateStore(location, signal);
  const { head, checkpoint } = await findCheckpoint(store, id, signal);
  if (!head || !checkpoint) throw noCheckpoint(store);
  return { store, head, checkpoint };
}

/** For commands that need a checkpoint's files. Its snapshot never stands in for a light one unasked. */
export async function locateSnapshot(
  location: string,
  id: number | undefined,
  signal: AbortSignal,
): Promise<{ store: ObjectStore; checkpoint: CheckpointRecord }> {
  const { store, checkpoint } = await locateCheckpoint(location, id, signal);
  if (checkpoint.snapshotId === undefined) return { store, checkpoint };
  throw invalid(
    `Checkpoint ${checkpoint.id} is light, so part of its state is only in a changelog; ` +
      `pass --checkpoint ${checkpoint.snapshotId} for its snapshot, which has older state and offsets`,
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
