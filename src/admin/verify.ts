// Finds damage in a store: `verify` reports it, and `recover` copies what is intact. Both rest on `audit`.
import { hasCode, KeyGroupsError, messageOf } from '../base/errors.js';
import type { Changelog } from '../changelog/types.js';
import { decompress } from '../files/local-files.js';
import { type CheckpointRecord, isSnapshot } from '../format/checkpoint.js';
import { objectsOf, type StoredPart, sumOfSizes, contentOf, type StoredShard } from '../format/handle.js';
import {
  listIds,
  notRetained,
  readHead,
  retains,
  type Head,
  missingObject,
  readCheckpointRecord,
  readPart,
} from '../format/head.js';
import { formatRange } from '../format/key-groups.js';
import { headName, checkpointName } from '../format/objects.js';
import { DEFAULT_RETAIN } from '../job/job.js';
import { gapIn, LogReader, type Writes } from '../rocksdb/write-log.js';
import { DamagedObject, type ObjectStore } from '../store/object-store.js';
import { assertNewStore, copyInto, forEachObject, notEmpty } from './new-store.js';
import { atLatestCommit, changelogOf, type StoredCheckpoint, withHandle } from './stored-rows.js';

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

export interface AuditOptions {
  readonly signal: AbortSignal;
  /** Begins a phase, and returns what is told of each further amount that is done. */
  readonly progress?: (phase: 'Verifying' | 'Copying', totalBytes: number) => (bytes: number) => void;
  /** With none, a light checkpoint's changelog is not checked. */
  readonly changelogsOf?: (checkpoint: CheckpointRecord) => readonly Changelog[];
}

export interface Damage {
  readonly object: string;
  /** Completes a sentence that starts with the object's name. */
  readonly fault: string;
  /** The ids of those that need the object, rising. */
  readonly checkpoints: readonly number[];
}

export interface Verification {
  readonly ok: boolean;
  readonly checkpoints: readonly CheckpointStatus[];
  /** Of the data that the readable records refer to. */
  readonly objects: number;
  readonly bytes: number;
  readonly damage: readonly Damage[];
}

/** Checks the head and the retained checkpoints, or one of them. A job may be running. */
export async function verify(
  store: ObjectStore,
  only: number | undefined,
  options: AuditOptions,
  attemptsLeft: number = ATTEMPTS,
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
    const isFollowed = id === listed.at(-1) && checkpoint.handles[0]!.commits !== undefined;
    const changelogs =
      (snapshotId === undefined && !isFollowed) || broken ? [] : (options.changelogsOf?.(checkpoint) ?? []);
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
  if (checkpoints.length === 0 || checkpoints.some(({ status }) => status !== 'expired'))
    return { ok: damage.length === 0, checkpoints, objects, bytes, damage };
  if (attemptsLeft > 1) return verify(store, only, options, attemptsLeft - 1);
  const message = `The job in ${store.location} expires its checkpoints faster than they can be read; raise its retain`;
  throw new KeyGroupsError('UNAVAILABLE', message);
}

/** Restores a checkpoint through its changelog as a job would, and says what is wrong with its changelog if that fails. */
async function replayFault(stored: StoredCheckpoint): Promise<Damage | undefined> {
  for (const handle of stored.checkpoint.handles) {
    const changelog = (await changelogOf(stored, handle))!;
    try {
      const latest = await atLatestCommit({ ...stored, changelogs: [changelog] });
      await withHandle(latest, handle.commits ? latest.checkpoint.handles[0]! : handle, {}, () => {});
    } catch (error) {
      if (!hasCode(error, 'INEXACT', 'CORRUPT', 'NOT_FOUND')) throw error;
      const fault = `cannot be replayed (${messageOf(error)})`;
      return { object: changelog.location, fault, checkpoints: [stored.checkpoint.id] };
    }
  }
  return undefined;
}

/** The head, or what is wrong with it. */
async function checkHead(
  store: ObjectStore,
  signal: AbortSignal,
): Promise<{ head?: Head | undefined; broken?: { object: string; fault: string } }> {
  try {
    return { head: await readHead(store, signal) };
  } catch (error) {
    const fault = faultIn(error);
    const id = (await listIds(store, 'heads', signal)).at(-1);
    if (id === undefined) return { broken: { object: 'heads/', fault: 'is empty' } };
    return { broken: { object: headName(id), fault } };
  }
}

interface Audit extends Pick<Verification, 'objects' | 'bytes' | 'damage'> {
  /** Those that were asked for, and the snapshots that the light ones among them build on. Rising. */
  readonly ids: readonly number[];
  /** Oldest first. */
  readonly intact: readonly CheckpointRecord[];
}

/**
 * Reads everything that the checkpoints need, each object once, and says what is damaged. A failure other than
 * damage is thrown.
 */
