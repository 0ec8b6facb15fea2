import { mkdirSync } from 'node:fs';
import { readdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode } from '../base/errors.js';
import { Database } from './database.js';
import { writeManifest } from './manifest.js';
import { SMALL_BUDGET } from './tuning.js';

/**
 * Locks a directory by holding an empty database open in it, and resolves to the function that unlocks
 * it. Node has no file locks; RocksDB's holds against threads and processes alike, and dies with its
 * process. Threads are told apart by path, so `dir` must be a real path. Throws BUSY if it is held.
 */
export async function lockDirectory(dir: string): Promise<() => Promise<void>> {
  // Left to itself, RocksDB would sync five more times to create the database.
  if (mkdirSync(dir, { recursive: true })) writeManifest(dir, { tables: [], logs: [], tableSequence: 0 });
  let db: Database;
  try {
    db = await Database.open(dir, SMALL_BUDGET, true);
  } catch (error) {
    if (hasCode(error, 'BUSY', 'UNSUPPORTED')) throw error;
    // The database is damaged. LOCK itself stays, or two processes could each lock a file of their own.
    for (const entry of await readdir(dir, { withFileTypes: true })) {
      if (entry.name === 'LOCK' && entry.isFile()) continue;
      await rm(join(dir, entry.name), { force: true, recursive: true });
    }
    db = await Database.open(dir, SMALL_BUDGET, true);
  }
  return () => db.close();
}
