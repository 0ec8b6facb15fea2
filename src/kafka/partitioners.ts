// How producers choose a keyed message's partition, and how a member learns which way its inputs' producers do.
import { crc32 } from '@node-rs/crc32';
import { checkInteger, checkOneOf } from '../base/options.js';
import { invalid } from '../base/errors.js';
import { ignoreRejection } from '../base/user-code.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { KafkaConnection, KafkaMessage } from './client/types.js';
import type { Settings } from './runtime/options.js';
import { isRecreated, type Position, storedSource } from './runtime/source-record.js';

/**
 * `'java'` is the default of Java's producer and of kafkajs 2, and `'platformatic'` that of @platformatic/kafka.
 * `'librdkafka'` is the default of librdkafka and the Python, Go and .NET clients that are built on it.
 */
export type Partitioner = 'java' | 'platformatic' | 'librdkafka' | PartitionOf;
export type PartitionOf = (key: Buffer, partitionCount: number) => number;

/** Checkpoints store these names. */
export const PARTITIONERS: Readonly<Record<Exclude<Partitioner, PartitionOf>, PartitionOf>> = {
  java: javaPartition,
  platformatic: (key, count) => (murmur2(key) >>> 0) % count,
  librdkafka: (key, count) => crc32(key) % count,
};
const NAMES = Object.keys(PARTITIONERS) as (keyof typeof PARTITIONERS)[];

export function checkPartitioner(partitioner: Partitioner = 'java'): PartitionOf {
  if (typeof partitioner !== 'function') return PARTITIONERS[checkOneOf('partitioner', partitioner, NAMES)];
  return (key, count) => {
    const partition = partitioner(key, count);
    ignoreRejection(partition);
    return checkInteger("The partitioner's result", partition, 0, count - 1);
  };
}

/** The partition count of topics that are read together. With unequal ones, a key's messages would not meet. */
export function commonCount<Count>(topics: readonly string[], counts: readonly Count[]): Count {
  if (new Set(counts).size === 1) return counts[0]!;
  const each = topics.map((topic, at) => `${topic} has ${String(counts[at])}`).join(', ');
  throw invalid(`The topics must have equal numbers of partitions, but ${each}; give them all the same`);
}

export function javaPartition(key: Buffer, partitionCount: number): number {
  return (murmur2(key) & 0x7fffffff) % partitionCount;
}

function murmur2(bytes: Buffer): number {
  const m = 0x5bd1e995;
  const whole = bytes.length & ~3;
  let hash = 0x9747b28c ^ bytes.length;
  for (let at = 0; at < whole; at += 4) {
    // Buffer's read methods would check their arguments, for every record that is sent.
    const word = Math.imul(
      bytes[at]! | (bytes[at + 1]! << 8) | (bytes[at + 2]! << 16) | (bytes[at + 3]! << 24),
      m,
    );
    hash = Math.imul(hash, m) ^ Math.imul(word ^ (word >>> 24), m);
  }
  for (let at = whole; at < bytes.length; at++) hash ^= bytes[at]! << (8 * (at - whole));
  if (whole < bytes.length) hash = Math.imul(hash, m);
  hash = Math.imul(hash ^ (hash >>> 13), m);
  return hash ^ (hash >>> 15);
}

/** This many of an input's first messages are all looked at. After them, a few of each batch are. */
const FIRST_MESSAGES = 1024;
const MESSAGES_PER_BATCH = 8;
/** How many of an input's keys are held in memory, and the longest that is. */
const MAX_KEYS = 1024;
const MAX_KEY_BYTES = 256;
/** A partitioner is believed once a wrong one would have fitted so many keys less than once in this many times. */
const ODDS = 2 ** 20;
/** Names a partitioner by the topic that was written with it. */
const OF_TOPIC = 'topic:';
const SAMPLE_MESSAGES = 32n;
const SAMPLE_MAX_AGE_MS = 2000;

/** What the keys of one input have shown. */
interface Evidence {
  topicId: string | undefined;
  /** The partitioners that would have put each key where it was found, the expected one first. */
  fitting: readonly PartitionOf[];
  /** How many different keys that rests on, at the least. */
  keys: number;
  messages: number;
  /** Where the first keys were found. */
  readonly found: Map<string, number>;
  /** The other inputs that have one of those keys in another partition, by their ids or else their names. */
  readonly unlike: Set<string>;
}

/**
 * Learns each input's partitioner from where its keys are. Nothing else tells it, and with a wrong guess a query
 * would ask a partition that lacks the key, and a join would never see both of its sides.
 */
