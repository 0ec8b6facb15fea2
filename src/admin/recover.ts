import { invalid, KeyGroupsError } from '../base/errors.js';
import { isSnapshot } from '../format/checkpoint.js';
import { objectsOf, sumOfSizes } from '../format/handle.js';
import { listIds } from '../format/head.js';
import { DEFAULT_RETAIN } from '../job/job.js';
import type { ObjectStore } from '../store/object-store.js';
import { audit, type Damage } from './audit.js';
import { copyInto } from './copy.js';
import { checkHead } from './verify.js';

export interface RecoverOptions {
  /** Default: every checkpoint that has a record. */
  readonly id: number | undefined;
  readonly signal: AbortSignal;
  onProgress(phase: 'verify' | 'copy', doneBytes: number, totalBytes: number): void;
}

export interface Recovery {
  /** Ids, rising. */
  readonly recovered: readonly number[];
  readonly leftOut: readonly number[];
  readonly damage: readonly Damage[];
  readonly retain: number;
  readonly bytes: number;
}

/**
 * Copies the intact checkpoints that a scan finds into a new store. They are never adopted in place: without
 * a head, nothing says which of them a job may still be deleting.
 */
export async function recover(
  source: ObjectStore,
  target: ObjectStore,
  options: RecoverOptions,
): Promise<Recovery> {
  const { id, signal } = options;
  // The copy refuses these too, but only after everything has been read.
  if (target.location === source.location || (await listIds(target, 'heads', signal)).length > 0) {
    throw invalid(`${target.location} is not an empty store; recover to a new location`);
  }
  const { head } = await checkHead(source, signal);
  const scanned = (await listIds(source, 'checkpoints', signal)).filter((found) => found === (id ?? found));
  if (scanned.length === 0) {
    const what = id === undefined ? 'any checkpoint' : `checkpoint ${id}`;
    throw new KeyGroupsError(
      'NOT_FOUND',
      `${source.location} has no record of ${what}; \`keygroups verify\` lists what it has`,
    );
  }
  const { ids, intact, damage } = await audit(source, scanned, {
    signal,
    onProgress: (done, total) => options.onProgress('verify', done, total),
  });
  if (!intact.some((checkpoint) => checkpoint.id === (id ?? checkpoint.id))) {
    const what = id === undefined ? 'No checkpoint is intact' : `Checkpoint ${id} is damaged`;
    throw new KeyGroupsError(
      'CORRUPT',
      `${what} in ${source.location} (${damage[0]!.object} ${damage[0]!.fault}); \`keygroups verify\` names every object to put back from a backup`,
    );
  }
  const recovered = intact.map((checkpoint) => checkpoint.id);
  const retain = head?.retain ?? Math.max(DEFAULT_RETAIN, intact.filter(isSnapshot).length);
  const bytes = sumOfSizes(objectsOf(intact.flatMap((checkpoint) => checkpoint.handles)).values());
  let done = 0;
  await copyInto(source, target, intact, retain, signal, (size) =>
    options.onProgress('copy', (done += size), bytes),
  );
  return { recovered, leftOut: ids.filter((found) => !recovered.includes(found)), damage, retain, bytes };
}
