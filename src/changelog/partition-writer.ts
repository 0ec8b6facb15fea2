// A changelog fences nobody: a replaced owner of our keys can still append, and so can a retry that we gave
// up on. This is why such records never reach restored state:
//
// 1. A record is ours only if it lies in a span that the changelog acknowledged to us. What lies between two
//    such spans is a gap: a neighbour's records, a replaced owner's, or copies of our own that a retry left.
// 2. No barrier gets an offset until every gap below it has been read. A gap that holds one of our keys is
//    named in the handle, and a replay skips it.
// 3. We repair each such key: we append our own value, so that compaction keeps ours and not the stranger's.
//    Once the repairs are below a barrier's offset, a replay applies them after the gap, which then need not
//    be named.
//
// Trimming after a restore is the same thing: what lies above the checkpoint's offset is the first gap.
//
// A change that neither memory nor the disk can hold until it is sent is dropped, since the state still has
// it. The writer takes a new id before any later barrier passes, so only a snapshot can be committed next.
import { backoffMs } from '../base/waiting.js';
import { hasCode, KeyGroupsError } from '../base/errors.js';
import type { ChangelogPosition } from '../format/handle.js';
import { OpenBatch } from './records.js';
import type { OffsetSpan } from './types.js';
import type { Batch, ChangelogWriter } from './writer.js';

/** How long a batch that is not full waits for more records, or for a barrier. */
const LINGER_MS = 1000;
/** How long `drain` waits for a changelog that takes nothing. It outlasts the failover of a broker. */
const DRAIN_PATIENCE_MS = 30_000;

interface Barrier {
  readonly number: number;
  readonly toEnd: boolean;
  readonly resolve: (position: ChangelogPosition) => void;
  readonly reject: (error: unknown) => void;
}

/** Appends one backend's changes to one partition, in order and one batch at a time. */
export class PartitionWriter {
  readonly partition: number;
  readonly #host: ChangelogWriter;
  readonly #open: OpenBatch;
  #queue: (Batch | Barrier)[] = [];
  #barriers = 0;
  #sending: Promise<void> | undefined;
  #linger: NodeJS.Timeout | undefined;
  /** Set after a failure. Until it fires, only a barrier tries again. */
  #retry: NodeJS.Timeout | undefined;
  /** The failures in a row, if the last try failed. */
  #failures: { count: number; last: unknown } | undefined;
  /** When the queue last moved, or stopped being empty. */
  #movedAt = 0;
  #offset: number;
  #last: ChangelogPosition['last'];
  #appendedSinceBarrier = false;
  #unreadGap: OffsetSpan | undefined;
  /** Gaps that hold our keys, each with the number of the first barrier that comes after its repairs. */
  #skips: { span: OffsetSpan; repairedBy: number }[] = [];

  constructor(host: ChangelogWriter, partition: number, offset: number, batchBytes: number) {
    this.#host = host;
    this.partition = partition;
    this.#offset = offset;
    this.#open = new OpenBatch(batchBytes);
  }

  /** How far it has seen the partition. */
  get offset(): number {
    return this.#offset;
  }

  get openBytes(): number {
    return this.#open.bytes;
  }

  get waitingBarriers(): number {
    return this.#queue.filter((item) => 'reject' in item).length;
  }

