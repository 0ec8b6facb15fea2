// Which operator and states a command is about. It is settled before anything is downloaded.
import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import { type CheckpointRecord, operatorsOf, unknownOperator } from '../format/checkpoint.js';
import type { HandleRecord, StoredState } from '../format/handle.js';
import { type Call, CHANGELOG, CHECKPOINT, option, type Options, parseTime, type Source } from './command.js';

export const OPERATOR = option(
  '--operator <name>',
  'the operator (default: the only one that has the state)',
);
export const READ_OPTIONS = [
  CHECKPOINT,
  CHANGELOG,
  OPERATOR,
  option('--raw', 'print stored values as bytes, without decoding them'),
  option(
    '--now <time>',
    'leave out what has expired by then: milliseconds on the job\'s clock, an ISO time, or "now"',
    parseTime,
  ),
];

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
export function chooseAcross(
  sources: readonly Source[],
  names: readonly string[],
  options: Options,
): HandleRecord[] {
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

/** Refuses states that would be misread, and says which may show expired rows. */
export function checkReadable(states: readonly StoredState[], { options, terminal }: Call): void {
  const custom = states.find(({ customCodec }) => customCodec);
  if (custom && !options.raw) throw needsRaw(`State ${describe(custom.name)} has a custom codec`);
  const expiring = new Set(states.filter(({ expiring }) => expiring).map(({ name }) => name));
  if (expiring.size > 0 && options.now === undefined) {
    terminal.note(
      `Rows of ${listOf(expiring)} are shown even if their TTL has passed; --now leaves those out`,
    );
  }
}

export function needsRaw(reason: string, cause?: unknown): KeyGroupsError {
  return new KeyGroupsError('CODEC', `${reason}; pass --raw to print its bytes`, { cause });
}

function listOf(names: ReadonlySet<string>): string {
  const shown = [...names].slice(0, 20).map(describe).join(', ');
  return names.size > 20 ? `${shown}, …` : shown;
}
