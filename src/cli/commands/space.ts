// `compact` and `gc`, which give a stopped job's space back.
import type { Command } from 'commander';
import { compactStore } from '../../admin/amend.js';
import { untilAborted } from '../../base/abort.js';
import { invalid } from '../../base/errors.js';
import { operatorsOf } from '../../format/checkpoint.js';
import { sumOfSizes } from '../../format/handle.js';
import { widthOf } from '../../format/key-groups.js';
import { Liveness } from '../../format/liveness.js';
import { headName, idInName } from '../../format/objects.js';
import { findGarbage } from '../../job/collector.js';
import { openJob } from '../../job/job.js';
import type { ObjectStore } from '../../store/object-store.js';
import { changelogOption, type Context, defineCommand, parseTime, type StoreOptions } from '../define.js';
import { locate, locateHead, locateCheckpoints } from '../locate.js';
import type { Place } from '../partitions.js';
import {
  assertChangeable,
  assertForced,
  forceOption,
  noteUnlogged,
  type Report,
  reportOn,
} from '../report.js';
import { count, formatBytes, table } from '../terminal.js';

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
  const stored = (await locateCheckpoints([place], options, signal))[0]!;
  assertChangeable(stored);
  const { bytes: bytesBefore, keyGroups, handles } = stored.checkpoint;
  const bytesPerGroup = bytesBefore / keyGroups / operatorsOf(handles).length;
  let done = 0;
  const { checkpoint, rowsExpired } = await compactStore(stored, {
    expireAt,
    dropOlder,
    onCompacted: (range) =>
      terminal.progress('Compacting', (done += widthOf(range) * bytesPerGroup), bytesBefore),
  });
  noteUnlogged(terminal, stored, checkpoint);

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

interface Options extends StoreOptions {
  dryRun?: boolean;
  force?: boolean;
}

export function addGc(program: Command, context: Context): void {
  defineCommand(program, 'gc', {
    summary: 'delete what no retained checkpoint needs',
    description:
      'Delete what no retained checkpoint needs. A running job does this by itself. Deleting is only safe ' +
      "for the store's one writer, so this opens a job, which fences any job that is running.",
    examples: ['gc s3://bucket/jobs/clicks --dry-run', 'gc ./checkpoints --force'],
  })
    .option('--dry-run', 'list what would be deleted, and fence nobody')
    .option('--force', 'delete, and fence any running job')
    .action(async (location: string, options: Options) => {
      const located = await locate(location, options, context);
      if (!options.dryRun && !options.force) {
        throw invalid(
          `gc would fence any job that is running on ${location}; stop the job and pass --force, or look with --dry-run`,
        );
      }
      const work = options.dryRun ? preview : collect;
      await reportOn(located, options, context, ({ store }) => work(store, context.signal));
    });
}

async function preview(store: ObjectStore, signal: AbortSignal): Promise<Report> {
  const head = await locateHead(store, signal);
  // The job that --force opens has an id above all that is stored, so it also deletes what is uncommitted.
  const liveness = await Liveness.read(store, { ...head, id: Number.MAX_SAFE_INTEGER }, undefined, signal);
  const found = (await findGarbage(store, liveness, signal)).filter(({ name }) => name !== headName(head.id));
  const garbage = found.map(({ name, size }) => ({
    object: name,
    bytes: size,
    uncommitted: idInName(name)! > head.id,
  }));
  const bytes = sumOfSizes(found);
  const rows = garbage.map(({ object, bytes, uncommitted }) => [
    object,
    formatBytes(bytes),
    uncommitted ? 'uncommitted: in use, if a job is running' : '',
  ]);
  return {
    json: { dryRun: true, objects: garbage.length, bytes, garbage },
    lines: [...table(rows, [1]), `Would delete ${count(garbage.length, 'object')}, ${formatBytes(bytes)}.`],
  };
}

async function collect(store: ObjectStore, signal: AbortSignal): Promise<Report> {
  await locateHead(store, signal);
  const job = await openJob({ store, signal });
  // A collection may be abandoned at any point, so an interrupted one is not waited for.
  const { objectsDeleted: objects, bytesDeleted: bytes, missing } = await untilAborted(job.collect(), signal);
  await job.close();
  return {
    json: { dryRun: false, objects, bytes, missing },
    lines: [
      `Deleted ${count(objects, 'object')}, ${formatBytes(bytes)}. Any job that was running is fenced.`,
      ...(missing
        ? [`The store has lost ${count(missing.length, 'object')} that it needs; run \`keygroups verify\`.`]
        : []),
    ],
  };
}
