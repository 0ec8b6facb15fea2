/** RocksDB's unsigned varints, end to end. */
export function varints(...values: number[]): Buffer {
  const bytes: number[] = [];
  for (let value of values) {
    for (; value > 0x7f; value = Math.floor(value / 128)) bytes.push((value % 128) | 0x80);
    bytes.push(value);
  }
  return Buffer.from(bytes);
}

function pastTheEnd(): never {
  throw new RangeError('A varint runs past the end of its record');
}

export class VarintReader {
  at = 0;
  readonly #bytes: Buffer;

  constructor(bytes: Buffer) {
    this.#bytes = bytes;
  }

  varint(): number {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = this.#bytes[this.at++] ?? pastTheEnd();
      value += (byte & 0x7f) * scale;
      if (byte < 0x80) return value;
    }
  }

  /** By default, as many bytes as the varint before them says. */
  slice(length: number = this.varint()): Buffer {
    return this.#bytes.subarray(this.at, (this.at += length));
  }
}
