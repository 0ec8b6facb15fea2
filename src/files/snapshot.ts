// Takes a backend's snapshots: cuts its shards, waits for a turn, and uploads what the store lacks.
import { KeyGroupsError } from '../base/errors.js';
import { inTaskGroup } from '../base/task-group.js';
import { type StoredShard, kindOf, type StoredPart, sumOfSizes } from '../format/handle.js';
import { retains } from '../format/head.js';
import { formatRange } from '../format/key-groups.js';
import { Liveness } from '../format/liveness.js';
import { gapIn } from '../rocksdb/write-log.js';
import type { ObjectStore } from '../store/object-store.js';
import { type FileCache } from './cache.js';
import { type Cut, filesIn, localDamage, writesIn, type LocalFile } from './cut.js';
import { Upload } from './upload.js';

interface Snapshot {
  readonly checkpointId: number;
  readonly cuts: readonly Cut[];
  status: CachedSnapshot['status'];
}

/** What a snapshot needs of a shard. */
export interface Cuttable {
  cut(): Cut;
}

export interface UploadedShards {
  readonly storeId: string | null;
  readonly shards: StoredShard[];
  readonly bytesUploaded: number;
}

/** Takes a backend's snapshots, and keeps the files of the recent ones in the local cache. */
export class Snapshotter {
  readonly #store: ObjectStore;
  readonly #cache: FileCache;
  readonly #shards: () => readonly Cuttable[];
  readonly #queue = new UploadQueue();
  #restored: readonly string[];
  #recent: Snapshot[] = [];
  #liveness: Liveness | undefined;

