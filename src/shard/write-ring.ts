// The shared memory between an event loop and its writer thread: a ring of slots that hold one batch each.
// The event loop fills a slot and counts it as sent. The thread writes it and counts it as done.

export const SLOTS = 64;
export const SLOT_BYTES = 64 * 1024;

/** Places in `counters`. The counts wrap around, which is safe because `SLOTS` divides 2^32. */
export const SENT = 0;
export const DONE = 16;
export const STARTED = 32;

/** Stands for a database's path in the thread's errors. */
export const SOME_PATH = '<path>';

export interface WriteRing {
  readonly counters: Int32Array;
  /** For each slot, the native handle of its database. */
  readonly handles: BigInt64Array;
  /** For each slot, the words of its `PackedRows`. If the write failed, minus the bytes of a `WorkerFailure` as JSON. */
  readonly lengths: Int32Array;
  readonly memory: SharedArrayBuffer;
}

export function newRing(): WriteRing {
  return {
    counters: new Int32Array(new SharedArrayBuffer(4 * (STARTED + 1))),
    handles: new BigInt64Array(new SharedArrayBuffer(8 * SLOTS)),
    lengths: new Int32Array(new SharedArrayBuffer(4 * SLOTS)),
    memory: new SharedArrayBuffer(SLOTS * SLOT_BYTES),
  };
}

export function wordsOf({ memory }: WriteRing, slot: number, length: number): Int32Array {
  return new Int32Array(memory, slot * SLOT_BYTES, length);
}

export function bytesOf({ memory }: WriteRing, slot: number): Buffer {
  return Buffer.from(memory, slot * SLOT_BYTES, SLOT_BYTES);
}
