import { createRequire } from 'node:module';
import { Command } from 'commander';
import { addCopy } from './commands/copy.js';
import { addExport } from './commands/export.js';
import { addGc } from './commands/gc.js';
import { addGet } from './commands/get.js';
import { addImport } from './commands/import.js';
import { addInspect } from './commands/inspect.js';
import { addList } from './commands/list.js';
import { addPlan } from './commands/plan.js';
import { addRecover } from './commands/recover.js';
import { addVerify } from './commands/verify.js';
import { type Context, examples } from './define.js';

const COMMANDS = [
  addList,
  addInspect,
  addVerify,
  addPlan,
  addGet,
  addExport,
  addImport,
  addCopy,
  addRecover,
  addGc,
];

export function createProgram(context: Context): Command {
  const { version } = createRequire(import.meta.url)('keygroups/package.json') as { version: string };
  const program = new Command('keygroups')
    .description(
      'See, check and get back the checkpoints in a store: a path, file:///path or s3://bucket/prefix. ' +
        'Only `gc --force` disturbs a running job.',
    )
    .version(version)
    .exitOverride()
    .addHelpText(
      'after',
      examples([
        'list ./checkpoints',
        'verify s3://bucket/jobs/clicks',
        'get ./checkpoints clicks ada',
        'help export',
      ]),
    );
  const reportUsage = (command: Command, help: string): void => {
    command.configureOutput({
      outputError(text) {
        const message = text
          .replace(/^error: /, '')
          .replace(/\.?\n$/, '')
          .replace('\n(', ' (');
        context.terminal.note(`${message}; see \`${help}\``);
      },
    });
  };
  for (const add of COMMANDS) add(program, context);
  for (const command of program.commands) reportUsage(command, `keygroups help ${command.name()}`);
  reportUsage(program, 'keygroups help');
  return program;
}
