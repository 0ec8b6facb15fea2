// What `get` and `export` settle before they download anything.
import type { Command } from 'commander';
import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { type HandleRecord, mergeStates, type StoredState } from '../format/handle.js';
import { changelogOption, checkpointOption, parseTime, type StoreOptions } from './define.js';
import { chooseOperators } from './locate.js';
import type { Terminal } from './terminal.js';

export interface ReadOptions extends StoreOptions {
  operator?: string;
  raw?: boolean;
  now?: number;
}

export function addReadOptions(command: Command): Command {
  return command
    .addOption(checkpointOption())
    .addOption(changelogOption())
    .option('--operator <name>', 'the operator (default: the only one that has the state)')
    .option('--raw', 'print stored values as bytes, without decoding them')
    .option(
      '--now <time>',
      'leave out what has expired by then: milliseconds on the job\'s clock, an ISO time, or "now"',
      parseTime,
    );
}

/** The states of a handle that have these names, or all if there are no names. */
function statesIn(handle: HandleRecord, names: readonly string[]): StoredState[] {
  return handle.states.filter(({ name }) => names.length === 0 || names.includes(name));
}

/** Each state once, with all that any of the handles says about it. */
export function statesAcross(handles: readonly HandleRecord[], names: readonly string[]): StoredState[] {
  const states = new Map<string, StoredState>();
  for (const state of handles.flatMap((handle) => statesIn(handle, names))) {
    states.set(state.name, mergeStates(states.get(state.name) ?? state, state));
  }
  return [...states.values()].sort((a, b) => (a.name < b.name ? -1 : 1));
}

/** The handles that list these states, in one checkpoint or in one of each partition. They all belong to one operator. */
export function chooseHandles(
  checkpoints: readonly CheckpointRecord[],
  names: readonly string[],
  options: ReadOptions,
): HandleRecord[] {
  const candidates = checkpoints.flatMap((checkpoint) => {
    const operators = chooseOperators(checkpoint, options.operator);
    return checkpoint.handles.filter(({ operator }) => operators.includes(operator));
  });
  const known = new Set(candidates.flatMap(({ states }) => states.map(({ name }) => name)));
  const unknown = names.find((name) => !known.has(name));
  if (unknown !== undefined) {
    const owner = options.operator === undefined ? '' : ` in operator ${describe(options.operator)}`;
    const remedy = known.size > 0 ? `choose one of ${listOf(known)}` : 'it has none, so check the location';
    const where = checkpoints.length > 1 ? 'The job' : `Checkpoint ${checkpoints[0]!.id}`;
    throw new KeyGroupsError('NOT_FOUND', `${where} has no state ${describe(unknown)}${owner}; ${remedy}`);
  }
  const handles = candidates.filter((handle) => statesIn(handle, names).length > 0);
  const owners = new Set(handles.map(({ operator }) => operator));
  if (owners.size > 1)
    throw invalid(`Operators ${listOf(owners)} all have state; choose one with --operator`);
  return handles;
}

/** Refuses states that would be misread, and says which may show expired rows. */
export function checkReadable(
  states: readonly StoredState[],
  options: ReadOptions,
  terminal: Terminal,
): void {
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
