import type { Command } from 'commander';
import { summarize } from '../../format/checkpoint.js';
import { type Context, defineCommand, type StoreOptions } from '../define.js';
import { formatBytes, formatTime, table } from '../format.js';
import { locateHead, noCheckpoint } from '../locate.js';
import { reportEach } from '../report.js';

export function addList(program: Command, context: Context): void {
  defineCommand(program, 'list', {
    summary: 'list the retained checkpoints',
    description: 'List the retained checkpoints, oldest first. NEW is what each one uploaded.',
    examples: ['list ./checkpoints', "list s3://bucket/jobs/clicks --json | jq '.[-1].id'"],
  }).action((location: string, options: StoreOptions) =>
    reportEach(location, options, context, async ({ store }) => {
      const { checkpoints } = await locateHead(store, context.signal);
      const json = checkpoints.map(summarize);
      if (checkpoints.length === 0)
        return { json, lines: [], note: options.json ? undefined : noCheckpoint(store).message };
      const rows = checkpoints.map(({ id, createdAt, bytes, bytesUploaded, snapshotId }) => [
        String(id),
        formatTime(createdAt),
        formatBytes(bytes),
        formatBytes(bytesUploaded),
        snapshotId === undefined ? '' : `light, on ${snapshotId}`,
      ]);
      return { json, lines: table([['CHECKPOINT', 'CREATED', 'SIZE', 'NEW'], ...rows], [2, 3]) };
    }),
  );
}
