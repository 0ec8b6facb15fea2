// The default codec, which is MessagePack by msgpackr, with three additions:
//
// - Counters and small byte arrays are encoded here, to the same bytes. For values so small, calling msgpackr
//   costs as much as all the rest of a write.
// - A value that msgpackr would not give back unchanged is flattened first, and marked with `FLAT`.
// - A value that cannot be kept, such as a promise, is refused. msgpackr would write `{}` or `undefined`.
import { isBoxedPrimitive } from 'node:util/types';
import { Packr, Unpackr } from 'msgpackr';
import { describe } from '../base/errors.js';
import { isPlainObject } from '../format/handle.js';
import { MAX_VALUE_BYTES } from '../format/rows.js';

// No shared `structures`: each value must decode alone, in whichever backend it ends up.
const packr = new Packr({ useRecords: checkRecord, writeFunction: changed, moreTypes: true });
const unpackr = new Unpackr({ useRecords: true, moreTypes: true, copyBuffers: true });

/** The one byte that MessagePack never uses. */
const FLAT = 0xc1;
const BIN_8 = 0xc4;
const EXT_8 = 0xc7;
/** Integers below this are one byte. MessagePack allows 0x80, but msgpackr uses the rest for its records. */
const FIXINT_LIMIT = 0x40;
/** The type bytes for unsigned integers of 1, 2 and 4 bytes are consecutive. */
const UINT_8 = 0xcc;
const UINT_32 = 0xce;
const TYPED_ARRAY = 0x74;
const UINT8_ARRAY = 1;
const MAX_SHORT_CUT_BYTES = 254;

const output = new Uint8Array(MAX_SHORT_CUT_BYTES + 4);
const outputOfLength = Array.from({ length: output.length + 1 }, (_, length) => output.subarray(0, length));
const bufferPrototype: unknown = Buffer.prototype;

/** The result may be overwritten by the next call. */
export function pack(value: unknown): Uint8Array {
  if (typeof value === 'number' && Object.is(value >>> 0, value)) return packUint32(value);
  if (!ArrayBuffer.isView(value)) return packAny(value);
  const prototype: unknown = Object.getPrototypeOf(value);
  const bytes = value as Uint8Array;
  const { length } = bytes;
  if (length <= MAX_SHORT_CUT_BYTES && prototype === bufferPrototype) {
    output[0] = BIN_8;
    output[1] = length;
    output.set(bytes, 2);
    return outputOfLength[length + 2]!;
  }
  if (length <= MAX_SHORT_CUT_BYTES && prototype === Uint8Array.prototype) {
    output[0] = EXT_8;
    output[1] = length + 1;
    output[2] = TYPED_ARRAY;
    output[3] = UINT8_ARRAY;
    output.set(bytes, 4);
    return outputOfLength[length + 4]!;
  }
  return packAny(value);
}

function packAny(value: unknown): Uint8Array {
  if (isOrdinary(value)) return packr.pack(value);
  return Buffer.concat([Uint8Array.of(FLAT), packr.pack(flatten(value))]);
}

/**
 * A field named `__keys__` would spoil msgpackr's table of field names for later values. `isOrdinary` sends
 * such values the other way, but a getter can return one thing to it and another to msgpackr.
 */
function checkRecord(object: object): boolean {
  return !('__keys__' in object) || changed();
}

function changed(): never {
  throw new TypeError('it changed while it was being encoded');
}

function packUint32(value: number): Uint8Array {
  const width = value < FIXINT_LIMIT ? 0 : value < 2 ** 8 ? 1 : value < 2 ** 16 ? 2 : 4;
  output[0] = width === 0 ? value : UINT_8 + (width >> 1);
  for (let at = 1; at <= width; at++) output[at] = value >>> (8 * (width - at));
  return outputOfLength[1 + width]!;
}

/** The result shares no bytes with `source`. */
export function unpack(source: Buffer, start: number, end: number): unknown {
  const type = source[start]!;
  if (type < FIXINT_LIMIT && start + 1 === end) return type;
  if (type >= UINT_8 && type <= UINT_32 && start + 1 + (1 << (type - UINT_8)) === end)
    return source.readUIntBE(start + 1, end - start - 1);
  if (type === FLAT && start + 1 < end)
    return unflatten(unpackr.unpack(source, { start: start + 1, end }) as unknown[]);
  if (type !== BIN_8 || start + 2 + source[start + 1]! !== end) return unpackr.unpack(source, { start, end });
  const value = Buffer.allocUnsafe(end - start - 2);
  for (let at = 0; at < value.length; at++) value[at] = source[start + 2 + at]!;
  return value;
}

