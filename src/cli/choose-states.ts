// What `get` and `export` settle before they download anything.
import { type Command, InvalidArgumentError } from 'commander';
import type { CheckpointRecord } from '../checkpoint/checkpoint.js';
import type { HandleRecord, StoredState } from '../checkpoint/handle.js';
import { describe, invalid, KeyGroupsError } from '../base/errors.js';
import { checkpointOption } from './define.js';
import { chooseOperators } from './locate.js';
import type { Terminal } from './terminal.js';

export interface ReadOptions {
  checkpoint?: number;
  operator?: string;
  raw?: boolean;
  now?: number;
}

export function addReadOptions(command: Command): Command {
  return command
    .addOption(checkpointOption())
    .option('--operator <name>', 'the operator (default: the only one that has the state)')
    .option('--raw', 'print stored values as bytes, without decoding them')
    .option(
      '--now <time>',
      'leave out what has expired by then: milliseconds on the job\'s clock, an ISO time, or "now"',
      parseTime,
    );
}

function parseTime(text: string): number {
  if (text === 'now') return Date.now();
  if (/^-?\d+(\.\d+)?$/.test(text)) return Number(text);
  // A time of day needs its zone, or the answer would depend on the machine.
  const time = /^\d{4}-\d\d-\d\d(T.+(Z|[+-]\d\d:\d\d))?$/.test(text) ? Date.parse(text) : NaN;
  if (!Number.isNaN(time)) return time;
  throw new InvalidArgumentError('Give milliseconds, a time like 2030-01-31T12:00:00Z, or "now".');
}

/** The states of a handle that have these names, or all if there are no names. */
export function statesIn(handle: HandleRecord, names: readonly string[]): StoredState[] {
  return handle.states.filter(({ name }) => names.length === 0 || names.includes(name));
}

/** Each state once, with all that any of the handles says about it. */
export function statesAcross(handles: readonly HandleRecord[], names: readonly string[]): StoredState[] {
  const states = new Map<string, StoredState>();
  for (const state of handles.flatMap((handle) => statesIn(handle, names))) {
    const known = states.get(state.name);
    states.set(state.name, { ...known, ...state, expiring: state.expiring || known?.expiring === true });
  }
  return [...states.values()].sort((a, b) => (a.name < b.name ? -1 : 1));
}

/** The handles that list these states, in key-group order. They all belong to one operator. */
export function chooseHandles(
  checkpoint: CheckpointRecord,
  names: readonly string[],
  options: ReadOptions,
): HandleRecord[] {
  const operators = chooseOperators(checkpoint, options.operator);
  const candidates = checkpoint.handles.filter(({ operator }) => operators.includes(operator));
  const known = new Set(candidates.flatMap(({ states }) => states.map(({ name }) => name)));
  const unknown = names.find((name) => !known.has(name));
  if (unknown !== undefined) {
    const owner = options.operator === undefined ? '' : ` in operator ${describe(options.operator)}`;
    const remedy = known.size > 0 ? `choose one of ${listOf(known)}` : 'it has none, so check the location';
    throw new KeyGroupsError(
      'NOT_FOUND',
      `Checkpoint ${checkpoint.id} has no state ${describe(unknown)}${owner}; ${remedy}`,
    );
  }
  const handles = candidates.filter((handle) => statesIn(handle, names).length > 0);
  const owners = new Set(handles.map(({ operator }) => operator));
  if (owners.size > 1)
    throw invalid(`Operators ${listOf(owners)} all have state; choose one with --operator`);
  return handles.sort((a, b) => a.range.start - b.range.start);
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
