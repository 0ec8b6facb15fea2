// Sends every change of a backend to a changelog, and marks how far that has come at each barrier.
// partition-writer.ts argues why a replay is exact.
import { randomUUID } from 'node:crypto';
import { rmSync, writeFileSync } from 'node:fs';
import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { crc32 } from '@node-rs/crc32';
import { untilAborted } from '../base/abort.js';
import { publish } from '../base/diagnostics.js';
import { backendClosed, hasCode, KeyGroupsError, typed } from '../base/errors.js';
import { InFlight, inTaskGroup } from '../base/task-group.js';
import type { LocalDirectory } from '../files/local-directory.js';
import type { UploadedShards } from '../files/upload.js';
import { MAX_WAITING_CHECKPOINTS } from '../format/checkpoint.js';
import { type ChangelogMark, partitionsOf } from '../format/handle.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import { readKeyGroup } from '../format/key-encoding.js';
import { nonce } from '../format/objects.js';
import { textOf } from '../format/rows.js';
import type { Layout, Shard } from '../shards/layout.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Connection } from './connection.js';
import { PartitionWriter } from './partition-writer.js';
import type { RecordSpan } from './plan.js';
import { decodeRecords, encodedLength, isIn } from './records.js';
import { Truncator } from './truncator.js';
import type { ChangelogRecord } from './types.js';

const MIN_BATCH_BYTES = 16 * 1024;
const MAX_UNSENT_MEMORY_BYTES = 32 * 2 ** 20;
/** Memory for remembering the keys of one span. A key that is forgotten may be repaired twice, which is harmless. */
const REPAIRED_KEYS_BYTES = 16 * 2 ** 20;

interface WriterStart {
  readonly dir: string;
  readonly keyGroups: number;
  readonly store: ObjectStore;
  readonly storeId: string;
  /** The backend's budget. Unsent changes may use an eighth as much again. */
  readonly memoryBytes: number;
  readonly local: LocalDirectory;
}

export class ChangelogWriter {
  readonly connection: Connection;
  readonly unsent: UnsentBatches;
  bytesSinceSnapshot = 0;
  /** Whether a replay from offset 0 gives the state. Not once compaction has reached a gap before we repaired it. */
  complete = true;
  readonly #layout: Layout;
  readonly #start: WriterStart;
  /** By partition. */
  readonly #writers = new Map<number, PartitionWriter>();
  readonly #closing = new InFlight();
  /** For the batches being filled. As much again is for those that wait to be sent. */
  readonly #memoryBytes: number;
  readonly #truncator: Truncator | undefined;
  readonly #stop = new AbortController();
  #id = nonce();

