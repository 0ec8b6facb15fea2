import { type ChangelogMark, partitionsOf } from '../checkpoint/changelog-mark.js';
import { nonce } from '../checkpoint/names.js';
import { publish } from '../base/diagnostics.js';
import { hasCode, KeyGroupsError, typed } from '../base/errors.js';
import { readKeyGroup } from '../key-groups/key-encoding.js';
import type { Keyspace } from '../buffer/keyspace.js';
import { untilAborted } from '../base/abort.js';
import type { Log } from './log.js';
import { Outbox } from './outbox.js';
import { PartitionWriter, type WriterHost } from './partition-writer.js';
import { lengthOf, type Stretch } from './plan.js';
import { encodedLength } from './records.js';

const MIN_BATCH_BYTES = 16 * 1024;
/** Each holds its offsets and `meta`, and cuts a batch short. */
export const MAX_WAITING_CHECKPOINTS = 256;

export interface WriterStart {
  /** By partition, the log's end when the backend was restored. */
  readonly offsets: ReadonlyMap<number, number>;
  /** Whether the log will give the restored state, once it is trimmed. */
  readonly complete: boolean;
  /** For unsent changes. */
  readonly memoryBytes: number;
  readonly spillDir: string;
}

/** Sends every change in a keyspace to a log. partition-writer.ts argues why a replay is exact. */
export class ChangelogWriter implements WriterHost {
  readonly log: Log;
  readonly outbox: Outbox;
  readonly batchBytes: number;
  bytesSinceSnapshot = 0;
  readonly #keyspace: Keyspace;
  readonly #partitions: readonly PartitionWriter[];
  /** By key group, from the start of the range. */
  readonly #partitionOf: PartitionWriter[] = [];
  readonly #stop = new AbortController();
  #id = nonce();
  #complete: boolean;

  constructor(log: Log, keyspace: Keyspace, start: WriterStart) {
    this.log = log;
    this.#keyspace = keyspace;
    this.#complete = start.complete;
    this.#partitions = partitionsOf(keyspace.range, log.partitions, keyspace.keyGroups).map(
      ({ partition, range }) => new PartitionWriter(this, partition, range, start.offsets.get(partition)!),
    );
    for (const writer of this.#partitions) {
      for (let group = writer.range.start; group < writer.range.end; group++) this.#partitionOf.push(writer);
    }
    const share = Math.floor(start.memoryBytes / 2 / this.#partitions.length);
    this.batchBytes = Math.min(log.batchBytes, Math.max(MIN_BATCH_BYTES, share));
    this.outbox = new Outbox(start.spillDir, start.memoryBytes / 2, (error) => this.report(error));
    keyspace.onWrite = (key, value) => this.#add(key, value);
  }

  get stop(): AbortSignal {
    return this.#stop.signal;
  }

  get partitions(): number[] {
    return this.#partitions.map(({ partition }) => partition);
  }

  get pendingBytes(): number {
    return this.#partitions.reduce((sum, writer) => sum + writer.openBytes, this.outbox.bytes);
  }

  /**
   * Supersedes the uncommitted records in these stretches, and resolves to how many keys they had. It only
   * appends what is committed already, so a crash part of the way changes nothing for the next restore.
   */
  async trim(
    stretches: readonly Stretch[],
    fromEmpty: boolean,
    signal: AbortSignal | undefined,
    advance: (offsets: number) => void,
  ): Promise<number> {
    let keys = 0;
    for (const stretch of stretches.filter((one) => lengthOf(one) > 0)) {
      const writer = this.#partitionOf[stretch.range.start - this.#keyspace.range.start]!;
      try {
        const found = await writer.repair(stretch, stretch.range, signal, advance);
        keys += found.keys;
        if (found.compacted && !fromEmpty) this.lostCompleteness();
      } catch (error) {
        if (!hasCode(error, 'CORRUPT')) throw error;
        this.lostCompleteness(); // Damage to what was never committed must not stop a restore.
      }
    }
    if (keys > 0) await this.cut(false, signal);
    return keys;
  }

  /** Cuts at once, after the keyspace was flushed, and resolves when the log has all that came before. */
  async cut(light: boolean, signal: AbortSignal | undefined): Promise<ChangelogMark> {
    if (this.#partitions.some(({ waitingBarriers }) => waitingBarriers >= MAX_WAITING_CHECKPOINTS))
      throw new KeyGroupsError(
        'UNAVAILABLE',
        `${MAX_WAITING_CHECKPOINTS} checkpoints are waiting for ${this.log.location}; retry later`,
      );
    const cutAt = Math.max(0, Math.floor(Date.now()));
    if (!light) this.bytesSinceSnapshot = 0;
    const barriers = this.#partitions.map(async (partition) => partition.barrier());
    const writer = this.#id; // What was dropped until now is in this barrier's snapshot, if it has one.
    const positions = await untilAborted(Promise.all(barriers), signal);
    return {
      log: this.log.id!,
      partitions: this.log.partitions,
      // If continuity was lost meanwhile, some positions are from before and some from after.
      writer: writer === this.#id ? writer : nonce(),
      light,
      complete: this.#complete,
      cutAt,
      positions,
    };
  }

  /** What is unsent is dropped, like all since the last checkpoint. The log stays open. */
  async close(): Promise<void> {
    this.#stop.abort(
      new KeyGroupsError('CLOSED', `The backend in ${this.#keyspace.dir} is closed; open a new one`),
    );
    await Promise.all(this.#partitions.map((writer) => writer.close()));
  }

  repair(key: Uint8Array): boolean {
    try {
      this.#add(key, this.#keyspace.settled(key).db.get(key));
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
    const error = typed(cause, `append to ${this.log.location}`);
    const event = { task: 'changelog', where: this.log.location, error };
    // Subscribers may use the backend, so they must not run in the middle of a write.
    queueMicrotask(() => publish('keygroups:background-error', event));
  }

  #add(key: Uint8Array, value: Uint8Array | undefined): void {
    try {
      this.#partitionOf[readKeyGroup(key) - this.#keyspace.range.start]!.add(key, value);
      this.bytesSinceSnapshot += encodedLength(key, value);
    } catch (cause) {
      this.lostContinuity();
      this.report(cause);
    }
  }
}
