import { untilAborted } from '../../base/abort.js';
import { publish } from '../../base/diagnostics.js';
import { backendClosed, hasCode, KeyGroupsError, typed } from '../../base/errors.js';
import { inTaskGroup } from '../../base/task-group.js';
import type { Layout } from '../../shards/layout.js';
import { MAX_WAITING_CHECKPOINTS } from '../../format/checkpoint.js';
import { type ChangelogMark, partitionsOf } from '../../format/handle.js';
import { readKeyGroup } from '../../format/key-encoding.js';
import { nonce } from '../../format/objects.js';
import type { UploadedShards } from '../../files/upload.js';
import type { ObjectStore } from '../../store/object-store.js';
import type { Connection } from '../connection.js';
import { encodedLength } from '../records.js';
import type { RecordSpan } from '../restore/plan.js';
import { Outbox } from './outbox.js';
import { PartitionWriter, type WriterHost } from './partition-writer.js';
import { repairSpan } from './repair.js';
import { Truncator } from './truncator.js';

const MIN_BATCH_BYTES = 16 * 1024;
const MAX_UNSENT_MEMORY_BYTES = 32 * 2 ** 20;

interface WriterStart {
  readonly dir: string;
  readonly keyGroups: number;
  /** By partition, the changelog's end when the backend was restored. */
  readonly offsets: ReadonlyMap<number, number>;
  /** Whether the changelog will give the restored state, once it is trimmed. */
  readonly complete: boolean;
  readonly store: ObjectStore;
  readonly storeId: string;
  /** The backend's budget. Unsent changes may use an eighth as much again. */
  readonly memoryBytes: number;
  readonly spillDir: string;
}

/** Sends every change in a keyspace to a changelog. partition-writer.ts argues why a replay is exact. */
export class ChangelogWriter implements WriterHost {
  readonly connection: Connection;
  readonly outbox: Outbox;
  readonly batchBytes: number;
  bytesSinceSnapshot = 0;
  readonly #layout: Layout;
  readonly #dir: string;
  readonly #partitions: readonly PartitionWriter[];
  /** By key group, from the start of the range. */
  readonly #partitionOf: PartitionWriter[] = [];
  readonly #truncator: Truncator | undefined;
  readonly #storeId: string;
  readonly #stop = new AbortController();
  #id = nonce();
  #complete: boolean;

  constructor(connection: Connection, layout: Layout, start: WriterStart) {
    this.connection = connection;
    this.#layout = layout;
    this.#dir = start.dir;
    this.#complete = start.complete;
    const parts = partitionsOf(layout.range, connection.partitions, start.keyGroups);
    const partitions = parts.map(({ partition }) => partition);
    this.#truncator = connection.truncates
      ? new Truncator(connection, start.store, partitions, () => this.#id)
      : undefined;
    this.#storeId = start.storeId;
    // Half of the memory is for the batches being filled, and half for those that wait to be sent.
    const halfBytes = Math.min(MAX_UNSENT_MEMORY_BYTES, start.memoryBytes / 8) / 2;
    const share = Math.floor(halfBytes / partitions.length);
    this.batchBytes = Math.min(connection.batchBytes, Math.max(MIN_BATCH_BYTES, share));
    this.outbox = new Outbox(start.spillDir, halfBytes, (error) => this.report(error));
    this.#partitions = parts.map(
      ({ partition, range }) => new PartitionWriter(this, partition, range, start.offsets.get(partition)!),
    );
    for (const writer of this.#partitions) {
      for (let group = writer.range.start; group < writer.range.end; group++) this.#partitionOf.push(writer);
    }
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.#add(key, value, false);
  }

  get stop(): AbortSignal {
    return this.#stop.signal;
  }

  get pendingBytes(): number {
    return this.#partitions.reduce((sum, writer) => sum + writer.openBytes, this.outbox.bytes);
  }

  get needsDrain(): boolean {
    return this.outbox.needsDrain;
  }

