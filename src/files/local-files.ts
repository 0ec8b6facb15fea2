// Reading local files through pooled buffers, checking them, and compressing their bytes.
import { open } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { crc32 } from '@node-rs/crc32';
import { CHUNK_BYTES, chunksIn } from '../base/bytes.js';
import { contentOf, type StoredPart } from '../format/handle.js';
import { isTableSound } from '../rocksdb/table.js';
import { LogReader, type Writes } from '../rocksdb/write-log.js';
import { localDamage } from './cut.js';

// Buffers for moving files. V8 answers every few dozen megabytes of new buffers with a full collection of
// the caller's heap, so they are used again.

const MAX_SPARE_CHUNKS = 32;

const spare: Buffer[] = [];

/** After a failure the buffer is not used again: an aborted store may still write to it. */
export async function withChunk<T>(use: (chunk: Buffer) => Promise<T>): Promise<T> {
  const chunk = spare.pop() ?? Buffer.allocUnsafeSlow(CHUNK_BYTES);
  const result = await use(chunk);
  if (spare.length < MAX_SPARE_CHUNKS) spare.push(chunk);
  return result;
}

/** Up to `size` bytes from `start`, as `chunksIn` gives them. */
export async function* readLocal(
  path: string,
  start: number,
  size: number,
  buffer?: Buffer,
): AsyncGenerator<Uint8Array> {
  const file = await open(path, 'r');
  try {
    yield* chunksIn(file, { start, end: start + size }, buffer);
  } finally {
    await file.close();
  }
}

/** Resolves to false if the file ends first. */
export async function fillFromLocal(path: string, start: number, bytes: Buffer): Promise<boolean> {
  const file = await open(path, 'r');
  try {
    for (let done = 0; done < bytes.length;) {
      const { bytesRead } = await file.read(bytes, done, bytes.length - done, start + done);
      if (bytesRead === 0) return false;
      done += bytesRead;
    }
    return true;
  } finally {
    await file.close();
  }
}

/** The part's bytes. Its checksum is right once they have all been read. */
export async function* readSummed(
  path: string,
  start: number,
  part: { size: number; crc32: number },
  buffer: Buffer | undefined,
): AsyncGenerator<Uint8Array> {
  let size = 0;
  for await (const chunk of readLocal(path, start, part.size, buffer)) {
    size += chunk.length;
    part.crc32 = crc32(chunk, part.crc32);
    yield chunk;
  }
  if (size < part.size) throw damaged(path);
}

/** Whether a local file holds this part's bytes at `start`. One that cannot be read does not. */
export async function holdsPart(
  path: string,
  start: number,
  part: StoredPart,
  signal: AbortSignal,
): Promise<boolean> {
  const found = { size: contentOf(part).size, crc32: 0 };
  try {
    await withChunk(async (buffer) => {
      for await (const _ of readSummed(path, start, found, buffer)) signal.throwIfAborted();
    });
    return found.crc32 === contentOf(part).crc32;
  } catch {
    signal.throwIfAborted();
    return false;
  }
}

// Checks what RocksDB wrote against its own checksums. Ours, taken during the upload, would bless any damage.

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

// RocksDB compresses neither its logs nor its newest tables, and those are what an incremental snapshot
// consists of. So small objects are stored as one Snappy block. Both directions run off the event loop.

type Snappy = typeof import('snappy');

let loaded: Snappy | undefined;

/** Loads on first use, like RocksDB. */
const snappy = (): Snappy => (loaded ??= createRequire(import.meta.url)('snappy') as Snappy);

/** Undefined if it would save less than a tenth. */
export async function compress(bytes: Buffer): Promise<Buffer | undefined> {
  const packed = await snappy().compress(bytes);
  return packed.length < 0.9 * bytes.length ? packed : undefined;
}

/** Undefined if it is not a Snappy block. */
export function decompress(packed: Uint8Array): Promise<Buffer | undefined> {
  return (snappy().uncompress(packed, { asBuffer: true }) as Promise<Buffer>).catch(() => undefined);
}
