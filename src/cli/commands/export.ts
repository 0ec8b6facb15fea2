// `export`, which prints a checkpoint's state as JSON Lines.
import { forEachPiece } from '../../admin/stored-rows.js';
import type { Backend } from '../../backend/types.js';
import { describe, hasCode, KeyGroupsError, messageOf } from '../../base/errors.js';
import { filesOf, needsReplay, storedBytesOf, type StoredState } from '../../format/handle.js';
import type { Key } from '../../format/key-groups.js';
import { hasPassed, NEVER } from '../../format/rows.js';
import { Catalog } from '../../state/catalog.js';
import { unpack } from '../../state/msgpack.js';
import { isSameKey, type StoredRow } from '../../state/stored-rows.js';
import { assertWhole, chooseAcross, chooseHandles, listOf, type Source, sourcesOf } from '../choose.js';
import { append, type Call, type Definition, option, type Options, READ_OPTIONS } from '../command.js';
import { taggedJson } from '../tagged-json.js';
import { jsonText } from '../terminal.js';

/** Ends the output of an export that failed, so that `import` at the other end of a pipe does not take it for whole. */
export const INCOMPLETE_LINE = '{"incomplete":true}';
/** A line's deadlines follow its items. If there are more than this, the key is read again for them. */
const MAX_HELD_DEADLINES = 10_000;

export const exportStates: Definition = {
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
  store: 'whole',
  options: [option('--state <name>', 'only this state; repeat it for several', append), ...READ_OPTIONS],
  async run(call) {
    const { options, terminal } = call;
    const sources = await sourcesOf(call);
    for (const source of sources) assertWhole(source, options);
    const handles = chooseAcross(sources, options.state ?? [], options);
    checkReadable(new Catalog(handles).states, call);
    // A light checkpoint lists no files, so with one the total is not known.
    const files = filesOf(handles.flatMap(({ shards }) => shards));
    const onBytes = terminal.progress(
      'Exporting',
      handles.some(needsReplay) ? undefined : storedBytesOf(files),
    );
    for (const source of sources) await exportSource({ ...source, onBytes }, call);
  },
};

async function exportSource(source: Source, { options, terminal }: Call): Promise<void> {
  const { store, checkpoint, partition } = source;
  const handles = chooseHandles(source, options.state ?? [], options);
  const { states } = new Catalog(handles);
  const print = async (backend: Backend): Promise<void> => {
    for (const state of states) await terminal.write(textOf(backend, state, options, { partition }));
  };
  try {
    for (const handle of handles) await forEachPiece(source, handle, print);
  } catch (cause) {
    if (terminal.hasWritten) await terminal.write([`${INCOMPLETE_LINE}\n`]);
    if (!hasCode(cause, 'NOT_FOUND')) throw cause;
    throw new KeyGroupsError(
      'NOT_FOUND',
      `Checkpoint ${checkpoint.id} left ${store.location} during the export, so the output is incomplete; ` +
        'make a savepoint with `keygroups copy` and export that',
      { cause },
    );
  }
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

function needsRaw(reason: string, cause?: unknown): KeyGroupsError {
  return new KeyGroupsError('CODEC', `${reason}; pass --raw to print its bytes`, { cause });
}

/**
 * A line for each of a state's values, maps, lists or timers, or for those of `only` one key. It comes in pieces, because
 * a key's map or list may not fit in memory. The job's clock may be event time, so only `now` expires rows.
 */
export function* textOf(
  backend: Backend,
  state: StoredState,
  { raw = false, now = -Infinity }: Options,
  { partition, only, justValues }: { partition: number | undefined; only?: Key; justValues?: boolean },
): Generator<string> {
  const { name, kind, expiring: _, ...codec } = state;
  const rows = backend.storedRows(state.name, state.kind);
  const fields = {
    ...(kind !== 'value' && { kind }),
    ...(raw && kind !== 'timers' && { raw, ...codec }),
  };
  const rest = Object.keys(fields).length > 0 ? `,${jsonText(fields).slice(1, -1)}` : '';
  const start = `{"state":${taggedJson(name)},"key":`;
  const end = partition === undefined ? '}\n' : `,"partition":${partition}}\n`;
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
      const value = kind === 'timers' ? String(row.place) : valueOf(row);
      const expiry = row.deadline === NEVER ? '' : `,"expiresAt":${row.deadline}`;
      yield justValues
        ? `${value}\n`
        : `${start}${taggedJson(row.key)},"value":${value}${rest}${expiry}${end}`;
    }
    return;
  }

  // One scan serves every key, because a read for each costs far more than a short map or list does.
  for (let next = all.next(); !next.done;) {
    const { key } = next.value;
    const held: { deadline: number }[] = [];
    let expires = false;
    if (!justValues) yield `${start}${taggedJson(key)},"value":`;
    yield kind === 'map' ? '{"$map":[' : '[';
    for (let comma = ''; !next.done && isSameKey(next.value.key, key); next = all.next(), comma = ',') {
      const row = next.value;
      if (held.length <= MAX_HELD_DEADLINES) held.push({ deadline: row.deadline });
      expires ||= row.deadline !== NEVER;
      yield comma + (kind === 'map' ? `[${taggedJson(row.place)},${valueOf(row)}]` : valueOf(row));
    }
    yield (kind === 'map' ? ']}' : ']') + (justValues ? '\n' : rest);
    if (justValues) continue;
    if (expires) yield* deadlinesOf(held.length > MAX_HELD_DEADLINES ? live(rows.of(key)) : held);
    yield end;
  }
}

function* deadlinesOf(rows: Iterable<{ deadline: number }>): Generator<string> {
  let before = ',"expiresAt":[';
  for (const { deadline } of rows) {
    yield before + (deadline === NEVER ? 'null' : String(deadline));
    before = ',';
  }
  yield ']';
}
