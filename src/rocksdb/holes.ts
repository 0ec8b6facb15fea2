// Reading tables that are not all there. RocksDB opens a table from its tail, which holds the index and
// the filter. Any other block is read when a key needs it, and a block of zeros fails its checksum.
import { hasCode, messageOf } from '../base/errors.js';

/** After each block come its kind of compression and its checksum. */
const BLOCK_TRAILER_BYTES = 5;

/** A block that failed its checksum: bytes `[start, end)` of the table with this number. */
export interface Hole {
  readonly table: number;
  readonly start: number;
  readonly end: number;
}

/** The block that a read failed on, if that is why it failed. RocksDB names it only in its message. */
export function holeOf(error: unknown): Hole | undefined {
  if (!hasCode(error, 'CORRUPT')) return undefined;
  const said = messageOf((error as Error).cause);
  const match = /block checksum mismatch.*\/(\d+)\.sst offset (\d+) size (\d+)$/s.exec(said);
  if (!match) return undefined;
  const [table, start, size] = match.slice(1).map(Number) as [number, number, number];
  return { table, start, end: start + size + BLOCK_TRAILER_BYTES };
}
