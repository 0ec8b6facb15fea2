/** Reads the primitive types of Kafka's protocol. Reading past the end throws a RangeError. */
export class WireReader {
  readonly #bytes: Buffer;
  #at = 0;

  constructor(bytes: Buffer) {
    this.#bytes = bytes;
  }

  get remaining(): number {
    return this.#bytes.length - this.#at;
  }

  /** Returns where it was. */
  skip(length: number): number {
    if (length < 0 || length > this.remaining) throw new RangeError('a reply from Kafka is cut short');
    return (this.#at += length) - length;
  }

  /** A view, not a copy. */
  take(length: number): Buffer {
    return this.#bytes.subarray(this.skip(length), this.#at);
  }

  int8(): number {
    return this.#bytes.readInt8(this.skip(1));
  }

  int16(): number {
    return this.#bytes.readInt16BE(this.skip(2));
  }

  int32(): number {
    return this.#bytes.readInt32BE(this.skip(4));
  }

  int64(): bigint {
    return this.#bytes.readBigInt64BE(this.skip(8));
  }

  /** Zigzag, seven bits to a byte. It is exact up to 2^52, which covers any difference of timestamps. */
  varint(): number {
    // Most of a record's numbers fit in a byte, and this spares them the floating-point work below.
    const first = this.#bytes[this.skip(1)]!;
    if (first < 0x80) return (first >>> 1) ^ -(first & 1);
    let zigzag = first & 0x7f;
    for (let scale = 128; ; scale *= 128) {
      const byte = this.#bytes[this.skip(1)]!;
      zigzag += (byte & 0x7f) * scale;
      if (byte < 0x80) return zigzag & 1 ? -(zigzag + 1) / 2 : zigzag / 2;
    }
  }

  /** Bytes after their length as a varint, which is -1 for null. */
  varbytes(): Buffer | null {
    const length = this.varint();
    return length < 0 ? null : this.take(length);
  }

  /** Items after their count, which is -1 for none. */
  array<T>(item: () => T): T[] {
    const items: T[] = [];
    for (let count = this.int32(); count > 0; count--) items.push(item());
    return items;
  }
}
