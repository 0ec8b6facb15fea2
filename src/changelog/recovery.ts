import type { CheckpointRecord } from '../checkpoint/checkpoint.js';
import { partitionsOf } from '../checkpoint/changelog-mark.js';
import { filesOf, type HandleRecord } from '../checkpoint/handle.js';
import { readHead } from '../checkpoint/head.js';
import { readCheckpointRecord } from '../checkpoint/read.js';
import { hasCode } from '../base/errors.js';
import { intersect, type KeyGroupRange } from '../key-groups/range.js';
import { cacheNameOf } from '../files/cache-plan.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Log } from './log.js';
import type { Candidate, Piece, Situation } from './plan.js';
import { type MarkedPiece, markedPieces, mayMissDeletes, positionIn, surveyPiece } from './survey.js';

/** Only the latest is used unless it is damaged, and each costs a request. */
const SNAPSHOTS_CONSIDERED = 3;

export interface RecoveryRequest {
  /** The log and the store that the checkpoint was written to. */
  readonly log: Log;
  readonly store: ObjectStore;
  readonly checkpoint: CheckpointRecord | undefined;
  /** Its handles that the backend takes state from. All have changelog marks. */
  readonly sources: readonly HandleRecord[];
  readonly range: KeyGroupRange;
  readonly keyGroups: number;
  readonly cleanStart: boolean;
  readonly adopt: boolean;
  readonly bestEffort: boolean;
  readonly signal: AbortSignal | undefined;
}

/** The ways to one checkpoint's state, less those that have been tried and have failed. */
export class Recovery {
  /** By id. */
  readonly snapshots = new Map<number, CheckpointRecord>();
  /** The first CORRUPT error of a snapshot, and of the log. */
  snapshotDamage: unknown;
  logDamage: unknown;
  /** Whether replaying the whole log took so long that tombstones may have gone meanwhile. */
  tooSlow = false;
  readonly #request: RecoveryRequest;
  readonly #marked: readonly MarkedPiece[];

  private constructor(request: RecoveryRequest) {
    this.#request = request;
    this.#marked = markedPieces(request.sources, request.range);
  }

  static async begin(request: RecoveryRequest): Promise<Recovery> {
    const recovery = new Recovery(request);
    if (request.checkpoint && request.sources.length > 0) await recovery.#findSnapshots(request.checkpoint);
    return recovery;
  }

  ruleOut(snapshotId: number, damage: unknown): void {
    this.snapshots.delete(snapshotId);
    this.snapshotDamage ??= damage;
  }

  /** Looks at the log as it is now. `cached` names the files in the local cache. */
  async situation(cached: readonly string[]): Promise<Situation> {
    const { log, sources, cleanStart, adopt, bestEffort } = this.#request;
    const committed = sources.length > 0;
    const pieces = committed ? await this.#committedPieces() : await this.#blankPieces();
    const snapshots: Candidate[] = [];
    for (const snapshot of this.snapshots.values())
      snapshots.push(await this.#candidate(snapshot, pieces, new Set(cached)));
    const complete = !this.tooSlow && this.#marked.every(({ mark }) => mark.complete);
    const { compaction } = log;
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
    const { store, signal } = this.#request;
    if (checkpoint.snapshotId === undefined) this.snapshots.set(checkpoint.id, checkpoint);
    const earlier = ((await readHead(store, signal))?.checkpoints ?? [])
      .filter(({ id, snapshotId }) => id < checkpoint.id && snapshotId === undefined)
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
      const piece = await surveyPiece(this.#request.log, marked, this.#request.signal);
      pieces.push(this.logDamage ? { ...piece, rewritten: true } : piece);
    }
    return pieces;
  }

  async #blankPieces(): Promise<Piece[]> {
    const { log, range, keyGroups, signal } = this.#request;
    const blank = { offset: 0, skip: [], rewritten: false, uncommittedSince: undefined };
    const pieces: Piece[] = [];
    for (const part of partitionsOf(range, log.partitions, keyGroups))
      pieces.push({ ...part, ...blank, log: await log.bounds(part.partition, signal) });
    return pieces;
  }

  async #candidate(
    snapshot: CheckpointRecord,
    pieces: readonly Piece[],
    cached: ReadonlySet<string>,
  ): Promise<Candidate> {
    const { log, range, signal } = this.#request;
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
      mayMissDeletes: await mayMissDeletes(log, pieces, { offsets, cutAt }, signal),
    };
  }
}

/** Only a snapshot by the same writer is known to be an earlier state of the same history. */
function handleFor(snapshot: CheckpointRecord, { mark, position }: MarkedPiece): HandleRecord | undefined {
  return snapshot.handles.find(
    ({ changelog }) => changelog?.writer === mark.writer && positionIn(changelog, position.partition),
  );
}
