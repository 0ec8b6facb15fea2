import type { FileHandle } from 'node:fs/promises';
import { crc32 } from '@node-rs/crc32';
import { KeyGroupsError } from '../base/errors.js';
import type { StoredPart } from '../format/handle.js';
import { readPart } from '../format/head.js';
import type { ObjectStore } from '../store/object-store.js';
import { decompress } from './compression.js';
import { CHUNK_BYTES, withChunk } from './read-local.js';

export interface Download {
  readonly store: ObjectStore;
  readonly part: StoredPart;
  /** What the part stands for goes into `file` at `start`. */
  readonly file: FileHandle;
  readonly start: number;
  readonly signal: AbortSignal;
  readonly onBytes: (bytes: number) => void;
}

/** If this throws, some of the bytes may be in the file, and wrong. */
export function download(request: Download): Promise<void> {
  if (request.part.snappy) return downloadCompressed(request);
  const half = CHUNK_BYTES / 2;
  return withChunk((chunk) => downloadPlain(request, chunk.subarray(0, half), chunk.subarray(half)));
}

/** Large chunks are written as they are. Small ones, as a socket gives them, are gathered first. */
async function downloadPlain(request: Download, buffer: Buffer, staging: Buffer): Promise<void> {
  const { store, part, file, signal, onBytes } = request;
  let position = request.start;
  let staged = 0;
  const write = async (bytes: Uint8Array): Promise<void> => {
    await writeAt(file, position, bytes);
    position += bytes.length;
    onBytes(bytes.length);
  };
  for await (const chunk of readPart(store, part, { buffer, signal })) {
    const large = chunk.length >= staging.length / 4;
    if (staged > 0 && (large || staged + chunk.length > staging.length)) {
      await write(staging.subarray(0, staged));
      staged = 0;
    }
    if (large) await write(chunk);
    else {
      staging.set(chunk, staged);
      staged += chunk.length;
    }
  }
  if (staged > 0) await write(staging.subarray(0, staged));
}

async function downloadCompressed({ store, part, file, start, signal, onBytes }: Download): Promise<void> {
  let bytes: Buffer | undefined;
  let gathered: Buffer | undefined;
  let size = 0;
  for await (const chunk of readPart(store, part, { buffer: Buffer.allocUnsafe(part.size), signal })) {
    // An object that comes in one chunk needs no copy.
    if (chunk.length < part.size) (gathered ??= Buffer.allocUnsafe(part.size)).set(chunk, size);
    size += chunk.length;
    if (size === part.size) bytes ??= await decompress(gathered ?? chunk);
  }
  if (!bytes || bytes.length !== part.snappy?.size || crc32(bytes) !== part.snappy.crc32) {
    const fault = 'does not hold what its handle says';
    throw new KeyGroupsError(
      'CORRUPT',
      `${part.object} in ${store.location} ${fault}; restore an earlier checkpoint`,
    );
  }
  await writeAt(file, start, bytes);
  onBytes(part.size);
}

async function writeAt(file: FileHandle, position: number, bytes: Uint8Array): Promise<void> {
  for (let done = 0; done < bytes.length;) {
    done += (await file.write(bytes, done, bytes.length - done, position + done)).bytesWritten;
  }
}
