// Bytes in memory and in open files.
import type { FileHandle } from 'node:fs/promises';

export const CHUNK_BYTES = 2 ** 20;

/** The same memory as a Buffer. Nothing is copied. */
export function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.isBuffer(bytes) ? bytes : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}

/** The file's bytes in `[start, end)`, or as many as it has. Chunks are views of `buffer` if it is given, and else each is new. */
export async function* chunksIn(
  file: FileHandle,
  { start, end }: { start: number; end: number },
  buffer?: Uint8Array,
): AsyncGenerator<Uint8Array, undefined> {
  for (let position = start; position < end;) {
    const into = buffer?.length ? buffer : Buffer.allocUnsafeSlow(Math.min(end - position, CHUNK_BYTES));
    const { bytesRead } = await file.read(into, 0, Math.min(into.length, end - position), position);
    if (bytesRead === 0) return;
    position += bytesRead;
    yield into.subarray(0, bytesRead);
  }
}

/** A disk that is filling up takes part of the bytes, and fails only on the rest. */
export async function writeAt(file: FileHandle, position: number, bytes: Uint8Array): Promise<void> {
  for (let done = 0; done < bytes.length;)
    done += (await file.write(bytes, done, bytes.length - done, position + done)).bytesWritten;
}
