// Opens parts of a checkpoint in a temporary directory. Nothing here writes to its store or its changelogs.
import type { Backend, BackendOptions } from '../backend/types.js';
import { describe, invalid } from '../base/errors.js';
import { Connection } from '../changelog/connection.js';
import type { Changelog } from '../changelog/types.js';
import { assertSnapshot, type CheckpointRecord } from '../format/checkpoint.js';
import { type HandleRecord, isLight } from '../format/handle.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import type { ObjectStore } from '../store/object-store.js';
import { withScratchBackend } from './scratch-backend.js';

/** A checkpoint, and all that is needed to read it. */
export interface Source {
  readonly store: ObjectStore;
  readonly checkpoint: CheckpointRecord;
  /** Its operators' changelogs, in any order. Only a light checkpoint needs them. */
  readonly changelogs?: readonly Changelog[] | undefined;
  readonly signal: AbortSignal | undefined;
}

export type Reading = Pick<BackendOptions, 'onProgress' | 'lazy'>;

/** The changelog that the handle was written with. Undefined if it had none, or if none is named. */
export async function changelogOf(source: Source, handle: HandleRecord): Promise<Changelog | undefined> {
  const { checkpoint, changelogs = [], signal } = source;
  if (changelogs.length === 0) assertSnapshot(checkpoint);
  if (changelogs.length === 0 || !handle.changelog) return undefined;
  for (const changelog of changelogs) {
    const connection = await Connection.open(changelog, undefined, signal);
    await connection.close();
    if (connection.id === handle.changelog.log) return changelog;
  }
  throw invalid(
    `Operator ${describe(handle.operator)} did not write checkpoint ${checkpoint.id} with ` +
      `${changelogs.map(({ location }) => location).join(' or ')}; name the changelog that it uses`,
  );
}

/**
 * The ranges in which to read a whole handle: one for each shard, which bounds the disk that is needed. A light
 * handle is read in one, because each range would replay the same changelog.
 */
export function piecesOf(handle: HandleRecord): KeyGroupRange[] {
  return isLight(handle) ? [handle.range] : handle.shards.map(({ range }) => range);
}

/** Restores a range of the handle, for as long as `use` runs. With `lazy`, only what is read is fetched. */
export async function withRange<T>(
  source: Source,
  handle: HandleRecord,
  range: KeyGroupRange,
  reading: Reading,
  use: (backend: Backend) => Promise<T>,
): Promise<T> {
  const { store, checkpoint: from, signal } = source;
  const place = { store, from, operator: handle.operator, range, shards: handle.cells, signal };
  // A replay may have to wait for whole files, so they are only held back when there is none.
  const more = isLight(handle)
    ? { fromChangelog: await changelogOf(source, handle) }
    : { lazyTuning: { beforeArrival: () => new Promise(() => {}) } };
  return withScratchBackend({ ...place, ...reading, ...more }, use);
}
