import type { Command } from 'commander';
import { type CheckpointStatus, type Verification, verify } from '../../admin/verify.js';
import { openChangelogs } from '../changelogs.js';
import { describeDamage } from '../damage.js';
import {
  changelogOption,
  checkpointOption,
  type Context,
  defineCommand,
  type StoreOptions,
} from '../define.js';
import { EXIT } from '../exit-codes.js';
import { count, formatBytes, table } from '../format.js';
import { locate } from '../locate.js';
import { reportOn } from '../report.js';

export function addVerify(program: Command, context: Context): void {
  defineCommand(program, 'verify', {
    summary: 'read and check every object that the checkpoints need',
    description:
      'Read the head, the retained checkpoints and every object that they need, and check sizes and ' +
      `checksums. If any is bad, name it and the checkpoints it affects, and exit with ${EXIT.damaged}.`,
    examples: ['verify s3://bucket/jobs/clicks', 'verify ./checkpoints --checkpoint 1000000007 --json'],
  })
    .addOption(checkpointOption('all'))
    .addOption(changelogOption())
    .action(async (location: string, options: StoreOptions) => {
      const { terminal, signal } = context;
      const changelogsOf = await openChangelogs(options.changelog);
      const located = await locate(location, options, context);
      if (located.lacking.length > 0) terminal.fail(EXIT.damaged);
      await reportOn(located, options, context, async ({ store }) => {
        const result = await verify(store, options.checkpoint, {
          signal,
          changelogsOf,
          onProgress: (done, total) => terminal.progress('Verifying', done, total),
        });
        const report = { json: result, lines: render(result) };
        if (result.ok) return report;
        terminal.fail(EXIT.damaged);
        const remedy = result.checkpoints.some(({ status }) => status === 'intact')
          ? '`keygroups recover` copies the intact checkpoints to a new location'
          : 'put them back from a backup, or use another checkpoint or a savepoint';
        return {
          ...report,
          note: `${store.location} has ${count(result.damage.length, 'bad object')}; ${remedy}`,
        };
      });
    });
}

function render({ ok, checkpoints, objects, bytes, damage }: Verification): string[] {
  if (ok && checkpoints.length === 0) return ['The head is intact, and there is no checkpoint yet.'];
  return [
    ...table([['CHECKPOINT', 'STATUS'], ...checkpoints.map(renderStatus)]),
    '',
    ...damage.map(describeDamage),
    `Checked ${count(objects, 'data object')}, ${formatBytes(bytes)}${ok ? ': all is well' : ''}.`,
  ];
}

function renderStatus({ id, status, snapshotId, replayed }: CheckpointStatus): string[] {
  const light = replayed
    ? ', and light: it restores from its changelog'
    : ', but light: its changelog is not checked';
  return [String(id), snapshotId === undefined ? status : status + light];
}
