import type { Command } from 'commander';
import { untilAborted } from '../../base/abort.js';
import { invalid } from '../../base/errors.js';
import { sumOfSizes } from '../../format/handle.js';
import { Liveness } from '../../format/liveness.js';
import { headName, idInName } from '../../format/objects.js';
import { findGarbage } from '../../job/collector.js';
import { openJob } from '../../job/job.js';
import type { ObjectStore } from '../../store/object-store.js';
import { type Context, defineCommand, type StoreOptions } from '../define.js';
import { count, formatBytes, table } from '../format.js';
import { locate, locateHead } from '../locate.js';
import { type Report, reportOn } from '../report.js';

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
  const { objectsDeleted: objects, bytesDeleted: bytes } = await untilAborted(job.collect(), signal);
  await job.close();
  return {
    json: { dryRun: false, objects, bytes },
    lines: [
      `Deleted ${count(objects, 'object')}, ${formatBytes(bytes)}. Any job that was running is fenced.`,
    ],
  };
}
