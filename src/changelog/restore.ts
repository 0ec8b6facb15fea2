// Rebuilds a checkpoint's state from a snapshot and the changelog's records after it. It surveys the store and the
// changelog, has plan.ts decide, replays, and proves that the result is exact. It writes to neither.
import { hasCode, KeyGroupsError } from '../base/errors.js';
import { cacheNameOf } from '../files/cache.js';
import { type CheckpointRecord, isSnapshot } from '../format/checkpoint.js';
import type { ChangelogMark, ChangelogPosition, HandleRecord } from '../format/handle.js';
import { filesOf, needsReplay, partitionsOf } from '../format/handle.js';
import { notRetained, readCheckpointRecord, readHead, retains } from '../format/head.js';
import { intersectAll, type KeyGroupRange } from '../format/key-groups.js';
import type { Layout } from '../shards/layout.js';
import type { Meter } from '../shards/report.js';
import { Catalog } from '../state/catalog.js';
import type { ObjectStore } from '../store/object-store.js';
import { replayCommits } from './commits.js';
import type { Connection } from './connection.js';
import type { Candidate, Piece, RecordSpan, ReplayPlan, Survey } from './plan.js';
import { isOverdue, lengthOfAll, planReplay, uncommittedOf } from './plan.js';
import { checksumOf, isIn } from './records.js';
import type { ChangelogRecord, OffsetSpan } from './types.js';

/** A failed attempt rules out a snapshot or the changelog, so only a changelog that keeps changing uses all. */
const ATTEMPTS = 8;
/** Earlier snapshots only stand in for a damaged latest one, and reading each costs a request. */
const SNAPSHOTS_CONSIDERED = 3;

export interface RestoreRequest extends Pick<Survey, 'cleanStart' | 'adopt' | 'bestEffort'> {
  /** The store that holds the checkpoint. */
  readonly source: ObjectStore;
  readonly checkpoint: CheckpointRecord | undefined;
  /** The checkpoint's handles that own some of the ranges. */
  readonly sources: readonly HandleRecord[];
  readonly ranges: readonly KeyGroupRange[];
  readonly layout: Layout;
  readonly keyGroups: number;
  readonly meter: Meter;
  readonly signal: AbortSignal | undefined;
}

/** Adds shards for the ranges to the layout, from a snapshot or else empty. They take the place of any earlier ones. */
export type SnapshotOpener<S> = (snapshot: CheckpointRecord | undefined) => Promise<S>;

export interface Replayed<S> {
  readonly shards: S;
  readonly plan: ReplayPlan;
  /** The survey that the plan was made from. Undefined if the changelog was not needed. */
  readonly survey?: Survey;
  readonly catalog?: Catalog | undefined;
  readonly records: number;
  readonly replayMs: number;
}

/** A piece as its handle records it. */
interface MarkedPiece {
  readonly range: KeyGroupRange;
  readonly mark: ChangelogMark;
  readonly position: ChangelogPosition;
}

export async function restore<S>(
  request: RestoreRequest,
  connection: Connection | undefined,
  open: SnapshotOpener<S>,
): Promise<Replayed<S>> {
  const { checkpoint, sources } = request;
  if (connection && sources.every((handle) => handle.changelog))
    return new Restore(request, connection).run(open);
  // The checkpoint was taken without a changelog, or has nothing for this backend.
  const snapshot = sources.length > 0 ? checkpoint : undefined;
  const plan = { snapshotId: snapshot?.id, replay: [], trim: [], exact: true, complete: false };
  const shards = await open(snapshot);
  if (!connection || !sources.some(needsReplay)) return { shards, plan, records: 0, replayMs: 0 };

  // It stands for a commit that a runtime made after the snapshot.
  const start = performance.now();
  const apply = (rows: readonly ChangelogRecord[]): void =>
    request.layout.write(rows.filter((row) => request.ranges.some((range) => isIn(range, row))));
  const records = await replayCommits(connection, sources[0]!.commits!, apply, request);
  return { shards, plan, records, replayMs: performance.now() - start };
}

