// A batch of rows in one run of words, which moves between threads with a single copy. Each row is
//
//   | key length: i32 | value length: i32, negative for a delete | key | value | padding to 4 bytes |

export type PackedRows = Int32Array;

export const ROW_HEADER_BYTES = 8;

export function packedRowBytes(keyLength: number, valueLength: number): number {
  return (ROW_HEADER_BYTES + keyLength + Math.max(valueLength, 0) + 3) & ~3;
}

export interface RowSink {
  /** Without a value, it is a delete. The bytes are only valid during the call. */
  add(key: Uint8Array, value: Uint8Array | undefined): void;
}

export function unpackRows(rows: PackedRows, sink: RowSink): void {
  const { buffer, byteOffset, length } = rows;
  for (let at = 0; at < length;) {
    const keyLength = rows[at]!;
    const valueLength = rows[at + 1]!;
    const keyAt = byteOffset + 4 * at + ROW_HEADER_BYTES;
    const value = valueLength < 0 ? undefined : new Uint8Array(buffer, keyAt + keyLength, valueLength);
    sink.add(new Uint8Array(buffer, keyAt, keyLength), value);
    at += packedRowBytes(keyLength, valueLength) >> 2;
  }
}

/** The bytes of the keys and values alone. */
export function bytesIn(rows: PackedRows): number {
  let bytes = 0;
  for (let at = 0; at < rows.length; at += packedRowBytes(rows[at]!, rows[at + 1]!) >> 2)
    bytes += rows[at]! + Math.max(0, rows[at + 1]!);
  return bytes;
}
