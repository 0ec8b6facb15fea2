import type { Command } from 'commander';
import { compactStore } from '../../admin/compact.js';
import { operatorsOf } from '../../format/checkpoint.js';
import { widthOf } from '../../format/key-groups.js';
import { changelogOption, type Context, defineCommand, parseTime, type StoreOptions } from '../define.js';
import { count, formatBytes } from '../format.js';
import { assertChangeable, assertForced, forceOption, noteUnlogged } from '../in-place.js';
import { locate, locateHead, locateSources } from '../locate.js';
import type { Place } from '../partitions.js';
import { type Report, reportOn } from '../report.js';

interface Options extends StoreOptions {
  force?: boolean;
  expireAt?: number;
  dropOlder?: boolean;
}

export function addCompact(program: Command, context: Context): void {
  defineCommand(program, 'compact', {
    summary: "give back the space of a stopped job's deleted and overwritten state",
    description:
      'Rewrite the latest checkpoint without its garbage, one shard at a time in TMPDIR. It commits a new ' +
      'checkpoint with the same offsets, which fences any running job. A running job does this by itself.',
    examples: [
      'compact ./checkpoints --force',
      'compact s3://bucket/jobs/clicks --force --expire-at now --drop-older',
    ],
  })
    .addOption(forceOption())
    .option(
      '--expire-at <time>',
      'also delete what has expired by then: milliseconds on the job\'s clock, an ISO time, or "now"',
      parseTime,
    )
    .option('--drop-older', 'give up the earlier checkpoints, so that their space comes back now')
    .addOption(changelogOption())
    .action(async (location: string, options: Options) => {
      const located = await locate(location, options, context);
      assertForced('compact', location, options);
      await reportOn(located, options, context, (place) => compact(place, options, context));
    });
}

async function compact(place: Place, options: Options, { terminal, signal }: Context): Promise<Report> {
  const { expireAt, dropOlder = false } = options;
  const source = (await locateSources([place], options, signal))[0]!;
  assertChangeable(source);
  const { bytes: bytesBefore, keyGroups, handles } = source.checkpoint;
  const bytesPerGroup = bytesBefore / keyGroups / operatorsOf(handles).length;
  let done = 0;
  const { checkpoint, rowsExpired } = await compactStore(source, {
    expireAt,
    dropOlder,
    onCompacted: (range) =>
      terminal.progress('Compacting', (done += widthOf(range) * bytesPerGroup), bytesBefore),
  });
  noteUnlogged(terminal, source, checkpoint);

  const { id, bytes } = checkpoint;
  const lines = [
    `Checkpoint ${id} has ${formatBytes(bytes)}${bytesBefore ? `, where the last had ${formatBytes(bytesBefore)}` : ''}.`,
  ];
  if (expireAt !== undefined) lines.push(`Deleted ${count(rowsExpired, 'expired row')}.`);
  else if (handles.some(({ states }) => states.some(({ expiring }) => expiring)))
    lines.push(
      "Expired rows were kept, because the job's clock may be event time; --expire-at deletes them.",
    );
  if (!dropOlder && (await locateHead(place.store, signal)).checkpoints.length > 1)
    lines.push(
      'Earlier checkpoints keep their space until the job replaces them; --drop-older gives it back now.',
    );
  return { json: { checkpointId: id, bytesBefore, bytes, rowsExpired }, lines };
}
