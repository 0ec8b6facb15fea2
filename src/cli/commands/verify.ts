import type { Command } from 'commander';
import { type CheckpointStatus, type Verification, verify } from '../../admin/verify.js';
import { describeDamage } from '../damage.js';
import { checkpointOption, type Context, defineCommand } from '../define.js';
import { EXIT } from '../exit-codes.js';
import { count, formatBytes, table } from '../format.js';
import { locateStore } from '../locate.js';

export function addVerify(program: Command, { terminal, signal }: Context): void {
  defineCommand(program, 'verify', {
    summary: 'read and check every object that the checkpoints need',
    description:
      'Read the head, the retained checkpoints and every object that they need, and check sizes and ' +
      `checksums. If any is bad, name it and the checkpoints it affects, and exit with ${EXIT.damaged}.`,
    examples: ['verify s3://bucket/jobs/clicks', 'verify ./checkpoints --checkpoint 1000000007 --json'],
  })
    .addOption(checkpointOption('all'))
    .action(async (location: string, options: { json?: boolean; checkpoint?: number }) => {
      const store = await locateStore(location, signal);
      const result = await verify(store, options.checkpoint, {
        signal,
        onProgress: (done, total) => terminal.progress('Verifying', done, total),
      });
      if (!result.ok) process.exitCode = EXIT.damaged; // Before printing: the reader may leave early.
      await (options.json ? terminal.json(result) : terminal.lines(render(result)));
      if (result.ok) return;
      const remedy = result.checkpoints.some(({ status }) => status === 'intact')
        ? '`keygroups recover` copies the intact checkpoints to a new location'
        : 'put them back from a backup, or use another checkpoint or a savepoint';
      terminal.note(`${store.location} has ${count(result.damage.length, 'bad object')}; ${remedy}`);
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

function renderStatus({ id, status, snapshotId }: CheckpointStatus): string[] {
  return [
    String(id),
    snapshotId === undefined ? status : `${status}, but light: its changelog is not checked`,
  ];
}