export class InputPartitioners {
  readonly #settings: Settings;
  readonly #connection: KafkaConnection;
  readonly #candidates: readonly PartitionOf[];
  readonly #evidence = new Map<string, Evidence>();
  #sample: { readonly fitting: Promise<PartitionOf[]>; readonly at: number } | undefined;

  constructor(settings: Settings, connection: KafkaConnection) {
    this.#settings = settings;
    this.#connection = connection;
    this.#candidates = [...new Set([settings.partitionOf, ...Object.values(PARTITIONERS)])];
  }

  /** Takes in what a checkpoint remembers. */
  recall(position: Position): void {
    const evidence = this.#evidence.get(position.topic) ?? this.#begin(position);
    if (!position.partitioning || isRecreated(position, evidence.topicId)) return;
    const { keys, ruledOut } = position.partitioning;
    const wrong = NAMES.filter((name) => ruledOut.includes(name)).map((name) => PARTITIONERS[name]);
    evidence.fitting = evidence.fitting.filter((one) => !wrong.includes(one));
    evidence.keys = Math.max(evidence.keys, keys);
    for (const name of ruledOut)
      if (name.startsWith(OF_TOPIC)) evidence.unlike.add(name.slice(OF_TOPIC.length));
  }

  /** Looks at the batch that ends at `position`, and returns what a checkpoint should remember. */
  learn(position: Position, messages: readonly KafkaMessage[], count: number): Position['partitioning'] {
    if (count === 1) return undefined;
    let evidence = this.#evidence.get(position.topic);
    if (!evidence || isRecreated(position, evidence.topicId)) evidence = this.#begin(position);
    evidence.topicId ??= position.topicId;
    const stride = Math.ceil(messages.length / MESSAGES_PER_BATCH);
    for (let at = 0; at < messages.length; at += ++evidence.messages < FIRST_MESSAGES ? 1 : stride)
      this.#inspect(evidence, messages[at]!, count);
    const { keys, fitting, unlike } = evidence;
    const ruledOut = NAMES.filter((name) => !fitting.includes(PARTITIONERS[name]));
    return { keys, ruledOut: [...ruledOut, ...Array.from(unlike, (topic) => OF_TOPIC + topic)] };
  }

  /** Throws if two inputs are shown to be partitioned differently. */
  assertJoinable(count: number): void {
    if (this.#settings.onPartitionerMismatch === 'continue') return;
    for (const [topic, ours] of this.#evidence) {
      const isKnown = ours.fitting.length > 0 && isConclusive(ours.keys, count);
      for (const [other, theirs] of this.#evidence) {
        const sharesNone = isKnown && !theirs.fitting.some((one) => ours.fitting.includes(one));
        if (!sharesNone && !ours.unlike.has(theirs.topicId ?? other)) continue;
        throw invalid(
          `${topic} (${namesOf(ours)}) and ${other} (${namesOf(theirs)}) were written with different partitioners, so a key's messages do not meet; copy one to a new topic with the other's partitioner, or if the job joins nothing, set onPartitionerMismatch: 'continue'`,
        );
      }
    }
  }

  /** The partition that has the key's messages. INVALID if no known partitioner puts keys where they are. */
  async partitionOf(key: Buffer, count: number): Promise<number> {
    const { partitioner, partitionOf: expected, onPartitionerMismatch, topics } = this.#settings;
    const all = [...this.#evidence.values()];
    const fitting = this.#candidates.filter((one) => all.every((input) => input.fitting.includes(one)));
    const guess = expected(key, count);
    if (count === 1 || (partitioner && (fitting.includes(expected) || onPartitionerMismatch === 'continue')))
      return guess;
    const text = key.toString('latin1');
    const isAgreed = new Set(fitting.map((one) => one(key, count))).size === 1;
    const isKnown = isAgreed && all.some(({ keys, found }) => isConclusive(keys, count) || found.has(text));
    const sampled = isKnown || fitting.length === 0 ? fitting : await this.#fittingSample(count);
    const chosen = sampled.find((one) => fitting.includes(one));
    if (chosen) return chosen(key, count);
    throw invalid(
      `No known partitioner puts the keys of ${topics.join(' and ')} where they are, so a query cannot find one; pass the producers' function as partitioner, or to overlook stray messages, name it and set onPartitionerMismatch: 'continue'`,
    );
  }

  #begin({ topic, topicId }: Position): Evidence {
    const evidence = {
      topicId,
      fitting: this.#candidates,
      keys: 0,
      messages: 0,
      found: new Map(),
      unlike: new Set<string>(),
    };
    this.#evidence.set(topic, evidence);
    return evidence;
  }

  #inspect(evidence: Evidence, { key, partition }: KafkaMessage, count: number): void {
    if (!key?.length) return; // Producers spread such messages as they like.
    const fitting = evidence.fitting.filter((one) => fits(one, key, partition, count));
    // A job that goes on through a growth also reads keys that were placed among fewer partitions.
    const mayBeOlder = this.#settings.onPartitionCountChange === 'continue';
    if (mayBeOlder && evidence.fitting[0] && fitsFewer(evidence.fitting[0], [{ key, partition }], count))
      return;
    evidence.fitting = fitting;
    if (evidence.found.size === MAX_KEYS) return;
    const text = key.length > MAX_KEY_BYTES ? `${crc32(key)} ${murmur2(key)}` : key.toString('latin1');
    if (evidence.found.has(text)) return;
    evidence.found.set(text, partition);
    evidence.keys = Math.max(evidence.keys, evidence.found.size);
    for (const [other, { found, topicId }] of this.#evidence)
      if ((found.get(text) ?? partition) !== partition) evidence.unlike.add(topicId ?? other);
  }

  /**
   * The candidates that fit the last messages of every partition, for a member that has seen too few keys of its
   * own. Those messages may be from before a growth that the state was moved for, so none of this is remembered.
   */
  #fittingSample(count: number): Promise<PartitionOf[]> {
    const read = async (): Promise<PartitionOf[]> => {
      const tails = this.#settings.topics.flatMap((topic) =>
        Array.from({ length: count }, async (_, partition) => {
          const { start, end } = await this.#connection.bounds({ topic, partition });
          const offset = end - start > SAMPLE_MESSAGES ? end - SAMPLE_MESSAGES : start;
          const batch = start < end ? await this.#connection.read({ topic, partition, offset }) : undefined;
          return batch?.messages ?? [];
        }),
      );
      const placed = (await Promise.all(tails))
        .flat()
        .filter((one): one is typeof one & Placed => !!one.key?.length);
      const exact = this.#candidates.filter((one) =>
        placed.every(({ key, partition }) => fits(one, key, partition, count)),
      );
      return exact.length > 0 ? exact : this.#candidates.filter((one) => fitsFewer(one, placed, count));
    };
    if (!this.#sample || performance.now() - this.#sample.at > SAMPLE_MAX_AGE_MS)
      this.#sample = { fitting: read(), at: performance.now() };
    return this.#sample.fitting;
  }
}

