// The reverse of tagged-json.ts. Text that has no exact reading is INVALID.
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { fromIsoTime } from './iso-time.js';

const TYPED_ARRAYS = [
  Int8Array,
  Uint8ClampedArray,
  Int16Array,
  Uint16Array,
  Int32Array,
  Uint32Array,
  Float32Array,
  Float64Array,
  BigInt64Array,
  BigUint64Array,
];
const ERRORS = [EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError];
const MAX_DEPTH = 1000;

/** `JSON.parse`, which refuses a number that it would turn into another. */
export function parseJson(text: string): unknown {
  let parsed: unknown;
  try {
    parsed = JSON.parse(text);
  } catch (cause) {
    const message = `Not JSON (${messageOf(cause)}); give one whole JSON value, with strings in double quotes`;
    throw new KeyGroupsError('INVALID', message, { cause });
  }
  if (!/\d{16}|\d[eE]\+?\d{3}/.test(text)) return parsed;
  const outsideStrings = text.replace(/\\./g, '').replace(/"[^"]*"/g, '');
  for (const [literal] of outsideStrings.matchAll(/\d[\d.eE+-]*/g)) {
    const number = Number(literal);
    const rounded = (): boolean => String(number) !== literal && BigInt(number) !== BigInt(literal);
    if (!Number.isFinite(number) || (/^\d{16,}$/.test(literal) && rounded()))
      throw invalid(`${describe(literal)} does not fit a number; write it as a string or as {"$bigint":"…"}`);
  }
  return parsed;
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
  if (names.length !== 1 || !tag.startsWith('$')) return untagFields(fields, names, depth);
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

function untagFields(
  fields: Record<string, unknown>,
  names: string[],
  depth: number,
): Record<string, unknown> {
  for (const name of names)
    if (typeof fields[name] === 'object') fields[name] = untagged(fields[name], depth + 1);
  return fields;
}

function fromTag(tag: string, body: unknown, depth: number): unknown {
  if (typeof body === 'string') return fromText(tag, body);
  if (Array.isArray(body)) return fromItems(tag, untagged(body, depth) as unknown[]);
  if (body === null) return tag === '$date' ? new Date(NaN) : undefined;
  if (!isObject(body)) return undefined;
  const fields = untagFields(body, Object.keys(body), depth);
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
  const Type = TYPED_ARRAYS.find(({ name }) => tag === `$${name}`);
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
