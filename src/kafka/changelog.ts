// A changelog in a Kafka topic.
import { checkFields, checkInteger, type Fields, MAX_INT32, must } from '../base/options.js';
import { asBuffer } from '../base/bytes.js';
import { hasCode, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { builtIn } from '../changelog/connection.js';
import type {
  Changelog,
  ChangelogCompaction,
  ChangelogBatch,
  ChangelogRecord,
  OffsetSpan,
} from '../changelog/types.js';
import { checkFormat, FORMAT, nonce } from '../format/objects.js';
import {
  checkClient,
  type KafkaClient,
  type KafkaConnection,
  type KafkaMessage,
  type KafkaPartition,
  type KafkaRecord,
} from './client/types.js';
import { retryIfFenced, retrying } from './outage.js';

export interface KafkaChangelogOptions {
  client: KafkaClient;
  /** It must exist, and hold nothing else. If it is compacted, it needs a `min.compaction.lag.ms`. */
  topic: string;
  /** Use only this partition, as a log of its own. Default: the key groups are cut over all of them. */
  partition?: number | undefined;
}

const FIELDS: Fields<KafkaChangelogOptions> = { client: true, topic: true, partition: true };
const MAX_BATCH_BYTES = 256 * 1024;
/** Of one record of a commit. */
export const MAX_PART_BYTES = 64 * 1024;
/** More than the header of a record batch. */
const BATCH_OVERHEAD_BYTES = 128;

/** A changelog in a Kafka topic. Each backend makes a connection of its own. */
export function kafkaChangelog(options: KafkaChangelogOptions): Changelog {
  const { topic, partition } = checkFields('The options of kafkaChangelog', options, FIELDS);
  const client = checkClient(options.client);
  must(typeof topic === 'string' && topic !== '', 'topic', topic, 'a name');
  if (partition !== undefined) checkInteger('partition', partition, 0, MAX_INT32);

  return builtIn({
    location: `the Kafka topic ${topic}${partition === undefined ? '' : `, partition ${partition}`}`,
    async connect({ id: offered }) {
      const connection = await client.connect();
      const log = new TopicLog(connection, topic, partition ?? 0);
      try {
        const { partitionCount, batchBytes, compaction } = await log.limits();
        if (partition !== undefined && partition >= partitionCount)
          throw invalid(
            `${topic} has no partition ${partition}; give it at least ${partition + 1} partitions`,
          );
        const partitions = partition === undefined ? partitionCount : 1;
        return {
          id: await log.identify(partitions, offered),
          partitions,
          batchBytes,
          compaction,
          bounds: (at) => log.bounds(at),
          append: (at, records) => log.append(at, records),
          read: (at, span) => log.read(at, span),
          commitLog:
            partition === undefined
              ? undefined
              : {
                  id: await log.commitLogId(),
                  reaches: (offset) => log.reaches(offset),
                  fence: (producerId) => log.fence(producerId),
                },
          close: () => log.close(),
        };
      } catch (cause) {
        await log.close();
        if (!hasCode(cause, 'NOT_FOUND')) throw cause;
        // From a restore, NOT_FOUND would mean that the checkpoint has expired.
        throw new KeyGroupsError('INVALID', `There is no topic ${topic}; create it for the changelog`, {
          cause,
        });
      }
    },
  });
}

/**
 * Compaction keeps what a job still needs, however long it is down, where retention would not. It can clean only
 * segments that are closed.
 */
const COMMIT_TOPIC_CONFIG = {
  'cleanup.policy': 'compact',
  'min.compaction.lag.ms': '600000',
  'segment.ms': '3600000',
  'segment.bytes': String(128 * 2 ** 20),
  'unclean.leader.election.enable': 'false',
};

/** Creates a Kafka job's changelog topic if it is missing and `mayCreate`. If it is not fit then, says how to make it so. */
export async function provideTopic(
  connection: KafkaConnection,
  { topic, mayCreate }: { topic: string; mayCreate: boolean },
  partitionCount: number,
): Promise<void> {
  const command = (verb: string): string =>
    `kafka-topics.sh --bootstrap-server <broker> --${verb} --topic ${topic} --partitions ${partitionCount}`;
  const missing = (why: string, cause: unknown): KeyGroupsError => {
    const configs = Object.entries(COMMIT_TOPIC_CONFIG).map(([name, value]) => ` --config ${name}=${value}`);
    const message = `There is no topic ${topic} for the changelog${why}; run \`${command('create')}${configs.join('')}\``;
    return new KeyGroupsError('INVALID', message, { cause });
  };
  const found = await connection.partitionCount({ topic }).catch(async (error: unknown) => {
    // A client that may not describe a topic is not told whether it exists.
    if (!hasCode(error, 'NOT_FOUND', 'INVALID')) throw error;
    if (!mayCreate) throw hasCode(error, 'NOT_FOUND') ? missing('', error) : error;
    await connection
      .createTopic({ topic, partitionCount, config: COMMIT_TOPIC_CONFIG })
      .catch((cause: unknown) => {
        throw hasCode(cause, 'UNAVAILABLE') ? cause : missing(` (${messageOf(cause)})`, cause);
      });
    return partitionCount;
  });
  if (found < partitionCount)
    throw invalid(
      `The changelog ${topic} has ${found} partitions, fewer than the input; run \`${command('alter')}\``,
    );
  // A restore must not be the first to find that it cannot read the topic.
  const log = new TopicLog(connection, topic, 0);
  await log.limits();
  await log.identify(partitionCount, undefined);
}

function compactionOf(
  topic: string,
  config: Readonly<Record<string, string>>,
): ChangelogCompaction | undefined {
  if (config['cleanup.policy']?.includes('compact') === false) return undefined;
  const lagMs = numberIn(topic, config, 'min.compaction.lag.ms');
  if (lagMs > 0) return { lagMs, tombstoneMs: numberIn(topic, config, 'delete.retention.ms') };
  throw invalid(
    `${topic} is compacted without a lag, so an uncommitted record could replace a committed one at once; ` +
      'set its min.compaction.lag.ms: to any lag for a Kafka job, and otherwise above the longest time that the job may be down',
  );
}

function numberIn(topic: string, config: Readonly<Record<string, string>>, name: string): number {
  const value = config[name] ?? '';
  if (/^\d+$/.test(value)) return Number(value);
  throw new KeyGroupsError(
    'UNSUPPORTED',
    `The broker does not give ${name} of ${topic}; use Apache Kafka, or a file changelog`,
  );
}

// A changelog's records in a topic. Key and value are the record's own, and a tombstone has a null value.
// Each has the header `kg`:
//
//   | format: u8 | the log's id: 16 bytes |
//
// The first record that is left says what the log's id is, so the id outlives compaction and retention. An
// empty log gets one from a marker, whose key, 0xffff and the id, is in no key group.
//
// The records of a Kafka job's commits are of format 2. Their header has no id, and their keys are 0xffff and a name.

const HEADER = 'kg';
const HEADER_BYTES = 17;
const COMMIT_FORMAT = 2;
const COMMIT_HEADERS = { [HEADER]: Buffer.of(COMMIT_FORMAT) };
const NO_KEY_GROUP = Buffer.of(0xff, 0xff);
const NO_KEY = Buffer.alloc(0);
/** Long enough for a partition to get a new leader. */
const OUTAGE_TIMEOUT_MS = 15_000;

/** Long enough for any other producer's open transaction to time out. */
const FENCE_TIMEOUT_MS = 60_000;

export function commitRecord(name: string, value: Buffer): KafkaRecord {
  return { key: Buffer.concat([NO_KEY_GROUP, Buffer.from(name)]), value, headers: COMMIT_HEADERS };
}

/** Tells a partition from that of a topic which was created again, if the brokers have topic ids. */
export async function commitLogId(
  connection: KafkaConnection,
  { topic, partition }: KafkaPartition,
): Promise<string> {
  return `${(await connection.topicId({ topic })) ?? topic}/${partition}`;
}

class TopicLog {
  readonly #connection: KafkaConnection;
  readonly #topic: string;
  /** The topic's partition that is the log's partition 0. */
  readonly #first: number;
  readonly #closed = new AbortController();
  #headers: KafkaRecord['headers'] = {};

  constructor(connection: KafkaConnection, topic: string, first: number) {
    this.#connection = connection;
    this.#topic = topic;
    this.#first = first;
  }

  async limits(): Promise<{
    partitionCount: number;
    batchBytes: number;
    compaction: ChangelogCompaction | undefined;
  }> {
    const topic = this.#topic;
    const { partitionCount, config } = await this.#retrying('describe', () =>
      this.#connection.describe({ topic }),
    );
    if (!config)
      throw invalid(
        `The client may not read the configs of ${topic}; grant it DescribeConfigs on that topic`,
      );
    const batchBytes = Math.min(
      MAX_BATCH_BYTES,
      numberIn(topic, config, 'max.message.bytes') - BATCH_OVERHEAD_BYTES,
    );
    return { partitionCount, batchBytes, compaction: compactionOf(topic, config) };
  }

  /** Call before `append`. Of markers that race, the first in the partition wins. */
  async identify(partitions: number, offered: string | undefined): Promise<string | undefined> {
    let id = await this.#findId(partitions, offered !== undefined);
    if (id === undefined && offered !== undefined) {
      this.#use(offered);
      await this.append(0, [
        { key: Buffer.from(`ffff${offered}`, 'hex'), value: Buffer.from('keygroups changelog') },
      ]);
      id = await this.#findId(partitions, true);
    }
    if (id !== undefined) this.#use(id);
    return id;
  }

  commitLogId(): Promise<string> {
    return this.#retrying('describe', () => commitLogId(this.#connection, this.#at(0)));
  }

  async reaches(offset: number): Promise<boolean> {
    const read = { ...this.#at(0), offset: BigInt(offset) };
    return (await this.#retrying('read', () => this.#connection.read(read))) !== undefined;
  }

  /**
   * It commits a record of its own, and reads up to that. The end that a broker reports would not do: a commit's
   * marker is written after its producer is answered, and a former leader reports an old end.
   */
  fence(id: string): Promise<number> {
    const [connection, at] = [this.#connection, this.#at(0)];
    return this.#retrying('fence the writer of', async () => {
      const producer = await connection.producer({ id, ...at }).catch(retryIfFenced);
      let offset = (await connection.bounds(at)).end;
      const record = commitRecord('fence', Buffer.from(nonce()));
      await producer.send([{ ...at, ...record }]).catch(retryIfFenced);
      for (const deadline = performance.now() + FENCE_TIMEOUT_MS; performance.now() < deadline;) {
        const batch = await connection.read({ ...at, offset });
        if (!batch) break;
        const found = batch.messages.find(({ value }) => value?.equals(record.value!));
        if (found) return Number(found.offset);
        offset = batch.nextOffset;
      }
      throw new Error('a record that was committed cannot be read');
    });
  }

  async bounds(partition: number): Promise<OffsetSpan> {
    const { start, end } = await this.#retrying('read', () => this.#connection.bounds(this.#at(partition)));
    return { start: Number(start), end: Number(end) };
  }

  /** A try that failed may leave a copy, which its writer treats like any stranger's records. */
  async append(partition: number, changes: readonly ChangelogRecord[]): Promise<OffsetSpan> {
    const headers = this.#headers;
    const records = changes.map(({ key, value }) => ({
      key: asBuffer(key),
      value: value ? asBuffer(value) : null,
      headers,
    }));
    const start = Number(
      await this.#retrying('append to', () => this.#connection.append({ ...this.#at(partition), records })),
    );
    return { start, end: start + records.length };
  }

  async read(partition: number, span: OffsetSpan): Promise<ChangelogBatch | undefined> {
    const fetched = await this.#fetch(partition, span);
    if (!fetched) return undefined;
    const { messages, end } = fetched;
    return {
      records: messages.map(({ key, value, timestamp }) => ({
        key: key ?? NO_KEY,
        value: value ?? undefined,
        timestamp,
      })),
      end,
      // Only the cleaner leaves an offset without a record, but for a Kafka job's commits, which do not go by this.
      compacted: messages.length < end - span.start,
    };
  }

  close(): Promise<void> {
    this.#closed.abort(
      new KeyGroupsError('CLOSED', `The connection to ${this.#topic} is closed; open a new backend`),
    );
    return this.#connection.close();
  }

  #fetch(
    partition: number,
    { start, end }: OffsetSpan,
  ): Promise<{ messages: KafkaMessage[]; end: number } | undefined> {
    const at = this.#at(partition);
    const [offset, limit] = [BigInt(start), BigInt(end)];
    return this.#retrying('read', async () => {
      const batch = await this.#connection.read({ ...at, offset });
      if (batch && batch.nextOffset > offset) {
        const messages = batch.messages.filter((message) => message.offset < limit);
        return { messages, end: Math.min(end, Number(batch.nextOffset)) };
      }
      const bounds = await this.#connection.bounds(at);
      if (offset < bounds.start || offset >= bounds.end) return undefined;
      throw new Error(`the broker sent nothing at offset ${start}`); // It is throttling, or catching up.
    });
  }

  async #findId(partitions: number, toWrite: boolean): Promise<string | undefined> {
    for (let partition = 0; partition < partitions; partition++) {
      for (let span = await this.bounds(partition); span.start < span.end;) {
        const fetched = await this.#fetch(partition, span);
        if (fetched?.messages[0]) return this.#idOf(fetched.messages[0], toWrite);
        span = fetched ? { start: fetched.end, end: span.end } : await this.bounds(partition);
      }
    }
    return undefined;
  }

  /** Undefined for a Kafka job's commits, which can only be read from here. */
  #idOf({ headers }: KafkaMessage, toWrite: boolean): string | undefined {
    const header = headers[HEADER];
    if (header instanceof Buffer) {
      checkFormat(header[0], `The changelog in ${this.#topic}`, COMMIT_FORMAT);
      if (header[0] === COMMIT_FORMAT && !toWrite) return undefined;
      if (header.length === HEADER_BYTES) return header.toString('hex', 1);
    }
    throw invalid(`${this.#topic} holds messages that are not a changelog's; use a topic of its own`);
  }

  #use(id: string): void {
    this.#headers = { [HEADER]: Buffer.concat([Buffer.of(FORMAT), Buffer.from(id, 'hex')]) };
  }

  #at(partition: number): { topic: string; partition: number } {
    return { topic: this.#topic, partition: this.#first + partition };
  }

  #retrying<T>(verb: string, attempt: () => Promise<T>): Promise<T> {
    const task = { doing: `${verb} ${this.#topic}`, where: this.#topic, outageTimeoutMs: OUTAGE_TIMEOUT_MS };
    return retrying(task, this.#closed.signal, attempt);
  }
}
