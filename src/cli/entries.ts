// One state's contents as JSON text. It comes in pieces, because a key's map or list may not fit in memory.
import { type StoredRow, StoredRows } from '../admin/stored-rows.js';
import type { Backend } from '../backend/types.js';
import { describe, messageOf } from '../base/errors.js';
import { NEVER } from '../rows/stored-value.js';
import type { StoredState } from '../format/handle.js';
import type { Key } from '../format/key-groups.js';
import { hasPassed } from '../state/expiry.js';
import { unpack } from '../state/msgpack.js';
import { needsRaw, type ReadOptions } from './choose-states.js';
import { jsonText } from './format.js';
import { taggedJson } from './tagged-json.js';
import type { Terminal } from './terminal.js';

const WRITE_CHARS = 64 * 1024;
/** A line's deadlines follow its items. If there are more than this, the key is read again for them. */
const MAX_HELD_DEADLINES = 10_000;

/** A key's value, map or list, or one of its timers. */
export interface Entry {
  readonly key: Key;
  /** Read it to its end before asking for `rest` or the next entry. */
  readonly value: Iterable<string>;
  /** The fields that follow the value on a line, each after a comma. */
  readonly rest?: Iterable<string>;
}

/** Every entry of a state, or those of one key. The job's clock may be event time, so only `now` expires rows. */
export function* entriesOf(
  backend: Backend,
  state: StoredState,
  { raw = false, now = -Infinity }: ReadOptions,
  only?: Key,
): Generator<Entry> {
  const { name, kind, expiring: _, ...codec } = state;
  const rows = new StoredRows(backend, state);
  const fields = {
    ...(kind !== 'value' && { kind }),
    ...(raw && kind !== 'timers' && { raw, ...codec }),
  };
  const rest = Object.keys(fields).length > 0 ? `,${jsonText(fields).slice(1, -1)}` : '';
  const valueOf = ({ payload }: StoredRow): string => {
    try {
      return taggedJson(raw ? new Uint8Array(payload) : unpack(payload, 0, payload.length));
    } catch (error) {
      throw needsRaw(`A value of state ${describe(name)} cannot be printed (${messageOf(error)})`, error);
    }
  };
  function* live(all: Iterable<StoredRow>): Generator<StoredRow> {
    for (const row of all) if (!hasPassed(row.deadline, now)) yield row;
  }
  const all = live(only === undefined ? rows.all() : rows.of(only));

  if (kind === 'value' || kind === 'timers') {
    for (const row of all) {
      yield {
        key: row.key,
        value: [kind === 'timers' ? String(row.place) : valueOf(row)],
        rest: [row.deadline === NEVER ? rest : `${rest},"expiresAt":${row.deadline}`],
      };
    }
    return;
  }

  // One scan serves every key, because a read for each costs far more than a short map or list does.
  let next = all.next();
  let held: number[] = [];
  let expires = false;
  function* items(key: Key): Generator<string> {
    [held, expires] = [[], false];
    yield kind === 'map' ? '{"$map":[' : '[';
    for (let comma = ''; !next.done && isSameKey(next.value.key, key); next = all.next(), comma = ',') {
      const row = next.value;
      if (held.length <= MAX_HELD_DEADLINES) held.push(row.deadline);
      expires ||= row.deadline !== NEVER;
      yield comma + (kind === 'map' ? `[${taggedJson(row.place)},${valueOf(row)}]` : valueOf(row));
    }
    yield kind === 'map' ? ']}' : ']';
  }
  function* readDeadlines(key: Key): Generator<number> {
    for (const row of live(rows.of(key))) yield row.deadline;
  }
  function* laterFields(key: Key): Generator<string> {
    yield rest;
    if (!expires) return;
    let before = ',"expiresAt":[';
    for (const deadline of held.length > MAX_HELD_DEADLINES ? readDeadlines(key) : held) {
      yield before + (deadline === NEVER ? 'null' : String(deadline));
      before = ',';
    }
    yield ']';
  }
  while (!next.done) {
    const { key } = next.value;
    yield { key, value: items(key), rest: laterFields(key) };
  }
}

function isSameKey(a: Key, b: Key): boolean {
  return typeof a === 'object' && typeof b === 'object' ? Buffer.compare(a, b) === 0 : a === b;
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
