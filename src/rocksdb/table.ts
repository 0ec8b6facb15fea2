import { createRequire } from 'node:module';
import { decompress } from 'fzstd';
import { hasCode, messageOf } from '../base/errors.js';
import { VarintReader } from './record-log.js';

// Checks a table file against the checksums that RocksDB wrote into it (table/format.cc, version 6).
//
//   file:   | data blocks | filter, index and other named blocks | the block of their names | footer |
//   block:  | contents | compression: u8 | checksum: u32 LE |
//   footer: | 5 bytes | checksum: u32 LE | salt: u32 LE | size of the block of names: u32 LE | 36 bytes |

const FOOTER_BYTES = 53;
const TRAILER_BYTES = 5;
const UNCOMPRESSED = 0;
const READ_BYTES = 2 ** 20;

/** `size` leaves out the trailer. */
interface Block {
  readonly offset: number;
  readonly size: number;
}

/** Resolves to undefined if the file ends first. The bytes may be overwritten by the next call. */
export type ReadAt = (offset: number, size: number) => Promise<Buffer | undefined>;

/** Whether every byte of the table is as RocksDB wrote it. No data block is decompressed. */
export async function isTableSound(size: number, readAt: ReadAt): Promise<boolean> {
  const footerAt = size - FOOTER_BYTES;
  const footer = await readAt(footerAt, FOOTER_BYTES);
  if (!footer) return false;
  const footerChecksum = footer.readUInt32LE(5);
  const salt = footer.readUInt32LE(9);
  const namesSize = footer.readUInt32LE(13);
  if (checksum(footer.fill(0, 5, 9), salt, footerAt) !== footerChecksum) return false;

  const isSound = (block: Block, bytes: Buffer): boolean =>
    checksum(bytes.subarray(0, block.size + 1), salt, block.offset) === bytes.readUInt32LE(block.size + 1);
  const contentsOf = async (block: Block): Promise<Buffer | undefined> => {
    const bytes = await readAt(block.offset, block.size + TRAILER_BYTES);
    return bytes && isSound(block, bytes)
      ? unpack(bytes.subarray(0, block.size), bytes[block.size]!)
      : undefined;
  };
  const names = await contentsOf({ offset: footerAt - TRAILER_BYTES - namesSize, size: namesSize });
  if (!names) return false;
  const named = namedBlocks(names);
  const index = await contentsOf(named.get('rocksdb.index')!);
  if (!index) return false;

  const blocks = [...dataBlocks(index), ...named.values()].sort((a, b) => a.offset - b.offset);
  const endOf = (block: Block): number => block.offset + block.size + TRAILER_BYTES;
  for (let first = 0, end = 1; first < blocks.length; first = end++) {
    const start = blocks[first]!.offset;
    while (end < blocks.length && endOf(blocks[end]!) - start <= READ_BYTES) end++;
    const bytes = await readAt(start, endOf(blocks[end - 1]!) - start);
    if (!bytes) return false;
    if (!blocks.slice(first, end).every((block) => isSound(block, bytes.subarray(block.offset - start))))
      return false;
  }
  return true;
}

let xxh3: typeof import('@node-rs/xxhash').xxh3 | undefined;

/** XXH3 of all but the last byte, mixed with that byte and with the place in the file. */
function checksum(bytes: Buffer, salt: number, offset: number): number {
  xxh3 ??= (createRequire(import.meta.url)('@node-rs/xxhash') as typeof import('@node-rs/xxhash')).xxh3;
  const hash = Number(xxh3.xxh64(bytes.subarray(0, -1)) & 0xffffffffn) ^ Math.imul(bytes.at(-1)!, 0x6b9083d9);
  const place = salt === 0 ? 0 : salt ^ (offset + Math.floor(offset / 2 ** 32));
  return (hash + place) >>> 0;
}

/** A compressed block is its size as a varint, then a zstd frame. */
function unpack(contents: Buffer, compression: number): Buffer {
  if (compression === UNCOMPRESSED) return contents;
  const reader = new VarintReader(contents);
  const unpacked = Buffer.allocUnsafe(reader.varint());
  decompress(contents.subarray(reader.at), unpacked);
  return unpacked;
}

/** A block's entries are followed by a u32 for each restart point, and by their count. */
function entriesEnd(block: Buffer): number {
  return block.length - 4 * (block.readUInt32LE(block.length - 4) + 1);
}

function namedBlocks(names: Buffer): Map<string, Block> {
  const blocks = new Map<string, Block>();
  for (const reader = new VarintReader(names); reader.at < entriesEnd(names);) {
    // Each entry is a restart point, so its key shares no bytes with the one before.
    const [, keyLength] = [reader.varint(), reader.varint(), reader.varint()];
    blocks.set(reader.slice(keyLength).toString(), { offset: reader.varint(), size: reader.varint() });
  }
  return blocks;
}

function dataBlocks(index: Buffer): Block[] {
  const blocks: Block[] = [];
  for (const reader = new VarintReader(index); reader.at < entriesEnd(index);) {
    reader.varint(); // As above, no bytes are shared.
    reader.slice();
    blocks.push({ offset: reader.varint(), size: reader.varint() });
  }
  return blocks;
}

// Reading tables that are not all there. RocksDB opens a table from its tail, which holds the index and
// the filter. Any other block is read when a key needs it, and a block of zeros fails its checksum.

/** A block that failed its checksum: bytes `[start, end)` of the table with this number. */
export interface Hole {
  readonly table: number;
  readonly start: number;
  readonly end: number;
}

/** The block that a read failed on, if that is why it failed. RocksDB names it only in its message. */
export function holeOf(error: unknown): Hole | undefined {
  if (!hasCode(error, 'CORRUPT')) return undefined;
  const said = messageOf((error as Error).cause);
  const match = /block checksum mismatch.*\/(\d+)\.sst offset (\d+) size (\d+)$/s.exec(said);
  if (!match) return undefined;
  const [table, start, size] = match.slice(1).map(Number) as [number, number, number];
  return { table, start, end: start + size + TRAILER_BYTES };
}
