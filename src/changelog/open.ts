// Where a changelog plugs into a backend: connect, restore key groups (restore.ts), and start writing them (writer.ts).
// In this folder, "log" means only RocksDB's write-ahead log.
import { createHash, randomBytes } from 'node:crypto';
import * as v from 'valibot';
import { invalid } from '../base/errors.js';
import { Flag, type Schemas } from '../base/options.js';
import type { Cleanup } from '../base/task-group.js';
import { CHANGELOG_ID, partitionsOf } from '../format/handle.js';
import type { Head } from '../format/head.js';
import type { ChangelogReport } from '../shards/report.js';
import type { StateCatalog } from '../state/catalog.js';
import type { ObjectStore } from '../store/object-store.js';
import { Connection } from './connection.js';
import { lengthOfAll } from './plan.js';
import { type Replayed, restore, type RestoreRequest, type SnapshotOpener } from './restore.js';
import type { Changelog, ChangelogOptions } from './types.js';
import { ChangelogWriter } from './writer.js';

export interface ChangelogSettings {
  readonly changelog: Changelog | undefined;
  readonly fromChangelog: Changelog | undefined;
  readonly adopt: boolean;
  readonly bestEffort: boolean;
}

export const ChangelogSchema = v.custom<Changelog>(
  (given) => typeof (given as Changelog | undefined)?.connect === 'function',
  'a Changelog, such as fileChangelog(path)',
);

export const CHANGELOG_OPTIONS = {
  changelog: v.optional(ChangelogSchema),
  fromChangelog: v.optional(ChangelogSchema),
  adoptChangelog: Flag,
  bestEffort: Flag,
} satisfies Schemas<ChangelogOptions>;

/** Takes options that have passed `CHANGELOG_OPTIONS`. Undefined if they name no changelog. */
export function checkChangelogOptions(options: ChangelogOptions): ChangelogSettings | undefined {
  const { changelog, fromChangelog, adoptChangelog: adopt = false, bestEffort = false } = options;
  if (adopt && !changelog)
    throw invalid('adoptChangelog needs a changelog; pass the one to adopt as changelog');
  return changelog || fromChangelog ? { changelog, fromChangelog, adopt, bestEffort } : undefined;
}

interface ConnectRequest
  extends
    ChangelogSettings,
    Pick<RestoreRequest, 'layout' | 'checkpoint' | 'sources' | 'keyGroups' | 'signal'> {
  /** The backend's own store, and its head. */
  readonly store: ObjectStore;
  readonly job: Head | undefined;
  readonly dir: string;
  readonly operator: string;
  readonly memoryBytes: number;
}

/** A writer for the backend's own changelog, which has yet to be given any key groups. */
export async function connectWriter(
  changelog: Changelog,
  request: ConnectRequest,
  cleanup: Cleanup,
): Promise<ChangelogWriter> {
  const { job, store, layout, operator, keyGroups, checkpoint, sources, adopt, signal } = request;
  if (!job)
    throw invalid(`${store.location} has no job yet; call openJob before opening a backend with a changelog`);
  const proposed = newChangelogId(keyGroups, job.storeId, operator);
  const own = await Connection.open(changelog, proposed, signal);
  cleanup.defer(() => own.close());
  const adoptedEarlier =
    checkpoint?.storeId === job.storeId &&
    checkpoint.handles.some((handle) => handle.operator === operator && handle.changelog?.log === own.id);
  checkOwner(own, proposed, adoptedEarlier || (adopt && sources.length === 0));
  const writer = new ChangelogWriter(own, layout, { ...request, local: layout.local, storeId: job.storeId });
  cleanup.defer(() => writer.close());
  return writer;
}

/**
 * Restores key groups from a snapshot and the records after it, and has the writer take them on. `catalog` is set
 * after an inexact replay, whose states may be ones that no handle lists.
 */
