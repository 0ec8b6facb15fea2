// Why no other writer's record reaches restored state, though the log fences nobody:
//
// 1. A record is ours only if it lies in a span that the log acknowledged to us. What lies between two such
//    spans is a gap: a neighbour's records, a fenced owner's, or copies of our own that a retry left.
// 2. No barrier gets an offset until every gap below it has been read. A gap that holds one of our keys is
//    named in the handle, and a replay skips it.
// 3. For each such key we append our own value, so that compaction keeps that and not the stranger's. Once
//    those repairs are below a barrier's offset, they are replayed after the gap, and it need not be named.
//
// Trimming is the same thing: what lies above the restored checkpoint's offset is the first gap.
//
// A change that cannot be kept until it is sent is dropped, since the state still has it. That breaks
// continuity before any later barrier passes, so nothing is committed on top of the hole but a snapshot.
import type { LogPosition } from '../checkpoint/changelog-mark.js';
import { hasCode } from '../base/errors.js';
import type { KeyGroupRange } from '../key-groups/range.js';
import type { Log } from './log.js';
import type { Outbox, Parcel } from './outbox.js';
import { encodedLength, isIn, writeRecord } from './records.js';
import type { OffsetSpan } from './types.js';

/** What a log may add to each record. */
const RECORD_OVERHEAD_BYTES = 64;
/** Of the keys remembered while reading one gap. A key that is forgotten may be repaired twice. */
const REPAIRED_KEYS_BYTES = 16 * 2 ** 20;
/** How long a batch that is not full waits for more records, or for a barrier. */
const LINGER_MS = 1000;
const FIRST_RETRY_MS = 50;
const MAX_RETRY_MS = 5000;

/** What the partitions of one backend share. */
export interface WriterHost {
  readonly log: Log;
  readonly outbox: Outbox;
  readonly batchBytes: number;
  /** Aborts when nothing more is to be sent. */
  readonly stop: AbortSignal;
  /** Logs the key's present value. False if the backend is closed, and has none. */
  repair(key: Uint8Array): boolean;
  /** Compaction got to a gap before we did, so it may have kept or deleted what it should not. */
  lostCompleteness(): void;
  /** Records that had to be sent, were acknowledged, or had to be read, are gone. */
  lostContinuity(): void;
  /** Of a failure that no barrier was waiting to hear. */
  report(error: unknown): void;
}

interface Barrier {
  readonly number: number;
  readonly resolve: (position: LogPosition) => void;
  readonly reject: (error: unknown) => void;
}

/** Appends one backend's changes to one partition, in order and one batch at a time. */
export class PartitionWriter {
  readonly partition: number;
  readonly range: KeyGroupRange;
  readonly #host: WriterHost;
  #open = Buffer.alloc(0);
  #openBytes = 0;
  #openRecords = 0;
  #queue: (Parcel | Barrier)[] = [];
  #barriers = 0;
  #sending: Promise<void> | undefined;
  #waitingBarriers = 0;
  #linger: NodeJS.Timeout | undefined;
  /** Set after a failure. Until it fires, only a barrier tries again. */
  #retry: NodeJS.Timeout | undefined;
  #retryMs = FIRST_RETRY_MS;
  #offset: number;
  #last: LogPosition['last'];
  #appendedSinceBarrier = false;
  #unreadGap: OffsetSpan | undefined;
  /** Each with the number of the first barrier that comes after its repairs. */
  #skips: { span: OffsetSpan; repairedBy: number }[] = [];

  constructor(host: WriterHost, partition: number, range: KeyGroupRange, offset: number) {
    this.#host = host;
    this.partition = partition;
    this.range = range;
    this.#offset = offset;
  }

  get openBytes(): number {
    return this.#openBytes;
  }

