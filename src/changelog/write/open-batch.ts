import { encodedLength, writeRecord } from '../records.js';

/** What a changelog may add to each record. */
const RECORD_OVERHEAD_BYTES = 64;

/** The encoded records of a partition's next append. Its buffer grows on demand, and is used again. */
export class OpenBatch {
  bytes = 0;
  readonly #limitBytes: number;
  #buffer = Buffer.alloc(0);
  #records = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  fits(key: Uint8Array, value: Uint8Array | undefined): boolean {
    const overhead = (this.#records + 1) * RECORD_OVERHEAD_BYTES;
    return this.bytes + encodedLength(key, value) + overhead <= this.#limitBytes;
  }

  /** Also takes a record that does not fit, since one over the limit has to be sent alone. */
  add(key: Uint8Array, value: Uint8Array | undefined): void {
    const needed = this.bytes + encodedLength(key, value);
    if (needed > this.#buffer.length) {
      const grown = Buffer.allocUnsafeSlow(Math.max(needed, Math.min(2 * needed, this.#limitBytes)));
      this.#buffer.copy(grown, 0, 0, this.bytes);
      this.#buffer = grown;
    }
    this.bytes = writeRecord(this.#buffer, this.bytes, key, value);
    this.#records++;
  }

  /** Empties the batch. The returned bytes are valid until the next `add`. */
  take(): Buffer {
    const encoded = this.#buffer.subarray(0, this.bytes);
    this.bytes = this.#records = 0;
    if (this.#buffer.length > this.#limitBytes) this.#buffer = Buffer.alloc(0);
    return encoded;
  }
}
