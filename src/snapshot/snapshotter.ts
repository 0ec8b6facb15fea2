import { inTaskGroup } from '../base/task-group.js';
import { type CachedSnapshot, snapshotsToKeep } from '../files/cache-plan.js';
import type { FileCache } from '../files/cache.js';
import { type Cut, filesIn } from '../files/cut.js';
import { Upload } from '../files/upload.js';
import type { StoredShard } from '../format/handle.js';
import { retains } from '../format/head.js';
import { Liveness } from '../format/liveness.js';
import type { Layout } from '../shards/layout.js';
import type { ObjectStore } from '../store/object-store.js';
import { storeCut } from './store-cut.js';
import { UploadQueue } from './upload-queue.js';

interface Snapshot {
  readonly checkpointId: number;
  readonly cuts: readonly Cut[];
  status: CachedSnapshot['status'];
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
  readonly #shards: Layout;
  readonly #queue = new UploadQueue();
  #restored: readonly string[];
  #recent: Snapshot[] = [];
  #liveness: Liveness | undefined;

  /** The cache holds the files of the restored checkpoint, and keeps them until a later one is committed. */
  constructor(store: ObjectStore, shards: Layout) {
    this.#store = store;
    this.#cache = shards.site.cache;
    this.#shards = shards;
    this.#restored = this.#cache.names;
  }

  /** Makes the cuts before it returns. All the rest happens after the barrier. */
  take(checkpointId: number, signal: AbortSignal | undefined): Promise<UploadedShards> {
    // 1. Cut each shard: hard links to its files, and the lengths of its logs.
    const cuts = this.#shards.all.map((shard) => shard.cut());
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

  /** Resolves when the cached files that no snapshot and no shard needs are gone. */
  prune(): Promise<void> {
    this.#prune();
    return this.#cache.pruned();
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
    const cuts = [
      ...this.#recent.flatMap((snapshot) => snapshot.cuts),
      ...this.#shards.all.map((shard) => shard.lastCut),
    ];
    this.#cache.keepOnly([...this.#restored, ...filesIn(cuts).keys()]);
  }
}
