import { createRequire } from 'node:module';
import { Command } from 'commander';
import { addCompact, addGc } from './commands/space.js';
import { addCopy } from './commands/copy.js';
import { addExport, addGet } from './commands/read.js';
import { addImport } from './commands/import.js';
import { addInspect, addList } from './commands/inspect.js';
import { addPlan } from './commands/plan.js';
import { addRecover, addVerify } from './commands/verify.js';
import { addOutput } from './commands/output.js';
import { addDelete, addSet } from './commands/set.js';
import { type Context, examples } from './define.js';
import { reportFailure } from './terminal.js';

const COMMANDS = [
  addList,
  addInspect,
  addVerify,
  addPlan,
  addGet,
  addSet,
  addDelete,
  addOutput,
  addExport,
  addImport,
  addCopy,
  addRecover,
  addCompact,
  addGc,
];

/** Runs one command line, and leaves its outcome in `terminal.exitCode`. */
export async function run(args: readonly string[], context: Context): Promise<void> {
  try {
    await createProgram(context).parseAsync(args, { from: 'user' });
  } catch (error) {
    if (!context.signal.aborted) reportFailure(context.terminal, error);
  }
  context.terminal.clearProgress();
}

export function createProgram(context: Context): Command {
  const { version } = createRequire(import.meta.url)('keygroups/package.json') as { version: string };
  const program = new Command('keygroups')
    .description(
      'See, check, fix and move the state in a store: a path, file:///path or s3://bucket/prefix. ' +
        'Only a command with --force disturbs a running job.',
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
