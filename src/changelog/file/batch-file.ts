// One append to a file changelog:
//
//   | "KGCL" | format: u32 | CRC-32 of the rest: u32 | partition: u32 | offset: u64 | appended at: u64 | records |
//
// Integers are big-endian. records.ts gives the form of a record.
import { crc32 } from '@node-rs/crc32';
import { KeyGroupsError } from '../../base/errors.js';
import { checkFormat, FORMAT } from '../../format/objects.js';
import { decodeRecords, encodeRecords } from '../records.js';
import type { ChangelogBatch, ChangelogRecord } from '../types.js';

const MAGIC = 'KGCL';
const HEADER_BYTES = 32;

export function encodeBatch(partition: number, offset: number, records: readonly ChangelogRecord[]): Buffer {
  const bytes = encodeRecords(records, HEADER_BYTES);
  bytes.write(MAGIC, 'latin1');
  bytes.writeUInt32BE(FORMAT, 4);
  bytes.writeUInt32BE(partition, 12);
  bytes.writeBigUInt64BE(BigInt(offset), 16);
  bytes.writeBigUInt64BE(BigInt(Math.max(0, Math.floor(Date.now()))), 24);
  bytes.writeUInt32BE(crc32(bytes.subarray(12)), 8);
  return bytes;
}

export function decodeBatch(
  partition: number,
  offset: number,
  bytes: Buffer,
  path: string,
): ChangelogBatch['records'] {
  const corrupt = (fault: string): KeyGroupsError => new KeyGroupsError('CORRUPT', `${path} ${fault}`);
  if (bytes.length < HEADER_BYTES || bytes.toString('latin1', 0, 4) !== MAGIC)
    throw corrupt('is not a changelog batch');
  checkFormat(bytes.readUInt32BE(4), path);
  if (bytes.readUInt32BE(8) !== crc32(bytes.subarray(12))) throw corrupt('fails its checksum');
  if (bytes.readUInt32BE(12) !== partition || bytes.readBigUInt64BE(16) !== BigInt(offset))
    throw corrupt('belongs at another place in the changelog');
  const records = decodeRecords(bytes.subarray(HEADER_BYTES), Number(bytes.readBigUInt64BE(24)));
  if (!records) throw corrupt('is malformed');
  return records;
}