  add(key: Uint8Array, value: Uint8Array | undefined, isRepair: boolean): void {
    if (!this.#open.fits(key, value)) this.#seal();
    this.#open.add(key, value);
    // A repair waits for the next barrier. If it were sent on a timer, a replaced owner and its successor
    // would go on repairing each other's repairs for as long as both were open.
    if (!isRepair) this.#linger ??= setTimeout(() => this.#seal(), LINGER_MS).unref();
  }

  /**
   * Cuts at once, and resolves when all that was added before is acknowledged. With `toEnd`, its offset is
   * above all that others had appended by now, too.
   */
  barrier(toEnd: boolean): Promise<ChangelogPosition> {
    this.#seal();
    return new Promise((resolve, reject) => {
      this.#queue.push({ number: ++this.#barriers, toEnd, resolve, reject });
      this.#resume();
    });
  }

  /** Throws if the changelog refuses what waits, or has taken none of it for too long after `since`. */
  assertDraining(since: number): void {
    if (!this.#queue.some((item) => 'held' in item)) return;
    const cause = this.#failures?.last;
    if (cause instanceof KeyGroupsError && cause.code !== 'UNAVAILABLE') throw cause;
    if (performance.now() - Math.max(since, this.#movedAt) < DRAIN_PATIENCE_MS) return;
    throw new KeyGroupsError(
      'UNAVAILABLE',
      `${this.#host.connection.location} has taken no changes for ${DRAIN_PATIENCE_MS / 1000} s; check it, and call drain again`,
      cause ? { cause } : undefined,
    );
  }

  /** Call once nothing more will be added. Resolves when nothing is being sent, and drops what is unsent then. */
  async close(): Promise<void> {
    while (this.#sending) await this.#sending;
    clearTimeout(this.#linger);
    clearTimeout(this.#retry);
    for (const item of this.#queue.splice(0)) if ('held' in item) await this.#host.unsent.remove(item);
  }

  #seal(): void {
    if (this.#open.bytes === 0) return;
    clearTimeout(this.#linger);
    this.#linger = undefined;
    const batch = this.#host.unsent.put(this.#open.take());
    if (this.#queue.length === 0) this.#movedAt = performance.now();
    if (batch) this.#queue.push(batch);
    else this.#host.lostContinuity();
    this.#wake();
  }

  #wake(): void {
    if (!this.#retry) this.#sending ??= this.#send();
  }

  #resume(): void {
    clearTimeout(this.#retry);
    this.#retry = undefined;
    this.#wake();
  }

  async #send(): Promise<void> {
    await Promise.resolve(); // The caller is in the middle of a write to the state.
    try {
      await this.#readGap(); // If an earlier try failed.
      for (let next; (next = this.#queue[0]);) {
        if ('held' in next) await this.#append(next);
        else await this.#pass(next);
        if (this.#failures) this.#seal(); // A failed append may have landed, and called for repairs.
        this.#failures = undefined;
        this.#movedAt = performance.now();
      }
    } catch (error) {
      // Batches stay, to be sent again. If the failed one did land, it will be in a gap.
      const barriers = this.#queue.filter((item) => 'reject' in item);
      this.#queue = this.#queue.filter((item) => 'held' in item);
      for (const barrier of barriers) barrier.reject(error);
      if (this.#host.stop.aborted) return;
      if (barriers.length === 0) this.#host.report(error);
      this.#failures = { count: (this.#failures?.count ?? 0) + 1, last: error };
      // The timer lets a process that has nothing else to do end.
      this.#retry = setTimeout(() => this.#resume(), backoffMs(this.#failures.count)).unref();
    } finally {
      this.#sending = undefined;
    }
  }

  async #append(batch: Batch): Promise<void> {
    const { connection, unsent, stop } = this.#host;
    const records = await unsent.recordsOf(batch);
    if (!records) {
      this.#host.lostContinuity();
      this.#queue.shift();
      return unsent.remove(batch);
    }
    const span = await connection.append(this.partition, records, stop);
    this.#queue.shift();
    this.#reach(span.start);
    this.#offset = span.end;
    this.#last = { ...span, crc32: batch.crc32 };
    this.#appendedSinceBarrier = true;
    await unsent.remove(batch);
    await this.#readGap();
  }

  async #pass(barrier: Barrier): Promise<void> {
    // An idle writer moves to the end too. Otherwise it would miss a stranger's records, and its old offset
    // would keep the changelog from being truncated.
    if (barrier.toEnd || !this.#appendedSinceBarrier)
      this.#reach((await this.#host.connection.bounds(this.partition, this.#host.stop)).end);
    await this.#readGap();
    this.#queue.shift();
    this.#appendedSinceBarrier = false;
    this.#skips = this.#skips.filter(({ repairedBy }) => repairedBy > barrier.number);
    barrier.resolve({
      partition: this.partition,
      offset: this.#offset,
      skip: this.#skips.map(({ span }) => span),
      ...(this.#last && { last: this.#last }),
    });
  }

  /** Moves to an offset that the changelog has reached without us. */
  #reach(offset: number): void {
    if (offset > this.#offset) this.#unreadGap = { start: this.#offset, end: offset };
    if (offset < this.#offset) {
      // The changelog has lost its end, and with it records that it had acknowledged.
      this.#skips = [];
      this.#last = undefined;
      this.#host.lostContinuity();
    }
    this.#offset = offset;
  }

  async #readGap(): Promise<void> {
    const span = this.#unreadGap;
    if (!span) return;
    try {
      const { keys, compacted } = await this.#host.repair(
        { ...span, partition: this.partition },
        this.#host.stop,
      );
      if (compacted) this.#host.complete = false;
      if (keys > 0) this.#skips.push({ span, repairedBy: this.#barriers + 1 });
    } catch (error) {
      if (!hasCode(error, 'CORRUPT')) throw error;
      this.#host.lostContinuity();
    }
    this.#unreadGap = undefined;
  }
}
