// Which checkpoints, operator and states a command is about, and whether it may go on. Nothing is downloaded yet.
import pLimit from 'p-limit';
import { atLatestCommit, type StoredCheckpoint } from '../admin/stored-rows.js';
import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import { type CheckpointRecord, operatorsOf, unknownOperator } from '../format/checkpoint.js';
import type { HandleRecord, StoredState } from '../format/handle.js';
import { findCheckpoint } from '../format/head.js';
import type { Call, Options } from './command.js';
import { CONCURRENT_READS, type Place } from './locate.js';
import { count } from './terminal.js';

export type Source = Place & StoredCheckpoint & { readonly retain: number };

/**
 * The checkpoint that was asked for, or else the latest, with its changelogs. If a Kafka job's commits may follow it, it
 * says which of them it reads.
 */
export async function sourceAt(place: Place, call: Call, { quiet = false } = {}): Promise<Source> {
  const { options, signal, changelogsOf, terminal } = call;
  const { head, checkpoint } = await findCheckpoint(place.store, options.checkpoint, signal);
  if (!head || !checkpoint) throw noCheckpoint(place);
  const found = { ...place, checkpoint, retain: head.retain, changelogs: changelogsOf(checkpoint), signal };
  if (options.checkpoint !== undefined) return found;
  const source = await atLatestCommit(found);
  const { offsets, handles } = source.checkpoint;
  const mark = handles[0]!.commits;
  if (!mark || quiet) return source;
  const at = Object.entries(offsets).map(([input, offset]) => `${input} at ${offset}`);
  terminal.note(
    mark.through
      ? `Reading checkpoint ${checkpoint.id} and the ${count(mark.through.next - mark.next, 'commit')} after it, with ${at.join(', ')}`
      : `Reading checkpoint ${checkpoint.id}, with ${at.join(', ')}; later commits may be in ${mark.topic}, which takes --changelog`,
  );
  return source;
}

export function sourcesOf(call: Call, how?: { quiet: boolean }): Promise<Source[]> {
  return pLimit(CONCURRENT_READS).map(call.places, (place) => sourceAt(place, call, how));
}

export function noCheckpoint({ store }: Place): KeyGroupsError {
  const message = `The job in ${store.location} has committed no checkpoint yet; try again when it has`;
  return new KeyGroupsError('NOT_FOUND', message);
}

/** Refuses a light checkpoint without its changelog. Its snapshot never stands in for it unasked. */
export function assertWhole({ partition, checkpoint, changelogs }: Source, { force }: Options): void {
  if (changelogs?.length) return;
  const topic = checkpoint.handles[0]!.commits?.topic;
  if (force && topic !== undefined)
    throw invalid(
      `Commits may follow checkpoint ${checkpoint.id} in ${topic}, and a change would undo them; name that topic with --changelog, or run the job and stop it cleanly`,
    );
  if (checkpoint.snapshotId === undefined) return;
  const [of, choice] =
    partition === undefined ? ['', ''] : [` of partition ${partition}`, `--partition ${partition} `];
  const otherwise = force
    ? 'run the job and stop it on a snapshot'
    : `pass ${choice}--checkpoint ${checkpoint.snapshotId} for its snapshot, which has older state and offsets`;
  throw invalid(
    `Checkpoint ${checkpoint.id}${of} is light, so part of its state is only in a changelog; name that with --changelog, or ${otherwise}`,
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

/** The handles of the operator that was asked for, or else of each one. */
export function chooseOperators({ handles }: CheckpointRecord, { operator }: Options): HandleRecord[][] {
  const all = operatorsOf(handles);
  if (operator !== undefined && !all.includes(operator)) throw unknownOperator(operator, all);
  const chosen = operator === undefined ? all : [operator];
  return chosen.map((name) => handles.filter((handle) => handle.operator === name));
}

/** The handles that list these states, or any if there are no names, without their other states. */
export function chooseHandles(source: Source, names: readonly string[], options: Options): HandleRecord[] {
  const isWanted = ({ name }: StoredState): boolean => names.length === 0 || names.includes(name);
  const handles = chooseOperators(source.checkpoint, options).flat();
  return handles
    .map((handle) => ({ ...handle, states: handle.states.filter(isWanted) }))
    .filter(({ states }) => states.length > 0);
}

/** The same for all the sources. Refuses a name that none has, and states of more than one operator. */
export function chooseAcross(sources: Source[], names: string[], options: Options): HandleRecord[] {
  const candidates = sources.flatMap((source) => chooseHandles(source, [], options));
  const known = new Set(candidates.flatMap(({ states }) => states.map(({ name }) => name)));
  const unknown = names.find((name) => !known.has(name));
  if (unknown !== undefined) {
    const owner = options.operator === undefined ? '' : ` in operator ${describe(options.operator)}`;
    const remedy = known.size > 0 ? `choose one of ${listOf(known)}` : 'it has none, so check the location';
    const where = sources.length > 1 ? 'The job' : `Checkpoint ${sources[0]!.checkpoint.id}`;
    throw new KeyGroupsError('NOT_FOUND', `${where} has no state ${describe(unknown)}${owner}; ${remedy}`);
  }
  const handles = sources.flatMap((source) => chooseHandles(source, names, options));
  const owners = new Set(handles.map(({ operator }) => operator));
  if (owners.size > 1)
    throw invalid(`Operators ${listOf(owners)} all have state; choose one with --operator`);
  return handles;
}

export function listOf(names: ReadonlySet<string>): string {
  const shown = [...names].slice(0, 20).map(describe).join(', ');
  return names.size > 20 ? `${shown}, …` : shown;
}