  assertDraining(since: number): void {
    for (const partition of this.#partitions) partition.assertDraining(since);
  }

  /**
   * Repairs the keys of these spans of uncommitted records, and resolves to how many there were. It only
   * appends what is committed already, so a crash part of the way changes nothing for the next restore.
   */
  async trim(
    spans: readonly RecordSpan[],
    fromEmpty: boolean,
    signal: AbortSignal | undefined,
    advance: (offsets: number) => void,
  ): Promise<number> {
    let keys = 0;
    for (const span of spans) {
      try {
        const found = await repairSpan(this, span, signal, advance);
        keys += found.keys;
        if (found.compacted && !fromEmpty) this.lostCompleteness();
      } catch (error) {
        if (!hasCode(error, 'CORRUPT') || this.#layout.damaged) throw error;
        this.lostCompleteness(); // Damage to what was never committed must not stop a restore.
      }
    }
    if (keys > 0) await this.#mark(false, signal);
    return keys;
  }

  /**
   * Cuts the changelog and the shards in the same turn, so that they agree. Call it after flushing the keyspace.
   * `snapshot` cuts and uploads the shards; a light checkpoint has none.
   */
  async cut(
    snapshot: ((signal: AbortSignal) => Promise<UploadedShards>) | undefined,
    signal: AbortSignal | undefined,
  ): Promise<UploadedShards & { changelog: ChangelogMark }> {
    const light = !snapshot;
    const [changelog, uploaded] = await inTaskGroup(signal, (group) =>
      Promise.all([
        group.run(() => this.#mark(light, group.signal)),
        snapshot
          ? group.run(() => snapshot(group.signal))
          : { storeId: this.#storeId, shards: [], bytesUploaded: 0 },
      ]),
    );
    this.#truncator?.afterBarrier(light);
    return { ...uploaded, changelog };
  }

  /** Puts a barrier in every partition at once, and resolves when all that came before is acknowledged. */
  async #mark(light: boolean, signal: AbortSignal | undefined): Promise<ChangelogMark> {
    if (this.#partitions.some(({ waitingBarriers }) => waitingBarriers >= MAX_WAITING_CHECKPOINTS))
      throw new KeyGroupsError(
        'UNAVAILABLE',
        `${MAX_WAITING_CHECKPOINTS} checkpoints are waiting for ${this.connection.location}; retry later`,
      );
    const cutAt = Math.max(0, Math.floor(Date.now()));
    if (!light) this.bytesSinceSnapshot = 0;
    // Others may truncate up to the snapshots that they took since our last append.
    const toEnd = !light && this.connection.truncates;
    const barriers = this.#partitions.map(async (partition) => partition.barrier(toEnd));
    // Read the id only now: a barrier seals a batch, which may be dropped, and that changes the id.
    const writer = this.#id;
    const positions = await untilAborted(Promise.all(barriers), signal);
    return {
      log: this.connection.id!,
      partitions: this.connection.partitions,
      // If records were lost while we waited, the loss may lie on either side of the barrier. An id of its own
      // keeps this mark from building on any other, and any other from building on it.
      writer: writer === this.#id ? writer : nonce(),
      light,
      complete: this.#complete,
      cutAt,
      positions,
    };
  }

  /** Drops what is unsent, like every other change since the last checkpoint. The connection stays open. */
  async close(): Promise<void> {
    this.#stop.abort(backendClosed(this.#dir));
    await Promise.all(this.#partitions.map((writer) => writer.close()));
    await this.#truncator?.close();
  }

  load(keys: readonly Uint8Array[]): Promise<void> {
    return this.#layout.load({ keys, runs: [] });
  }

  repair(key: Uint8Array): boolean {
    try {
      this.#add(key, this.#layout.of(readKeyGroup(key)).get(key), true);
      return true;
    } catch (error) {
      if (hasCode(error, 'CLOSED')) return false;
      throw error;
    }
  }

  lostCompleteness(): void {
    this.#complete = false;
  }

  /** Under a new id, no light checkpoint is committed until there is a new snapshot to build on. */
  lostContinuity(): void {
    this.#complete = false;
    this.#id = nonce();
  }

  report(cause: unknown): void {
    const error = typed(cause, `append to ${this.connection.location}`);
    const event = { task: 'changelog', where: this.connection.location, error };
    // Subscribers may use the backend, so they must not run in the middle of a write.
    queueMicrotask(() => publish('keygroups:background-error', event));
  }

  #add(key: Uint8Array, value: Uint8Array | undefined, isRepair: boolean): void {
    try {
      this.#partitionOf[readKeyGroup(key) - this.#layout.range.start]!.add(key, value, isRepair);
      this.bytesSinceSnapshot += encodedLength(key, value);
    } catch (cause) {
      this.lostContinuity();
      this.report(cause);
    }
  }
}