  constructor(connection: Connection, layout: Layout, start: WriterStart) {
    this.connection = connection;
    this.#layout = layout;
    this.#start = start;
    if (connection.truncates) this.#truncator = new Truncator(connection, start.store, () => this.#id);
    this.#memoryBytes = Math.min(MAX_UNSENT_MEMORY_BYTES, start.memoryBytes / 8) / 2;
    this.unsent = new UnsentBatches(start.local.work, this.#memoryBytes, (error) => this.report(error));
  }

  /** How far it has seen a partition. Undefined if it does not write to it. */
  offsetIn(partition: number): number | undefined {
    return this.#writers.get(partition)?.offset;
  }

  /**
   * Call before the shards hold more key groups. It moves past what their last owner committed to the partitions that
   * it shares with them, since afterwards it would take those records for a stranger's. A gap that it meets on the
   * way is repaired by the next barrier, so no handle with the gained key groups tells a replay to skip it.
   */
  async willGain(ranges: readonly KeyGroupRange[], signal: AbortSignal | undefined): Promise<void> {
    const shared = [...this.#partitionsOf(ranges)].flatMap((partition) => this.#writers.get(partition) ?? []);
    await untilAborted(Promise.all(shared.map((writer) => writer.barrier(true))), signal);
  }

  /** Starts to write to more partitions, each from an offset below which it need not look. */
  extend(offsets: ReadonlyMap<number, number>): void {
    const share = Math.floor(this.#memoryBytes / (this.#writers.size + offsets.size));
    const batchBytes = Math.min(this.connection.batchBytes, Math.max(MIN_BATCH_BYTES, share));
    for (const [partition, offset] of offsets)
      this.#writers.set(partition, new PartitionWriter(this, partition, offset, batchBytes));
  }

  /** Stops writing to the partitions that hold none of these key groups. */
  keepOnly(ranges: readonly KeyGroupRange[]): void {
    const kept = this.#partitionsOf(ranges);
    for (const [partition, writer] of this.#writers)
      if (!kept.has(partition) && this.#writers.delete(partition)) void this.#closing.track(writer.close());
  }

  /** The backend owns other key groups, so its earlier snapshots are nothing to build on. */
  rescaled(): void {
    this.#id = nonce();
  }

  /** Takes a row as it is handed to its shard, or without a value a delete. It never throws. */
  add(key: Uint8Array, value: Uint8Array | undefined, isRepair = false): void {
    try {
      this.#writers.get(this.#partitionOf(key))!.add(key, value, isRepair);
      this.bytesSinceSnapshot += encodedLength(key, value);
    } catch (cause) {
      this.lostContinuity();
      this.report(cause);
    }
  }

  /** Aborts when nothing more is to be sent. */
  get stop(): AbortSignal {
    return this.#stop.signal;
  }

  get pendingBytes(): number {
    return [...this.#writers.values()].reduce((sum, writer) => sum + writer.openBytes, this.unsent.bytes);
  }

  get needsDrain(): boolean {
    return this.unsent.needsDrain;
  }

  assertDraining(since: number): void {
    for (const writer of this.#writers.values()) writer.assertDraining(since);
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
        const found = await this.repair(span, signal, advance);
        keys += found.keys;
        if (found.compacted && !fromEmpty) this.complete = false;
      } catch (error) {
        if (!hasCode(error, 'CORRUPT') || this.#layout.damaged) throw error;
        this.complete = false; // Damage to what was never committed must not stop a restore.
      }
    }
    if (keys > 0) await this.#mark(true, signal);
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
          : { storeId: this.#start.storeId, shards: [], bytesUploaded: 0 },
      ]),
    );
    this.#truncator?.afterBarrier(light);
    return { ...uploaded, changelog };
  }

  /** Puts a barrier in every partition at once, and resolves when all that came before is acknowledged. */
  async #mark(light: boolean, signal: AbortSignal | undefined): Promise<ChangelogMark> {
    const writers = [...this.#writers.values()].sort((a, b) => a.partition - b.partition);
    if (writers.some(({ waitingBarriers }) => waitingBarriers >= MAX_WAITING_CHECKPOINTS))
      throw new KeyGroupsError(
        'UNAVAILABLE',
        `${MAX_WAITING_CHECKPOINTS} checkpoints are waiting for ${this.connection.location}; retry later`,
      );
    const cutAt = Math.max(0, Math.floor(Date.now()));
    if (!light) this.bytesSinceSnapshot = 0;
    // Others may truncate up to the snapshots that they took since our last append.
    const toEnd = !light && this.connection.truncates;
    const barriers = writers.map(async (partition) => partition.barrier(toEnd));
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
      complete: this.complete,
      cutAt,
      positions,
    };
  }

  /** Drops what is unsent, like every other change since the last checkpoint. The connection stays open. */
  async close(): Promise<void> {
    this.#stop.abort(backendClosed(this.#start.dir));
    this.keepOnly([]);
    await this.#closing.settled();
    await this.#truncator?.close();
  }

  /**
   * Queues our present value of each of our keys that has a record in the span. A write that has yet to reach its
   * shard has yet to reach `add` too, so it follows the repair.
   */
  async repair(
    span: Omit<RecordSpan, 'range'> & Partial<RecordSpan>,
    signal: AbortSignal | undefined,
    advance?: (offsets: number) => void,
  ): Promise<{ keys: number; compacted: boolean }> {
    const { partition, range = { start: 0, end: this.#start.keyGroups } } = span;
    const shardOf = (key: Uint8Array): Shard => this.#layout.of(readKeyGroup(key));
    const found = { keys: 0, compacted: false };
    const repaired = new Set<string>();
    let repairedBytes = 0;
    for await (const batch of this.connection.read(partition, span, signal)) {
      found.compacted ||= batch.compacted;
      const keys = batch.records
        .filter((record) => isIn(range, record))
        .map(({ key }) => key)
        .filter((key) => this.#partitionOf(key) === partition);
      await this.#layout.load({ keys, runs: [] }); // This spares a remote shard a wait for each key.
      for (const key of keys) {
        const id = textOf(key);
        if (repaired.has(id) || !shardOf(key) || !this.#writers.has(partition)) continue;
        if ((repairedBytes += key.length + 48) > REPAIRED_KEYS_BYTES) {
          repaired.clear();
          repairedBytes = 0;
        }
        repaired.add(id);
        found.keys++;
        this.add(key, shardOf(key).get(key), true);
      }
      advance?.(batch.end - batch.start);
    }
    return found;
  }

  /** Records are lost. Under a new id, no light checkpoint is committed until there is a new snapshot to build on. */
  lostContinuity(): void {
    this.complete = false;
    this.#id = nonce();
  }

  /** Publishes a failure that no barrier was waiting to hear. */
  report(cause: unknown): void {
    const error = typed(cause, `append to ${this.connection.location}`);
    const event = { task: 'changelog', where: this.connection.location, error };
    // Subscribers may use the backend, so they must not run in the middle of a write.
    queueMicrotask(() => publish('keygroups:background-error', event));
  }

  #partitionsOf(ranges: readonly KeyGroupRange[]): Set<number> {
    const parts = partitionsOf(ranges, this.connection.partitions, this.#start.keyGroups);
    return new Set(parts.map(({ partition }) => partition));
  }

  /** Key groups are spread over partitions as `partitionsOf` has it. */
  #partitionOf(key: Uint8Array): number {
    const { keyGroups } = this.#start;
    return Math.floor((readKeyGroup(key) * Math.min(this.connection.partitions, keyGroups)) / keyGroups);
  }
}

/** How far memory may go over its budget while the disk refuses spills. */
const RESERVE_BYTES = 16 * 2 ** 20;

/** Encoded records that wait to be appended, in memory or in the file at `held`. */
export interface Batch {
  readonly held: Buffer | string;
  readonly size: number;
  readonly crc32: number;
}

/**
 * Holds a backend's unsent batches. State is written synchronously, so a writer cannot be made to wait
 * for the log: beyond the memory budget batches go to local files, and it waits for the disk instead.
 */
class UnsentBatches {
  /** The size of all batches, in memory and in files. */
  bytes = 0;
  readonly #dir: string;
  readonly #memoryBytes: number;
  readonly #report: (error: unknown) => void;
  #bytesInMemory = 0;
  #diskFailing = false;

  /** Files left in `dir` are its owner's to delete. `report` hears of a lost file, and of a disk that starts to fail. */
  constructor(dir: string, memoryBytes: number, report: (error: unknown) => void) {
    this.#dir = dir;
    this.#memoryBytes = memoryBytes;
    this.#report = report;
  }

  /** True from half of the memory on, so that a caller who stops then causes no spill, which would block. */
  get needsDrain(): boolean {
    return this.bytes > this.#memoryBytes / 2;
  }

  /** Copies the bytes. Undefined if neither memory nor the disk has room for them. */
  put(encoded: Buffer): Batch | undefined {
    const size = encoded.length;
    const excess = this.#bytesInMemory + size - this.#memoryBytes;
    const path = excess > 0 ? this.#spill(encoded) : undefined;
    if (!path && excess > RESERVE_BYTES) return undefined;
    const held = path ?? Buffer.from(encoded);
    if (!path) this.#bytesInMemory += size;
    this.bytes += size;
    return { held, size, crc32: crc32(encoded) };
  }

  /** Undefined if the batch's file is gone or damaged. */
  async recordsOf({ held, size, crc32: expected }: Batch): Promise<ChangelogRecord[] | undefined> {
    if (typeof held !== 'string') return decodeRecords(held, 0)!;
    let cause: unknown;
    try {
      const encoded = await readFile(held);
      if (encoded.length === size && crc32(encoded) === expected) return decodeRecords(encoded, 0)!;
    } catch (error) {
      if (hasCode(error, 'EMFILE', 'ENFILE', 'ENOMEM')) throw error; // The file may be fine.
      cause = error;
    }
    const message = `The local file ${held} is missing or damaged; take a checkpoint that is not light`;
    this.#report(new KeyGroupsError('CORRUPT', message, { cause }));
    return undefined;
  }

  async remove({ held, size }: Batch): Promise<void> {
    this.bytes -= size;
    if (typeof held === 'string')
      await rm(held).catch(() => {}); // What stays goes when the backend closes.
    else this.#bytesInMemory -= size;
  }

  #spill(encoded: Buffer): string | undefined {
    const path = join(this.#dir, `${randomUUID()}.unsent`);
    try {
      writeFileSync(path, encoded);
      this.#diskFailing = false;
      return path;
    } catch (cause) {
      if (!this.#diskFailing) this.#report(typed(cause, `keep unsent changes in ${this.#dir}`));
      this.#diskFailing = true;
    }
    try {
      rmSync(path, { force: true });
    } catch {
      // What stays goes when the backend closes.
    }
    return undefined;
  }
}
