import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { openBackend } from '../backend/open-backend.js';
import type { Backend, BackendOptions } from '../backend/types.js';
import { typed } from '../base/errors.js';

const MEMORY_BYTES = 32 * 2 ** 20;

/** Restores a range into a temporary directory, for as long as `read` runs. */
export async function withScratchBackend<T>(
  options: Omit<BackendOptions, 'dir'>,
  read: (backend: Backend) => Promise<T>,
): Promise<T> {
  const dir = makeDirectory();
  const remove = (): void => rmSync(dir, { recursive: true, force: true, maxRetries: 3 });
  process.once('exit', remove);
  try {
    // One cell, so that a stored shard is opened as it is; range tombstones, so that no stray is read.
    const backend = await openBackend({
      ...options,
      dir,
      shards: 1,
      clip: 'range',
      memoryBytes: MEMORY_BYTES,
    });
    try {
      return await read(backend);
    } finally {
      await backend.close();
    }
  } finally {
    process.off('exit', remove);
    remove();
  }
}

function makeDirectory(): string {
  try {
    return mkdtempSync(join(tmpdir(), 'keygroups-'));
  } catch (error) {
    throw typed(error, `make a directory in ${tmpdir()}, which TMPDIR chooses`);
  }
}
