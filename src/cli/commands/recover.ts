import type { Command } from 'commander';
import { recover, type Recovery } from '../../admin/recover.js';
import { describeDamage } from '../damage.js';
import { checkpointOption, type Context, defineCommand, type StoreOptions } from '../define.js';
import { count, formatBytes, indent } from '../format.js';
import { reportCopies } from '../report.js';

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
          lines: render(recovery, target.location),
          note:
            `The job may never have been told that checkpoint ${recovery.recovered.at(-1)} was committed; ` +
            'if that matters to its output, recover an earlier one with --checkpoint',
        };
      });
    });
}

function render({ recovered, leftOut, damage, retain, bytes }: Recovery, to: string): string[] {
  return [
    `Recovered ${count(recovered.length, 'checkpoint')}, ${formatBytes(bytes)}, to ${to}: ${recovered.join(', ')}.`,
    ...(leftOut.length > 0
      ? [`Left out ${leftOut.join(', ')}, because:`, ...indent(damage.map(describeDamage))]
      : []),
    `Point the job at the new store, whose retain is ${retain}.`,
  ];
}
