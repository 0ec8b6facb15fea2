// A changelog's id, as 32 hex digits:
//
//   | key groups: 4 | hash of the store's id and the operator that first used it: 14 | random: 14 |
//
// The random part tells a changelog from one that was made again in the same place.
import { createHash, randomBytes } from 'node:crypto';
import { invalid } from '../base/errors.js';
import { CHANGELOG_ID } from '../format/handle.js';
import type { Connection } from './connection.js';

export function newChangelogId(keyGroups: number, storeId: string, operator: string): string {
  const owner = createHash('sha256').update(`${storeId}/${operator}`).digest('hex').slice(0, 14);
  return keyGroups.toString(16).padStart(4, '0') + owner + randomBytes(7).toString('hex');
}

/**
 * Refuses to write to another job's or operator's changelog, since we would trim and truncate its records.
 * `proposed` is an id made for this job and operator. A changelog that was `adopted`, now or earlier, has
 * another owner in its id, and only needs the same number of key groups.
 */
export function checkOwner({ id, location }: Connection, proposed: string, adopted: boolean): void {
  if (typeof id !== 'string' || !CHANGELOG_ID.test(id))
    throw invalid(`connect of ${location} gave no valid id; make it keep the first one that it is given`);
  const keyGroups = Number.parseInt(id.slice(0, 4), 16);
  if (id.slice(0, 4) !== proposed.slice(0, 4))
    throw invalid(`${location} was written with ${keyGroups} key groups; use a new changelog`);
  if (adopted || id.slice(4, 18) === proposed.slice(4, 18)) return;
  throw invalid(
    `${location} belongs to another store or operator; give each a changelog of its own. To read it, pass ` +
      'it as fromChangelog. If its store is gone, delete it or set adoptChangelog',
  );
}