/** One restore, which remembers the damage that its earlier attempts met. */
class Restore {
  readonly #request: RestoreRequest;
  readonly #connection: Connection;
  readonly #marked: readonly MarkedPiece[];
  /** The snapshots that are not known to be damaged, by id. */
  readonly #snapshots = new Map<number, CheckpointRecord>();
  /** The first CORRUPT error of a snapshot, and of the changelog. */
  #snapshotDamage: unknown;
  #changelogDamage: unknown;
  /** Whether replaying the whole changelog took so long that tombstones may have gone meanwhile. */
  #tooSlow = false;

  /** Every one of `sources` must have a changelog mark. */
  constructor(request: RestoreRequest, connection: Connection) {
    this.#request = request;
    this.#connection = connection;
    this.#marked = request.sources.flatMap(({ changelog: mark, ranges: held, keyGroups }) =>
      partitionsOf(intersectAll(held, request.ranges), mark!.partitions, keyGroups).map(
        ({ partition, range }) => ({ range, mark: mark!, position: positionIn(mark, partition)! }),
      ),
    );
  }

  async run<S>(open: SnapshotOpener<S>): Promise<Replayed<S>> {
    const { checkpoint, sources } = this.#request;
    const connection = this.#connection;
    if (checkpoint && sources.length > 0) await this.#findSnapshots(checkpoint);
    let replayMs = 0;
    for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
      // 1. Look at the changelog, and choose a snapshot and the records to replay over it.
      const survey = await this.#survey();
      const plan = planReplay(survey);
      if ('fault' in plan) throw await this.#refusal(plan.fault);
      const { snapshotId, exact, replay: spans } = plan;

      // 2. Open the snapshot. If it is damaged, plan again without it.
      let shards: S;
      try {
        shards = await open(snapshotId === undefined ? undefined : this.#snapshots.get(snapshotId));
      } catch (error) {
        if (snapshotId === undefined || !hasCode(error, 'CORRUPT')) throw error;
        this.#snapshots.delete(snapshotId);
        this.#snapshotDamage ??= error;
        continue;
      }

      // 3. Replay.
      const catalog = exact ? undefined : new Catalog(sources);
      const [start, startedAt] = [performance.now(), Date.now()];
      const { records, compacted, damage } = await this.#replay(spans, catalog);
      replayMs += performance.now() - start;
      if (damage && !survey.committed && !survey.bestEffort) throw damage;
      const result = { shards, plan, survey, catalog, records, replayMs };
      if (!exact) return damage ? { ...result, plan: { ...plan, complete: false } } : result;

      // 4. Prove that the replay was exact. If it was not, start again with what we have learned.
      if (damage) {
        this.#changelogDamage = damage;
      } else if (!connection.compaction || spans.length === 0) {
        return result;
      } else {
        // Compaction went on during the replay, and may have removed a record before we read it. So a new
        // survey has to lead to the same snapshot.
        const { tombstoneMs } = connection.compaction;
        this.#tooSlow ||=
          compacted && snapshotId === undefined && isOverdue(startedAt, Date.now(), tombstoneMs);
        const after = await this.#survey();
        const snapshots = after.snapshots.filter(({ id }) => id === snapshotId);
        const again = planReplay({ ...after, snapshots });
        if (!('fault' in again) && again.snapshotId === snapshotId && again.exact)
          return { ...result, plan: again, survey: after };
      }
    }
    const message = `${connection.location} keeps changing under the restore; retry later`;
    throw new KeyGroupsError('UNAVAILABLE', message);
  }

  /**
   * Applies the spans in order, holding one batch at a time. `damage` is the changelog's first CORRUPT error, after
   * which the rest of that span is skipped. No handle lists states that are newer than the checkpoint, so an inexact
   * replay adds what it meets to a `catalog`.
   */
  async #replay(spans: readonly RecordSpan[], catalog: Catalog | undefined) {
    const { layout } = this.#request;
    const advance = this.#request.meter.progress('replay', lengthOfAll(spans));
    const result = { records: 0, compacted: false, damage: undefined as unknown };
    for (const span of spans) {
      try {
        for await (const batch of this.#read(span.partition, span)) {
          const records = batch.records.filter((record) => isIn(span.range, record));
          if (catalog) for (const { key, value } of records) if (value) catalog.addRow(key, value);
          layout.write(records);
          result.records += records.length;
          result.compacted ||= batch.compacted;
          advance(batch.end - batch.start);
        }
      } catch (error) {
        if (!hasCode(error, 'CORRUPT') || layout.damaged) throw error;
        result.damage ??= error;
      }
    }
    return result;
  }

  /** The error for a checkpoint that no plan restores exactly. `fault` is the plan's reason. */
  async #refusal(fault: string): Promise<unknown> {
    const { source, checkpoint, sources, signal } = this.#request;
    const { location } = this.#connection;
    if (!checkpoint || sources.length === 0) {
      const message = `${location} cannot be adopted whole: ${fault}; set bestEffort to take what is left`;
      return new KeyGroupsError('INEXACT', message);
    }
    const head = await readHead(source, signal);
    if (!retains(head, checkpoint.id)) return notRetained(source, checkpoint.id, head);
    if (this.#snapshots.size === 0) {
      const message = `The snapshot of checkpoint ${checkpoint.id} is missing from ${source.location}; restore an earlier checkpoint`;
      return this.#snapshotDamage ?? new KeyGroupsError('CORRUPT', message);
    }
    const snapshotId = Math.max(...this.#snapshots.keys());
    const cause = this.#changelogDamage ?? this.#snapshotDamage;
    return new KeyGroupsError(
      'INEXACT',
      `Checkpoint ${checkpoint.id} cannot be restored exactly from ${location}: ${fault}; restore its ` +
        `snapshot, checkpoint ${snapshotId}, and rewind the sources to that one's offsets, or set bestEffort`,
      { snapshotId, ...(cause ? { cause } : {}) },
    );
  }

  async #findSnapshots(checkpoint: CheckpointRecord): Promise<void> {
    const { source: store, signal } = this.#request;
    if (isSnapshot(checkpoint)) this.#snapshots.set(checkpoint.id, checkpoint);
    const earlier = ((await readHead(store, signal))?.checkpoints ?? [])
      .filter((other) => other.id < checkpoint.id && isSnapshot(other))
      .slice(-SNAPSHOTS_CONSIDERED);
    const read = async (id: number): Promise<void> => {
      try {
        const snapshot = await readCheckpointRecord(store, id, signal);
        if (snapshot && this.#marked.every((piece) => handleFor(snapshot, piece)))
          this.#snapshots.set(id, snapshot);
      } catch (error) {
        if (!hasCode(error, 'CORRUPT')) throw error;
        this.#snapshotDamage ??= error;
      }
    };
    await Promise.all(earlier.map(({ id }) => read(id)));
  }

  /** Looks at the changelog as it is now. */
  async #survey(): Promise<Survey> {
    const { sources, ranges, keyGroups, cleanStart, adopt, bestEffort, signal } = this.#request;
    const { compaction, partitions } = this.#connection;
    const committed = sources.length > 0;
    const pieces: Piece[] = [];
    for (const marked of this.#marked) pieces.push(await this.#surveyPiece(marked));
    for (const part of committed ? [] : partitionsOf(ranges, partitions, keyGroups)) {
      const bounds = await this.#connection.bounds(part.partition, signal);
      pieces.push({ ...part, offset: 0, skip: [], bounds, rewritten: false });
    }
    const snapshots: Candidate[] = [];
    for (const snapshot of this.#snapshots.values()) snapshots.push(await this.#candidate(snapshot, pieces));
    const complete = !this.#tooSlow && this.#marked.every(({ mark }) => mark.complete);
    const settings = { compaction, cleanStart, adopt, bestEffort };
    return { ...settings, now: Date.now(), committed, complete, pieces, snapshots };
  }

  async #surveyPiece({ range, mark, position }: MarkedPiece): Promise<Piece> {
    const connection = this.#connection;
    const { partition, offset, skip, last } = position;
    const isThere = mark.log === connection.id && partition < connection.partitions;
    const bounds = isThere ? await connection.bounds(partition, this.#request.signal) : undefined;
    const piece = { partition, range, offset, skip, bounds, rewritten: this.#changelogDamage !== undefined };
    if (!bounds || offset < bounds.start || offset > bounds.end) return piece;
    if (last && last.start >= bounds.start) piece.rewritten ||= !(await this.#holds(partition, last));
    return { ...piece, uncommittedSince: connection.compaction && (await this.#uncommittedSince(piece)) };
  }

  /** Whether the last committed batch is still there. A changelog that lost its end may have grown again. */
  async #holds(partition: number, last: NonNullable<ChangelogPosition['last']>): Promise<boolean> {
    let checksum = 0;
    try {
      for await (const batch of this.#read(partition, last)) {
        if (batch.compacted) return true; // Compaction changes the checksum, so it proves nothing.
        checksum = checksumOf(batch.records, checksum);
      }
    } catch (error) {
      if (hasCode(error, 'CORRUPT')) return false;
      throw error;
    }
    return checksum === last.crc32;
  }

  /** When the first uncommitted record was appended. If that one is too young to be compacted, all are. */
  async #uncommittedSince(piece: Piece): Promise<number | undefined> {
    for (const { partition, start, end } of uncommittedOf(piece)) {
      if (start < piece.bounds!.start) return -Infinity;
      for await (const batch of this.#read(partition, { start, end })) {
        if (batch.compacted) return -Infinity;
        const first = batch.records.find((record) => isIn(piece.range, record));
        if (first) return first.timestamp;
      }
    }
    return undefined;
  }

  async #candidate(snapshot: CheckpointRecord, pieces: readonly Piece[]): Promise<Candidate> {
    const { ranges, layout } = this.#request;
    const handles = this.#marked.map((piece) => handleFor(snapshot, piece)!);
    const offsets = handles.map(
      ({ changelog }, index) => positionIn(changelog, pieces[index]!.partition)!.offset,
    );
    const cutAt = handles.reduce((earliest, { changelog }) => Math.min(earliest, changelog!.cutAt), Infinity);
    const files = filesOf([...new Set(handles)].flatMap(({ shards }) => shards));
    return {
      id: snapshot.id,
      offsets,
      local: files.every(
        (file) =>
          intersectAll([file.range], ranges).length === 0 || layout.local.cache.has(cacheNameOf(file)),
      ),
      mayMissDeletes: await this.#mayMissDeletes(pieces, offsets, cutAt),
    };
  }

  /** Whether compaction may have removed a tombstone that was appended after a snapshot, cut at these offsets. */
  async #mayMissDeletes(pieces: readonly Piece[], offsets: number[], cutAt: number): Promise<boolean> {
    const { compaction } = this.#connection;
    const limitMs = compaction && Math.max(compaction.lagMs, compaction.tombstoneMs);
    if (limitMs === undefined || !isOverdue(cutAt, Date.now(), limitMs)) return false;
    for (const [index, { partition, offset: end, bounds }] of pieces.entries()) {
      const start = offsets[index]!;
      if (!bounds || start < bounds.start || end > bounds.end) continue; // The plan refuses it anyway.
      for await (const batch of this.#read(partition, { start, end })) if (batch.compacted) return true;
    }
    return false;
  }

  #read(partition: number, span: OffsetSpan): ReturnType<Connection['read']> {
    return this.#connection.read(partition, span, this.#request.signal);
  }
}

/** Only a snapshot by the same writer is known to be an earlier state of the same history. */
function handleFor(snapshot: CheckpointRecord, { mark, position }: MarkedPiece): HandleRecord | undefined {
  return snapshot.handles.find(
    ({ changelog }) => changelog?.writer === mark.writer && positionIn(changelog, position.partition),
  );
}

function positionIn(mark: ChangelogMark | undefined, partition: number): ChangelogPosition | undefined {
  return mark?.positions.find((position) => position.partition === partition);
}