// Which values msgpackr gives back unchanged. It renames `__proto__`, mistakes some field names for its own, writes
// -0 as 0, loses what UTF-8 cannot hold, overflows the stack on deep nesting, and does not know a Map, a Date or
// bytes that a subclass or another `vm` context made.

/** Far below the stack's limit, so that a value that could be written can be read from a deeper call too. */
const MAX_RECURSION = 200;
const BYTE_ORDER_MARK = 0xfeff;

export const TYPED_ARRAYS = [
  Int8Array,
  Uint8Array,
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
/** The prototypes of values with no parts that msgpackr knows. Jest mixes the typed arrays of two contexts. */
const KNOWN_LEAVES = new Set<unknown>(
  [
    Date,
    ArrayBuffer,
    DataView,
    ...[Buffer, ...TYPED_ARRAYS].filter(
      ({ prototype }) => prototype instanceof Object.getPrototypeOf(Uint8Array),
    ),
  ].map(({ prototype }) => prototype),
);

/** Whether msgpackr gives this value back as it is, and is left unharmed by it. */
function isOrdinary(value: unknown, depth = 0): boolean {
  if (typeof value === 'string') return survivesUtf8(value);
  if (typeof value === 'number') return !Object.is(value, -0);
  if (typeof value !== 'object') return typeof value !== 'function' && typeof value !== 'symbol';
  if (value === null) return true;
  if (depth === MAX_RECURSION) return false;
  if (Array.isArray(value)) return areOrdinary(value, depth + 1);
  if (value.constructor === Object) return hasOrdinaryFields(value, depth + 1);
  const prototype: unknown = Object.getPrototypeOf(value);
  if (KNOWN_LEAVES.has(prototype)) return true;
  if (prototype === RegExp.prototype) return survivesUtf8((value as RegExp).source);
  if (prototype === Set.prototype) return areOrdinary([...(value as Set<unknown>)], depth + 1);
  if (prototype !== Map.prototype) return formOf(value) === 'object' && hasOrdinaryFields(value, depth + 1);
  for (const entry of value as Map<unknown, unknown>) if (!areOrdinary(entry, depth + 1)) return false;
  return true;
}

function areOrdinary(items: readonly unknown[], depth: number): boolean {
  for (let at = 0; at < items.length; at++) if (!isOrdinary(items[at], depth)) return false;
  return true;
}

function hasOrdinaryFields(object: object, depth: number): boolean {
  let hasFields = false;
  for (const name in object) {
    if (!Object.prototype.hasOwnProperty.call(object, name) || isSpecialName(name) || !survivesUtf8(name))
      return false;
    if (!isOrdinary((object as Record<string, unknown>)[name], depth)) return false;
    hasFields = true;
  }
  return hasFields || isPlainObject(object);
}

function isSpecialName(name: string): boolean {
  return (
    name === '__proto__' ||
    name === '__keys__' ||
    name === 'constructor' ||
    name === 'toJSON' ||
    name === 'hasOwnProperty'
  );
}

/** UTF-8 has no form for half a surrogate pair, and `TextDecoder` drops a leading byte-order mark. */
function survivesUtf8(text: string): boolean {
  return (
    text === '' ||
    (text.charCodeAt(0) !== BYTE_ORDER_MARK && (text as string & { isWellFormed(): boolean }).isWellFormed())
  );
}

/** What the default codec makes of an object. A `leaf` has no parts. */
type Form =
  'array' | 'object' | 'map' | 'set' | 'error' | 'toJSON' | 'leaf' | 'promise' | 'iterator' | 'boxed';

/** It goes by an object's tag, which unlike `instanceof` is the same in every `vm` context. */
function formOf(value: object): Form {
  if (Array.isArray(value)) return 'array';
  if (ArrayBuffer.isView(value)) return 'leaf';
  if (isPlainObject(value)) return 'object';
  const { constructor, toJSON, then, next } = value as Record<string, unknown>;
  const tag = Object.prototype.toString.call(value);
  const hasOwnJson = value instanceof Date && constructor !== Date && toJSON !== Date.prototype.toJSON;
  if (tag === '[object Date]' && !hasOwnJson) return 'leaf';
  if (typeof then === 'function') return 'promise';
  if (typeof toJSON === 'function' && constructor !== Map) return 'toJSON';
  if (tag === '[object Map]' || value instanceof Map) return 'map';
  if (tag === '[object Set]' || value instanceof Set) return 'set';
  if (tag === '[object Error]' || value instanceof Error) return 'error';
  if (tag === '[object RegExp]' || tag === '[object ArrayBuffer]') return 'leaf';
  if (typeof next === 'function' && (Symbol.iterator in value || Symbol.asyncIterator in value))
    return 'iterator';
  return tag !== '[object Object]' && isBoxedPrimitive(value) ? 'boxed' : 'object';
}

/** Why a value of this form cannot be kept, if it cannot. It completes "<path> is …". */
function faultOf(value: unknown, form: Form): string | undefined {
  if (typeof value === 'function' || typeof value === 'symbol') return `a ${typeof value}`;
  if (form === 'promise') return 'a promise, which needs an await';
  if (form === 'iterator') return 'an iterator, which can be spread into an array';
  if (form === 'boxed') return 'a primitive that was made with new';
  if (form !== 'object' || Object.keys(value as object).length > 0 || holdsNothing(value as object))
    return undefined;
  const name = (value as object).constructor?.name;
  return `${name ? `an instance of ${name}` : 'an object'} with no public fields, so its contents would be lost`;
}

/** Whether an object with no enumerable field is in truth empty: its classes have no methods and no private fields. */
function holdsNothing(value: object): boolean {
  if (isPlainObject(value)) return true;
  const prototype = Object.getPrototypeOf(value) as object;
  const isBare = Reflect.ownKeys(prototype).every((name) => name === 'constructor');
  return isBare && !String(prototype.constructor).includes('#') && holdsNothing(prototype);
}

// Any value as one flat array, with no field names and no nesting for msgpackr to get wrong. Each part
// of the value, depth first, is a pair:
//
//   | -1 | a value with no parts |
//   | -2 | a string's UTF-16LE bytes |
//   | -3 | null |                        negative zero
//   |  N | an empty container |          the next N parts fill it
//
// An array or a Set is filled with its items. An object, an Error or a Map is filled with names and
// values in turn. Neither direction recurses, so depth costs no stack.

const LEAF = -1;
const UTF_16 = -2;
const NEGATIVE_ZERO = -3;

/** Stops getters and `toJSON` methods that make new levels for ever. */
const MAX_DEPTH = 1_000_000;
const STEPS_AT_EACH_END = 10;

/** A container whose parts are being written. */
interface Source {
  readonly value: unknown;
  readonly form: Form;
  readonly parts: readonly unknown[];
  readonly count: number;
  at: number;
}

/** A container whose parts are being read. */
interface Target {
  readonly container: object;
  left: number;
  name: unknown;
}

function flatten(root: unknown): unknown[] {
  const flat: unknown[] = [];
  const path: Source[] = [];
  const ancestors = new Set<unknown>();
  const enter = (value: unknown, form: Form, parts: readonly unknown[]): void => {
    if (path.length > MAX_DEPTH) throw new RangeError(`it is nested more than ${MAX_DEPTH} deep`);
    ancestors.add(value);
    path.push({ value, form, parts, count: parts.length, at: 0 });
  };
  enter(undefined, 'leaf', [root]);
  for (let source; (source = path.at(-1));) {
    if (source.at === source.count) {
      ancestors.delete(path.pop()!.value);
      continue;
    }
    // Each element takes at least a byte, so this stops a value that is too large before it fills memory.
    if (flat.length > MAX_VALUE_BYTES) throw new RangeError(`it takes over ${MAX_VALUE_BYTES} bytes`);
    const value = source.parts[source.at++];
    let form = typeof value === 'object' && value !== null ? formOf(value) : 'leaf';
    const fault =
      ancestors.has(value) && form !== 'leaf' ? 'an object that contains itself' : faultOf(value, form);
    if (fault) throw new TypeError(`${nameOf(path)} is ${fault}`);
    if (form === 'leaf') {
      flat.push(...leafOf(value));
      continue;
    }
    if (form === 'toJSON') {
      const json = (value as { toJSON(): unknown }).toJSON();
      if (json !== value) {
        enter(value, form, [json]);
        continue;
      }
      form = 'object';
    }
    const [empty, parts] = split(value as object, form);
    flat.push(parts.length, empty);
    enter(value, form, parts);
  }
  return flat;
}

function unflatten(flat: readonly unknown[]): unknown {
  const root: unknown[] = [];
  const path: Target[] = [{ container: root, left: 1, name: undefined }];
  let at = 0;
  for (; at + 1 < flat.length && path.length > 0; at += 2) {
    const code = flat[at] as number;
    let value = flat[at + 1];
    if (code === UTF_16) value = (value as Buffer).toString('utf16le');
    else if (code === NEGATIVE_ZERO) value = -0;
    const target = path.at(-1)!;
    fill(target, value);
    if (--target.left === 0) path.pop();
    if (code > 0) path.push({ container: value as object, left: code, name: undefined });
  }
  if (at !== flat.length || path.length > 0) throw new Error('its parts do not make up one value');
  return root[0];
}

function leafOf(value: unknown): [code: number, payload: unknown] {
  if (Object.is(value, -0)) return [NEGATIVE_ZERO, null];
  if (typeof value === 'string' && !survivesUtf8(value)) return [UTF_16, Buffer.from(value, 'utf16le')];
  const isKnown =
    typeof value !== 'object' || value === null || KNOWN_LEAVES.has(Object.getPrototypeOf(value));
  return [LEAF, isKnown ? value : remade(value)];
}

/** A Date, a RegExp or bytes, in a form that msgpackr knows. */
function remade(value: object): object {
  const tag = Object.prototype.toString.call(value).slice('[object '.length, -1);
  if (tag === 'Date') return new Date(Date.prototype.getTime.call(value));
  if (tag === 'ArrayBuffer') return new Uint8Array(value as ArrayBuffer).slice().buffer;
  if (tag === 'RegExp') {
    if (survivesUtf8((value as RegExp).source)) return new RegExp(value as RegExp);
    throw new TypeError('the source of a RegExp has a character that needs a \\u escape');
  }
  const { buffer, byteOffset, byteLength } = value as ArrayBufferView;
  if (tag === 'DataView') return new DataView(buffer, byteOffset, byteLength);
  const constructor = Buffer.isBuffer(value) ? Buffer : TYPED_ARRAYS.find(({ name }) => name === tag);
  if (!constructor) throw new TypeError(`a ${tag} cannot be stored`);
  // msgpackr writes the bytes of any typed array, and takes its type from `constructor`.
  return Object.assign(new Uint8Array(buffer, byteOffset, byteLength), { constructor });
}

/** The way to the part that was taken last, such as `value.items[2]`. Of a long one it gives the two ends. */
function nameOf(path: readonly Source[]): string {
  const steps = path.slice(1).map(({ form, parts, at }) => {
    if (form === 'toJSON') return '.toJSON()';
    if (form === 'array' || form === 'set') return `[${at - 1}]`;
    if (at % 2 === 1) return `.keys()[${(at - 1) / 2}]`;
    const name = parts[at - 2];
    if (form === 'map') return `.get(${describe(name)})`;
    return /^[a-z_$][\w$]{0,79}$/i.test(name as string) ? `.${name as string}` : `[${describe(name)}]`;
  });
  if (steps.length > 2 * STEPS_AT_EACH_END)
    steps.splice(STEPS_AT_EACH_END, steps.length - 2 * STEPS_AT_EACH_END, '…');
  return `value${steps.join('')}`;
}

function split(value: object, form: Form): [empty: object, parts: readonly unknown[]] {
  if (form === 'array') return [[], value as unknown[]];
  if (form === 'set') return [new Set(), [...(value as Set<unknown>)]];
  if (form === 'map') return [new Map(), [...(value as Map<unknown, unknown>)].flat()];
  if (form !== 'error') return [{}, Object.entries(value).flat()];
  const { name, message, cause, errors } = value as AggregateError;
  // msgpackr looks the name up in a plain object, and would find such things as `toString` there.
  const needsField = String(name) in Object.prototype || !survivesUtf8(String(name));
  const empty = Object.assign(Object.create(Error.prototype) as Error, {
    name: needsField ? 'Error' : String(name),
    message: '',
  });
  const parts = ['message', String(message), 'cause', cause];
  if (needsField) parts.push('name', String(name));
  if (value instanceof AggregateError || name === 'AggregateError') parts.push('errors', errors);
  return [empty, parts];
}

function fill(target: Target, value: unknown): void {
  const { container, name } = target;
  if (Array.isArray(container)) container.push(value);
  else if (container instanceof Set) container.add(value);
  else if (target.left % 2 === 0) target.name = value;
  else if (container instanceof Map) container.set(name, value);
  else {
    // Assigning to `__proto__` would change the prototype.
    const enumerable = !(container instanceof Error) || name === 'name';
    Object.defineProperty(container, name as string, {
      value,
      enumerable,
      writable: true,
      configurable: true,
    });
  }
}
