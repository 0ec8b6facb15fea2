import { constants } from 'node:fs';
import { open, stat, truncate } from 'node:fs/promises';
import { contentOf, kindOf, type StoredFile, type StoredPart } from '../format/handle.js';
import type { ObjectStore } from '../store/object-store.js';
import { download } from './download.js';
import { holdsPart } from './read-local.js';

/**
 * How many parts download at once. Log parts and new tables are small and many, so their cost is round
 * trips. Together they are as many as the pool has chunks; more would lengthen each turn of the event loop.
 */
export const LANES = { large: 12, small: 20 };
const SMALL_PART_BYTES = 3 * 2 ** 20;

export function laneOf(part: StoredPart): keyof typeof LANES {
  return contentOf(part).size > SMALL_PART_BYTES ? 'large' : 'small';
}

export interface FileFetch {
  readonly store: ObjectStore;
  readonly file: StoredFile;
  readonly path: string;
  /** Whether something is at `path` already. Its parts are checked, and fetched where they fail. */
  readonly cached: boolean;
  readonly signal: AbortSignal;
  readonly inTurn: (part: StoredPart, work: () => Promise<void>) => Promise<void>;
  readonly onDownloaded: (bytes: number) => void;
  readonly onReused: (bytes: number) => void;
}

/** Makes `path` hold a stored file, with every byte verified. It settles only when every part has. */
export async function fetchFile(request: FileFetch): Promise<void> {
  const { file, path, cached } = request;
  let end = 0;
  const parts = file.parts.map((part) => {
    const start = end;
    end += contentOf(part).size;
    return request.inTurn(part, () => fetchPart(request, part, start));
  });
  const failure = (await Promise.allSettled(parts)).find((result) => result.status === 'rejected');
  if (failure) throw failure.reason;
  // The checksums say nothing of bytes after the end, and RocksDB refuses a table that has any.
  if (cached && kindOf(file) === 'sst' && (await stat(path)).size > file.size)
    await truncate(path, file.size);
}

async function fetchPart(request: FileFetch, part: StoredPart, start: number): Promise<void> {
  const { store, path, signal } = request;
  signal.throwIfAborted();
  if (request.cached && (await holdsPart(path, start, part, signal))) return request.onReused(part.size);
  // Nothing is truncated: the file's other parts may be there already, or on their way.
  const file = await open(path, constants.O_WRONLY | constants.O_CREAT);
  try {
    await download({ store, part, file, start, signal, onBytes: request.onDownloaded });
  } finally {
    await file.close();
  }
}
