// `compact` and `gc`, which give a stopped job's space back.
import { compactStore } from '../../admin/amend.js';
import { untilAborted } from '../../base/abort.js';
import { sumOfSizes } from '../../format/handle.js';
import { Liveness } from '../../format/liveness.js';
import { headName, idInName } from '../../format/objects.js';
import { listStore } from '../../job/collector.js';
import { openJob } from '../../job/job.js';
import { assertForced, assertWhole, sourceAt, unloggedNote } from '../choose.js';
import { type Call, CHANGELOG, type Definition, FORCE, option, parseTime } from '../command.js';
import { locateHead, type Place } from '../locate.js';
import { count, formatBytes, type Report, table } from '../terminal.js';

export const compact: Definition = {
  summary: "give back the space of a stopped job's deleted and overwritten state",
  description:
    'Rewrite the latest checkpoint without its garbage, one shard at a time in TMPDIR. It commits a new ' +
    'checkpoint with the same offsets, which fences any running job. A running job does this by itself.',
  examples: [
    'compact ./checkpoints --force',
    'compact s3://bucket/jobs/clicks --force --expire-at now --drop-older',
  ],
  options: [
    FORCE,
    option(
      '--expire-at <time>',
      'also delete what has expired by then: milliseconds on the job\'s clock, an ISO time, or "now"',
      parseTime,
    ),
    option('--drop-older', 'give up the earlier checkpoints, so that their space comes back now'),
    CHANGELOG,
  ],
  run: assertForced,
  each: compactAt,
};

async function compactAt(place: Place, call: Call): Promise<Report> {
  const { options, terminal, signal } = call;
  const source = await sourceAt(place, call);
  assertWhole(source, options);
  const { bytes: bytesBefore, handles } = source.checkpoint;
  const onBytes = terminal.progress('Compacting', bytesBefore);
  const { checkpoint, rowsExpired } = await compactStore({ ...source, onBytes }, options);

  const { id, bytes } = checkpoint;
  const lines = [
    `Checkpoint ${id} has ${formatBytes(bytes)}${bytesBefore ? `, where the last had ${formatBytes(bytesBefore)}` : ''}.`,
  ];
  if (options.expireAt !== undefined) lines.push(`Deleted ${count(rowsExpired, 'expired row')}.`);
  else if (handles.some(({ states }) => states.some(({ expiring }) => expiring)))
    lines.push(
      "Expired rows were kept, because the job's clock may be event time; --expire-at deletes them.",
    );
  if (!options.dropOlder && (await locateHead(place.store, signal)).checkpoints.length > 1)
    lines.push(
      'Earlier checkpoints keep their space until the job replaces them; --drop-older gives it back now.',
    );
  return {
    json: { checkpointId: id, bytesBefore, bytes, rowsExpired },
    lines,
    note: unloggedNote(source, checkpoint),
  };
}

export const gc: Definition = {
  summary: 'delete what no retained checkpoint needs',
  description:
    'Delete what no retained checkpoint needs. A running job does this by itself. Deleting is only safe ' +
    "for the store's one writer, so this opens a job, which fences any job that is running.",
  examples: ['gc s3://bucket/jobs/clicks --dry-run', 'gc ./checkpoints --force'],
  options: [
    option('--dry-run', 'list what would be deleted, and fence nobody'),
    option('--force', 'delete, and fence any running job'),
  ],
  run: (call) => (call.options.dryRun ? undefined : assertForced(call, ', or look with --dry-run')),
  each: (place, call) => (call.options.dryRun ? preview(place, call) : collect(place, call)),
};

async function preview({ store }: Place, { signal }: Call): Promise<Report> {
  const head = await locateHead(store, signal);
  // The job that --force opens has an id above all that is stored, so it also deletes what is uncommitted.
  const liveness = await Liveness.read(store, { ...head, id: Number.MAX_SAFE_INTEGER }, undefined, signal);
  const listing = await listStore(store, signal);
  const found = listing.filter(({ name }) => liveness.isGarbage(name) && name !== headName(head.id));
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

async function collect({ store }: Place, { signal }: Call): Promise<Report> {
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
