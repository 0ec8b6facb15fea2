// What a command is made of, and the options that several have.
import { InvalidArgumentError, Option } from 'commander';
import type { Changelog } from '../changelog/types.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { MAX_KEY_GROUPS } from '../format/key-groups.js';
import type { PlanOptions } from '../shards/report.js';
import type { Place } from './locate.js';
import { fromIsoTime } from './tagged-json.js';
import type { Report, Terminal } from './terminal.js';

export interface Definition {
  /** One line, for the list of commands. */
  readonly summary: string;
  readonly description: string;
  /** Each without the leading `keygroups`. */
  readonly examples: readonly string[];
  /** `new`: the first argument is a store to make. `whole`: a Kafka job that lacks a partition is damaged. */
  readonly store?: 'new' | 'whole';
  /** Those after the store, with their help. */
  readonly arguments?: Record<string, string>;
  readonly options?: readonly Option[];
  readonly run?: (call: Call, ...args: string[]) => void | Promise<void>;
  /** After `run`, works on the store, or on each partition of a Kafka job. */
  readonly each?: (place: Place, call: Call, ...args: string[]) => Promise<Report>;
}

/** One run of a command. */
export interface Call {
  readonly name: string;
  /** As it was typed. */
  readonly location: string;
  readonly places: readonly Place[];
  readonly options: Options;
  readonly terminal: Terminal;
  readonly signal: AbortSignal;
  readonly changelogsOf: (checkpoint: CheckpointRecord) => Changelog[];
}

/** Of all the commands. Each is given only those that it declares. */
export interface Options extends PlanOptions {
  topic?: string;
  partition?: number;
  checkpoint?: number;
  json?: boolean;
  force?: boolean;
  changelog?: string[];
  state?: string[];
  raw?: boolean;
  now?: number;
  keyType?: 'string' | 'number' | 'bigint' | 'bytes' | 'json';
  expiresAt?: number;
  keyGroups?: number;
  offset?: Map<string, string>;
  parallelism?: number;
  expireAt?: number;
  dropOlder?: boolean;
  dryRun?: boolean;
  setAside?: string[];
  setAsideTopic?: string[];
  assume?: 'sent' | 'unsent';
}

export function option<T>(flags: string, help: string, parse?: (text: string, earlier: T) => T): Option {
  return parse ? new Option(flags, help).argParser(parse) : new Option(flags, help);
}

export function checkpointOption(otherwise: string = 'the latest'): Option {
  return option('--checkpoint <id>', `the checkpoint (default: ${otherwise})`, wholeNumber);
}

export const FORCE = option('--force', 'go ahead, and fence any running job');
export const CHANGELOG = option(
  '--changelog <location>',
  "for light checkpoints and a Kafka job's commits: a directory, kafka://host:port/topic or a .js module; repeat it for each operator",
  append,
);
const OPERATOR = option('--operator <name>', 'the operator (default: the only one that has the state)');
export const CHANGE_OPTIONS = [FORCE, OPERATOR, CHANGELOG];
export const READ_OPTIONS = [
  checkpointOption(),
  CHANGELOG,
  OPERATOR,
  option('--raw', 'print stored values as bytes, without decoding them'),
  option(
    '--now <time>',
    'leave out what has expired by then: milliseconds on the job\'s clock, an ISO time, or "now"',
    parseTime,
  ),
];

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
