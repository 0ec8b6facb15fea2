// What a command is made of, and the steps that commands share: choosing checkpoints, and reporting on each store.
import { InvalidArgumentError, Option } from 'commander';
import pLimit from 'p-limit';
import type { StoredCheckpoint } from '../admin/stored-rows.js';
import { invalid, KeyGroupsError } from '../base/errors.js';
import type { Changelog } from '../changelog/types.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { findCheckpoint } from '../format/head.js';
import { MAX_KEY_GROUPS } from '../format/key-groups.js';
import type { PlanOptions } from '../shards/report.js';
import { type Choice, CONCURRENT_READS, type Place } from './locate.js';
import { fromIsoTime } from './tagged-json.js';
import { indent, type Report, reportFailure, type Terminal } from './terminal.js';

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
  readonly run: (call: Call, ...args: string[]) => Promise<void>;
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
export interface Options extends Choice, PlanOptions {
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

export const FORCE = option('--force', 'go ahead, and fence any running job');
export const CHECKPOINT = option('--checkpoint <id>', 'the checkpoint (default: the latest)', wholeNumber);
export const CHANGELOG = option(
  '--changelog <location>',
  'for light checkpoints: a directory, kafka://host:port/topic or a .js module; repeat it for each operator',
  append,
);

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

export type Source = Place & StoredCheckpoint & { readonly retain: number };

/** The checkpoint that was asked for, or else the latest, with its changelogs. */
export async function sourceAt(place: Place, { options, signal, changelogsOf }: Call): Promise<Source> {
  const { head, checkpoint } = await findCheckpoint(place.store, options.checkpoint, signal);
  if (!head || !checkpoint) throw noCheckpoint(place);
  return { ...place, checkpoint, retain: head.retain, changelogs: changelogsOf(checkpoint), signal };
}

export function sourcesOf(call: Call): Promise<Source[]> {
  return pLimit(CONCURRENT_READS).map(call.places, (place) => sourceAt(place, call));
}

export function noCheckpoint({ store }: Place): KeyGroupsError {
  const message = `The job in ${store.location} has committed no checkpoint yet; try again when it has`;
  return new KeyGroupsError('NOT_FOUND', message);
}

/** For commands that read a checkpoint's state. Its snapshot never stands in for a light one unasked. */
export function assertReadable({ partition, checkpoint, changelogs }: Source): void {
  if (checkpoint.snapshotId === undefined || changelogs?.length) return;
  const [of, choice] =
    partition === undefined ? ['', ''] : [` of partition ${partition}`, `--partition ${partition} `];
  throw invalid(
    `Checkpoint ${checkpoint.id}${of} is light, so part of its state is only in a changelog; name that with ` +
      `--changelog, or pass ${choice}--checkpoint ${checkpoint.snapshotId} for its snapshot, which has older state and offsets`,
  );
}

/** For commands that commit to the job's own store. */
export function assertChangeable({ store, checkpoint, changelogs }: Source): void {
  if (checkpoint.snapshotId === undefined || changelogs?.length) return;
  throw invalid(
    `The latest checkpoint in ${store.location} is light, so part of its state is only in a changelog; ` +
      'name that with --changelog, or run the job and stop it on a snapshot',
  );
}

export function assertForced({ name, location, options }: Call, otherwise: string = ''): void {
  if (options.force) return;
  throw invalid(
    `${name} would fence any job that is running on ${location}; stop the job and pass --force${otherwise}`,
  );
}

/** The note for a commit after which the changelog no longer holds all the state. */
export function unloggedNote({ store, checkpoint }: Source, now: CheckpointRecord): string | undefined {
  const hasLost = checkpoint.handles.some(
    ({ changelog }, at) => changelog?.complete && !now.handles[at]!.changelog?.complete,
  );
  if (!hasLost) return undefined;
  return `The change is not in the changelog, which can no longer rebuild ${store.location} by itself; --changelog avoids that`;
}

/** Works on the store, or on each partition. One that fails is named on stderr, and does not stop the others. */
export async function reportEach(
  call: Call,
  work: (place: Place, call: Call) => Promise<Report>,
): Promise<void> {
  const { places, options, terminal, signal } = call;
  if (places[0]!.partition === undefined) return terminal.print(await work(places[0]!, call), options);
  const partitions: unknown[] = [];
  for (const place of places) {
    const { partition, store } = place;
    const prefix = `Partition ${partition}: `;
    const report = await work(place, call).catch((error: unknown) => {
      signal.throwIfAborted();
      reportFailure(terminal, error, prefix);
    });
    partitions.push({ partition, store: store.location, result: report?.json ?? null });
    if (report && !options.json)
      await terminal.print(
        { json: null, lines: [prefix + store.location, ...indent(report.lines)] },
        options,
      );
    if (report?.note) terminal.note(prefix + report.note);
  }
  await terminal.print({ json: { ok: terminal.exitCode === 0, partitions }, lines: [] }, options);
}
