// Checks what RocksDB wrote against its own checksums. Ours, taken during the upload, would bless any damage.
import { open } from 'node:fs/promises';
import { isTableSound } from '../rocksdb/table-check.js';
import { LogReader, type Writes } from '../rocksdb/write-log.js';
import { withChunk } from './chunk-pool.js';
import { localDamage } from './local-file.js';
import { readLocal } from './read-local.js';

/** Resolves to the writes in this part of a log. */
export async function writesInLog(path: string, start: number, size: number): Promise<Writes[]> {
  const reader = new LogReader(start);
  await withChunk(async (buffer) => {
    for await (const piece of readLocal(path, start, size, buffer)) reader.read(piece);
  });
  if (!reader.isWhole) throw damaged(path);
  return reader.writes;
}

export async function checkTable(path: string, size: number): Promise<void> {
  const file = await open(path, 'r');
  const sound = await withChunk((chunk) =>
    isTableSound(size, async (offset, length) => {
      const bytes = length <= chunk.length ? chunk.subarray(0, length) : Buffer.allocUnsafeSlow(length);
      return (await file.read(bytes, 0, length, offset)).bytesRead === length ? bytes : undefined;
    }),
  ).finally(() => file.close());
  if (!sound) throw damaged(path);
}

export function damaged(path: string): Error {
  return localDamage(`The local file ${path} is damaged`);
}
