// One state's contents as JSON text. It comes in pieces, because a key's map or list may not fit in memory.
import type { Backend } from '../backend/types.js';
import type { StoredState } from '../checkpoint/handle.js';
import { describe, hasCode } from '../base/errors.js';
import type { Key } from '../key-groups/hash.js';
import type { StoredTimers } from '../state/timers.js';
import type { Codec, ValueState } from '../state/types.js';
import { needsRaw } from './choose-states.js';
import { taggedJson } from './tagged-json.js';
import type { Terminal } from './terminal.js';

const WRITE_CHARS = 64 * 1024;

const RAW: Codec<Uint8Array> = { encode: (bytes) => bytes, decode: (bytes) => new Uint8Array(bytes) };

/** A key's value, map or list, or one of its timers. */
export interface Entry {
  readonly key: Key;
  readonly value: Iterable<string>;
}

/** Every entry of a state, or those of one key. */
export function* entriesOf(
  backend: Backend,
  { name, kind }: StoredState,
  raw: boolean,
  only?: Key,
): Generator<Entry> {
  const options = { codec: raw ? (RAW as Codec<unknown>) : undefined };
  if (kind === 'timers') {
    const wanted = only === undefined ? undefined : taggedJson(only);
    for (const { key, time } of (backend.timers(name) as StoredTimers<Key>).all()) {
      if (wanted === undefined || taggedJson(key) === wanted) yield { key, value: [String(time)] };
    }
  } else if (kind === 'value') {
    const state = backend.value(name, options);
    const pairs =
      only === undefined ? state.entries() : lookUp(state, backend.value(name, { codec: RAW }), only);
    for (const [key, value] of pairs) yield { key, value: [taggedJson(value)] };
  } else if (kind === 'map') {
    const state = backend.map(name, options);
    const keys = only === undefined ? state.keys() : isEmpty(state.entries(only)) ? [] : [only];
    for (const key of keys) yield { key, value: joined('{"$map":[', state.entries(key), ']}') };
  } else {
    const state = backend.list(name, options);
    const keys = only === undefined ? state.keys() : isEmpty(state.values(only)) ? [] : [only];
    for (const key of keys) yield { key, value: joined('[', state.values(key), ']') };
  }
}

/** The bytes tell a stored `undefined` from no value. */
function lookUp(state: ValueState<unknown>, bytes: ValueState<Uint8Array>, key: Key): [Key, unknown][] {
  return bytes.get(key) ? [[key, state.get(key)]] : [];
}

function isEmpty(items: Iterable<unknown>): boolean {
  for (const _ of items) return false;
  return true;
}

function* joined(open: string, items: Iterable<unknown>, close: string): Generator<string> {
  yield open;
  let comma = '';
  for (const item of items) {
    yield comma + taggedJson(item);
    comma = ',';
  }
  yield close;
}

/** Prints a line for each entry, at the reader's pace, and resolves to their number. */
export async function printEntries(
  terminal: Terminal,
  state: string,
  entries: Iterable<Entry>,
  form: 'record' | 'value',
): Promise<number> {
  const start = `{"state":${taggedJson(state)},"key":`;
  let text = '';
  let lines = 0;
  const flush = (): Promise<void> => {
    const written = terminal.write(text);
    text = '';
    return written;
  };
  try {
    for (const { key, value } of entries) {
      if (form === 'record') text += `${start}${taggedJson(key)},"value":`;
      for (const piece of value) {
        text += piece;
        if (text.length > 2 * WRITE_CHARS) await flush();
      }
      text += form === 'record' ? '}\n' : '\n';
      lines++;
      // Most writes end with a line, so that what an interrupted export leaves is whole lines.
      if (text.length > WRITE_CHARS) await flush();
    }
  } catch (error) {
    if (hasCode(error, 'CODEC')) throw needsRaw(`A value of state ${describe(state)} does not decode`, error);
    throw error;
  }
  if (text) await flush();
  return lines;
}