  get waitingBarriers(): number {
    return this.#waitingBarriers;
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    const length = encodedLength(key, value);
    const overhead = (this.#openRecords + 1) * RECORD_OVERHEAD_BYTES;
    if (this.#openBytes + length + overhead > this.#host.batchBytes) this.#seal();
    const needed = this.#openBytes + length;
    if (needed > this.#open.length) {
      const grown = Buffer.allocUnsafeSlow(Math.max(needed, Math.min(2 * needed, this.#host.batchBytes)));
      this.#open.copy(grown, 0, 0, this.#openBytes);
      this.#open = grown;
    }
    this.#openBytes = writeRecord(this.#open, this.#openBytes, key, value);
    this.#openRecords++;
    this.#linger ??= setTimeout(() => this.#seal(), LINGER_MS).unref();
  }

  /** Cuts at once, and resolves when all that was added before is acknowledged. */
  barrier(): Promise<LogPosition> {
    this.#seal();
    return new Promise((resolve, reject) => {
      this.#queue.push({ number: ++this.#barriers, resolve, reject });
      this.#waitingBarriers++;
      this.#resume();
    });
  }

  /** Repairs the keys of `range` that have a record in the span, and resolves to how many there were. */
  async repair(
    span: OffsetSpan,
    range: KeyGroupRange,
    signal: AbortSignal | undefined,
    advance?: (offsets: number) => void,
  ): Promise<{ keys: number; compacted: boolean; allRepaired: boolean }> {
    const found = { keys: 0, compacted: false, allRepaired: true };
    const repaired = new Set<string>();
    let repairedBytes = 0;
    for await (const batch of this.#host.log.read(this.partition, span, signal)) {
      found.compacted ||= batch.compacted;
      for (const record of batch.records) {
        if (!isIn(range, record)) continue;
        const { key } = record;
        const id = Buffer.from(key.buffer, key.byteOffset, key.length).toString('latin1');
        if (repaired.has(id)) continue;
        if ((repairedBytes += key.length + 48) > REPAIRED_KEYS_BYTES) {
          repaired.clear();
          repairedBytes = 0;
        }
        repaired.add(id);
        found.keys++;
        if (!this.#host.repair(key)) found.allRepaired = false;
      }
      advance?.(batch.end - batch.start);
    }
    return found;
  }

  /** Call once the host has stopped. Resolves when nothing is being sent. */
  async close(): Promise<void> {
    clearTimeout(this.#linger);
    clearTimeout(this.#retry);
    await this.#sending;
  }

  #seal(): void {
    if (this.#openRecords === 0) return;
    clearTimeout(this.#linger);
    this.#linger = undefined;
    const parcel = this.#host.outbox.put(this.#open.subarray(0, this.#openBytes));
    if (parcel) this.#queue.push(parcel);
    else this.#host.lostContinuity();
    this.#openBytes = this.#openRecords = 0;
    if (this.#open.length > this.#host.batchBytes) this.#open = Buffer.alloc(0);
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

  /** The timer lets a process that has nothing else to do end. */
  #retryLater(): void {
    this.#retry = setTimeout(() => this.#resume(), this.#retryMs * (0.5 + Math.random() / 2)).unref();
    this.#retryMs = Math.min(2 * this.#retryMs, MAX_RETRY_MS);
  }

  async #send(): Promise<void> {
    await Promise.resolve(); // The caller is in the middle of a write to the state.
    try {
      await this.#readGap(); // If an earlier try failed.
      for (let next; (next = this.#queue[0]);) {
        if ('held' in next) await this.#append(next);
        else await this.#pass(next);
        this.#retryMs = FIRST_RETRY_MS;
      }
    } catch (error) {
      // Parcels stay, to be sent again. If the failed one did land, it will be in a gap.
      const barriers = this.#queue.filter((item) => 'reject' in item);
      this.#queue = this.#queue.filter((item) => 'held' in item);
      this.#waitingBarriers = 0;
      for (const barrier of barriers) barrier.reject(error);
      if (this.#host.stop.aborted) return;
      if (barriers.length === 0) this.#host.report(error);
      this.#retryLater();
    } finally {
      this.#sending = undefined;
    }
  }

  async #append(parcel: Parcel): Promise<void> {
    const { log, outbox, stop } = this.#host;
    const records = await outbox.recordsOf(parcel);
    if (!records) {
      this.#host.lostContinuity();
      this.#queue.shift();
      return outbox.remove(parcel);
    }
    const span = await log.append(this.partition, records, stop);
    this.#queue.shift();
    this.#reach(span.start);
    this.#offset = span.end;
    this.#last = { ...span, crc32: parcel.crc32 };
    this.#appendedSinceBarrier = true;
    await outbox.remove(parcel);
    await this.#readGap();
  }

  async #pass(barrier: Barrier): Promise<void> {
    // A writer that has nothing to say still has to notice a stranger, and to let the log be truncated.
    if (!this.#appendedSinceBarrier)
      this.#reach((await this.#host.log.bounds(this.partition, this.#host.stop)).end);
    await this.#readGap();
    this.#queue.shift();
    this.#waitingBarriers--;
    this.#appendedSinceBarrier = false;
    this.#skips = this.#skips.filter(({ repairedBy }) => repairedBy > barrier.number);
    barrier.resolve({
      partition: this.partition,
      offset: this.#offset,
      skip: this.#skips.map(({ span }) => span),
      ...(this.#last && { last: this.#last }),
    });
  }

  /** Moves to an offset that the log has reached without us. */
  #reach(offset: number): void {
    if (offset > this.#offset) this.#unreadGap = { start: this.#offset, end: offset };
    if (offset < this.#offset) {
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
      const { keys, compacted, allRepaired } = await this.repair(span, this.range, this.#host.stop);
      if (compacted) this.#host.lostCompleteness();
      if (keys > 0) this.#skips.push({ span, repairedBy: allRepaired ? this.#barriers + 1 : Infinity });
    } catch (error) {
      if (!hasCode(error, 'CORRUPT')) throw error;
      this.#host.lostContinuity();
    }
    this.#unreadGap = undefined;
  }
}
