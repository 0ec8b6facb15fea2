// What `emit` takes. A record that the broker refuses holds up all the output after it, and by then the state that
// led to it is committed. So whatever the broker is sure to refuse is refused here, while its handler can still fail.
import { isUint8Array } from 'node:util/types';
import { checkInteger, checkObject, MAX_INT32, checkFields, type Fields } from '../../base/options.js';
import { describe, hasCode, invalid } from '../../base/errors.js';
import { BATCH_HEADER_BYTES } from '../client/record-batches.js';
import type { KafkaConnection, KafkaMessage, KafkaTopic } from '../client/types.js';
import { varintBytes } from '../client/wire.js';
import { retrying } from '../outage.js';
import { checkTopic, type EmittedRecord } from './options.js';
import { type Ownership, taskOf } from './ownership.js';

const FIELDS: Fields<EmittedRecord & Pick<KafkaMessage, 'offset'>> = {
  topic: true,
  key: true,
  value: true,
  headers: true,
  timestamp: true,
  partition: true,
  offset: true, // A handler may pass its message on, as in `emit({ ...message, topic })`.
};

/** Just under what a topic takes by default. */
const MAX_RECORD_BYTES = 1_000_000;

/** More than a record or a header takes beside its contents. */
const FRAMING_BYTES = 24;
/** What a message without a timestamp has. */
const NO_TIMESTAMP = -1;
const NO_HEADERS: CheckedRecord['headers'] = [];
const DESCRIPTION_MAX_AGE_MS = 10_000;

export type Field = string | Uint8Array | null;

/** Its bytes are still the handler's, so whoever keeps it must copy them. */
export interface CheckedRecord {
  readonly topic: string;
  readonly key: Field;
  readonly value: Field;
  readonly headers: readonly (readonly [name: string, value: Field])[];
  readonly timestamp: number;
  readonly partition: number | undefined;
}

/** Checks one partition's records, and hands them to `keep` in the order of their calls. */
export class Emitter {
  readonly #owned: Ownership;
  readonly #keep: (record: CheckedRecord) => void;
  /** `emit` cannot wait for the broker, so a record for a topic that is new, and those after it, wait here. */
  readonly #waiting: CheckedRecord[] = [];

  constructor(owned: Ownership, keep: (record: CheckedRecord) => void) {
    this.#owned = owned;
    this.#keep = keep;
  }

  /** If so, await `lookUp` before `release`. */
  get needsLookUp(): boolean {
    return (
      this.#waiting.length > 0 && this.#waiting.some(({ topic }) => !this.#owned.member.outputs.known(topic))
    );
  }

