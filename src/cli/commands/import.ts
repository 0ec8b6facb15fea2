// `import`: reads a file line by line, and turns each line into the rows that it stands for.
import { isUtf8 } from 'node:buffer';
import { open } from 'node:fs/promises';
import { addAbortSignal, type Readable } from 'node:stream';
import { InvalidArgumentError } from 'commander';
import * as v from 'valibot';
import { assertNewStore, commitFirst } from '../../admin/new-store.js';
import { withWriters } from '../../admin/stored-rows.js';
import type { Row } from '../../state/stored-rows.js';
import { checkInteger, checkName, MAX_INT32 } from '../../base/options.js';
import { invalid, hasCode, KeyGroupsError, typed, messageOf, describe } from '../../base/errors.js';
import { HandleSchema, mergeStates, type StoredState } from '../../format/handle.js';
import { checkKey, type Key } from '../../format/key-groups.js';
import { MAX_VALUE_BYTES, NEVER } from '../../format/rows.js';
import { IDS_PER_EPOCH } from '../../format/objects.js';
import { DEFAULT_RETAIN } from '../../job/job.js';
import { StateCodec } from '../../state/codec.js';
import type { ValueState } from '../../state/types.js';
import { resolveStore } from '../../store/location.js';
import { type Call, type Definition, keyGroupCount, option } from '../command.js';
import { findPartitions } from '../locate.js';
import { parseJson, isObject, isPair, taggedJson, untagged } from '../tagged-json.js';
import { INCOMPLETE_LINE } from './export.js';
import { count, formatBytes } from '../terminal.js';

export const importLines: Definition = {
  summary: 'make a new store from JSON Lines',
  description:
    'Read lines of {"state","key","value"}, as export prints them, into the first checkpoint of a new ' +
    'store. If a line is bad, name it and commit nothing. The state is built in TMPDIR.',
  examples: [
    'import ./checkpoints state.jsonl',
    'import s3://bucket/jobs/clicks - --key-groups 512 --offset events/0=1200',
  ],
  store: 'new',
  arguments: { '<file>': 'JSON Lines in UTF-8, or - for stdin' },
  options: [
    option('--key-groups <n>', "the job's number of key groups (default: 128)", keyGroupCount),
    option('--operator <name>', 'the operator that gets the state (default: "default")'),
    option(
      '--offset <source=position>',
      'where the job goes on reading; repeat it for each source',
      addOffset,
    ),
  ],
  run: importFile,
};

function addOffset(text: string, offsets = new Map<string, string>()): Map<string, string> {
  const [, source, position] = /^([^=]+)=(.+)$/s.exec(text) ?? [];
  if (!source || !position) throw new InvalidArgumentError('Give SOURCE=POSITION, such as events/0=1200.');
  if (offsets.has(source)) throw new InvalidArgumentError('Give each source once.');
  return offsets.set(source, position);
}

/** The store is not touched until every line has been taken. */
async function importFile(call: Call, file: string): Promise<void> {
  const { location, options, terminal, signal } = call;
  const { keyGroups, operator, offset = [] } = options;
  const store = resolveStore(location);
  if ((await findPartitions(store, signal)).length > 0)
    throw invalid(`${store.location} holds the partitions of a Kafka job; choose a new location`);
  await assertNewStore(store, signal);

  const source = file === '-' ? 'stdin' : file;
  const parser = new LineParser();
  let lines = 0;
  // The second backend is never uploaded. It remembers each key's partition, for more keys than memory could.
  const backend = { store, from: null, keyGroups, operator, signal };
  const handle = await withWriters([backend, { ...backend, shards: 1 }], async ([writer, origins]) => {
    await readLines(readInput(file, call), source, (text) => {
      const { state, key, partition, rows } = parser.parse(text);
      if (partition !== undefined) assertOneOrigin(origins!.backend.value(state.name), key, partition);
      for (const row of rows) writer!.put(state, row);
      lines++;
    });
    if (lines === 0) throw invalid(`Nothing was imported, because ${source} is empty; check what wrote it`);
    return writer!.upload({ checkpointId: IDS_PER_EPOCH + 1, offsets: Object.fromEntries(offset), signal });
  });
  const { id, bytes } = await commitFirst(store, [handle], DEFAULT_RETAIN, signal);
  const line = `Imported ${count(lines, 'line')} as checkpoint ${id}, ${formatBytes(bytes)}, to ${store.location}.`;
  await terminal.print(
    { json: { checkpointId: id, to: store.location, lines, bytes }, lines: [line] },
    options,
  );
}

/** Two partitions' state for one key has no right merge: a value would be lost, and a list's order made up. */
function assertOneOrigin(origins: ValueState<number>, key: Key, partition: number): void {
  const earlier = origins.get(key);
  if (earlier === undefined) return origins.set(key, partition);
  if (earlier === partition) return;
  throw invalid(
    `The key ${taggedJson(key)} of its state is in partitions ${earlier} and ${partition}; ` +
      'export fewer with --partition or --state, or remove "partition" from the lines to merge them',
  );
}

