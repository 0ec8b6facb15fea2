// Checks on what callers pass in. Each throws INVALID, naming the argument and what it takes. So does a field that a call
// does not know: ignored, a misspelt `offsets` would count input twice, and a misspelt `ttlMs` would let nothing expire.
import * as v from 'valibot';
import { describe, invalid } from './errors.js';

export const MAX_NAME_BYTES = 255;

/** Has an entry for every field of `Options`, so the compiler notices one that was added and not listed. */
export type Fields<Options, Entry = true> = { readonly [Name in keyof Options]-?: Entry };
/** The schema of each field. Its message completes "<field> must be …". */
export type Schemas<Options> = Fields<Options, v.GenericSchema>;
export type Parsed<S extends Record<string, v.GenericSchema>> = { [Name in keyof S]: v.InferOutput<S[Name]> };

/** One object may be passed to `openJob`, `openBackend`, `warm` and `planRestore`. Each takes its own fields. */
export const SHARED_OPTIONS: readonly string[] = [
  ['store', 'keyGroups', 'signal', 'retain', 'operators', 'onOperatorRemoved'],
  ['dir', 'from', 'fromStore', 'range', 'memoryBytes', 'writeBackRows', 'cleanStart', 'workers', 'now'],
  ['onProgress', 'operator', 'strategy', 'clip', 'overlapThreshold', 'shards', 'lazy'],
  ['changelog', 'fromChangelog', 'adoptChangelog', 'bestEffort', 'upkeep', 'onDemand', 'lazyTuning'],
].flat();

/**
 * Refuses a field that is neither in `fields` nor among the `shared` ones, which belong to another call that
 * takes the same object. `what` names the object. It is cheap enough to run for every message.
 */
export function checkFields<T>(
  what: string,
  options: T,
  fields: object,
  shared?: readonly string[],
): NonNullable<T> {
  const checked = checkObject(what, options);
  for (const name in checked) {
    if (Object.hasOwn(fields, name) || shared?.includes(name)) continue;
    const nearest = nearestName(name, Object.keys(fields));
    const remedy = nearest ? `did you mean ${describe(nearest)}?` : 'leave it out';
    throw invalid(`${what} cannot have the field ${describe(name)}; ${remedy}`);
  }
  return checked;
}

/** `checkFields`, and then each field against its schema. Returns the fields with their defaults. */
export function parseOptions<S extends Record<string, v.GenericSchema>>(
  what: string,
  options: object,
  schemas: S,
  shared?: readonly string[],
): Parsed<S> {
  const given = checkFields(what, options, schemas, shared) as Record<string, unknown>;
  const entries = Object.entries(schemas).map(([name, schema]) => {
    const { issues, output } = v.safeParse(schema, given[name], { abortEarly: true });
    if (!issues) return [name, output];
    const [{ path, message, input }] = issues;
    throw invalid(`${path ? 'Each of ' : ''}${name} must be ${message}, not ${describe(input)}`);
  });
  return Object.fromEntries(entries) as Parsed<S>;
}

/** The name that is the fewest edits away. One that contains the other comes first, as `ttlMs` does for `ttl`. */
function nearestName(name: string, names: readonly string[]): string | undefined {
  const plain = (text: string): string => text.slice(0, 64).toLowerCase().replace(/[-_]/g, '');
  const distanceTo = (other: string): number => {
    const [a, b] = [plain(name), plain(other)];
    const contains = Math.min(a.length, b.length) >= 3 && (a.includes(b) || b.includes(a));
    return editDistance(a, b) / Math.max(a.length, b.length) / (contains ? 2 : 1);
  };
  return names.toSorted((a, b) => distanceTo(a) - distanceTo(b))[0];
}

/** Levenshtein's: how many characters must be added, removed or replaced to make `b` of `a`. */
function editDistance(a: string, b: string): number {
  let previous = Array.from({ length: b.length + 1 }, (_, j) => j);
  for (let i = 0; i < a.length; i++) {
    const row = [i + 1];
    for (let j = 0; j < b.length; j++)
      row.push(Math.min(row[j]! + 1, previous[j + 1]! + 1, previous[j]! + (a[i] === b[j] ? 0 : 1)));
    previous = row;
  }
  return previous[b.length]!;
}

export function integer(min: number, max: number = Number.MAX_SAFE_INTEGER): v.GenericSchema<number> {
  const isInRange = (value: unknown): boolean =>
    Number.isInteger(value) && (value as number) >= min && (value as number) <= max;
  return v.custom(isInRange, `a whole number from ${min} to ${max}`);
}

/** The first choice is the default. */
export function choice<const T extends string>(...choices: [T, ...T[]]): v.GenericSchema<T | undefined, T> {
  return v.optional(v.picklist(choices, `one of ${choices.join(', ')}`), choices[0]);
}

export function callback<F>(): v.GenericSchema<NonNullable<F>> {
  return v.custom((value) => typeof value === 'function', 'a function');
}

/** For a field that the caller checks, since that takes other fields or more than a schema. */
export const CheckedLater = v.unknown();
export const Flag = v.optional(v.boolean('a boolean'), false);
export const Signal = v.optional(v.instance(AbortSignal, 'an AbortSignal'));
export const Name = v.custom<string>(isName, `well-formed text of 1 to ${MAX_NAME_BYTES} bytes`);
export const LocalDirectory = v.custom<string>(
  (dir) => typeof dir === 'string' && dir !== '' && !dir.includes('\0') && !/^[a-z\d]+:\/\//i.test(dir),
  'the path of a local directory',
);

// Checks on single arguments, cheap enough for a call that runs for every record.

/** Also the limit of a timer's delay: Node runs a timer with a longer one at once. */
export const MAX_INT32 = 2 ** 31 - 1;

export function checkInteger(name: string, value: unknown, min: number, max: number): number {
  if (typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max) return value;
  throw invalid(`${name} must be a whole number from ${min} to ${max}, not ${describe(value)}`);
}

export function checkOneOf<T extends string>(name: string, value: unknown, choices: readonly T[]): T {
  if (choices.includes(value as T)) return value as T;
  throw invalid(`${name} must be one of ${choices.join(', ')}, not ${describe(value)}`);
}

export function checkObject<T>(name: string, value: T): NonNullable<T> {
  if (typeof value === 'object' && value !== null && !Array.isArray(value)) return value;
  throw invalid(`${name} must be an object, not ${describe(value)}`);
}

/** A string is refused: it is nearly always one item passed in place of an array. */
export function checkIterable<T>(name: string, value: Iterable<T>): Iterable<T> {
  if (typeof value === 'object' && typeof value?.[Symbol.iterator] === 'function') return value;
  throw invalid(`${name} must be an array or other iterable, not ${describe(value)}`);
}

export function must(holds: boolean, name: string, value: unknown, expected: string): void {
  if (!holds) throw invalid(`${name} must be ${expected}, not ${describe(value)}`);
}

/** The name of a state or an operator. */
export function isName(value: unknown): value is string {
  return (
    typeof value === 'string' &&
    value !== '' &&
    Buffer.byteLength(value) <= MAX_NAME_BYTES &&
    !/\p{Surrogate}/u.test(value)
  );
}

export function checkName(what: string, value: unknown): string {
  if (isName(value)) return value;
  throw invalid(`${what} must be well-formed text of 1 to ${MAX_NAME_BYTES} bytes, not ${describe(value)}`);
}
