// Runs a user's job in a test, on the real runtime and real state, with a Kafka in memory.
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { checkFields, type Fields } from '../base/options.js';
import {
  checkOptions,
  CONSUMER_OPTIONS,
  bytesOf,
  checkTopics,
  type Consumer,
  type ConsumerOptions,
} from './runtime/options.js';
import { checkInteger, checkOneOf } from '../base/arguments.js';
import { KeyGroupsError } from '../base/errors.js';
import type { Backend } from '../index.js';
import type { KafkaClient, KafkaMessage } from './client/types.js';
import { memoryClient, MemoryCluster } from './client/memory.js';
import { checkPartitioner } from './partitioners.js';
import type { LivePartition } from './runtime/own-partition.js';
import { Directory } from './runtime/query.js';
import { startWith } from './runtime/member.js';

/** What decides a job's results. Its other options say where and how fast it runs. */
const LOGIC = [
  'topic',
  'topics',
  'handler',
  'onOpen',
  'onTick',
  'onError',
  'prefetch',
  'now',
  'handlerTimeoutMs',
  'outputTopics',
  'partitioner',
  'onPartitionerMismatch',
  'startFrom',
] as const;
type Logic = Pick<ConsumerOptions, (typeof LOGIC)[number]>;

/** A job's other options may be there too. They are checked, and then ignored. */
export interface TestConsumerOptions extends Logic {
  /** Of each input. Default 1. */
  partitions?: number | undefined;
}

export interface TestMessage {
  /** Default: the only input. */
  readonly topic?: string | undefined;
  readonly key?: string | Uint8Array | null | undefined;
  readonly value: string | Uint8Array | null;
  /** Default: now. */
  readonly timestamp?: number | undefined;
  readonly headers?: Readonly<Record<string, string | Uint8Array>> | undefined;
}

/** Each call resolves once the job has done all that follows from it, and rejects if the job has failed. */
export interface TestConsumer extends AsyncDisposable {
  /** Messages that are sent together are one backlog, in which topics are interleaved by timestamp. */
  send(...messages: TestMessage[]): Promise<void>;
  /** Calls `onTick` once for each partition. It is never called otherwise. */
  tick(): Promise<void>;
  /** All that was emitted so far, to one topic or to any, in the order of each partition's `emit` calls. */
  output(topic?: string): Promise<Pick<KafkaMessage, 'topic' | 'key' | 'value' | 'headers'>[]>;
  query<T>(key: string | Uint8Array, read: (backend: Backend) => T): Promise<T>;
  /** Stops the job and restores it from its checkpoints, optionally as its next version. */
  restart(changes?: Partial<Logic>): Promise<void>;
  /**
   * Like `restart`, but the job takes no last checkpoint and loses its local files. So it handles the messages since
   * its last checkpoint again. Only the start, `output` and `restart` take one.
   */
  crash(changes?: Partial<Logic>): Promise<void>;
  /** Stops the job and deletes its files. */
  close(): Promise<void>;
}

const FIELDS = { ...CONSUMER_OPTIONS, partitions: true };
const MESSAGE_FIELDS: Fields<TestMessage> = {
  topic: true,
  key: true,
  value: true,
  timestamp: true,
  headers: true,
};
const NEVER_MS = 2 ** 31 - 1;
const MAX_PARTITIONS = 64;

/** Runs a handler on the real runtime and real state, with a Kafka in memory and a temporary directory. */
export async function testConsumer(options: TestConsumerOptions): Promise<TestConsumer> {
  const { partitions = 1 } = checkFields('The options of testConsumer', options, FIELDS);
  checkInteger('partitions', partitions, 1, MAX_PARTITIONS);
  const job = new MemoryJob(options, partitions, await mkdtemp(join(tmpdir(), 'keygroups-test-')));
  await job.restart().catch(async (error: unknown) => {
    await job.close();
    throw error;
  });
  return job;
}

class MemoryJob implements TestConsumer {
  readonly #cluster = new MemoryCluster();
  readonly #partitions: number;
  readonly #root: string;
  readonly #output: Awaited<ReturnType<TestConsumer['output']>> = [];
  #logic: Logic;
  #running: { consumer: Consumer; directory: Directory; stop: AbortController; ended: boolean } | undefined;

  constructor(logic: Logic, partitions: number, root: string) {
    this.#logic = logic;
    this.#partitions = partitions;
    this.#root = root;
  }

