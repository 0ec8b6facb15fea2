import { expect, it } from 'vitest';
import { type CachedSnapshot, snapshotsToKeep } from '../../../src/files/snapshot.js';
import { partsToReuse } from '../../../src/files/upload.js';
import type { StoredPart } from '../../../src/format/handle.js';

const part = (size: number): StoredPart => ({ object: String(size), size, crc32: 0 });

it('keeps the snapshots that are uploading, the last committed one, and two after it', () => {
  const statuses = [
    'uploading',
    'committed',
    'uploaded',
    'committed',
    'uploaded',
    'uploaded',
    'uploaded',
  ] as const;
  const snapshots = statuses.map((status, checkpointId): CachedSnapshot => ({ status, checkpointId }));
  expect(snapshotsToKeep(snapshots).map(({ checkpointId }) => checkpointId)).toEqual([0, 3, 5, 6]);
});

it('reuses parts up to the cut, and up to the first that the store lacks', () => {
  const known = [10, 20, 30].map(part);
  expect(partsToReuse(known, 60, () => true)).toEqual(known);
  expect(partsToReuse(known, 59, () => true)).toEqual(known.slice(0, 2));
  expect(partsToReuse(known, 70, ({ size }) => size !== 20)).toEqual(known.slice(0, 1));
});

it('folds the small parts at the end of a log that has eight and has grown', () => {
  const known = [1000, 1, 1, 1, 1, 1, 1, 1].map(part);
  expect(partsToReuse(known, 1007, () => true)).toEqual(known);
  expect(partsToReuse(known, 1008, () => true)).toEqual([part(1000)]);
});
