// Reads a command line, finds the store that it names, and runs the command.
import { createRequire } from 'node:module';
import { Command } from 'commander';
import { type Call, type Definition, type Options, wholeNumber } from './command.js';
import { copy, recover, verify } from './commands/copy.js';
import { exportStates } from './commands/export.js';
import { importLines } from './commands/import.js';
import { inspect, list, plan } from './commands/inspect.js';
import { deleteKey, get, set } from './commands/key.js';
import { output } from './commands/output.js';
import { compact, gc } from './commands/space.js';
import { locate, openChangelogs } from './locate.js';
import { indent, reportFailure, type Terminal } from './terminal.js';

const COMMANDS = {
  list,
  inspect,
  verify,
  plan,
  get,
  set,
  delete: deleteKey,
  output,
  export: exportStates,
  import: importLines,
  copy,
  recover,
  compact,
  gc,
};
const EXAMPLES = [
  'list ./checkpoints',
  'verify s3://bucket/jobs/clicks',
  'get ./checkpoints clicks ada',
  'help export',
];

/** Runs one command line, and leaves its outcome in `terminal.exitCode`. */
export async function run(args: readonly string[], terminal: Terminal): Promise<void> {
  try {
    await createProgram(terminal).parseAsync(args, { from: 'user' });
  } catch (error) {
    if (!terminal.signal.aborted) reportFailure(terminal, error);
  }
  terminal.clearProgress();
}

export function createProgram(terminal: Terminal): Command {
  const { version } = createRequire(import.meta.url)('keygroups/package.json') as { version: string };
  const program = new Command('keygroups')
    .description(
      'See, check, fix and move the state in a store: a path, file:///path or s3://bucket/prefix. ' +
        'Only a command with --force disturbs a running job.',
    )
    .version(version)
    .exitOverride()
    .addHelpText('after', examples(EXAMPLES))
    .configureOutput({ outputError: (text) => terminal.note(usageFault(text, 'keygroups help')) });

  for (const [name, definition] of Object.entries(COMMANDS)) {
    const command = program
      .command(name)
      .summary(definition.summary)
      .description(definition.description)
      .argument('<store>', 'a path, file:///path or s3://bucket/prefix')
      .option('--json', 'print JSON, for scripts')
      .addHelpText('after', examples(definition.examples))
      .configureOutput({ outputError: (text) => terminal.note(usageFault(text, `keygroups help ${name}`)) })
      .action(() => runCommand(definition, command, terminal));
    if (definition.store !== 'new') {
      command
        .option('--partition <n>', "of a Kafka job's store: only this partition", wholeNumber)
        .option('--topic <name>', 'if several Kafka jobs share the store: the one that reads this topic');
    }
    for (const [argument, help] of Object.entries(definition.arguments ?? {}))
      command.argument(argument, help);
    for (const option of definition.options ?? []) command.addOption(option);
  }
  return program;
}

async function runCommand(definition: Definition, command: Command, terminal: Terminal): Promise<void> {
  const { store, run, each } = definition;
  const [location = '', ...args] = command.args;
  const options = command.opts<Options>();
  const changelogsOf = await openChangelogs(options.changelog);
  const places = store === 'new' ? [] : await locate(location, options, terminal, store === 'whole');
  const { signal } = terminal;
  const call: Call = { name: command.name(), location, options, terminal, signal, places, changelogsOf };
  await run?.(call, ...args);
  if (!each) return;
  if (places[0]!.partition === undefined)
    return terminal.print(await each(places[0]!, call, ...args), options);

  // A partition that fails is named on stderr, and does not stop the others.
  const partitions: unknown[] = [];
  for (const place of places) {
    const { partition, store } = place;
    const prefix = `Partition ${partition}: `;
    const report = await each(place, call, ...args).catch((error: unknown) => {
      signal.throwIfAborted();
      reportFailure(terminal, error, prefix);
    });
    partitions.push({ partition, store: store.location, result: report?.json ?? null });
    const lines = report ? [prefix + store.location, ...indent(report.lines)] : [];
    if (!options.json) await terminal.print({ json: null, lines }, options);
    if (report?.note) terminal.note(prefix + report.note);
  }
  await terminal.print({ json: { ok: terminal.exitCode === 0, partitions }, lines: [] }, options);
}

function examples(lines: readonly string[]): string {
  return `\nExamples:\n${lines.map((line) => `  keygroups ${line}`).join('\n')}`;
}

/** Commander's complaint, on one line and with a remedy. */
function usageFault(text: string, help: string): string {
  const message = text.replace(/^error: |\.?\n$/g, '').replace('\n(', ' (');
  return `${message}; see \`${help}\``;
}