  async send(...messages: TestMessage[]): Promise<void> {
    const topics = checkTopics(this.#logic);
    const partitionOf = checkPartitioner(this.#logic.partitioner);
    const checked = messages.map((message) => {
      checkFields('A message', message, MESSAGE_FIELDS);
      const { topic = topics.length === 1 ? topics[0] : undefined } = message;
      const { key = null, value, timestamp = Date.now(), headers = {} } = message;
      const record = {
        key: key === null ? null : bytesOf('key', key),
        value: value === null ? null : bytesOf('value', value),
        timestamp: checkInteger('timestamp', timestamp, 0, Number.MAX_SAFE_INTEGER),
        headers: Object.fromEntries(Object.entries(headers).map(([name, one]) => [name, bytesOf(name, one)])),
      };
      const partition = record.key ? partitionOf(record.key, this.#partitions) : 0;
      return { log: this.#cluster.log({ topic: checkOneOf('topic', topic, topics), partition }), record };
    });
    for (const { log, record } of checked) log.append(record);
    await this.#handled();
  }

  async tick(): Promise<void> {
    await this.#handled();
    if (!this.#logic.onTick) return;
    const before: number[] = [];
    await this.#until(({ processor: { ticker } }, partition) => {
      if (ticker.ticks > (before[partition] ??= ticker.ticks)) return true;
      ticker.hurry();
      return false;
    });
  }

  async output(topic?: string): ReturnType<TestConsumer['output']> {
    await this.#until(({ checkpointer, outbox }) => {
      if (!outbox.isEmpty) checkpointer.request();
      return outbox.isEmpty;
    });
    return this.#output.filter((record) => topic === undefined || record.topic === topic);
  }

  async query<T>(key: string | Uint8Array, read: (backend: Backend) => T): Promise<T> {
    await this.#handled();
    return this.#running!.consumer.query(key, read);
  }

  restart(changes: Partial<Logic> = {}): Promise<void> {
    return this.#start(changes, false);
  }

  crash(changes: Partial<Logic> = {}): Promise<void> {
    return this.#start(changes, true);
  }

  async #start(changes: Partial<Logic>, crash: boolean): Promise<void> {
    checkFields('The changes of restart', changes, CONSUMER_OPTIONS, ['partitions']);
    const inputs = (changes.topic ?? changes.topics) ? { topic: undefined, topics: undefined } : {};
    const { partitions: _, ...job }: TestConsumerOptions = { ...this.#logic, ...inputs, ...changes };
    const [directory, stop] = [new Directory(), new AbortController()];
    const dir = join(this.#root, 'local');
    const place = { client: this.#client(), group: 'test', store: join(this.#root, 'store'), dir };
    const { topics, outputTopics } = checkOptions({ ...job, ...place });

    if (this.#running && !this.#running.ended) {
      for (let partition = 0; crash && partition < this.#partitions; partition++)
        this.#running.directory.live(partition)?.processor.abandon();
      this.#running.stop.abort();
      await this.#running.consumer.finished;
    }
    if (crash) await rm(dir, { recursive: true, force: true });

    this.#logic = job;
    for (const topic of [...topics, ...outputTopics]) this.#cluster.setTopic(topic, this.#partitions);
    const logic = Object.fromEntries(LOGIC.map((name) => [name, job[name]])) as Logic;
    const timing = { checkpointIntervalMs: NEVER_MS, tickIntervalMs: NEVER_MS, signal: stop.signal };
    const consumer = startWith({ ...logic, ...place, ...timing }, directory);
    const running = (this.#running = { consumer, directory, stop, ended: false as boolean });
    void consumer.finished.catch(() => {}).then(() => (running.ended = true));
    // A crash must not take the job back to before its start, where `startFrom` would apply again.
    await this.#until(({ checkpointer }) => !checkpointer.isSaving);
    await this.#handled();
  }

  async close(): Promise<void> {
    this.#running?.stop.abort();
    await this.#running?.consumer.finished.catch(() => {}); // The call that met a failure has reported it.
    await rm(this.#root, { recursive: true, force: true });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** With `outputTopics`, no other output topic exists. Without, each is created on first use. */
  #client(): KafkaClient {
    return {
      connect: async () => {
        const connection = await memoryClient(this.#cluster).connect();
        return {
          ...connection,
          describe: ({ topic }) => {
            if (!this.#logic.outputTopics) this.#cluster.setTopic(topic, this.#partitions);
            return connection.describe({ topic });
          },
          producer: async (request) => {
            const producer = await connection.producer(request);
            return {
              progress: producer.progress,
              send: async (records, progress) => {
                await producer.send(records, progress);
                for (const { topic, key, value, headers = {} } of records)
                  this.#output.push({ topic, key, value, headers });
              },
            };
          },
        };
      },
    };
  }

  #handled(): Promise<void> {
    return this.#until(
      ({ processor }, partition) =>
        processor.isBetween &&
        processor.progress.positions.every(
          ({ topic, offset }) => offset === this.#cluster.log({ topic, partition }).bounds.highWatermark,
        ),
    );
  }

  async #until(isDone: (live: LivePartition, partition: number) => boolean): Promise<void> {
    const running = this.#running!;
    for (; !running.ended; await sleep(1)) {
      const all = Array.from({ length: this.#partitions }, (_, partition) =>
        running.directory.live(partition),
      );
      if (all.filter((live, partition) => live && isDone(live, partition)).length === all.length) return;
    }
    await running.consumer.finished;
    throw new KeyGroupsError('CLOSED', 'The test consumer is closed; make a new one');
  }
}
