// The reverse of entries.ts: what `get` and `export` print, as rows to store.
import * as v from 'valibot';
import type { Row } from '../admin/stored-rows.js';
import { checkInteger, checkName, MAX_INT32 } from '../base/arguments.js';
import { describe, invalid } from '../base/errors.js';
import { MAX_VALUE_BYTES, NEVER } from '../rows/stored-value.js';
import { HandleSchema, mergeStates, type StoredState } from '../format/handle.js';
import { checkKey, type Key } from '../format/key-groups.js';
import { StateCodec } from '../state/codec.js';
import { isObject, isPair, untagged } from './untag-json.js';

const StateSchema = HandleSchema.entries.states.item;
/** What a line says about its state: the kind, and on a raw line all that the catalog knows of the codec. */
const STATE_FIELDS = Object.keys(StateSchema.entries).filter(
  (field) => !['name', 'expiring'].includes(field),
);
const REQUIRED = ['state', 'key', 'value'];
const FIELDS = [...REQUIRED, 'expiresAt', 'raw', 'partition', ...STATE_FIELDS];
const NO_PAYLOAD = new Uint8Array(0);

/** Reads the lines of one import, which have to agree on what each state is. */
export class LineParser {
  /** The Kafka partitions that the lines say they came from. */
  readonly partitions = new Set<unknown>();
  readonly #states = new Map<unknown, { state: StoredState; line: Record<string, unknown> }>();

  parse(line: unknown): { state: StoredState; rows: Iterable<Row> } {
    if (!isObject(line))
      throw invalid(
        `Found ${describe(line)}; give JSON Lines, with one {"state","key","value"} on each line`,
      );
    if (line.state === undefined || line.key === undefined || line.value === undefined) {
      const missing = REQUIRED.find((field) => line[field] === undefined);
      throw invalid(`There is no "${missing}"; give each line "state", "key" and "value"`);
    }
    for (const field in line)
      if (!FIELDS.includes(field))
        throw invalid(`The field ${describe(field)} is unknown; use only ${FIELDS.join(', ')}`);
    const { raw = false, value, expiresAt } = line;
    if (typeof raw !== 'boolean') throw invalid(`"raw" is ${describe(raw)}; give true or false`);
    if (line.partition !== undefined)
      this.partitions.add(checkInteger('"partition"', line.partition, 0, MAX_INT32));
    const state = this.#stateOf(line);
    return { state, rows: rowsOf(state, keyOf(line.key), value, raw, expiresAt) };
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
    const parsed = v.safeParse(StateSchema, { kind: 'value', ...line, name, expiring: false });
    if (!parsed.success) {
      const [issue] = parsed.issues;
      throw invalid(
        `"${v.getDotPath(issue)}" is ${describe(issue.input)}; give ${issue.expected ?? 'it as export does'}`,
      );
    }
    const state = mergeStates(parsed.output, parsed.output); // Sorts the codec ids.
    this.#states.set(name, {
      state,
      line: { ...line, value: undefined, expiresAt: undefined },
    });
    return state;
  }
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
