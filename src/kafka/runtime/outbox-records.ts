// Emitted records as the outbox stores them, end to end:
//
//   record  | topic | key | value | number of headers: i32 | name | value | … |
//   field   | length: i32 BE, or -1 for null | bytes |
//
// A null topic is that of the record before.
import { checkFields, type Fields } from '../../base/options.js';
import { checkObject } from '../../base/arguments.js';
import { describe, invalid } from '../../base/errors.js';
import type { KafkaOutput } from '../client/types.js';
import { checkTopic, type EmittedRecord } from './options.js';

const RECORD_FIELDS: Fields<EmittedRecord> = { topic: true, key: true, value: true, headers: true };
/** A handler may pass its message on, as in `emit({ ...message, topic })`. */
const MESSAGE_FIELDS = ['offset', 'partition', 'timestamp'];

/** Just under what a topic takes by default. A record that the broker refuses would hold up all after it. */
const MAX_RECORD_BYTES = 1_000_000;
const NULL = -1;
const SHORT_BYTES = 32;

export class RecordWriter {
  /** Of the whole records so far. */
  length = 0;
  #bytes = Buffer.alloc(0);
  #view = viewOf(this.#bytes);
  #topic: string | undefined;

  /** Copies the record. If it is INVALID, nothing of it is kept. */
  write(record: EmittedRecord): void {
    const { topic, key, value, headers } = checkFields(
      'What is emitted',
      record,
      RECORD_FIELDS,
      MESSAGE_FIELDS,
    );
    const isSameTopic = this.#topic !== undefined && topic === this.#topic;
    let at = this.#field(this.length, 'topic', isSameTopic ? null : checkTopic('The topic of emit', topic));
    at = this.#field(at, 'key', key ?? null);
    at = this.#field(at, 'value', value);
    this.length = headers === undefined ? this.#integer(at, 0) : this.#headers(at, headers);
    this.#topic = topic;
  }

  /** The records so far, valid until the next `write`, which starts afresh. */
  take(): Buffer {
    const records = this.#bytes.subarray(0, this.length);
    this.length = 0;
    this.#topic = undefined;
    return records;
  }

  #headers(at: number, headers: object): number {
    if (Symbol.iterator in checkObject('The headers of emit', headers))
      throw invalid('The headers of emit must be a plain object; convert them with Object.fromEntries()');
    const entries = Object.entries(headers).filter(([, value]) => value !== undefined);
    at = this.#integer(at, entries.length);
    for (const [name, value] of entries)
      at = this.#field(this.#field(at, 'header', name), `header ${describe(name)}`, value ?? undefined);
    return at;
  }

  #field(at: number, what: string, field: unknown): number {
    if (field === null) return this.#integer(at, NULL);
    if (typeof field !== 'string' && !(field instanceof Uint8Array))
      throw invalid(`The ${what} of emit must be a string or a Uint8Array, not ${describe(field)}`);
    const start = at + 4;
    let length = field.length;
    if (!copyIfShort(field, this.#roomUpTo(start + length), start)) {
      if (typeof field === 'string') length = Buffer.byteLength(field);
      const bytes = this.#roomUpTo(start + length);
      if (typeof field === 'string') bytes.write(field, start);
      else bytes.set(field, start);
    }
    return this.#integer(at, length) + length;
  }

  #integer(at: number, value: number): number {
    this.#roomUpTo(at + 4);
    this.#view.setInt32(at, value);
    return at + 4;
  }

  #roomUpTo(end: number): Buffer {
    if (end - this.length > MAX_RECORD_BYTES)
      throw invalid(`An emitted record is over the limit of ${MAX_RECORD_BYTES} bytes; split it`);
    if (end > this.#bytes.length) {
      this.#bytes = Buffer.concat([this.#bytes], Math.ceil(1.5 * end));
      this.#view = viewOf(this.#bytes);
    }
    return this.#bytes;
  }
}

/** For a few bytes or ASCII characters, a loop costs less than the native calls. False if they are needed. */
function copyIfShort(field: string | Uint8Array, target: Buffer, at: number): boolean {
  if (field.length > SHORT_BYTES) return false;
  if (typeof field !== 'string') {
    for (let index = 0; index < field.length; index++) target[at + index] = field[index]!;
    return true;
  }
  let bits = 0;
  for (let index = 0; index < field.length; index++) bits |= target[at + index] = field.charCodeAt(index);
  return bits < 0x80;
}

function viewOf(bytes: Buffer): DataView {
  return new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
}

/** Appends the stored records to `output`. They share the memory of `bytes`. */
export function readRecords(bytes: Buffer, output: KafkaOutput[]): void {
  let at = 0;
  const view = viewOf(bytes);
  const integer = (): number => view.getInt32((at += 4) - 4);
  const field = (): Buffer | null => {
    const length = integer();
    return length === NULL ? null : bytes.subarray(at, (at += length));
  };
  const header = (): [string, Buffer] => [field()!.toString(), field()!];
  for (let topic = ''; at < bytes.length;) {
    topic = field()?.toString() ?? topic;
    const key = field();
    const value = field();
    const length = integer();
    const headers = length === 0 ? undefined : Object.fromEntries(Array.from({ length }, header));
    output.push({ topic, key, value, headers });
  }
}