/** The first named partitioner that no key of the job's inputs has contradicted, and else Java's. */
export function learnedPartitioner(checkpoints: readonly CheckpointRecord[]): keyof typeof PARTITIONERS {
  const inputs = checkpoints.flatMap((checkpoint) => storedSource(checkpoint)?.inputs ?? []);
  return NAMES.find((name) => !inputs.some((input) => input.partitioning?.ruledOut.includes(name))) ?? 'java';
}

/** Two partitioners can agree on every key at one partition count, so only the new count shows a wrong guess. */
export function checkMovedBy(settings: Settings, { topic, movedBy, partitioning }: Position): void {
  if (!movedBy || !partitioning?.ruledOut.includes(movedBy) || settings.onPartitionerMismatch === 'continue')
    return;
  const actual = NAMES.find((name) => !partitioning.ruledOut.includes(name));
  if (!actual) return; // A stray message fits none.
  throw invalid(
    `repartition placed the state by the partitioner '${movedBy}', but the producers of ${topic} use '${actual}'; run it again from the old store with partitioner: '${actual}', or set onPartitionerMismatch: 'continue'`,
  );
}

interface Placed {
  readonly key: Buffer;
  readonly partition: number;
}

function namesOf({ fitting }: Evidence): string {
  return NAMES.filter((name) => fitting.includes(PARTITIONERS[name])).join(' or ') || 'unknown';
}

function isConclusive(keys: number, count: number): boolean {
  return count ** keys >= ODDS;
}

function fits(partitionOf: PartitionOf, key: Buffer, partition: number, count: number): boolean {
  try {
    return partitionOf(key, count) === partition;
  } catch {
    return false; // A user's function that fails is reported by the query or the output that needs it.
  }
}

/** Whether the keys that do not fit would, if the topic had once had some smaller number of partitions. */
function fitsFewer(partitionOf: PartitionOf, placed: readonly Placed[], count: number): boolean {
  const strays = placed.filter(({ key, partition }) => !fits(partitionOf, key, partition, count));
  for (let fewer = 1; fewer < count && strays.length > 0; fewer++)
    if (strays.every(({ key, partition }) => fits(partitionOf, key, partition, fewer))) return true;
  return false;
}
