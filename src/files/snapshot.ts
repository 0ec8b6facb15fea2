// Takes a backend's snapshots: keeps the files of its shards' cuts, waits for a turn, and uploads what the store lacks.
import { untilAborted } from '../base/abort.js';
import { KeyGroupsError } from '../base/errors.js';
import { inTaskGroup } from '../base/task-group.js';
import type { HandleRecord } from '../format/handle.js';
import { type Head, readHead, readHeadRecord, retains } from '../format/head.js';
import { Liveness } from '../format/liveness.js';
import { epochOf } from '../format/objects.js';
import type { ObjectStore } from '../store/object-store.js';
import type { FileCache } from './cache.js';
import { type Cut, filesIn } from './cut.js';
import { newUpload, type Upload, type UploadedShards } from './upload.js';

/**
 * An option of `snapshot` that only `job.checkpoint` gives. It is called with the handle that the snapshot expects
 * to resolve to, before the store has answered, so that the job can write the checkpoint's record meanwhile.
 */
export const ON_DRAFT = Symbol('onDraft');
export interface DraftOptions {
  [ON_DRAFT]?: (handle: HandleRecord) => void;
}

/** A backend's part of a checkpoint. */
interface Share {
  readonly id: number;
  readonly storeId: string | null;
  readonly handles: readonly Pick<HandleRecord, 'shards'>[];
}

export interface CachedSnapshot {
  readonly checkpointId: number;
  status: 'waiting' | 'uploading' | 'uploaded' | 'committed';
}

interface Snapshot extends CachedSnapshot {
  readonly cuts: readonly Cut[];
  /** Either ends its wait for a turn to upload. */
  turn?: { start(): void; refuse(error: Error): void };
}

/** Two, so that one snapshot that hangs holds up no other. The rest wait, and reuse what these uploaded. */
const UPLOADING = 2;
const MAX_WAITING = 100;
/** Waiting snapshots may keep as many bytes of outdated files as the newest has in all, and at least this. */
const MIN_OUTDATED_BYTES = 8 * 2 ** 20;
/** How many uploaded snapshots are kept in case a commit of theirs is on its way. */
const UNCOMMITTED_KEPT = 2;

/** Takes a backend's snapshots, and keeps the files of the recent ones in the local cache. */
export class Snapshotter {
  readonly #store: ObjectStore;
  readonly #cache: FileCache;
  #restored: readonly string[];
  #recent: Snapshot[] = [];
  /** What was restored, and then the last snapshot, unless that is unfinished or its id was used before. */
  #previous: Share | undefined;
  #highestId = 0;
  #taken = 0;
  /** Under the last head that was seen. It may take a `Share` on trust, which `#read` never does. */
  #seen: Liveness | undefined;
  #read: Liveness | undefined;

