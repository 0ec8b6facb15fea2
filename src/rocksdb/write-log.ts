// Which writes a write-ahead log holds. RocksDB numbers writes one by one, and each record is a batch:
//
//   | number of its first write: u64 LE | count of writes: u32 LE | the writes |
//
// RocksDB replays whatever logs it is given, and says nothing of writes that are missing between them.
import { readFragments } from './record-log.js';

const BATCH_HEADER_BYTES = 12;

/** Writes by their sequence numbers, both included. */
export interface Writes {
  readonly first: number;
  readonly last: number;
}

/** Reads a log piece by piece, up to its first damaged record. */
export class LogReader {
  /** The unbroken runs of writes that it has read. */
  readonly writes: Writes[] = [];
  /** Where in the log the last whole batch ends. */
  wholeUntil: number;
  #offset: number;
  #unread = Buffer.alloc(0);
  /** The first bytes of a batch whose last fragment is yet to come. */
  #batch: Buffer | undefined;
  #damaged = false;

  /** `offset` is where in the log the first piece starts, which is between two records. */
  constructor(offset: number) {
    this.#offset = this.wholeUntil = offset;
  }

  /** Whether the pieces so far are whole records and nothing else. */
  get isWhole(): boolean {
    return !this.#damaged && !this.#batch && this.#unread.length === 0;
  }

  read(piece: Uint8Array): void {
    if (this.#damaged) return;
    const view = Buffer.from(piece.buffer, piece.byteOffset, piece.length);
    const bytes = this.#unread.length > 0 ? Buffer.concat([this.#unread, view]) : view;
    const { end, damaged } = readFragments(bytes, this.#offset, (payload, endsRecord, after) => {
      let batch = payload.subarray(0, BATCH_HEADER_BYTES);
      if (this.#batch || !endsRecord)
        batch = Buffer.concat([this.#batch ?? Buffer.alloc(0), batch]).subarray(0, BATCH_HEADER_BYTES);
      this.#batch = endsRecord ? undefined : batch;
      if (!endsRecord) return;
      this.wholeUntil = this.#offset + after;
      for (const writes of writesOf(batch)) this.#add(writes);
    });
    this.#damaged = damaged;
    this.#offset += end;
    this.#unread = Buffer.from(bytes.subarray(end));
  }

  #add({ first, last }: Writes): void {
    if (this.writes.at(-1)?.last === first - 1) first = this.writes.pop()!.first;
    this.writes.push({ first, last });
  }
}

/** The writes of the batch that starts with these bytes. An empty batch has none. */
export function writesOf(batch: Buffer): [Writes] | [] {
  if (batch.length < BATCH_HEADER_BYTES) return [];
  const first = batch.readUIntLE(0, 6) + batch.readUInt16LE(6) * 2 ** 48;
  const count = batch.readUInt32LE(8);
  return count > 0 ? [{ first, last: first + count - 1 }] : [];
}

/**
 * The first writes that a shard lacks, if any. Its tables hold those up to `tableSequence`, so its logs,
 * oldest first, must hold every one from there to `sequence`.
 */
export function gapIn(
  shard: { readonly tableSequence: number; readonly sequence: number },
  logged: readonly Writes[],
): Writes | undefined {
  let reached = shard.tableSequence;
  for (const { first, last } of logged) {
    if (first > reached + 1) return { first: reached + 1, last: first - 1 };
    reached = Math.max(reached, last);
  }
  return reached < shard.sequence ? { first: reached + 1, last: shard.sequence } : undefined;
}
