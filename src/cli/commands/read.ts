// `get` and `export`, which print a checkpoint's state as JSON.
import type { Command } from 'commander';
import { withKey } from '../../admin/amend.js';
import { piecesOf, type StoredCheckpoint, withRange } from '../../admin/stored-rows.js';
import type { StoredRow } from '../../state/stored-rows.js';
import type { Backend } from '../../backend/types.js';
import { hasCode, KeyGroupsError, describe, messageOf } from '../../base/errors.js';
import { filesOf, isLight, storedBytesOf, type StoredState } from '../../format/handle.js';
import type { Key } from '../../format/key-groups.js';
import { NEVER, hasPassed } from '../../format/rows.js';
import type { Progress } from '../../shards/report.js';
import { unpack } from '../../state/msgpack.js';
import {
  addReadOptions,
  checkReadable,
  type ReadOptions,
  chooseHandles,
  statesAcross,
  needsRaw,
} from '../choose-states.js';
import { type Context, defineCommand, append } from '../define.js';
import {
  addKeyArguments,
  beginSearch,
  findHolder,
  type KeyOptions,
  type KeySearch,
  likelySource,
  reportNothing,
} from '../find-key.js';
import { assertReadable, type PlacedCheckpoint, locate, locateCheckpoints } from '../locate.js';
import { taggedJson } from '../tagged-json.js';
import { EXIT, type Terminal, jsonText } from '../terminal.js';

/** Ends the output of an export that failed, so that `import` at the other end of a pipe does not take it for whole. */
export const INCOMPLETE_LINE = '{"incomplete":true}';

type GetOptions = ReadOptions & KeyOptions;

export function addGet(program: Command, context: Context): void {
  const command = defineCommand(program, 'get', {
    summary: 'print what a state holds for one key',
    description:
      "Print a key's value, map, list or timers as JSON, downloading only the blocks that hold it. With " +
      `--json, print the lines that export would. If the key has nothing, exit with ${EXIT.noValue}.`,
    examples: [
      'get ./checkpoints clicks ada',
      'get s3://bucket/jobs/shop orders 42 --key-type number --operator join',
      'get ./checkpoints sketches ada --raw',
    ],
  });
  addReadOptions(addKeyArguments(command)).action(
    async (location: string, name: string, key: string, options: GetOptions) =>
      get(await beginSearch([location, name, key], options, context), options, context.terminal),
  );
}

async function get(search: KeySearch, options: GetOptions, terminal: Terminal): Promise<void> {
  const { address, sources } = search;
  const { state, key } = address;
  const print = async (source: PlacedCheckpoint): Promise<boolean> => {
    const { partition } = source;
    const form = options.json ? 'record' : 'value';
    const lines = await withKey(source, address, (backend) =>
      printEntries(terminal, { state: state.name, partition }, entriesOf(backend, state, options, key), form),
    );
    if (lines && sources.length > 1)
      terminal.note(`From partition ${partition}; --partition chooses another`);
    return Boolean(lines);
  };

  // Most jobs key their state as their messages are keyed, so one partition is usually enough.
  const likely = likelySource(search);
  if (likely) assertReadable(likely);
  checkReadable([state], options, terminal);
  if (likely && (await print(likely))) return;
  const holder = await findHolder({ address, sources: sources.filter((source) => source !== likely) });
  if (!holder || !(await print(holder.source))) reportNothing(terminal, search, options);
}

interface ExportOptions extends ReadOptions {
  state?: string[];
}

export function addExport(program: Command, context: Context): void {
  const command = defineCommand(program, 'export', {
    summary: 'print state as JSON Lines',
    description:
      'Print an operator\'s state as lines of {"state","key","value"}, with or without --json, and with the ' +
      'kinds and deadlines that import needs. What JSON lacks is tagged, as in {"$bigint":"1"}. ' +
      'One shard at a time is downloaded, into TMPDIR.',
    examples: [
      'export ./checkpoints > state.jsonl',
      'export s3://bucket/jobs/clicks --state clicks | head',
      'export ./checkpoints --state sessions --now now',
    ],
  }).option('--state <name>', 'only this state; repeat it for several', append);
  addReadOptions(command).action((location: string, options: ExportOptions) =>
    exportStates(location, options, context).catch(async (error: unknown) => {
      if (context.terminal.hasWritten) await context.terminal.lines([INCOMPLETE_LINE]);
      throw error;
    }),
  );
}

async function exportStates(location: string, options: ExportOptions, context: Context): Promise<void> {
  const { terminal, signal } = context;
  const { state: names = [] } = options;
  const { places, lacking } = await locate(location, options, context);
  if (lacking.length > 0) terminal.fail(EXIT.damaged);
  const sources = await locateCheckpoints(places, options, signal);
  sources.forEach(assertReadable);
  const handles = chooseHandles(
    sources.map(({ checkpoint }) => checkpoint),
    names,
    options,
  );
  checkReadable(statesAcross(handles, names), options, terminal);

  // A light checkpoint lists no files, so with one the total is not known.
  const totalBytes = handles.some(isLight)
    ? undefined
    : storedBytesOf(filesOf(handles.flatMap(({ shards }) => shards)));
  let doneBytes = 0;
  for (const source of sources) {
    const own = source.checkpoint.handles.filter((handle) => handles.includes(handle));
    const states = statesAcross(own, names);
    const print = async (backend: Backend): Promise<void> => {
      for (const state of states) {
        const origin = { state: state.name, partition: source.partition };
        await printEntries(terminal, origin, entriesOf(backend, state, options), 'record');
      }
      doneBytes += backend.restored.bytesDownloaded;
    };
    const onProgress = ({ phase, done }: Progress): void => {
      if (phase === 'fetch') terminal.progress('Exporting', doneBytes + done, totalBytes);
    };
    for (const handle of own) {
      for (const range of piecesOf(handle))
        await unlessExpired(source, withRange(source, handle, range, { onProgress }, print));
    }
  }
}

async function unlessExpired({ store, checkpoint }: StoredCheckpoint, reading: Promise<void>): Promise<void> {
  try {
    await reading;
  } catch (cause) {
    if (!hasCode(cause, 'NOT_FOUND')) throw cause;
    throw new KeyGroupsError(
      'NOT_FOUND',
      `Checkpoint ${checkpoint.id} left ${store.location} during the export, so the output is incomplete; ` +
        'make a savepoint with `keygroups copy` and export that',
      { cause },
    );
  }
}

// One state's contents as JSON text. It comes in pieces, because a key's map or list may not fit in memory.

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
function* entriesOf(
  backend: Backend,
  state: StoredState,
  { raw = false, now = -Infinity }: ReadOptions,
  only?: Key,
): Generator<Entry> {
  const { name, kind, expiring: _, ...codec } = state;
  const rows = backend.storedRows(state.name, state.kind);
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