  /**
   * `time` is for a record without a timestamp. With `hold`, the record waits for `release` or `discard`. If it
   * throws, nothing of the record is kept.
   */
  emit(emitted: EmittedRecord, time: number, hold = false): void {
    const record = checkRecord(emitted, time, this.#owned.partition);
    const limits = this.#owned.member.outputs.known(record.topic);
    if (!limits) checkTopic('The topic of emit', record.topic);
    checkLimits(record, limits ?? ANY_TOPIC);
    if (limits && !hold && this.#waiting.length === 0) this.#keep(record);
    else this.#waiting.push(copyOf(record));
  }

  /** Asks the broker about the topics of the records that wait. */
  async lookUp(signal: AbortSignal): Promise<void> {
    const { outputs } = this.#owned.member;
    for (const { topic } of this.#waiting) {
      const lookUp = (): Promise<Limits> => outputs.lookUp(topic);
      // A stop ends only the retries, so that a call which has finished is checkpointed.
      const tryAgain = (): Promise<Limits> => retrying(taskOf(this.#owned, 'look up', topic), signal, lookUp);
      if (!outputs.known(topic)) await lookUp().catch(tryAgain);
    }
  }

  /** Keeps all the records that wait, or none: it throws what `emit` would have, if it had known the topics. */
  release(): void {
    if (this.#waiting.length === 0) return;
    const { outputs } = this.#owned.member;
    for (const record of this.#waiting) checkLimits(record, outputs.known(record.topic) ?? ANY_TOPIC);
    for (const record of this.#waiting.splice(0)) this.#keep(record);
  }

  discard(): void {
    this.#waiting.length = 0;
  }
}

function checkRecord(emitted: EmittedRecord, time: number, ownPartition: number): CheckedRecord {
  const {
    topic,
    key = null,
    value,
    headers,
    timestamp = time,
  } = checkFields('What is emitted', emitted, FIELDS);
  let { partition } = emitted;
  if ('offset' in emitted) {
    // A message's partition says where it came from. Heeding it would send a new key to the old key's partition.
    if (partition !== undefined && partition !== ownPartition)
      throw invalid(
        'A message that is passed on to emit goes where its key does; to choose, leave out `offset`',
      );
    partition = undefined;
  }
  return {
    topic,
    key: checkField('key', key),
    value: checkField('value', value),
    headers: headers === undefined ? NO_HEADERS : checkHeaders(headers),
    timestamp:
      timestamp === NO_TIMESTAMP
        ? Date.now()
        : checkInteger('The timestamp of emit', timestamp, 0, Number.MAX_SAFE_INTEGER),
    partition:
      partition === undefined ? undefined : checkInteger('The partition of emit', partition, 0, MAX_INT32),
  };
}

function checkHeaders(headers: object): CheckedRecord['headers'] {
  if (Symbol.iterator in checkObject('The headers of emit', headers))
    throw invalid('The headers of emit must be a plain object; convert them with Object.fromEntries()');
  const checked: [string, Field][] = [];
  for (const [name, values] of Object.entries(headers) as [string, unknown][]) {
    if (values === undefined) continue;
    for (const one of Array.isArray(values) ? values : [values])
      checked.push([name, checkField('header', one, name)]);
  }
  return checked;
}

function checkField(what: string, field: unknown, name?: string): Field {
  if (field === null || typeof field === 'string' || field instanceof Uint8Array || isUint8Array(field))
    return field;
  const which = name === undefined ? what : `${what} ${describe(name)}`;
  throw invalid(`The ${which} of emit must be a string, a Uint8Array or null, not ${describe(field)}`);
}

function copyOf(record: CheckedRecord): CheckedRecord {
  const copy = (field: Field): Field => (isUint8Array(field) ? Buffer.from(field) : field);
  const headers = record.headers.map(([name, value]) => [name, copy(value)] as const);
  return { ...record, key: copy(record.key), value: copy(record.value), headers };
}

/** What a topic takes. */
export interface Limits {
  readonly partitionCount: number;
  readonly batchBytes: number;
  readonly needsKey: boolean;
  /** How far a timestamp may be behind the broker's clock, and ahead of it. */
  readonly behindMs: number;
  readonly aheadMs: number;
}

const ANY_TOPIC = limitsOf({ partitionCount: Infinity, config: undefined });

function limitsOf({ partitionCount, config = {} }: KafkaTopic): Limits {
  // Before Kafka 3.6, one setting served both ways.
  const timestampMs = (side: string): number =>
    config['message.timestamp.type'] === 'LogAppendTime'
      ? Infinity
      : Number(
          config[`message.timestamp.${side}.max.ms`] ??
            config['message.timestamp.difference.max.ms'] ??
            Infinity,
        );
  return {
    partitionCount,
    batchBytes: Number(config['max.message.bytes'] ?? Infinity),
    needsKey: config['cleanup.policy']?.includes('compact') ?? false,
    behindMs: timestampMs('before'),
    aheadMs: timestampMs('after'),
  };
}

/** Throws if a record that waits to be sent is beyond a topic's limits. */
export function assertTakes(limits: Limits, record: EmittedRecord): void {
  checkLimits(checkRecord(record, NO_TIMESTAMP, 0), limits);
}

function checkLimits(record: CheckedRecord, limits: Limits): void {
  const { topic, key, value, headers, timestamp, partition } = record;
  const { partitionCount, batchBytes, needsKey, behindMs, aheadMs } = limits;
  if (partition !== undefined && partition >= partitionCount)
    throw invalid(`${topic} has no partition ${partition}; choose one below ${partitionCount}`);
  if (needsKey && key === null) throw invalid(`${topic} is compacted, so its records need a key; give one`);
  const ageMs = Date.now() - timestamp;
  if (ageMs > behindMs || -ageMs > aheadMs) {
    const setting = `message.timestamp.${ageMs > 0 ? 'before' : 'after'}.max.ms`;
    throw invalid(`${topic} refuses the timestamp ${timestamp}; give emit another, or raise its ${setting}`);
  }
  // Measuring text is slow, and most records would fit even if each character took three bytes.
  let mostBytes = FRAMING_BYTES + mostBytesOf(key) + mostBytesOf(value);
  for (const [name, one] of headers) mostBytes += FRAMING_BYTES + mostBytesOf(name) + mostBytesOf(one);
  if (mostBytes <= Math.min(MAX_RECORD_BYTES, batchBytes - BATCH_HEADER_BYTES)) return;
  const bytes = sizeOf(record);
  if (bytes > MAX_RECORD_BYTES)
    throw invalid(`An emitted record is over the limit of ${MAX_RECORD_BYTES} bytes; split it`);
  if (BATCH_HEADER_BYTES + bytes > batchBytes) {
    throw invalid(
      `${topic} takes ${batchBytes} bytes at a time, and a record needs ${BATCH_HEADER_BYTES + bytes}; split it, or raise the topic's max.message.bytes`,
    );
  }
}

/** As the only record of a batch, where its attributes, timestamp and offset take a byte each. */
function sizeOf({ key, value, headers }: CheckedRecord): number {
  const fieldBytes = (field: Field): number => withLength(field === null ? 0 : Buffer.byteLength(field));
  let bytes = 3 + fieldBytes(key) + fieldBytes(value) + varintBytes(headers.length);
  for (const [name, one] of headers) bytes += fieldBytes(name) + fieldBytes(one);
  return withLength(bytes);
}

function mostBytesOf(field: Field): number {
  return typeof field === 'string' ? 3 * field.length : (field?.length ?? 0);
}

function withLength(bytes: number): number {
  return varintBytes(bytes) + bytes;
}

/** The limits of the topics that a member emits to. */
export class OutputTopics {
  readonly #connection: KafkaConnection;
  readonly #known = new Map<string, { limits: Limits; isOld: boolean }>();

  constructor(connection: KafkaConnection) {
    this.#connection = connection;
  }

  /** An old answer is used while the broker is asked again. */
  known(topic: string): Limits | undefined {
    const known = this.#known.get(topic);
    if (known?.isOld) {
      this.#keep(topic, known.limits);
      this.lookUp(topic).catch((error: unknown) => {
        if (hasCode(error, 'NOT_FOUND')) this.#known.delete(topic);
      });
    }
    return known?.limits;
  }

  /** Asks the broker now. NOT_FOUND if there is no such topic. */
  async lookUp(topic: string): Promise<Limits> {
    const limits = limitsOf(await this.#connection.describe({ topic }));
    this.#keep(topic, limits);
    return limits;
  }

  /** A timer marks it as old, which spares each record a look at the clock. */
  #keep(topic: string, limits: Limits): void {
    const known = { limits, isOld: false };
    this.#known.set(topic, known);
    setTimeout(() => (known.isOld = true), DESCRIPTION_MAX_AGE_MS).unref();
  }
}
