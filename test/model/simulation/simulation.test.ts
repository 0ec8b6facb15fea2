import { expect, it } from 'vitest';
import { canMount, simulate } from './simulate.js';

it('loses nothing in 160 schedules of failing storage and disks, zombies, overlapping snapshots and rescales', async () => {
  const { counts, failures } = await simulate(1, 160);
  expect(failures.slice(0, 1)).toEqual([]);
  // A schedule that reaches none of the hard cases proves nothing.
  expect(Object.keys(counts)).toEqual(
    expect.arrayContaining([
      'failBefore',
      'failAfter',
      'landLate',
      'delayBefore',
      'delayAfter',
      'aborted',
      'FENCED',
      'SUPERSEDED',
      'commitRepeated',
      'committedSeveralHandles',
      'committedTables',
      'overlappingSnapshot',
      'olderCheckpointChosen',
      'restored',
      'committedLight',
      'restoredLight',
      'filesRemoved',
      'fileTruncated',
      'fileOverwritten',
      'failedLocally',
      'harmedCheckpointAudited',
      'rebuilt (garbage)',
      'rebuilt (requested)',
      'cutDuringRebuildAudited',
      'restoredLazily',
      'cutDuringArrivalAudited',
      'lazyReadFailed',
      'objectLost',
      'lossReported',
      'prepared',
      'rescaled',
      'rescaleFailed',
      'wroteDuringRescale',
      'lateWriteRefused',
      'outdatedGainRefused',
      'gainedLazily',
      'gainedByReplay',
      ...(canMount() ? ['diskFilled'] : []),
    ]),
  );
});
