// Runs a command on a store, or on each partition of a Kafka job, and prints what it has to say.
import { Option } from 'commander';
import { assertNoHead } from '../admin/new-store.js';
import { invalid } from '../base/errors.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { copyPointer, expectState } from '../kafka/stored-job.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Context, StoreOptions } from './define.js';
import { locate, type PlacedCheckpoint } from './locate.js';
import { type Located, partitionFolders, type Place, storeUnder } from './partitions.js';
import { EXIT, reportFailure, indent, type Terminal } from './terminal.js';

export interface Report {
  readonly json: unknown;
  readonly lines: readonly string[];
  /** For stderr. */
  readonly note?: string | undefined;
}

type Work = (place: Place) => Promise<Report>;

export async function reportEach(
  location: string,
  options: StoreOptions,
  context: Context,
  work: Work,
): Promise<void> {
  await reportOn(await locate(location, options, context), options, context, work);
}

/** A partition that fails is named on stderr, and does not stop the others. */
export async function reportOn(
  { places }: Located,
  options: StoreOptions,
  { terminal, signal }: Context,
  work: Work,
): Promise<void> {
  if (places[0]!.partition === undefined) {
    const { json, lines, note } = await work(places[0]!);
    await (options.json ? terminal.json(json) : terminal.lines(lines));
    if (note) terminal.note(note);
    return;
  }
  const partitions: unknown[] = [];
  for (const place of places) {
    const { partition, store } = place;
    const prefix = `Partition ${partition}: `;
    const report = await work(place).catch((error: unknown) => {
      signal.throwIfAborted();
      reportFailure(terminal, error, prefix);
    });
    partitions.push({ partition, store: store.location, result: report?.json ?? null });
    if (report && !options.json)
      await terminal.lines([prefix + store.location, ...indent(report.lines).map((line) => line.trimEnd())]);
    if (report?.note) terminal.note(prefix + report.note);
  }
  if (options.json) await terminal.json({ ok: terminal.exitCode === 0, partitions });
}

/** For commands that make a new store of each one. A Kafka job's copy is laid out as the job is. */
export async function reportCopies(
  location: string,
  to: string,
  options: StoreOptions,
  context: Context,
  work: (place: Place, target: ObjectStore) => Promise<Report>,
  checkAll?: (places: readonly Place[]) => Promise<void>,
): Promise<void> {
  const { terminal, signal } = context;
  const root = resolveStore(to);
  const targetOf = ({ name }: Place): ObjectStore => (name === undefined ? root : storeUnder(root, name));
  const located = await locate(location, options, context);
  const { places, lacking } = located;
  if (lacking.length > 0) terminal.fail(EXIT.damaged);
  await checkAll?.(places);
  if (places[0]!.partition !== undefined) {
    for (const target of [root, ...places.map(targetOf)]) await assertNoHead(target, signal);
    // Without this mark, a job would take a partition that a failure has left out for a new one.
    for (const place of places) await expectState(targetOf(place), signal);
    for (const folder of await partitionFolders(resolveStore(location), signal)) {
      if (places.some(({ partition }) => partition === folder.partition))
        await copyPointer(folder.store, targetOf(folder), signal);
    }
  }
  await reportOn(located, options, context, (place) => work(place, targetOf(place)));
}

// The care that `set`, `delete` and `compact` share. They commit to the job's own store.

export function forceOption(): Option {
  return new Option('--force', 'go ahead, and fence any running job');
}

export function assertForced(command: string, location: string, options: { force?: boolean }): void {
  if (!options.force)
    throw invalid(
      `${command} would fence any job that is running on ${location}; stop the job and pass --force`,
    );
}

export function assertChangeable({ store, checkpoint, changelogs }: PlacedCheckpoint): void {
  if (checkpoint.snapshotId === undefined || changelogs?.length) return;
  throw invalid(
    `The latest checkpoint in ${store.location} is light, so part of its state is only in a changelog; ` +
      'name that with --changelog, or run the job and stop it on a snapshot',
  );
}

export function noteUnlogged(
  terminal: Terminal,
  { store, checkpoint }: PlacedCheckpoint,
  now: CheckpointRecord,
): void {
  const hasLost = checkpoint.handles.some(
    ({ changelog }, at) => changelog?.complete && !now.handles[at]!.changelog?.complete,
  );
  if (hasLost) {
    terminal.note(
      `The change is not in the changelog, which can no longer rebuild ${store.location} by itself; --changelog avoids that`,
    );
  }
}