/** The bytes of a file, or of stdin for `-`, with progress on the terminal. */
async function* readInput(path: string, { terminal, signal }: Call): AsyncGenerator<Buffer> {
  try {
    const file = path === '-' ? undefined : await open(path);
    const onBytes = terminal.progress('Importing', (await file?.stat())?.size); // A pipe's size is 0.
    const stream: Readable = file?.createReadStream() ?? terminal.streams.stdin;
    for await (const chunk of addAbortSignal(signal, stream) as AsyncIterable<Buffer>) {
      yield chunk;
      onBytes(chunk.length);
    }
  } catch (cause) {
    if (!hasCode(cause, 'ENOENT')) throw typed(cause, `read ${path}`, signal);
    throw new KeyGroupsError('NOT_FOUND', `${path} does not exist; check the path, or give - for stdin`, {
      cause,
    });
  }
}

/** Just under the longest string that Node.js can hold. */
const MAX_LINE_BYTES = 500 * 2 ** 20;
const LF = 0x0a;

/**
 * Calls `onLine` with each line that is not blank, trimmed, which also removes a byte-order mark and a CR.
 * A line that is refused is named by its number.
 */
export async function readLines(
  chunks: AsyncIterable<Buffer>,
  source: string,
  onLine: (text: string) => void,
): Promise<void> {
  let number = 1;
  // The line so far, whose end has yet to come.
  let pieces: Buffer[] = [];
  let length = 0;
  const endLine = (): void => {
    const text = textOfLine(pieces.length === 1 ? pieces[0]! : Buffer.concat(pieces));
    if (text) onLine(text);
    [pieces, length] = [[], 0];
    number++;
  };
  try {
    for await (const chunk of chunks) {
      for (let start = 0, end = 0; end >= 0; start = end + 1) {
        end = chunk.indexOf(LF, start);
        pieces.push(chunk.subarray(start, end < 0 ? undefined : end));
        if ((length += pieces.at(-1)!.length) > MAX_LINE_BYTES)
          throw invalid(`It is over ${formatBytes(MAX_LINE_BYTES)}; spread a map or list over several lines`);
        if (end >= 0) endLine();
      }
    }
    endLine();
  } catch (cause) {
    if (!hasCode(cause, 'INVALID', 'CODEC')) throw cause;
    const message = `Nothing was imported, because of line ${number} of ${source}: ${messageOf(cause)}`;
    throw new KeyGroupsError('INVALID', message, { cause });
  }
}

/** Says what the input is instead, if it is not JSON Lines. */
function textOfLine(bytes: Buffer): string {
  const text = bytes.toString().trim();
  // UTF-16 text of plain letters is valid UTF-8 too, but is full of zeros.
  if (text.includes('\0') || (text.includes('\ufffd') && !isUtf8(bytes)))
    throw invalid('It is not UTF-8 text; unpack the file if it is compressed, or save it as UTF-8');
  if (text.includes('\r') && /\}[ \t]*\r\s*\{/.test(text))
    throw invalid('Lines end in CR alone; save the file with LF or CRLF');
  if (text === '{' || text.startsWith('['))
    throw invalid(
      "It starts a JSON document; give JSON Lines, which `jq -c .` makes, or `jq -c '.[]'` of an array",
    );
  if (text === INCOMPLETE_LINE) throw invalid('The export that wrote it failed; run that again');
  if (text && !text.startsWith('{'))
    throw invalid(
      `It is ${/^[^{]*[,;\t]/.test(text) ? 'CSV, or other text that is ' : ''}not JSON Lines; ` +
        'give a line like {"state":"clicks","key":"ada","value":3} for each key',
    );
  return text;
}

const StateSchema = HandleSchema.entries.states.item;
/** What a line says about its state: the kind, and on a raw line all that the catalog knows of the codec. */
const STATE_FIELDS = Object.keys(StateSchema.entries).filter(
  (field) => !['name', 'expiring'].includes(field),
);
const REQUIRED = ['state', 'key', 'value'];
const OPTIONAL = ['expiresAt', 'raw', 'partition', ...STATE_FIELDS];
const FIELDS = [...REQUIRED, ...OPTIONAL];
const NO_PAYLOAD = new Uint8Array(0);

/** Reads the lines of one import, as `export` prints them. They have to agree on what each state is. */
export class LineParser {
  readonly #states = new Map<unknown, { state: StoredState; line: Record<string, unknown> }>();