  /** The cache holds the files of the restored checkpoint, and keeps them until a later one is committed. */
  constructor(
    store: ObjectStore,
    cache: FileCache,
    opened: { head: Head | undefined; checkpoint: Share | undefined },
  ) {
    this.#seen = opened.head && new Liveness(opened.head);
    this.#previous = opened.checkpoint;
    this.#store = store;
    this.#cache = cache;
    this.#restored = this.#cache.names;
    cache.pin(() => [...this.#restored, ...filesIn(this.#recent.flatMap(({ cuts }) => cuts)).keys()]);
  }

  /** Call it at the barrier, with each shard's cut. All the rest happens after the barrier. */
  async take(
    checkpointId: number,
    cuts: readonly Cut[],
    signal: AbortSignal | undefined,
    onDraft?: (draft: UploadedShards) => void,
  ): Promise<UploadedShards> {
    // 1. Pin the files of the cuts.
    const snapshot: Snapshot = { checkpointId, cuts, status: 'waiting' };
    this.#recent.push(snapshot);
    const previous = this.#previous;
    const isNewId = checkpointId > this.#highestId;
    this.#highestId = Math.max(checkpointId, this.#highestId);
    this.#previous = undefined;
    const taken = ++this.#taken;
    try {
      // 2. After the barrier, wait until the store has room for another upload.
      const turn = new Promise<void>((start, refuse) => (snapshot.turn = { start, refuse }));
      queueMicrotask(() => this.#giveTurns());
      await untilAborted(turn, signal);
      const uploaded = await this.#upload(snapshot, previous, signal, onDraft);
      snapshot.status = 'uploaded';
      if (isNewId && taken === this.#taken)
        this.#previous = { id: checkpointId, storeId: uploaded.storeId, handles: [uploaded] };
      return uploaded;
    } finally {
      if (isUnfinished(snapshot)) this.#recent = this.#recent.filter((other) => other !== snapshot);
      this.#giveTurns();
      this.#prune();
    }
  }

  confirm(checkpointId: number): void {
    this.#markCommitted((id) => id === checkpointId);
    this.#prune();
  }

  /** Snapshots get their turns in order. When too much waits, the oldest gives way. */
  #giveTurns(): void {
    const waiting = this.#recent.filter(({ status }) => status === 'waiting');
    const uploading = this.#recent.filter(({ status }) => status === 'uploading');
    for (const next of waiting.splice(0, UPLOADING - uploading.length)) {
      next.status = 'uploading';
      next.turn?.start();
    }
    while (waiting.length > MAX_WAITING || keepTooMuch(waiting)) {
      const oldest = waiting.shift()!;
      const message = `The store is too far behind, so snapshot ${oldest.checkpointId} gave way to later ones; wait for those`;
      oldest.turn?.refuse(new KeyGroupsError('SUPERSEDED', message));
    }
  }

  #upload(
    { checkpointId, cuts }: Snapshot,
    previous: Share | undefined,
    signal: AbortSignal | undefined,
    onDraft: ((draft: UploadedShards) => void) | undefined,
  ): Promise<UploadedShards> {
    return inTaskGroup(signal, async (group) => {
      const upload = newUpload(this.#store, this.#cache, checkpointId, cuts, group);
      const guess = this.#seen && trusting(this.#seen, previous);
      // 3. Ask the head what is still in the store. What we uploaded earlier may have been collected.
      const latest = group.run(() => this.#readLiveness(checkpointId, previous, upload, group.signal));
      // 4. Upload the new bytes. Under the same job the answer seldom matters, so they do not wait for it.
      const isSteady =
        guess && epochOf(guess.head.id) === epochOf(checkpointId) && upload.isIncremental(guess);
      const draft = await upload.send(isSteady ? guess : await latest);
      onDraft?.(draft);
      await upload.landed();
      // 5. Upload whatever the head says is gone. The result rests on that answer alone, never on the guess.
      const uploaded = await upload.send(await latest);
      await upload.landed();
      return uploaded;
    });
  }

  /**
   * In a steady job this reads one small head, and no checkpoint's record, which grows with all the backends.
   * Neither shortcut is needed for safety: the commit checks every object against what the job itself knows.
   */
  async #readLiveness(
    checkpointId: number,
    previous: Share | undefined,
    upload: Upload,
    signal: AbortSignal,
  ): Promise<Liveness | undefined> {
    const store = this.#store;
    // If there is a head above the one just below our id, this snapshot cannot be committed anyway.
    const head = (await readHeadRecord(store, checkpointId - 1, signal)) ?? (await readHead(store, signal));
    let liveness = head && trusting(new Liveness(head, this.#read), previous);
    if (liveness && !upload.isIncremental(liveness))
      liveness = this.#read = await Liveness.latest(store, this.#read, signal, head);
    this.#markCommitted((id) => retains(liveness?.head, id));
    return (this.#seen = liveness);
  }

  #markCommitted(isCommitted: (checkpointId: number) => boolean): void {
    for (const snapshot of this.#recent) {
      if (snapshot.status !== 'uploaded' || !isCommitted(snapshot.checkpointId)) continue;
      snapshot.status = 'committed';
      this.#restored = [];
    }
  }

  #prune(): void {
    this.#recent = snapshotsToKeep(this.#recent);
    void this.#cache.prune();
  }
}

/**
 * Takes it that a retained checkpoint with the share's id holds that share. That is wrong only if the id was also
 * given to another backend of the same key groups. The commit then refuses our next snapshot, and the one after
 * it finds that id unretained, and reads the records.
 */
function trusting(liveness: Liveness, share: Share | undefined): Liveness {
  return share?.storeId === liveness.head.storeId ? liveness.knowing(share.id, share.handles) : liveness;
}

function keepTooMuch(waiting: readonly Snapshot[]): boolean {
  const bytesOf = (snapshots: readonly Snapshot[]): number =>
    [...filesIn(snapshots.flatMap(({ cuts }) => cuts)).values()].reduce((sum, size) => sum + size, 0);
  const newest = bytesOf(waiting.slice(-1));
  return bytesOf(waiting) - newest > Math.max(newest, MIN_OUTDATED_BYTES);
}

function isUnfinished({ status }: CachedSnapshot): boolean {
  return status === 'waiting' || status === 'uploading';
}

/** Of snapshots in the order they were taken, those that a restart or an upload may still need. */
export function snapshotsToKeep<T extends CachedSnapshot>(snapshots: readonly T[]): T[] {
  const committed = snapshots.findLast((snapshot) => snapshot.status === 'committed');
  const candidates = snapshots
    .filter(
      ({ status, checkpointId }) => status === 'uploaded' && checkpointId > (committed?.checkpointId ?? -1),
    )
    .slice(-UNCOMMITTED_KEPT);
  return snapshots.filter(
    (snapshot) => isUnfinished(snapshot) || snapshot === committed || candidates.includes(snapshot),
  );
}
