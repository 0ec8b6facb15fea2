// Checks on what callers pass in. Each throws INVALID, naming the argument and what it takes.
import { describe, invalid } from './errors.js';

/** The limit of Kafka's integers, and of a timer's delay: Node runs a timer with a longer one at once. */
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

export function checkOptional(name: string, value: unknown, type: 'function' | 'boolean'): void {
  if (value !== undefined && typeof value !== type) {
    throw invalid(`${name} must be a ${type}, not ${describe(value)}`);
  }
}

/** Also throws the signal's reason if it is already aborted. */
export function checkSignal(signal: AbortSignal | undefined): void {
  if (signal === undefined) return;
  if (!(signal instanceof AbortSignal))
    throw invalid(`signal must be an AbortSignal, not ${describe(signal)}`);
  signal.throwIfAborted();
}

export const MAX_NAME_BYTES = 255;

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
