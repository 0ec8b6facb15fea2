// What the benchmarks' command lines share.
import { tmpdir } from 'node:os';
import { type Command, InvalidArgumentError, Option } from 'commander';

export interface CommonFlags {
  readonly valueBytes: number;
  readonly runs: number;
  readonly dir: string;
  readonly json?: true;
}

export interface Rescale {
  readonly from: number;
  readonly to: number;
}

export function withCommonFlags(command: Command, runs = 3): Command {
  return command
    .option('--value-bytes <n>', 'size of each value', count, 100)
    .option('--runs <n>', 'timed restores of each kind', count, runs)
    .option('--dir <path>', 'parent of the scratch folder', tmpdir())
    .option('--json', 'print JSON instead of a table');
}

/** Takes 5000000, 5_000_000, 5e6, 500k and 5M. */
export function count(text: string): number {
  const value = Number(text.replaceAll('_', '').replace(/k$/i, 'e3').replace(/m$/i, 'e6'));
  if (Number.isSafeInteger(value) && value > 0) return value;
  throw new InvalidArgumentError('Give a whole number above 0, such as 500k or 5M.');
}

export function rescale(text: string): Rescale {
  const [from, to, ...rest] = text.split(':').map(count);
  if (from && to && rest.length === 0 && from <= 128 && to <= 128) return { from, to };
  throw new InvalidArgumentError('Give two parallelisms up to 128, such as 1:4.');
}

export function rescalesOption(defaults: string): Option {
  const parse = listOf(rescale);
  return new Option('--rescale <list>', 'parallelisms, as from:to')
    .argParser(parse)
    .default(parse(defaults), defaults);
}

export function oneOf<T extends string>(...choices: T[]): (text: string) => T {
  return (text) => {
    if (choices.includes(text as T)) return text as T;
    throw new InvalidArgumentError(`Choose from ${choices.join(', ')}.`);
  };
}

export function listOf<T>(parse: (text: string) => T): (text: string) => T[] {
  return (text) => text.split(',').map(parse);
}

export function nameOf({ from, to }: Rescale): string {
  return `${from}→${to}`;
}

export async function runProgram(program: Command): Promise<void> {
  // Otherwise the AWS SDK's notice about Node versions lands among the results.
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';
  try {
    await program.parseAsync();
  } catch (error) {
    if (process.exitCode) return; // It was interrupted, and failed because its store is being removed.
    console.error(`bench: ${(error as Error).message}`);
    process.exit(1);
  }
}
