import { hasCode, KeyGroupsError, messageOf } from '../base/errors.js';
import type { Changelog } from '../changelog/types.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { listIds, notRetained, readHead, retains, type Head } from '../format/head.js';
import { headName } from '../format/objects.js';
import type { ObjectStore } from '../store/object-store.js';
import { audit, type AuditOptions, type Damage, faultIn } from './audit.js';
import { changelogOf, type Source, withRange } from './source.js';

const ATTEMPTS = 5;

export interface CheckpointStatus {
  readonly id: number;
  /** `expired`: a running job dropped it before all of it was read. */
  readonly status: 'intact' | 'damaged' | 'expired';
  /** Of a light checkpoint that is intact in the store. */
  readonly snapshotId?: number | undefined;
  /** Whether that light checkpoint was also restored from its changelog. */
  readonly replayed?: true | undefined;
}

export interface VerifyOptions extends AuditOptions {
  /** With none, a light checkpoint's changelog is not checked. */
  changelogsOf(checkpoint: CheckpointRecord): readonly Changelog[];
}

export interface Verification {
  readonly ok: boolean;
  readonly checkpoints: readonly CheckpointStatus[];
  readonly objects: number;
  readonly bytes: number;
  readonly damage: readonly Damage[];
}

/** Checks the head and the retained checkpoints, or one of them. A job may be running. */
export async function verify(
  store: ObjectStore,
  id: number | undefined,
  options: VerifyOptions,
): Promise<Verification> {
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const result = await verifyOnce(store, id, options);
    const { checkpoints } = result;
    if (checkpoints.length === 0 || checkpoints.some(({ status }) => status !== 'expired')) return result;
  }
  throw new KeyGroupsError(
    'UNAVAILABLE',
    `The job in ${store.location} expires its checkpoints faster than they can be read; raise its retain`,
  );
}

async function verifyOnce(
  store: ObjectStore,
  only: number | undefined,
  options: VerifyOptions,
): Promise<Verification> {
  const { signal } = options;
  const { head, broken } = await checkHead(store, signal);
  const listed = broken
    ? await listIds(store, 'checkpoints', signal)
    : (head?.checkpoints ?? []).map(({ id }) => id);
  if (only !== undefined && !broken && !listed.includes(only)) throw notRetained(store, only, head);
  const wanted = only === undefined ? listed : [only];
  const { ids, intact, objects, bytes, damage: found } = await audit(store, wanted, options);
  const suspects = [...found];
  const whole = new Map<number, CheckpointStatus>();
  for (const checkpoint of intact) {
    const { id, snapshotId } = checkpoint;
    // A replay finds its snapshot through the head.
    const changelogs = snapshotId === undefined || broken ? [] : options.changelogsOf(checkpoint);
    const replayed = changelogs.length > 0 || undefined;
    const fault = replayed && (await replayFault({ store, checkpoint, changelogs, signal }));
    if (fault) suspects.push(fault);
    else whole.set(id, { id, status: 'intact', snapshotId, replayed });
  }

  // A job deletes only what an acknowledged head has let go of, and an expired checkpoint never returns.
  // So what a head read afterwards still retains was retained throughout, and its damage is real.
  const later = suspects.length > 0 && head ? (await checkHead(store, signal)).head : undefined;
  const stands = (id: number): boolean => !later || retains(later, id);
  const damage = suspects
    .map((suspect) => ({ ...suspect, checkpoints: suspect.checkpoints.filter(stands) }))
    .filter(({ checkpoints }) => checkpoints.length > 0);
  if (broken) damage.unshift({ ...broken, checkpoints: [...ids] });

  const checkpoints = ids.map(
    (id): CheckpointStatus => whole.get(id) ?? { id, status: stands(id) ? 'damaged' : 'expired' },
  );
  return { ok: damage.length === 0, checkpoints, objects, bytes, damage };
}

/** Restores a light checkpoint as a job would, and says what is wrong with its changelog if that fails. */
async function replayFault(source: Source): Promise<Damage | undefined> {
  for (const handle of source.checkpoint.handles) {
    const changelog = (await changelogOf(source, handle))!;
    try {
      await withRange({ ...source, changelogs: [changelog] }, handle, handle.range, {}, async () => {});
    } catch (error) {
      if (!hasCode(error, 'INEXACT', 'CORRUPT', 'NOT_FOUND')) throw error;
      const fault = `cannot be replayed (${messageOf(error)})`;
      return { object: changelog.location, fault, checkpoints: [source.checkpoint.id] };
    }
  }
  return undefined;
}

/** The head, or what is wrong with it. */
export async function checkHead(
  store: ObjectStore,
  signal: AbortSignal,
): Promise<{ head?: Head | undefined; broken?: { object: string; fault: string } }> {
  try {
    return { head: await readHead(store, signal) };
  } catch (error) {
    if (!(error instanceof KeyGroupsError) || error.code !== 'CORRUPT') throw error;
    const id = (await listIds(store, 'heads', signal)).at(-1);
    if (id === undefined) return { broken: { object: 'heads/', fault: 'is empty' } };
    return { broken: { object: headName(id), fault: faultIn(store, headName(id), error) } };
  }
}