  /** The cache holds the files of the restored checkpoint, and keeps them until a later one is committed. */
  constructor(store: ObjectStore, cache: FileCache, shards: () => readonly Cuttable[]) {
    this.#store = store;
    this.#cache = cache;
    this.#shards = shards;
    this.#restored = this.#cache.names;
    cache.pin(() => [...this.#restored, ...filesIn(this.#recent.flatMap(({ cuts }) => cuts)).keys()]);
  }

  /** Makes the cuts before it returns. All the rest happens after the barrier. */
  take(checkpointId: number, signal: AbortSignal | undefined): Promise<UploadedShards> {
    // 1. Cut each shard: hard links to its files, and the lengths of its logs.
    const cuts = this.#shards().map((shard) => shard.cut());
    const snapshot: Snapshot = { checkpointId, cuts, status: 'uploading' };
    this.#recent.push(snapshot);
    // 2. Wait until the store has room for another upload.
    return this.#queue
      .inTurn(snapshot, signal, () => this.#upload(snapshot, signal))
      .finally(() => {
        if (snapshot.status === 'uploading')
          this.#recent = this.#recent.filter((other) => other !== snapshot);
        this.#prune();
      });
  }

  confirm(checkpointId: number): void {
    this.#markCommitted((id) => id === checkpointId);
    this.#prune();
  }

  async #upload(snapshot: Snapshot, signal: AbortSignal | undefined): Promise<UploadedShards> {
    // 3. Ask the head what is still in the store. What we uploaded earlier may have been collected.
    const liveness = await Liveness.latest(this.#store, this.#liveness, signal);
    const head = liveness?.head;
    this.#liveness = liveness;
    this.#markCommitted((id) => retains(head, id));
    // 4. Upload the rest, and prove that no write is missing.
    const uploaded = await inTaskGroup(signal, async (group) => {
      const upload = new Upload(this.#store, this.#cache, snapshot.checkpointId, liveness, group);
      const shards = await Promise.all(snapshot.cuts.map((cut) => storeCut(cut, upload)));
      return { storeId: head?.storeId ?? null, shards, bytesUploaded: upload.bytes };
    });
    snapshot.status = 'uploaded';
    return uploaded;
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
 * New tables are compressed only while they are at most this share of their shard's. Off a whole shard it
 * would take only a tenth, and each restore would pay for the buffers and the decompression.
 */
const INCREMENT_SHARE = 0.5;

/** Uploads what the store lacks of a cut, and proves that the result holds every write before the barrier. */
export async function storeCut(cut: Cut, upload: Upload): Promise<StoredShard> {
  const newTables = cut.tables.filter(({ file }) => file.copies.length === 0);
  const isIncrement = sumOfSizes(newTables) <= INCREMENT_SHARE * sumOfSizes(cut.tables);
  const stored = async <T extends { file: LocalFile; size: number }>({
    file,
    ...rest
  }: T): Promise<Omit<T, 'file'> & { id: string; parts: StoredPart[] }> => {
    const kind = kindOf(rest);
    const parts = await upload.file(file, rest.size, kind, kind === 'log' || isIncrement);
    return { id: file.id, ...rest, parts };
  };
  const [tables, logs] = await Promise.all([
    Promise.all(cut.tables.map(stored)),
    Promise.all(cut.logs.map(stored)),
  ]);

  const logged = logs.flatMap((log) => log.parts).flatMap((part) => writesIn.get(part) ?? []);
  const gap = gapIn(cut, logged);
  if (!gap) return { ...cut, tables, logs };
  throw localDamage(
    `The local logs of shard ${formatRange(cut.range)} have lost writes ${gap.first} to ${gap.last}`,
  );
}

/** Two, so that one snapshot that hangs holds up no other. The rest wait, and reuse what these uploaded. */
const UPLOADING = 2;
const MAX_WAITING = 100;
/** Waiting snapshots may keep as many bytes of outdated files as the newest has in all, and at least this. */
const MIN_OUTDATED_BYTES = 8 * 2 ** 20;

interface Waiting {
  readonly checkpointId: number;
  readonly cuts: readonly Cut[];
  /** Ends the wait, with a turn or with an error. */
  leave(failure?: { error: unknown }): void;
}

/** Gives snapshots their turns to upload, in order. When too much waits, the oldest gives way. */
class UploadQueue {
  readonly #waiting: Waiting[] = [];
  #uploading = 0;

  async inTurn<T>(
    snapshot: Pick<Waiting, 'checkpointId' | 'cuts'>,
    signal: AbortSignal | undefined,
    upload: () => Promise<T>,
  ): Promise<T> {
    if (this.#uploading < UPLOADING) this.#uploading++;
    else await this.#wait(snapshot, signal);
    try {
      return await upload();
    } finally {
      if (this.#waiting[0]) this.#waiting[0].leave();
      else this.#uploading--;
    }
  }

  #wait(snapshot: Pick<Waiting, 'checkpointId' | 'cuts'>, signal: AbortSignal | undefined): Promise<void> {
    signal?.throwIfAborted();
    return new Promise((resolve, reject) => {
      const abort = (): void => waiting.leave({ error: signal?.reason });
      const waiting: Waiting = {
        ...snapshot,
        leave: (failure) => {
          this.#waiting.splice(this.#waiting.indexOf(waiting), 1);
          signal?.removeEventListener('abort', abort);
          if (failure) reject(failure.error);
          else resolve();
        },
      };
      signal?.addEventListener('abort', abort);
      this.#waiting.push(waiting);
      queueMicrotask(() => this.#shed()); // After the barrier.
    });
  }

  #shed(): void {
    while (this.#waiting.length > MAX_WAITING || keepTooMuch(this.#waiting)) {
      const oldest = this.#waiting[0]!;
      const message = `The store is too far behind, so snapshot ${oldest.checkpointId} gave way to later ones; wait for those`;
      oldest.leave({ error: new KeyGroupsError('SUPERSEDED', message) });
    }
  }
}

function keepTooMuch(waiting: readonly Waiting[]): boolean {
  const bytesOf = (snapshots: readonly Waiting[]): number =>
    [...filesIn(snapshots.flatMap(({ cuts }) => cuts)).values()].reduce((sum, size) => sum + size, 0);
  const newest = bytesOf(waiting.slice(-1));
  return bytesOf(waiting) - newest > Math.max(newest, MIN_OUTDATED_BYTES);
}

export interface CachedSnapshot {
  readonly checkpointId: number;
  readonly status: 'uploading' | 'uploaded' | 'committed';
}

/** How many uploaded snapshots are kept in case a commit of theirs is on its way. */
const UNCOMMITTED_KEPT = 2;

/** Of snapshots in the order they were taken, those that a restart or an upload may still need. */
export function snapshotsToKeep<T extends CachedSnapshot>(snapshots: readonly T[]): T[] {
  const committed = snapshots.findLast((snapshot) => snapshot.status === 'committed');
  const candidates = snapshots
    .filter(
      ({ status, checkpointId }) => status === 'uploaded' && checkpointId > (committed?.checkpointId ?? -1),
    )
    .slice(-UNCOMMITTED_KEPT);
  return snapshots.filter(
    (snapshot) => snapshot.status === 'uploading' || snapshot === committed || candidates.includes(snapshot),
  );
}
