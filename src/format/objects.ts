// What a store's objects are called, and the envelope that its records are kept in.
import { randomBytes } from 'node:crypto';
import { crc32 } from '@node-rs/crc32';
import * as v from 'valibot';
import { invalid, KeyGroupsError } from '../base/errors.js';
import { DamagedObject, type ObjectStore, readObject } from '../store/object-store.js';

// A name holds an id, padded so that names sort as ids do.

export const FOLDERS = ['heads', 'epochs', 'checkpoints', 'data'] as const;

/** A job of epoch E opens under id `E * IDS_PER_EPOCH`, and numbers its checkpoints from there. */
export const IDS_PER_EPOCH = 1e9;
export const MAX_EPOCH = Math.floor(Number.MAX_SAFE_INTEGER / IDS_PER_EPOCH) - 1;

export const DATA_NAME = /^data\/\d{16}-[0-9a-f]{24}\.(sst|log)$/;
const RECORD_NAME = /^(heads|checkpoints)\/\d{16}$/;

const padded = (id: number): string => String(id).padStart(16, '0');

export const headName = (id: number): string => `heads/${padded(id)}`;
export const checkpointName = (id: number): string => `checkpoints/${padded(id)}`;
export const epochName = (epoch: number): string => `epochs/${padded(epoch)}`;
export const epochOf = (id: number): number => Math.floor(id / IDS_PER_EPOCH);

/** 96 random bits. */
export const nonce = (): string => randomBytes(12).toString('hex');

/** A name that has never been used, for an object uploaded for this checkpoint. */
export function newDataName(checkpointId: number, kind: 'sst' | 'log'): string {
  return `data/${padded(checkpointId)}-${nonce()}.${kind}`;
}

/** The id in the name of a head, checkpoint or data object. Undefined for a name that is not ours. */
export function idInName(name: string): number | undefined {
  if (!DATA_NAME.test(name) && !RECORD_NAME.test(name)) return undefined;
  const start = name.indexOf('/') + 1;
  return Number(name.slice(start, start + 16));
}

// Heads and checkpoints are JSON in an envelope whose start is fixed for every format version:
//
//   {"format":1,"crc32":"<8 hex digits, of the body's bytes>","body":<body>}\n

export const FORMAT = 1;
/**
 * Only of a handle whose key groups are not one range, of its checkpoint, and of a checkpoint that commits may follow.
 * A release before it says UNSUPPORTED.
 */
export const FORMAT_WITH_GAPS = 2;

/** The largest head or checkpoint record that we write or read. */
export const MAX_RECORD_BYTES = 64 * 2 ** 20;

const checksum = (body: Uint8Array | string): string => crc32(body).toString(16).padStart(8, '0');

export function encodeRecord(record: object, format: number = FORMAT): Buffer {
  const body = JSON.stringify(record);
  const bytes = Buffer.from(`{"format":${format},"crc32":"${checksum(body)}","body":${body}}\n`);
  if (bytes.length > MAX_RECORD_BYTES) {
    throw invalid(
      `The checkpoint's metadata is ${bytes.length} bytes, over the limit of ${MAX_RECORD_BYTES}; ` +
        'put less in meta and offsets, or use fewer shards',
    );
  }
  return bytes;
}

/** The checked body of a stored record, or undefined if there is no such object. */
export async function readRecord<T>(
  store: ObjectStore,
  name: string,
  schema: v.GenericSchema<unknown, T>,
  remedy: string,
  signal?: AbortSignal,
): Promise<T | undefined> {
  const bytes = await readObject(store, name, { maxBytes: MAX_RECORD_BYTES, signal });
  if (!bytes) return undefined;
  const where = `${name} in ${store.location}`;
  const corrupt = (fault: string, cause?: unknown): KeyGroupsError =>
    new DamagedObject(where, fault, remedy, cause);

  const start = bytes.toString('latin1', 0, 64);
  checkFormat(
    Number(/^\{"format":(\d+),/.exec(start)?.[1]),
    where,
    name.startsWith('checkpoints/') ? FORMAT_WITH_GAPS : FORMAT,
  );
  const envelope = /^\{"format":[12],"crc32":"([0-9a-f]{8})","body":/.exec(start);
  const body = bytes.subarray(envelope?.[0].length, -2);
  if (envelope?.[1] !== checksum(body) || bytes.toString('latin1', bytes.length - 2) !== '}\n') {
    throw corrupt('fails its checksum');
  }
  let parsed: unknown;
  try {
    parsed = JSON.parse(body.toString());
  } catch (cause) {
    throw corrupt('is not JSON', cause);
  }
  return parseOr(schema, parsed, (fault) => corrupt(`is malformed (${fault})`));
}

export function checkFormat(format: unknown, what: string, newest: number = FORMAT): void {
  if (typeof format === 'number' && format > newest) {
    throw new KeyGroupsError(
      'UNSUPPORTED',
      `${what} is in format ${format}, and this release reads up to ${newest}; upgrade keygroups`,
    );
  }
}

/** A checked copy of `input`, with its fields in the schema's order. */
export function parseOr<T>(
  schema: v.GenericSchema<unknown, T>,
  input: unknown,
  fail: (fault: string) => Error,
): T {
  const result = v.safeParse(schema, input, { abortEarly: true });
  if (result.success) return result.output;
  const [issue] = result.issues;
  const path = v.getDotPath(issue);
  throw fail(`${path ? `${path}: ` : ''}${issue.message.slice(0, 200)}`);
}

/** A non-negative safe integer. */
export const Count = v.pipe(v.number(), v.safeInteger(), v.minValue(0));
export const Nonce = v.pipe(v.string(), v.regex(/^[0-9a-f]{24}$/));
