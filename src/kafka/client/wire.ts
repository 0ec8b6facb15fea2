// The primitive types of Kafka's protocol. In its newer, "flexible" versions a length is a varint that is one too
// high, and every structure ends with a list of tagged fields, which may be skipped.

/** Reading past the end throws a RangeError. */
export class WireReader {
  readonly #bytes: Buffer;
  readonly #flexible: boolean;
  #at = 0;

  constructor(bytes: Buffer, flexible = false) {
    this.#bytes = bytes;
    this.#flexible = flexible;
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
    // Buffer's methods check their arguments, and each record of output has four of these.
    const bytes = this.#bytes;
    const at = this.skip(4);
    return (bytes[at]! << 24) | (bytes[at + 1]! << 16) | (bytes[at + 2]! << 8) | bytes[at + 3]!;
  }

  int64(): bigint {
    return this.#bytes.readBigInt64BE(this.skip(8));
  }

  /** Zigzag. It is exact up to 2^52, which covers any difference of timestamps. */
  varint(): number {
    // Most of a record's numbers fit in a byte, and this spares them the floating-point work below.
    const first = this.#bytes[this.skip(1)]!;
    if (first < 0x80) return (first >>> 1) ^ -(first & 1);
    const zigzag = (first & 0x7f) + 128 * this.#unsigned();
    return zigzag & 1 ? -(zigzag + 1) / 2 : zigzag / 2;
  }

  /** Bytes after their length as a varint, which is -1 for null. */
  varbytes(): Buffer | null {
    const length = this.varint();
    return length < 0 ? null : this.take(length);
  }

  /** The same after a length of four bytes. */
  nullable(): Buffer | null {
    const length = this.int32();
    return length < 0 ? null : this.take(length);
  }

  /** Null is read as empty, here and in the next three. */
  string(): string {
    return this.take(Math.max(0, this.#flexible ? this.#unsigned() - 1 : this.int16())).toString();
  }

  bytes(): Buffer {
    return this.take(this.#length());
  }

  int32s(): number[] {
    return Array.from({ length: this.#length() }, () => this.int32());
  }

  structs<T>(read: () => T): T[] {
    const items: T[] = [];
    for (let count = this.#length(); count > 0; count--) {
      items.push(read());
      this.skipTags();
    }
    return items;
  }

  skipTags(): void {
    for (let count = this.#flexible ? this.#unsigned() : 0; count > 0; count--) {
      this.#unsigned(); // The tag.
      this.skip(this.#unsigned());
    }
  }

  #length(): number {
    return Math.max(0, this.#flexible ? this.#unsigned() - 1 : this.int32());
  }

  /** Seven bits to a byte. */
  #unsigned(): number {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = this.#bytes[this.skip(1)]!;
      value += (byte & 0x7f) * scale;
      if (byte < 0x80) return value;
    }
  }
}

const SHORT_BYTES = 32;

/** Seven bits a byte, and one bit for the sign. */
export function varintBytes(value: number): number {
  let bytes = 1;
  for (let limit = 64; value >= limit || value < -limit; limit *= 128) bytes++;
  return bytes;
}

export class WireWriter {
  readonly #flexible: boolean;
  #bytes: Buffer;
  #at = 0;

  /** It grows past `room` if need be. */
  constructor(flexible = false, room = 256) {
    this.#flexible = flexible;
    this.#bytes = Buffer.allocUnsafe(room);
  }

  get length(): number {
    return this.#at;
  }

  /** A view of what was written, which the next write replaces. */
  finish(): Buffer {
    const written = this.#bytes.subarray(0, this.#at);
    this.#at = 0;
    return written;
  }

  raw(bytes: Uint8Array): this {
    const { length } = bytes;
    const target = this.#roomFor(length);
    const at = this.#at;
    // For a few bytes, a loop costs less than the native call.
    if (length > SHORT_BYTES) target.set(bytes, at);
    else for (let index = 0; index < length; index++) target[at + index] = bytes[index]!;
    this.#at += length;
    return this;
  }

  int8(value: number): this {
    this.#roomFor(1)[this.#at++] = value;
    return this;
  }

  int16(value: number): this {
    this.#at = this.#roomFor(2).writeInt16BE(value, this.#at);
    return this;
  }

  int32(value: number): this {
    const bytes = this.#roomFor(4);
    for (let shift = 24; shift >= 0; shift -= 8) bytes[this.#at++] = value >> shift;
    return this;
  }

  int64(value: bigint | number): this {
    this.#at = this.#roomFor(8).writeBigInt64BE(BigInt(value), this.#at);
    return this;
  }

  varint(value: number): this {
    return this.#unsigned(value < 0 ? -2 * value - 1 : 2 * value);
  }

  varbytes(bytes: Uint8Array | null): this {
    return bytes ? this.varint(bytes.length).raw(bytes) : this.varint(-1);
  }

  /** Text or bytes after a length of four bytes, which is -1 for null. */
  nullable(field: string | Uint8Array | null): this {
    if (typeof field !== 'string') return field ? this.int32(field.length).raw(field) : this.int32(-1);
    if (field.length > SHORT_BYTES) return this.nullable(Buffer.from(field));
    // For a few ASCII characters, a loop costs less than the native calls.
    const target = this.#roomFor(4 + field.length);
    let bits = 0;
    for (let index = 0; index < field.length; index++)
      bits |= target[this.#at + 4 + index] = field.charCodeAt(index);
    if (bits >= 0x80) return this.nullable(Buffer.from(field));
    this.int32(field.length).#at += field.length;
    return this;
  }

  string(text: string | null): this {
    const length = text === null ? -1 : Buffer.byteLength(text);
    return (this.#flexible ? this.#unsigned(length + 1) : this.int16(length)).raw(Buffer.from(text ?? ''));
  }

  bytes(bytes: Uint8Array): this {
    return this.#length(bytes.length).raw(bytes);
  }

  /** Of numbers or strings, which have no tags. */
  array<T>(items: readonly T[], write: (item: T) => unknown): this {
    this.#length(items.length);
    for (const item of items) write(item);
    return this;
  }

  structs<T>(items: readonly T[], write: (item: T) => unknown): this {
    return this.array(items, (item) => {
      write(item);
      this.noTags();
    });
  }

  noTags(): this {
    return this.#flexible ? this.int8(0) : this;
  }

  #length(length: number): this {
    return this.#flexible ? this.#unsigned(length + 1) : this.int32(length);
  }

  #unsigned(value: number): this {
    for (; value >= 0x80; value = Math.floor(value / 128)) this.int8(value | 0x80);
    return this.int8(value);
  }

  #roomFor(length: number): Buffer {
    if (this.#at + length <= this.#bytes.length) return this.#bytes;
    const larger = Buffer.allocUnsafe(2 * this.#at + length);
    this.#bytes.copy(larger, 0, 0, this.#at);
    return (this.#bytes = larger);
  }
}
