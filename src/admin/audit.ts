// Reads everything that checkpoints need, and says what is damaged. Nothing here writes.
import pLimit from 'p-limit';
import { hasCode, messageOf } from '../base/errors.js';
import { inTaskGroup } from '../base/task-group.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { objectsOf, type StoredPart, sumOfSizes } from '../format/handle.js';
import { missingObject, readCheckpointRecord, readPart } from '../format/head.js';
import { checkpointName } from '../format/objects.js';
import type { ObjectStore } from '../store/object-store.js';
import { StoredLogs } from './stored-logs.js';

const CONCURRENT_READS = 8;

export interface Damage {
  readonly object: string;
  /** Completes a sentence that starts with the object's name. */
  readonly fault: string;
  /** The ids of those that need the object, rising. */
  readonly checkpoints: readonly number[];
}

export interface Audit {
  /** Those that were asked for, and the snapshots that the light ones among them build on. Rising. */
  readonly ids: readonly number[];
  /** Oldest first. */
  readonly intact: readonly CheckpointRecord[];
  readonly damage: readonly Damage[];
  /** Of the data that the readable records refer to. */
  readonly objects: number;
  readonly bytes: number;
}

export interface AuditOptions {
  readonly signal: AbortSignal;
  onProgress(doneBytes: number, totalBytes: number): void;
}

/** Reads each object once, however many of the checkpoints share it. A failure other than damage is thrown. */
export async function audit(
  store: ObjectStore,
  wanted: readonly number[],
  options: AuditOptions,
): Promise<Audit> {
  const faults = new Map<string, string>();
  const limit = pLimit(CONCURRENT_READS);
  const checkAll = <T>(
    items: Iterable<T>,
    nameOf: (item: T) => string,
    read: (item: T, signal: AbortSignal) => Promise<void>,
  ): Promise<void> =>
    inTaskGroup(options.signal, async (group) => {
      for (const item of items) {
        const check = (): Promise<unknown> =>
          read(item, group.signal).catch((error: unknown) =>
            faults.set(nameOf(item), faultIn(store, nameOf(item), error)),
          );
        void group.run(() => limit(check));
      }
    });

  const found = new Map<number, CheckpointRecord>();
  const readRecord = async (id: number, signal: AbortSignal): Promise<void> => {
    const record = await readCheckpointRecord(store, id, signal);
    if (!record) throw missingObject(store, checkpointName(id));
    found.set(id, record);
  };
  await checkAll(wanted, checkpointName, readRecord);
  const snapshots = new Set([...found.values()].flatMap(({ snapshotId }) => snapshotId ?? []));
  for (const id of wanted) snapshots.delete(id);
  await checkAll(snapshots, checkpointName, readRecord);
  const ids = [...wanted, ...snapshots].sort((a, b) => a - b);

  const parts = objectsOf([...found.values()].flatMap((record) => record.handles));
  const bytes = sumOfSizes(parts.values());
  let done = 0;
  const nameOfPart = (part: StoredPart): string => part.object;
  const logs = new StoredLogs([...found.values()]);
  await checkAll(parts.values(), nameOfPart, async (part, signal) => {
    for await (const chunk of logs.reading(part, readPart(store, part, { signal })))
      options.onProgress((done += chunk.length), bytes);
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

/** What a CORRUPT error says of an object, without the name, the store and the remedy. Any other is rethrown. */
export function faultIn(store: ObjectStore, name: string, error: unknown): string {
  if (!hasCode(error, 'CORRUPT')) throw error;
  return messageOf(error)
    .replace(`${name} in ${store.location} `, '')
    .replace(`${name} is missing from ${store.location}`, 'is missing')
    .replace(/; [^;]*$/, '');
}
