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
import { MAX_VALUE_BYTES } from '../rows/stored-value.js';
import { type Form, formOf, survivesUtf8 } from './value-form.js';

const LEAF = -1;
const UTF_16 = -2;
const NEGATIVE_ZERO = -3;

/** Stops getters and `toJSON` methods that make new levels for ever. */
const MAX_DEPTH = 1_000_000;

/** A container whose parts are being written. */
interface Source {
  readonly value: unknown;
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

export function flatten(root: unknown): unknown[] {
  const flat: unknown[] = [];
  const path: Source[] = [];
  const ancestors = new Set<unknown>();
  const enter = (value: unknown, parts: readonly unknown[]): void => {
    if (path.length > MAX_DEPTH) throw new RangeError(`it is nested more than ${MAX_DEPTH} deep`);
    ancestors.add(value);
    path.push({ value, parts, count: parts.length, at: 0 });
  };
  enter(undefined, [root]);
  for (let source; (source = path.at(-1));) {
    if (source.at === source.count) {
      ancestors.delete(path.pop()!.value);
      continue;
    }
    // Each element takes at least a byte, so this stops a value that is too large before it fills memory.
    if (flat.length > MAX_VALUE_BYTES) throw new RangeError(`it takes over ${MAX_VALUE_BYTES} bytes`);
    const value = source.parts[source.at++];
    let form = Object(value) === value ? formOf(value as object) : 'leaf';
    if (form === 'leaf') {
      flat.push(...leafOf(value));
      continue;
    }
    if (ancestors.has(value)) throw new TypeError('it contains itself');
    if (form === 'toJSON') {
      const json = (value as { toJSON(): unknown }).toJSON();
      if (json !== value) {
        enter(value, [json]);
        continue;
      }
      form = 'object';
    }
    const [empty, parts] = split(value as object, form);
    flat.push(parts.length, empty);
    enter(value, parts);
  }
  return flat;
}

export function unflatten(flat: readonly unknown[]): unknown {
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
  return [LEAF, value];
}

function split(value: object, form: Form): [empty: object, parts: readonly unknown[]] {
  if (form === 'array') return [[], value as unknown[]];
  if (form === 'set') return [new Set(), [...(value as Set<unknown>)]];
  if (form === 'map') return [new Map(), [...(value as Map<unknown, unknown>)].flat()];
  if (form !== 'error') return [{}, Object.entries(value).flat()];
  const { name, message, cause } = value as Error;
  const empty = Object.assign(Object.create(Error.prototype) as Error, { name: String(name), message: '' });
  const errors = value instanceof AggregateError ? ['errors', value.errors] : [];
  return [empty, ['message', String(message), 'cause', cause, ...errors]];
}

function fill(target: Target, value: unknown): void {
  const { container, name } = target;
  if (Array.isArray(container)) container.push(value);
  else if (container instanceof Set) container.add(value);
  else if (target.left % 2 === 0) target.name = value;
  else if (container instanceof Map) container.set(name, value);
  else {
    // Assigning to `__proto__` would change the prototype.
    const enumerable = !(container instanceof Error);
    Object.defineProperty(container, name as string, {
      value,
      enumerable,
      writable: true,
      configurable: true,
    });
  }
}
