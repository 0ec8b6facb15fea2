// One state's contents as JSON text. It comes in pieces, because a key's map or list may not fit in memory.
import { type StoredRow, StoredRows } from '../admin/stored-rows.js';
import type { Backend } from '../backend/types.js';
import type { StoredState } from '../checkpoint/handle.js';
import { describe } from '../base/errors.js';
import type { Key } from '../key-groups/hash.js';
import { hasPassed } from '../state/expiry.js';
import { unpack } from '../state/msgpack.js';
import { NEVER } from '../buffer/stored-value.js';
import { needsRaw, type ReadOptions } from './choose-states.js';
import { jsonText } from './format.js';
import { taggedJson } from './tagged-json.js';
import type { Terminal } from './terminal.js';

const WRITE_CHARS = 64 * 1024;

/** A key's value, map or list, or one of its timers. */
export interface Entry {
  readonly key: Key;
  readonly value: Iterable<string>;
  /** The fields that follow the value on a line, each after a comma. Read `value` first. */
  readonly rest?: Iterable<string>;
}

/** Every entry of a state, or those of one key. The job's clock may be event time, so only `now` expires rows. */
export function* entriesOf(
  backend: Backend,
  state: StoredState,
  { raw = false, now = -Infinity }: ReadOptions,
  only?: Key,
): Generator<Entry> {
  const { name, kind, expiring, ...codec } = state;
  const rows = new StoredRows(backend, state);
  const fields = {
    ...(kind !== 'value' && { kind }),
    ...(raw && kind !== 'timers' && { raw, ...codec }),
  };
  const rest = Object.keys(fields).length > 0 ? `,${jsonText(fields).slice(1, -1)}` : '';
  const decode = ({ payload }: StoredRow): unknown => {
    try {
      return raw ? new Uint8Array(payload) : unpack(payload, 0, payload.length);
    } catch (error) {
      throw needsRaw(`A value of state ${describe(name)} does not decode`, error);
    }
  };
  function* live(all: Iterable<StoredRow>): Generator<StoredRow> {
    for (const row of all) if (!hasPassed(row.deadline, now)) yield row;
  }

  if (kind === 'value' || kind === 'timers') {
    for (const row of live(only === undefined ? rows.all() : rows.of(only))) {
      yield {
        key: row.key,
        value: [taggedJson(kind === 'timers' ? row.place : decode(row))],
        rest: [row.deadline === NEVER ? rest : `${rest},"expiresAt":${row.deadline}`],
      };
    }
    return;
  }
  for (const key of only === undefined ? rows.keys() : [only]) {
    if ((expiring || only !== undefined) && isEmpty(live(rows.of(key)))) continue;
    let expires = false;
    const item = (row: StoredRow): unknown => {
      expires ||= row.deadline !== NEVER;
      return kind === 'map' ? [row.place, decode(row)] : decode(row);
    };
    const deadline = (row: StoredRow): unknown => (row.deadline === NEVER ? null : row.deadline);
    const [open, close] = kind === 'map' ? ['{"$map":[', ']}'] : ['[', ']'];
    yield {
      key,
      value: joined(open, live(rows.of(key)), item, close),
      rest: {
        *[Symbol.iterator]() {
          yield rest;
          if (expires) yield* joined(',"expiresAt":[', live(rows.of(key)), deadline, ']');
        },
      },
    };
  }
}

function isEmpty(items: Iterable<unknown>): boolean {
  for (const _ of items) return false;
  return true;
}

function* joined(
  open: string,
  rows: Iterable<StoredRow>,
  show: (row: StoredRow) => unknown,
  close: string,
): Generator<string> {
  yield open;
  let comma = '';
  for (const row of rows) {
    yield comma + taggedJson(show(row));
    comma = ',';
  }
  yield close;
}

/** Prints a line for each entry, at the reader's pace, and resolves to their number. */
export async function printEntries(
  terminal: Terminal,
  { state, partition }: { state: string; partition: number | undefined },
  entries: Iterable<Entry>,
  form: 'record' | 'value',
): Promise<number> {
  const start = `{"state":${taggedJson(state)},"key":`;
  const end = partition === undefined ? '}\n' : `,"partition":${partition}}\n`;
  let text = '';
  let lines = 0;
  const flush = (): Promise<void> => {
    const written = terminal.write(text);
    text = '';
    return written;
  };
  for (const { key, value, rest = [] } of entries) {
    if (form === 'record') text += `${start}${taggedJson(key)},"value":`;
    for (const pieces of form === 'record' ? [value, rest] : [value]) {
      for (const piece of pieces) {
        text += piece;
        if (text.length > 2 * WRITE_CHARS) await flush();
      }
    }
    text += form === 'record' ? end : '\n';
    lines++;
    // Most writes end with a line, so that what an interrupted export leaves is whole lines.
    if (text.length > WRITE_CHARS) await flush();
  }
  if (text) await flush();
  return lines;
}
