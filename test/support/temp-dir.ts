import { rm } from 'node:fs/promises';
import { onTestFinished } from 'vitest';
import { scratchDir } from './scratch-dir.js';

/** A new empty directory, removed when the running test ends. */
export function tempDir(): string {
  const path = scratchDir();
  onTestFinished(() => rm(path, { recursive: true, force: true, maxRetries: 3 }));
  return path;
}
