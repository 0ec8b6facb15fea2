// RocksDB's varints, and the framing of its MANIFEST and logs (db/log_format.h). A file is 32 KiB blocks of
//
//   | masked CRC-32C of type and payload: u32 LE | length: u16 LE | type: u8 | payload |
//
// A record that does not fit its block is cut into fragments. A block's last 6 bytes or fewer are padding.
import { crc32c } from '@node-rs/crc32';

const BLOCK_BYTES = 32768;
const HEADER_BYTES = 7;
const FULL = 1;
const FIRST = 2;
const MIDDLE = 3;
const LAST = 4;

function checksum(typeAndPayload: Uint8Array): number {
  const crc = crc32c(typeAndPayload);
  return (((crc >>> 15) | (crc << 17)) + 0xa282ead8) >>> 0;
}

/**
 * Visits the fragments in `bytes`, which start at `fileOffset` in their file, until one is damaged or
 * runs past the end. `end` is where in `bytes` the last good one ends.
 */
export function readFragments(
  bytes: Buffer,
  fileOffset: number,
  visit: (payload: Buffer, endsRecord: boolean, end: number) => void,
): { end: number; damaged: boolean } {
  for (let end = 0; ;) {
    const leftInBlock = BLOCK_BYTES - ((fileOffset + end) % BLOCK_BYTES);
    const at = leftInBlock < HEADER_BYTES ? end + leftInBlock : end;
    if (at + HEADER_BYTES > bytes.length) return { end, damaged: false };
    const next = at + HEADER_BYTES + bytes.readUInt16LE(at + 4);
    if (next > bytes.length) return { end, damaged: false };
    const type = bytes[at + 6]!;
    if (type < FULL || type > LAST || checksum(bytes.subarray(at + 6, next)) !== bytes.readUInt32LE(at))
      return { end, damaged: true };
    end = next;
    visit(bytes.subarray(at + HEADER_BYTES, end), type === FULL || type === LAST, end);
  }
}

/** The whole records in `bytes`. A torn last record is left for the next call, `consumed` bytes later. */
export function readRecords(bytes: Buffer, fileOffset: number): { records: Buffer[]; consumed: number } {
  const records: Buffer[] = [];
  const fragments: Buffer[] = [];
  let consumed = 0;
  const { end, damaged } = readFragments(bytes, fileOffset, (payload, endsRecord, after) => {
    fragments.push(payload);
    if (!endsRecord) return;
    records.push(Buffer.concat(fragments.splice(0)));
    consumed = after;
  });
  if (damaged) throw new Error(`damaged record at byte ${fileOffset + end}`);
  return { records, consumed };
}

/** The zeros that fill the last block of a file. RocksDB skips them, so another log can follow. */
export function paddingAfter(fileSize: number): Buffer {
  return Buffer.alloc((BLOCK_BYTES - (fileSize % BLOCK_BYTES)) % BLOCK_BYTES);
}

/** The bytes that add one record to a file of `fileSize` bytes. */
export function frameRecord(record: Buffer, fileSize = 0): Buffer {
  const pieces: Buffer[] = [];
  let leftInBlock = BLOCK_BYTES - (fileSize % BLOCK_BYTES);
  if (leftInBlock < HEADER_BYTES) {
    pieces.push(Buffer.alloc(leftInBlock));
    leftInBlock = BLOCK_BYTES;
  }
  for (let at = 0, first = true; at < record.length; first = false, leftInBlock = BLOCK_BYTES) {
    const payload = record.subarray(at, (at += leftInBlock - HEADER_BYTES));
    const last = at >= record.length;
    const piece = Buffer.concat([Buffer.alloc(HEADER_BYTES), payload]);
    piece.writeUInt16LE(payload.length, 4);
    piece[6] = first ? (last ? FULL : FIRST) : last ? LAST : MIDDLE;
    piece.writeUInt32LE(checksum(piece.subarray(6)), 0);
    pieces.push(piece);
  }
  return Buffer.concat(pieces);
}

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
