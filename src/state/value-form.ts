// Tells which values msgpackr gives back unchanged. It renames `__proto__`, mistakes some field names for its
// own, writes -0 as 0, loses what UTF-8 cannot hold, and overflows the stack on deep nesting. A value that would
// meet any of these goes through flat-value.ts instead.

/** What the default codec makes of an object. These are msgpackr's rules. */
export type Form = 'array' | 'object' | 'map' | 'set' | 'error' | 'toJSON' | 'leaf';

/** Far below the stack's limit, so that a value that could be written can be read from a deeper call too. */
const MAX_RECURSION = 200;
const BYTE_ORDER_MARK = 0xfeff;

export function formOf(value: object): Form {
  if (Array.isArray(value)) return 'array';
  const { constructor } = value;
  if (constructor === Object) return 'object';
  if (constructor === Map && value instanceof Map) return 'map';
  if (ArrayBuffer.isView(value)) return 'leaf';
  const { toJSON } = value as { toJSON?: unknown };
  if (value instanceof Date && (constructor === Date || toJSON === Date.prototype.toJSON)) return 'leaf';
  if (typeof toJSON === 'function') return 'toJSON';
  if (value instanceof Set) return 'set';
  if (value instanceof Error) return 'error';
  const leaf = typeof value === 'function' || value instanceof RegExp || value instanceof ArrayBuffer;
  return leaf ? 'leaf' : 'object';
}

/** UTF-8 has no form for half a surrogate pair, and `TextDecoder` drops a leading byte-order mark. */
export function survivesUtf8(text: string): boolean {
  return (
    text === '' ||
    (text.charCodeAt(0) !== BYTE_ORDER_MARK && (text as string & { isWellFormed(): boolean }).isWellFormed())
  );
}

/** Whether msgpackr gives this value back as it is, and is left unharmed by it. */
export function isOrdinary(value: unknown, depth = 0): boolean {
  if (typeof value === 'string') return survivesUtf8(value);
  if (typeof value === 'number') return !Object.is(value, -0);
  if (value === null || (typeof value !== 'object' && typeof value !== 'function')) return true;
  if (depth === MAX_RECURSION) return false;
  switch (formOf(value)) {
    case 'leaf':
      return true;
    case 'object':
      return hasOrdinaryFields(value as Record<string, unknown>, depth + 1);
    case 'array':
      return areOrdinary(value as unknown[], depth + 1);
    case 'set':
      return areOrdinary([...(value as Set<unknown>)], depth + 1);
    case 'map':
      for (const entry of value as Map<unknown, unknown>) if (!areOrdinary(entry, depth + 1)) return false;
      return true;
    default:
      return false;
  }
}

function areOrdinary(items: readonly unknown[], depth: number): boolean {
  for (let at = 0; at < items.length; at++) if (!isOrdinary(items[at], depth)) return false;
  return true;
}

function hasOrdinaryFields(object: Record<string, unknown>, depth: number): boolean {
  for (const name in object) {
    if (!Object.prototype.hasOwnProperty.call(object, name)) return false;
    if (isSpecialName(name) || !survivesUtf8(name) || !isOrdinary(object[name], depth)) return false;
  }
  return true;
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
