// `verify` and `recover`, which find damage and get past it.
import type { Command } from 'commander';
import {
  type CheckpointStatus,
  type Verification,
  verify,
  recover,
  type Recovery,
  type Damage,
} from '../../admin/verify.js';
import {
  changelogOption,
  checkpointOption,
  type Context,
  defineCommand,
  type StoreOptions,
} from '../define.js';
import { openChangelogs, locate } from '../locate.js';
import { reportOn, reportCopies } from '../report.js';
import { EXIT, count, formatBytes, table, indent } from '../terminal.js';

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
        const report = { json: result, lines: renderVerification(result) };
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

function renderVerification({ ok, checkpoints, objects, bytes, damage }: Verification): string[] {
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

export function addRecover(program: Command, context: Context): void {
  defineCommand(program, 'recover', {
    summary: 'copy the intact checkpoints of a damaged store to a new one',
    description:
      'Find the checkpoints of a store without using its head, check them, and copy the intact ones to an ' +
      'empty location. The damaged store is only read. Then point the job at the new one.',
    examples: [
      'recover s3://bucket/jobs/clicks s3://bucket/jobs/clicks-2',
      'recover ./checkpoints ./recovered --checkpoint 1000000006',
    ],
  })
    .argument('<to>', 'an empty location')
    .addOption(checkpointOption('all that are intact'))
    .action(async (location: string, to: string, options: StoreOptions) => {
      const { terminal, signal } = context;
      await reportCopies(location, to, options, context, async ({ store }, target) => {
        const recovery = await recover(store, target, {
          id: options.checkpoint,
          signal,
          onProgress: (phase, done, total) =>
            terminal.progress(phase === 'copy' ? 'Copying' : 'Verifying', done, total),
        });
        return {
          json: { to: target.location, ...recovery },
          lines: renderRecovery(recovery, target.location),
          note:
            `The job may never have been told that checkpoint ${recovery.recovered.at(-1)} was committed; ` +
            'if that matters to its output, recover an earlier one with --checkpoint',
        };
      });
    });
}

function renderRecovery({ recovered, leftOut, damage, retain, bytes }: Recovery, to: string): string[] {
  return [
    `Recovered ${count(recovered.length, 'checkpoint')}, ${formatBytes(bytes)}, to ${to}: ${recovered.join(', ')}.`,
    ...(leftOut.length > 0
      ? [`Left out ${leftOut.join(', ')}, because:`, ...indent(damage.map(describeDamage))]
      : []),
    `Point the job at the new store, whose retain is ${retain}.`,
  ];
}

function describeDamage({ object, fault, checkpoints }: Damage): string {
  return `${object} ${fault}; it affects ${checkpoints.join(', ') || 'no checkpoint'}`;
}
