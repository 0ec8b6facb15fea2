// JSON for everything that the default codec can hold. An object whose only key starts with `$` is a tag;
// a stored object of that shape is wrapped in `$object`, so every text has one reading.
import { jsonText } from './format.js';

export function taggedJson(value: unknown): string {
  return jsonText(tagged(value));
}

function tagged(value: unknown): unknown {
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