  parse(text: string): { state: StoredState; key: Key; partition: number | undefined; rows: Iterable<Row> } {
    const line = parseJson(text) as Record<string, unknown>;
    // A table that is saved as JSON has every column on every line.
    for (const field of OPTIONAL) if (isBlank(line[field])) line[field] = undefined;
    const missing = REQUIRED.find((field) => line[field] === undefined);
    if (missing) throw invalid(`There is no "${missing}"; give each line "state", "key" and "value"`);
    for (const field in line)
      if (!FIELDS.includes(field))
        throw invalid(`The field ${describe(field)} is unknown; use only ${FIELDS.join(', ')}`);
    const { raw = false, value, expiresAt } = line;
    if (typeof raw !== 'boolean') throw invalid(`"raw" is ${describe(raw)}; give true or false`);
    const partition =
      line.partition === undefined ? undefined : checkInteger('"partition"', line.partition, 0, MAX_INT32);
    const [state, key] = [this.#stateOf(line), keyOf(line.key)];
    return { state, key, partition, rows: rowsOf(state, key, value, raw, expiresAt) };
  }

  #stateOf(line: Record<string, unknown>): StoredState {
    const known = this.#states.get(line.state);
    if (known) {
      const field = STATE_FIELDS.find((field) => !isSame(field, line[field], known.line[field]));
      if (field === undefined) return known.state;
      throw invalid(
        `State ${describe(line.state)} has another "${field}" on an earlier line; give all its lines the same`,
      );
    }
    const name = checkName('"state"', line.state);
    const fields = Object.fromEntries(Object.entries(line).filter(([, field]) => field !== undefined));
    const parsed = v.safeParse(StateSchema, { ...fields, kind: line.kind ?? 'value', name, expiring: false });
    if (!parsed.success) {
      const [issue] = parsed.issues;
      throw invalid(
        `"${v.getDotPath(issue)}" is ${describe(issue.input)}; give ${issue.expected ?? 'it as export does'}`,
      );
    }
    const state = mergeStates(parsed.output, parsed.output); // Sorts the codec ids.
    this.#states.set(name, { state, line: { ...line, value: undefined, expiresAt: undefined } });
    return state;
  }
}

function isBlank(json: unknown): boolean {
  return json === null || json === '' || json === false || (Array.isArray(json) && json.length === 0);
}

function isSame(field: string, a: unknown, b: unknown): boolean {
  const absent = field === 'kind' ? 'value' : undefined;
  return a === b || JSON.stringify(a ?? absent) === JSON.stringify(b ?? absent);
}

/**
 * The rows that a `value` stands for. `expiresAt` is one deadline for all of them, or one for each. A payload
 * is only valid until the next row is asked for.
 */
export function* rowsOf(
  state: StoredState,
  key: Key,
  value: unknown,
  raw: boolean,
  expiresAt: unknown,
): Generator<Row> {
  const { name, kind } = state;
  if (kind === 'timers') {
    if ((expiresAt ?? null) !== null) throw invalid('Timers do not expire; leave out the deadline');
    for (const time of [value].flat()) {
      if (!Number.isSafeInteger(time))
        throw invalid(`A timer's time is ${describe(time)}; give a safe integer`);
      yield { key, place: time as number, payload: NO_PAYLOAD, deadline: NEVER };
    }
    return;
  }
  if ((state.customCodec || state.codecIds) && !raw)
    throw invalid(`State ${describe(name)} has a custom codec; give its bytes, with "raw":true`);
  const items = kind === 'value' ? [value] : kind === 'list' ? listItems(value) : mapEntries(value);
  const each = kind !== 'value' && Array.isArray(expiresAt) ? expiresAt : undefined;
  if (each && each.length !== items.length)
    throw invalid(`"expiresAt" has ${each.length} deadlines for ${items.length} items; give one for each`);
  const codec = new StateCodec<unknown>(name, undefined);
  for (let index = 0; index < items.length; index++) {
    const item = items[index];
    const json = kind === 'map' ? (item as unknown[])[1] : item;
    yield {
      key,
      place: kind === 'map' ? keyOf((item as unknown[])[0]) : undefined,
      deadline: deadlineFrom(each ? each[index] : expiresAt),
      payload: raw ? bytesOf(json) : codec.encode(untagged(json)),
    };
  }
}

function keyOf(json: unknown): Key {
  const key = untagged(json);
  checkKey(key);
  return key;
}

function listItems(value: unknown): unknown[] {
  if (Array.isArray(value)) return value;
  throw invalid(`The value of a list is ${describe(value)}; give [item, …]`);
}

function mapEntries(value: unknown): unknown[] {
  const entries = isObject(value) && Object.keys(value).length === 1 ? value.$map : undefined;
  if (Array.isArray(entries) && entries.every(isPair)) return entries;
  throw invalid(`The value of a map is ${describe(value)}; give {"$map":[[field, value], …]}`);
}

function deadlineFrom(json: unknown): number {
  if (json === undefined || json === null) return NEVER;
  if (typeof json === 'number') return json;
  throw invalid(`"expiresAt" is ${describe(json)}; give milliseconds on the job's clock, or null for never`);
}

function bytesOf(json: unknown): Uint8Array {
  const bytes = untagged(json);
  if (!(bytes instanceof Uint8Array))
    throw invalid(`A raw value is ${describe(bytes)}; give {"$bytes":"…"}, in base64`);
  if (bytes.length <= MAX_VALUE_BYTES) return bytes;
  throw invalid(`A value of ${bytes.length} bytes is over the limit of ${MAX_VALUE_BYTES}; split it`);
}