async function audit(store: ObjectStore, wanted: readonly number[], options: AuditOptions): Promise<Audit> {
  const faults = new Map<string, string>();
  const found = new Map<number, CheckpointRecord>();
  const checkRecord = async (id: number, signal: AbortSignal): Promise<void> => {
    try {
      const record = await readCheckpointRecord(store, id, signal);
      if (!record) throw missingObject(store, checkpointName(id));
      found.set(id, record);
    } catch (error) {
      faults.set(checkpointName(id), faultIn(error));
    }
  };
  await forEachObject(wanted, options.signal, checkRecord);
  const snapshots = new Set([...found.values()].flatMap(({ snapshotId }) => snapshotId ?? []));
  for (const id of wanted) snapshots.delete(id);
  await forEachObject(snapshots, options.signal, checkRecord);
  const ids = [...wanted, ...snapshots].sort((a, b) => a - b);

  const parts = objectsOf([...found.values()].flatMap((record) => record.handles));
  const bytes = sumOfSizes(parts.values());
  const onBytes = options.progress?.('Verifying', bytes);
  const logs = new StoredLogs([...found.values()]);
  await forEachObject(parts.values(), options.signal, async (part, signal) => {
    try {
      for await (const chunk of logs.reading(part, readPart(store, part, { signal })))
        onBytes?.(chunk.length);
    } catch (error) {
      faults.set(part.object, faultIn(error));
    }
  });
  for (const record of found.values()) {
    const fault = logs.gapIn(record);
    if (fault) faults.set(checkpointName(record.id), fault);
  }

  const affected = new Map([...faults.keys()].sort().map((name) => [name, [] as number[]]));
  const intact: CheckpointRecord[] = [];
  for (const id of ids) {
    const record = found.get(id);
    const bad = needsOf(record?.snapshotId ?? id, found).filter((name) => faults.has(name));
    for (const name of bad) affected.get(name)!.push(id);
    if (record && bad.length === 0) intact.push(record);
  }
  const damage = [...affected].map(([object, checkpoints]) => ({
    object,
    fault: faults.get(object)!,
    checkpoints,
  }));
  return { ids, intact, damage, objects: parts.size, bytes };
}

/** A checkpoint's record and, if that could be read, its data. */
function needsOf(id: number, found: ReadonlyMap<number, CheckpointRecord>): string[] {
  return [checkpointName(id), ...objectsOf(found.get(id)?.handles ?? []).keys()];
}

/** What a CORRUPT error says is wrong with an object. Any other is rethrown. */
function faultIn(error: unknown): string {
  if (!hasCode(error, 'CORRUPT')) throw error;
  return error instanceof DamagedObject ? error.fault : `cannot be read (${messageOf(error)})`;
}

/** Finds the writes that are missing from checkpoints whose objects all pass their checksums. */
class StoredLogs {
  /** By object, where in its log each part starts. */
  readonly #offsets = new Map<string, number>();
  readonly #writes = new Map<string, readonly Writes[]>();

  constructor(records: readonly CheckpointRecord[]) {
    for (const log of records.flatMap(shardsOf).flatMap((shard) => shard.logs)) {
      let offset = 0;
      for (const part of log.parts) {
        this.#offsets.set(part.object, offset);
        offset += contentOf(part).size;
      }
    }
  }

  /** Passes an object's bytes on. If it is part of a log, notes the writes that it holds. */
  async *reading(part: StoredPart, chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    const offset = this.#offsets.get(part.object);
    if (offset === undefined) return yield* chunks;
    const reader = new LogReader(offset);
    const packed: Buffer[] = [];
    for await (const chunk of chunks) {
      if (part.snappy) packed.push(Buffer.from(chunk));
      else reader.read(chunk);
      yield chunk;
    }
    if (part.snappy) reader.read((await decompress(Buffer.concat(packed))) ?? Buffer.alloc(0));
    this.#writes.set(part.object, reader.writes);
  }

  /** Says which writes the checkpoint lacks, if any. Shards with a log that could not be read are left out. */
  gapIn(record: CheckpointRecord): string | undefined {
    for (const shard of shardsOf(record)) {
      const logged = shard.logs.flatMap((log) => log.parts).map((part) => this.#writes.get(part.object));
      const gap = logged.every((writes) => writes !== undefined) && gapIn(shard, logged.flat());
      if (gap) return `lacks writes ${gap.first} to ${gap.last} of shard ${formatRange(shard.range)}`;
    }
    return undefined;
  }
}

function shardsOf(record: CheckpointRecord): StoredShard[] {
  return record.handles.flatMap((handle) => handle.shards);
}

interface Recovery {
  /** Ids, rising. */
  readonly recovered: readonly number[];
  readonly leftOut: readonly number[];
  readonly damage: readonly Damage[];
  readonly retain: number;
  readonly bytes: number;
}

/**
 * Copies the intact checkpoints that a scan finds, or one of them, into a new store. They are never adopted in
 * place: without a head, nothing says which of them a job may still be deleting.
 */
export async function recover(
  source: ObjectStore,
  target: ObjectStore,
  id: number | undefined,
  options: AuditOptions,
): Promise<Recovery> {
  const { signal } = options;
  // The copy refuses these too, but only after everything has been read.
  if (target.location === source.location) throw notEmpty(target);
  await assertNewStore(target, signal, ['heads']);
  const { head } = await checkHead(source, signal);
  const scanned = (await listIds(source, 'checkpoints', signal)).filter((found) => found === (id ?? found));
  if (scanned.length === 0) {
    const what = id === undefined ? 'any checkpoint' : `checkpoint ${id}`;
    throw new KeyGroupsError(
      'NOT_FOUND',
      `${source.location} has no record of ${what}; \`keygroups verify\` lists what it has`,
    );
  }
  const { ids, intact, damage } = await audit(source, scanned, options);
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
  await copyInto(
    { store: source, signal, onBytes: options.progress?.('Copying', bytes) },
    target,
    intact,
    retain,
  );
  return { recovered, leftOut: ids.filter((found) => !recovered.includes(found)), damage, retain, bytes };
}
