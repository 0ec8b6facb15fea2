// JSON for everything that the default codec can hold. An object whose only key starts with `$` is a tag;
// a stored object of that shape is wrapped in `$object`, so every text has one reading.
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { TYPED_ARRAYS } from '../state/msgpack.js';
import { jsonText } from './terminal.js';

export function taggedJson(value: unknown): string {
  return jsonText(tagged(value));
}

export function tagged(value: unknown): unknown {
  if (value === undefined) return { $undefined: true };
  if (typeof value === 'bigint') return { $bigint: String(value) };
  if (Object.is(value, -0)) return { $number: '-0' };
  if (typeof value === 'number' && !Number.isFinite(value)) return { $number: String(value) };
  if (typeof value !== 'object' || value === null) return value;

  if (Array.isArray(value)) return Array.from(value, tagged);
  if (ArrayBuffer.isView(value)) return taggedView(value);
  if (value instanceof Date) return { $date: value.toJSON() };
  if (value instanceof Map) return { $map: Array.from(value, tagged) };
  if (value instanceof Set) return { $set: Array.from(value, tagged) };
  if (value instanceof RegExp) return { $regexp: { source: value.source, flags: value.flags } };
  if (value instanceof Error) {
    const { name, message, cause } = value;
    const errors: unknown = value instanceof AggregateError ? value.errors : undefined;
    const fields = Object.entries({ name, message, cause, errors });
    return { $error: tagged(Object.fromEntries(fields.filter(([, field]) => field !== undefined))) };
  }
  if (value instanceof ArrayBuffer) return { $ArrayBuffer: base64(new Uint8Array(value)) };

  const object: Record<string, unknown> = { ...value };
  const names = Object.keys(object);
  for (const name of names) object[name] = tagged(object[name]);
  return names.length === 1 && names[0]!.startsWith('$') ? { $object: object } : object;
}

function taggedView(view: ArrayBufferView): unknown {
  if (Buffer.isBuffer(view)) return { $buffer: view.toString('base64') };
  if (view instanceof Uint8Array) return { $bytes: base64(view) };
  if (view instanceof DataView) return { $DataView: base64(view) };
  return { [`$${view.constructor.name}`]: Array.from(view as Float64Array, tagged) };
}

function base64({ buffer, byteOffset, byteLength }: ArrayBufferView): string {
  return Buffer.from(buffer, byteOffset, byteLength).toString('base64');
}

// Reading it back. Text that has no exact reading is INVALID.

/** A Uint8Array is written as `$bytes` instead. */
const TAGGED_ARRAYS = TYPED_ARRAYS.filter((Type) => Type !== Uint8Array);
const ERRORS = [EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError];
const MAX_DEPTH = 1000;

