import { hasCode } from '../../base/errors.js';
import { cacheNameOf } from '../../files/cache.js';
import type { LocalDirectory } from '../../files/local-directory.js';
import { type CheckpointRecord, isSnapshot } from '../../format/checkpoint.js';
import { filesOf, partitionsOf, type HandleRecord } from '../../format/handle.js';
import { readCheckpointRecord, readHead } from '../../format/head.js';
import { intersect, type KeyGroupRange } from '../../format/key-groups.js';
import type { ObjectStore } from '../../store/object-store.js';
import type { Connection } from '../connection.js';
import type { Candidate, Piece, Survey } from './plan.js';
import { type MarkedPiece, markedPieces, mayMissDeletes, positionIn, surveyPiece } from './survey-piece.js';

/** Earlier snapshots only stand in for a damaged latest one, and reading each costs a request. */
const SNAPSHOTS_CONSIDERED = 3;

export interface SurveyRequest {
  /** The store that holds the checkpoint. */
  readonly source: ObjectStore;
  readonly local: LocalDirectory;
  readonly checkpoint: CheckpointRecord | undefined;
  /** The checkpoint's handles that own some of the range. */
  readonly sources: readonly HandleRecord[];
  readonly range: KeyGroupRange;
  readonly keyGroups: number;
  readonly cleanStart: boolean;
  readonly adopt: boolean;
  readonly bestEffort: boolean;
  readonly signal: AbortSignal | undefined;
}

/** Gathers what plan.ts decides from, and remembers the damage that earlier attempts of a restore met. */
export class Surveyor {
  /** The snapshots that are not known to be damaged, by id. */
  readonly snapshots = new Map<number, CheckpointRecord>();
  /** The first CORRUPT error of a snapshot, and of the changelog. */
  snapshotDamage: unknown;
  changelogDamage: unknown;
  /** Whether replaying the whole changelog took so long that tombstones may have gone meanwhile. */
  tooSlow = false;
  readonly #request: SurveyRequest;
  readonly #connection: Connection;
  readonly #marked: readonly MarkedPiece[];

  private constructor(request: SurveyRequest, connection: Connection) {
    this.#request = request;
    this.#connection = connection;
    this.#marked = markedPieces(request.sources, request.range);
  }

  /** Every one of `sources` must have a changelog mark. */
  static async begin(request: SurveyRequest, connection: Connection): Promise<Surveyor> {
    const surveyor = new Surveyor(request, connection);
    if (request.checkpoint && request.sources.length > 0) await surveyor.#findSnapshots(request.checkpoint);
    return surveyor;
  }

  ruleOut(snapshotId: number, damage: unknown): void {
    this.snapshots.delete(snapshotId);
    this.snapshotDamage ??= damage;
  }

  /** Looks at the changelog as it is now. */
  async survey(): Promise<Survey> {
    const { local, sources, cleanStart, adopt, bestEffort } = this.#request;
    const committed = sources.length > 0;
    const pieces = committed ? await this.#committedPieces() : await this.#blankPieces();
    const snapshots: Candidate[] = [];
    for (const snapshot of this.snapshots.values())
      snapshots.push(await this.#candidate(snapshot, pieces, new Set(local.cache.names)));
    const complete = !this.tooSlow && this.#marked.every(({ mark }) => mark.complete);
    const { compaction } = this.#connection;
    return {
      now: Date.now(),
      compaction,
      committed,
      complete,
      pieces,
      snapshots,
      cleanStart,
      adopt,
      bestEffort,
    };
  }

  async #findSnapshots(checkpoint: CheckpointRecord): Promise<void> {
    const { source: store, signal } = this.#request;
    if (isSnapshot(checkpoint)) this.snapshots.set(checkpoint.id, checkpoint);
    const earlier = ((await readHead(store, signal))?.checkpoints ?? [])
      .filter((other) => other.id < checkpoint.id && isSnapshot(other))
      .slice(-SNAPSHOTS_CONSIDERED);
    const read = async (id: number): Promise<void> => {
      try {
        const snapshot = await readCheckpointRecord(store, id, signal);
        if (snapshot && this.#marked.every((piece) => handleFor(snapshot, piece)))
          this.snapshots.set(id, snapshot);
      } catch (error) {
        if (!hasCode(error, 'CORRUPT')) throw error;
        this.snapshotDamage ??= error;
      }
    };
    await Promise.all(earlier.map(({ id }) => read(id)));
  }

  async #committedPieces(): Promise<Piece[]> {
    const pieces: Piece[] = [];
    for (const marked of this.#marked) {
      const piece = await surveyPiece(this.#connection, marked, this.#request.signal);
      pieces.push(this.changelogDamage ? { ...piece, rewritten: true } : piece);
    }
    return pieces;
  }

  async #blankPieces(): Promise<Piece[]> {
    const { range, keyGroups, signal } = this.#request;
    const blank = { offset: 0, skip: [], rewritten: false, uncommittedSince: undefined };
    const pieces: Piece[] = [];
    for (const part of partitionsOf(range, this.#connection.partitions, keyGroups))
      pieces.push({ ...part, ...blank, bounds: await this.#connection.bounds(part.partition, signal) });
    return pieces;
  }

  async #candidate(
    snapshot: CheckpointRecord,
    pieces: readonly Piece[],
    cached: ReadonlySet<string>,
  ): Promise<Candidate> {
    const { range, signal } = this.#request;
    const handles = this.#marked.map((piece) => handleFor(snapshot, piece)!);
    const offsets = handles.map(
      ({ changelog }, index) => positionIn(changelog, pieces[index]!.partition)!.offset,
    );
    const cutAt = handles.reduce((earliest, { changelog }) => Math.min(earliest, changelog!.cutAt), Infinity);
    const files = filesOf([...new Set(handles)].flatMap(({ shards }) => shards));
    return {
      id: snapshot.id,
      offsets,
      local: files.every((file) => !intersect(file.range, range) || cached.has(cacheNameOf(file))),
      mayMissDeletes: await mayMissDeletes(this.#connection, pieces, { offsets, cutAt }, signal),
    };
  }
}

/** Only a snapshot by the same writer is known to be an earlier state of the same history. */
function handleFor(snapshot: CheckpointRecord, { mark, position }: MarkedPiece): HandleRecord | undefined {
  return snapshot.handles.find(
    ({ changelog }) => changelog?.writer === mark.writer && positionIn(changelog, position.partition),
  );
}
