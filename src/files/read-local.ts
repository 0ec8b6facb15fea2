import { crc32 } from '@node-rs/crc32';
import { open } from 'node:fs/promises';
import { contentOf, type StoredPart } from '../checkpoint/handle.js';
import { CHUNK_BYTES, withChunk } from './chunk-pool.js';

/** Up to `size` bytes from `start`. Chunks are views of `buffer` if it is given, and else each is new. */
export async function* readLocal(
  path: string,
  start: number,
  size: number,
  buffer?: Buffer,
): AsyncGenerator<Uint8Array> {
  const file = await open(path, 'r');
  try {
    for (let done = 0; done < size;) {
      const chunk = buffer ?? Buffer.allocUnsafeSlow(Math.min(CHUNK_BYTES, size - done));
      const { bytesRead } = await file.read(chunk, 0, Math.min(chunk.length, size - done), start + done);
      if (bytesRead === 0) return;
      done += bytesRead;
      yield chunk.subarray(0, bytesRead);
    }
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

/** Whether a local file holds this part's bytes at `start`. One that cannot be read does not. */
export async function holdsPart(
  path: string,
  start: number,
  part: StoredPart,
  signal: AbortSignal,
): Promise<boolean> {
  const content = contentOf(part);
  let size = 0;
  let crc = 0;
  try {
    await withChunk(async (buffer) => {
      for await (const chunk of readLocal(path, start, content.size, buffer)) {
        signal.throwIfAborted();
        size += chunk.length;
        crc = crc32(chunk, crc);
      }
    });
  } catch {
    signal.throwIfAborted();
  }
  return size === content.size && crc === content.crc32;
}