/** `JSON.parse`, which refuses a number that it would turn into another. */
export function parseJson(text: string): unknown {
  let parsed: unknown;
  try {
    parsed = JSON.parse(text);
  } catch (cause) {
    const remedy = /[:,[]\s*(NaN|-?Infinity)\b/.test(text)
      ? 'write NaN and Infinity as null, or as {"$number":"NaN"}'
      : 'give one whole JSON value, with strings in double quotes';
    const message = `Not JSON (${messageOf(cause)}); ${remedy}`;
    throw new KeyGroupsError('INVALID', message, { cause });
  }
  if (!/\d[\d.]{15}|\d[eE][+-]?\d{3}/.test(text)) return parsed; // A number keeps any 15 digits.
  const outsideStrings = text.replace(/\\./g, '').replace(/"[^"]*"/g, '');
  for (const [literal] of outsideStrings.matchAll(/\d[\d.eE+-]*/g)) {
    if (keepsDigits(literal)) continue;
    throw invalid(
      `${describe(literal)} does not fit a number; round it, or write it as a string or as {"$bigint":"…"}`,
    );
  }
  return parsed;
}

/** Whether the nearest number prints with the same digits: at its shortest, or with as many as were written. */
function keepsDigits(literal: string): boolean {
  const number = Number(literal);
  if (String(number) === literal) return true;
  const digitsOf = (text: string): string => text.replace(/e.*|\./gi, '').replace(/^0+/, '');
  const written = digitsOf(literal);
  return (
    written.replace(/0+$/, '') === digitsOf(number.toExponential()) ||
    written === digitsOf(number.toExponential(Math.min(written.length - 1, 100)))
  );
}

export function isObject(json: unknown): json is Record<string, unknown> {
  return typeof json === 'object' && json !== null && !Array.isArray(json);
}

/** The value that parsed JSON stands for. It is built in place, so `json` cannot be used again. */
export function untagged(json: unknown, depth = 0): unknown {
  if (typeof json !== 'object' || json === null) return json;
  if (depth > MAX_DEPTH)
    throw invalid(`A value is nested over ${MAX_DEPTH} deep; give its bytes, as \`export --raw\` does`);
  if (Array.isArray(json)) return json.map((item) => untagged(item, depth + 1));
  const fields = json as Record<string, unknown>;
  const names = Object.keys(fields);
  const tag = names[0]!;
  if (names.length !== 1 || !tag.startsWith('$')) return untagFields(fields, depth);
  const body = fields[tag];
  if (tag === '$undefined' && body === true) return undefined;
  const value = fromTag(tag, body, depth);
  if (value !== undefined) return value;
  throw invalid(
    `${describe(tag)} with ${describe(body)} is not a tag that export writes; correct it, or wrap a plain object in {"$object":…}`,
  );
}

/** Undefined unless the text is base64. `Buffer.from` alone would skip what is not. */
export function fromBase64(text: string): Buffer | undefined {
  const bytes = Buffer.from(text, 'base64');
  const canonical = bytes.toString('base64');
  return text === canonical || text === canonical.replace(/=+$/, '') ? bytes : undefined;
}

function untagFields(fields: Record<string, unknown>, depth: number): Record<string, unknown> {
  for (const name of Object.keys(fields))
    if (typeof fields[name] === 'object') fields[name] = untagged(fields[name], depth + 1);
  return fields;
}

function fromTag(tag: string, body: unknown, depth: number): unknown {
  if (typeof body === 'string') return fromText(tag, body);
  if (Array.isArray(body)) return fromItems(tag, untagged(body, depth) as unknown[]);
  if (body === null) return tag === '$date' ? new Date(NaN) : undefined;
  if (!isObject(body)) return undefined;
  const fields = untagFields(body, depth);
  if (tag === '$object') return fields;
  if (tag === '$error') return toError(fields);
  const { source, flags = '' } = fields;
  if (tag !== '$regexp' || typeof source !== 'string' || typeof flags !== 'string') return undefined;
  try {
    return new RegExp(source, flags);
  } catch {
    return undefined;
  }
}

function fromText(tag: string, text: string): unknown {
  if (tag === '$bigint') return /^-?\d+$/.test(text) ? BigInt(text) : undefined;
  if (tag === '$number') return /^(NaN|-?Infinity|-0)$/.test(text) ? Number(text) : undefined;
  if (tag === '$date') return fromIsoTime(text);
  const buffer = fromBase64(text);
  if (!buffer || tag === '$buffer') return buffer;
  const bytes = new Uint8Array(buffer);
  if (tag === '$bytes') return bytes;
  if (tag === '$ArrayBuffer') return bytes.buffer;
  return tag === '$DataView' ? new DataView(bytes.buffer) : undefined;
}

function fromItems(tag: string, items: unknown[]): unknown {
  if (tag === '$set') return new Set(items);
  if (tag === '$map') return items.every(isPair) ? new Map(items) : undefined;
  const Type = TAGGED_ARRAYS.find(({ name }) => tag === `$${name}`);
  const type = tag.startsWith('$Big') ? 'bigint' : 'number';
  if (!Type || !items.every((item) => typeof item === type)) return undefined;
  const array = new (Type as new (items: unknown[]) => ArrayLike<unknown>)(items);
  return tag.startsWith('$Float') || items.every((item, at) => item === array[at]) ? array : undefined;
}

export function isPair(item: unknown): item is [unknown, unknown] {
  return Array.isArray(item) && item.length === 2;
}

function toError({ name, message, cause, errors }: Record<string, unknown>): Error | undefined {
  if (typeof name !== 'string' || typeof message !== 'string') return undefined;
  const options = cause === undefined ? undefined : { cause };
  const error = Array.isArray(errors)
    ? new AggregateError(errors, message, options)
    : new (ERRORS.find((Type) => Type.name === name) ?? Error)(message, options);
  return Object.assign(error, error.name === name ? {} : { name });
}

/** A time of day needs its zone, or the answer would depend on the machine. */
const ISO_TIME = /^((?:\d{4}|[+-]\d{6})-\d\d-\d\d)([T ]\d\d:\d\d[\d:.]*(Z|[+-]\d\d:?\d\d))?$/;

/** Undefined unless the text is a day, or a time with its zone, that the calendar has. */
export function fromIsoTime(text: string): Date | undefined {
  const day = ISO_TIME.exec(text)?.[1];
  // `Date` would take 30 February for a day in March.
  if (day === undefined || !new Date(day).toJSON()?.startsWith(day)) return undefined;
  const date = new Date(text.replace(' ', 'T'));
  return Number.isNaN(date.getTime()) ? undefined : date;
}
