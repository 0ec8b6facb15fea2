// What the commands' definitions share.
import { type Command, InvalidArgumentError, Option } from 'commander';
import { MAX_KEY_GROUPS } from '../format/key-groups.js';
import { fromIsoTime } from './tagged-json.js';
import type { Terminal } from './terminal.js';

export interface Context {
  readonly terminal: Terminal;
  /** Aborted by Ctrl-C, and when stdout is closed. */
  readonly signal: AbortSignal;
}

export interface CommandText {
  /** One line, for the list of commands. */
  readonly summary: string;
  readonly description: string;
  /** Each without the leading `keygroups`. */
  readonly examples: readonly string[];
  /** Whether its first argument is a store to make, which has no partitions to choose from. */
  readonly makesStore?: true;
}

export interface StoreOptions {
  json?: boolean;
  partition?: number;
  topic?: string;
  checkpoint?: number;
  changelog?: string[];
}

/** A subcommand that takes a store first, and `--json`. */
export function defineCommand(program: Command, name: string, text: CommandText): Command {
  const command = program
    .command(name)
    .summary(text.summary)
    .description(text.description)
    .argument('<store>', 'a path, file:///path or s3://bucket/prefix')
    .option('--json', 'print JSON, for scripts')
    .addHelpText('after', examples(text.examples));
  if (text.makesStore) return command;
  return command
    .option('--partition <n>', "of a Kafka job's store: only this partition", wholeNumber)
    .option('--topic <name>', 'if several Kafka jobs share the store: the one that reads this topic');
}

export function examples(lines: readonly string[]): string {
  return `\nExamples:\n${lines.map((line) => `  keygroups ${line}`).join('\n')}`;
}

export function checkpointOption(otherwise = 'the latest'): Option {
  return new Option('--checkpoint <id>', `the checkpoint (default: ${otherwise})`).argParser(wholeNumber);
}

export function changelogOption(): Option {
  return new Option(
    '--changelog <location>',
    'for light checkpoints: a directory, kafka://host:port/topic or a .js module; repeat it for each operator',
  ).argParser(append);
}

export function keyGroupCount(text: string): number {
  const keyGroups = wholeNumber(text);
  if (keyGroups >= 1 && keyGroups <= MAX_KEY_GROUPS) return keyGroups;
  throw new InvalidArgumentError(`Give a number from 1 to ${MAX_KEY_GROUPS}.`);
}

export function append(text: string, earlier: string[] | undefined): string[] {
  return [...(earlier ?? []), text];
}

export function parseTime(text: string): number {
  if (text === 'now') return Date.now();
  if (/^-?\d+(\.\d+)?$/.test(text)) return Number(text);
  const date = fromIsoTime(text);
  if (date) return date.getTime();
  throw new InvalidArgumentError('Give milliseconds, a time like 2030-01-31T12:00:00Z, or "now".');
}

export function wholeNumber(text: string): number {
  if (/^\d+$/.test(text) && Number.isSafeInteger(Number(text))) return Number(text);
  throw new InvalidArgumentError('Give a whole number.');
}
