import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { openBackend } from '../backend/open-backend.js';
import type { Backend, BackendOptions } from '../backend/types.js';
import { MAX_INT32 } from '../base/arguments.js';
import { typed } from '../base/errors.js';

const MEMORY_BYTES = 32 * 2 ** 20;
/** Measuring and rebuilding in the background would only tidy files that are about to be removed. */
const NO_UPKEEP = { periodMs: MAX_INT32 };

/** Restores a range into a temporary directory, for as long as `use` runs. */
export function withScratchBackend<T>(
  options: Omit<BackendOptions, 'dir'>,
  use: (backend: Backend) => Promise<T>,
): Promise<T> {
  // Range tombstones, so that no time goes into deleting strays one by one.
  const settings = { ...options, clip: 'range', memoryBytes: MEMORY_BYTES } as const;
  return withScratchBackends([settings], ([backend]) => use(backend!));
}

/** Opens backends in a temporary directory, for as long as `use` runs. */
export async function withScratchBackends<T>(
  options: readonly Omit<BackendOptions, 'dir'>[],
  use: (backends: readonly Backend[]) => Promise<T>,
): Promise<T> {
  const dir = makeDirectory();
  const remove = (): void => rmSync(dir, { recursive: true, force: true, maxRetries: 3 });
  process.once('exit', remove);
  const backends: Backend[] = [];
  try {
    try {
      for (const each of options)
        backends.push(
          await openBackend({
            ...each,
            now: beforeAnyDeadline,
            upkeep: NO_UPKEEP,
            dir: join(dir, String(backends.length)),
          }),
        );
      return await use(backends);
    } finally {
      await Promise.all(backends.map((backend) => backend.close()));
    }
  } finally {
    process.off('exit', remove);
    remove();
  }
}

/** The job's clock may be event time. A tool does not know it, so nothing may expire in its backends. */
function beforeAnyDeadline(): number {
  return -Infinity;
}

function makeDirectory(): string {
  try {
    return mkdtempSync(join(tmpdir(), 'keygroups-'));
  } catch (error) {
    throw typed(error, `make a directory in ${tmpdir()}, which TMPDIR chooses`);
  }
}