export async function restoreWithChangelog<S>(
  request: RestoreRequest & ChangelogSettings,
  writer: ChangelogWriter | undefined,
  open: SnapshotOpener<S>,
): Promise<{ shards: S; report: ChangelogReport; catalog: StateCatalog | undefined }> {
  const { fromChangelog, sources, ranges, signal } = request;
  await writer?.willGain(ranges, signal);

  // 1. Open a snapshot, and replay the committed records that follow it.
  const other =
    fromChangelog && sources.length > 0 ? await Connection.open(fromChangelog, undefined, signal) : undefined;
  const source = other ?? writer?.connection;
  const replayed = await restore(request, source, open).finally(() => other?.close());

  // 2. Start writing, and trim the records that were never committed. No earlier step appends any of these keys.
  const start = performance.now();
  const recordsTrimmed = writer ? await startWriting(request, writer, source!, replayed) : 0;
  const { shards, plan, records: recordsReplayed, replayMs, catalog } = replayed;
  const ms = { replay: replayMs, trim: performance.now() - start };
  return {
    shards,
    catalog,
    report: { snapshotId: plan.snapshotId, exact: plan.exact, recordsReplayed, recordsTrimmed, ms },
  };
}

/** Resolves to the number of records that it trimmed. */
async function startWriting(
  { ranges, keyGroups, sources, meter, signal }: RestoreRequest,
  writer: ChangelogWriter,
  source: Connection,
  { plan, survey }: Replayed<unknown>,
): Promise<number> {
  const own = writer.connection;
  // The survey only applies if we write where we read: the same changelog, with each key in the same partition.
  const continues =
    own.id === source.id &&
    sources.every(({ changelog }) => changelog?.log === own.id && changelog?.partitions === own.partitions);
  const continued = continues ? survey : undefined;
  const spans = continued ? [...plan.trim] : [];

  // Start from the end that the earliest survey of a partition saw. The writer then meets any later record
  // as a gap, and reads it. If it started from today's end, such a record would be taken for committed.
  const offsets = new Map<number, number>();
  for (const { partition, range } of partitionsOf(ranges, own.partitions, keyGroups)) {
    const surveyed = continued?.pieces.find((piece) => piece.partition === partition)?.bounds;
    const start = offsets.get(partition) ?? (surveyed ?? (await own.bounds(partition, signal))).end;
    // Where it writes already, it has met the records since then before these keys were ready.
    const end = writer.offsetIn(partition);
    if (end === undefined) offsets.set(partition, start);
    else if (start < end) spans.push({ partition, range, start, end });
  }
  writer.extend(offsets);
  if (ranges.length > 0) writer.complete &&= plan.complete && continued !== undefined;
  return writer.trim(spans, !continued?.committed, signal, meter.progress('trim', lengthOfAll(spans)));
}

// A changelog's id, as 32 hex digits:
//
//   | key groups: 4 | hash of the store's id and the operator that first used it: 14 | random: 14 |
//
// The random part tells a changelog from one that was made again in the same place.

function newChangelogId(keyGroups: number, storeId: string, operator: string): string {
  const owner = createHash('sha256').update(`${storeId}/${operator}`).digest('hex').slice(0, 14);
  return keyGroups.toString(16).padStart(4, '0') + owner + randomBytes(7).toString('hex');
}

/**
 * Refuses to write to another job's or operator's changelog, since we would trim and truncate its records.
 * `proposed` is an id made for this job and operator. A changelog that was `adopted`, now or earlier, has
 * another owner in its id, and only needs the same number of key groups.
 */
function checkOwner({ id, location }: Connection, proposed: string, adopted: boolean): void {
  if (typeof id !== 'string' || !CHANGELOG_ID.test(id))
    throw invalid(`connect of ${location} gave no valid id; make it keep the first one that it is given`);
  const keyGroups = Number.parseInt(id.slice(0, 4), 16);
  if (id.slice(0, 4) !== proposed.slice(0, 4))
    throw invalid(`${location} was written with ${keyGroups} key groups; use a new changelog`);
  if (adopted || id.slice(4, 18) === proposed.slice(4, 18)) return;
  throw invalid(
    `${location} belongs to another store or operator; give each a changelog of its own. To read it, pass ` +
      'it as fromChangelog. If its store is gone, delete it or set adoptChangelog',
  );
}
