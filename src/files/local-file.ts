import type { StoredPart } from '../checkpoint/handle.js';
import { KeyGroupsError } from '../base/errors.js';
import type { Writes } from '../rocksdb/write-log.js';

/** A table or log in the local cache. */
export interface LocalFile {
  readonly id: string;
  readonly cacheName: string;
  /**
   * Each copy is the objects that, end to end, held the file's first bytes when they were uploaded or
   * downloaded. Snapshots that overlap can each make one, and only the head says which has survived.
   */
  copies: (readonly StoredPart[])[];
  /** There while a lazy restore has yet to bring it into the cache. */
  arrived?: (() => Promise<void>) | undefined;
}

/** For each part of a local log, the writes that it is known to hold. */
export const writesIn = new WeakMap<StoredPart, readonly Writes[]>();

/** What the running database wrote is gone, so only a restore gives a state that can be saved again. */
export function localDamage(what: string, cause?: unknown): KeyGroupsError {
  const message = `${what}; see that nothing else changes the directory, and reopen the backend from its last checkpoint`;
  return new KeyGroupsError('CORRUPT', message, cause === undefined ? undefined : { cause });
}
