// Where a changelog plugs into `openBackend`. In this folder, "log" means only RocksDB's write-ahead log.
//
//   restore/   finds a snapshot and the records after it that give a checkpoint's state, and replays them
//   write/     sends a running backend's changes, and truncates what no checkpoint needs
//   file/      the changelog in a directory
import type { Cleanup } from '../base/task-group.js';
import { invalid } from '../base/errors.js';
import { partitionsOf } from '../format/handle.js';
import type { Head } from '../format/head.js';
import type { ChangelogReport } from '../shards/report.js';
import type { StateCatalog } from '../state/catalog.js';
import type { ObjectStore } from '../store/object-store.js';
import { Connection } from './connection.js';
import { checkOwner, newChangelogId } from './identity.js';
import type { ChangelogSettings } from './options.js';
import { lengthOfAll } from './restore/plan.js';
import {
  type Replayed,
  restore,
  type RestoreRequest,
  type Shards,
  type SnapshotOpener,
} from './restore/restore.js';
import type { Changelog } from './types.js';
import { ChangelogWriter } from './write/writer.js';

interface Request extends RestoreRequest, ChangelogSettings {
  /** The backend's own store, and its head. */
  readonly store: ObjectStore;
  readonly job: Head | undefined;
  readonly dir: string;
  readonly operator: string;
  readonly memoryBytes: number;
  readonly cleanup: Cleanup;
}

/** What a changelog adds to a backend. */
export interface OpenChangelog {
  /** Undefined if the changelog was only read. */
  readonly writer: ChangelogWriter | undefined;
  readonly report: ChangelogReport;
  /** Set after an inexact replay, whose states may be ones that no handle lists. */
  readonly catalog: StateCatalog | undefined;
}

export async function openWithChangelog<S extends Shards>(
  request: Request,
  open: SnapshotOpener<S>,
): Promise<{ shards: S; changelog: OpenChangelog }> {
  const { changelog, fromChangelog, sources, signal, cleanup } = request;

  // 1. Connect to the changelog to write, and to the one to restore from if that is another.
  const own = changelog && (await connectOwn(changelog, request));
  const other =
    sources.length > 0
      ? fromChangelog && (await Connection.open(fromChangelog, undefined, signal))
      : undefined;
  const closeOther = cleanup.defer(() => other?.close());
  const source = other ?? own;

  // 2. Open a snapshot, and replay the committed records that follow it.
  const replayed = await restore(request, source, open);
  await closeOther();

  // 3. Start writing, and trim the records that were never committed. No earlier step appends anything.
  const start = performance.now();
  const writing = own && (await startWriter(request, own, source, replayed));
  const { shards, plan, records: recordsReplayed, replayMs, catalog } = replayed;
  const report = {
    snapshotId: plan.snapshotId,
    exact: plan.exact,
    recordsReplayed,
    recordsTrimmed: writing?.recordsTrimmed ?? 0,
    ms: { replay: replayMs, trim: performance.now() - start },
  };
  return { shards, changelog: { writer: writing?.writer, report, catalog } };
}

async function connectOwn(changelog: Changelog, request: Request): Promise<Connection> {
  const { job, store, operator, keyGroups, checkpoint, sources, adopt, signal, cleanup } = request;
  if (!job)
    throw invalid(`${store.location} has no job yet; call openJob before opening a backend with a changelog`);
  const proposed = newChangelogId(keyGroups, job.storeId, operator);
  const own = await Connection.open(changelog, proposed, signal);
  cleanup.defer(() => own.close());
  const adoptedEarlier =
    checkpoint?.storeId === job.storeId && sources.some((handle) => handle.changelog?.log === own.id);
  checkOwner(own, proposed, adoptedEarlier || (adopt && sources.length === 0));
  return own;
}

async function startWriter(
  request: Request,
  own: Connection,
  source: Connection | undefined,
  { shards, plan, survey }: Replayed<Shards>,
): Promise<{ writer: ChangelogWriter; recordsTrimmed: number }> {
  const { store, job, range, keyGroups, sources, memoryBytes, local, meter, signal, cleanup } = request;
  // The survey only applies if we write where we read: the same changelog, with each key in the same partition.
  const continues =
    own.id === source?.id &&
    sources.every(({ changelog }) => changelog?.log === own.id && changelog?.partitions === own.partitions);
  const continued = continues ? survey : undefined;

  // Start from the end that the earliest survey of a partition saw. The writer then meets any later record
  // as a gap, and reads it. If it started from today's end, such a record would be taken for committed.
  const offsets = new Map<number, number>();
  for (const { partition } of partitionsOf(range, own.partitions, keyGroups)) {
    const surveyed = continued?.pieces.find((piece) => piece.partition === partition)?.bounds;
    offsets.set(partition, (surveyed ?? (await own.bounds(partition, signal))).end);
  }
  const writer = new ChangelogWriter(own, shards.layout, {
    dir: request.dir,
    keyGroups,
    offsets,
    complete: plan.complete && continued !== undefined,
    store,
    storeId: job!.storeId,
    memoryBytes,
    spillDir: local.work,
  });
  cleanup.defer(() => writer.close());
  const spans = continued ? plan.trim : [];
  const advance = meter.progress('trim', lengthOfAll(spans));
  return { writer, recordsTrimmed: await writer.trim(spans, !continued?.committed, signal, advance) };
}
