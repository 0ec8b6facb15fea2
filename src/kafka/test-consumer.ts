// Runs a user's job in a test, on the real runtime and real state, with a Kafka in memory.
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { checkInteger, checkOneOf, MAX_INT32, checkFields, type Fields } from '../base/options.js';
import { KeyGroupsError } from '../base/errors.js';
import type { Backend } from '../index.js';
import { memoryClient, MemoryCluster } from './client/memory.js';
import type { KafkaMessage } from './client/types.js';
import { startWith } from './runtime/member.js';
import {
  bytesOf,
  checkOptions,
  type Consumer,
  CONSUMER_OPTIONS,
  type ConsumerOptions,
  type Settings,
} from './runtime/options.js';
import type { LivePartition } from './runtime/own-partition.js';
import { Directory } from './runtime/query.js';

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

const MESSAGE_FIELDS: Fields<TestMessage> = {
  topic: true,
  key: true,
  value: true,
  timestamp: true,
  headers: true,
};
const NO_TIMERS = { checkpointIntervalMs: MAX_INT32, tickIntervalMs: MAX_INT32 };
const MAX_PARTITIONS = 64;

/** The job, from one start to its stop. */
interface Run {
  readonly settings: Settings;
  readonly consumer: Consumer;
  readonly directory: Directory;
  readonly stop: AbortController;
  ended: boolean;
}

/** Runs a handler on the real runtime and real state, with a Kafka in memory and a temporary directory. */
export async function testConsumer(options: TestConsumerOptions): Promise<TestConsumer> {
  const fields = { ...CONSUMER_OPTIONS, partitions: true };
  const { partitions = 1 } = checkFields('The options of testConsumer', options, fields);
  checkInteger('partitions', partitions, 1, MAX_PARTITIONS);
  const root = await mkdtemp(join(tmpdir(), 'keygroups-test-'));
  const dir = join(root, 'local');
  const cluster = new MemoryCluster();
  const place = { client: memoryClient(cluster), group: 'test', store: join(root, 'store'), dir };
  const output: Awaited<ReturnType<TestConsumer['output']>> = [];
  cluster.onSent = (records) => {
    for (const { topic, key, value, headers = {} } of records) output.push({ topic, key, value, headers });
  };
  let current = options;
  let run: Run | undefined;

  async function start(changes: Partial<Logic> = {}, crash = false): Promise<void> {
    checkFields('The changes of restart', changes, CONSUMER_OPTIONS, ['partitions']);
    const inputs = (changes.topic ?? changes.topics) ? { topic: undefined, topics: undefined } : {};
    const { partitions: _, ...job } = { ...current, ...inputs, ...changes } as TestConsumerOptions;
    const settings = checkOptions({ ...job, ...place });

    if (run && !run.ended) {
      if (crash) for (const live of livePartitions()) live?.processor.abandon();
      run.stop.abort();
      await run.consumer.finished;
    }
    if (crash) await rm(dir, { recursive: true, force: true });

    current = job;
    for (const topic of [...settings.topics, ...settings.outputTopics]) cluster.setTopic(topic, partitions);
    // With `outputTopics`, no other output topic exists. Without, each is created on first use.
    cluster.defaultPartitionCount = job.outputTopics ? undefined : partitions;
    const logic = Object.fromEntries(LOGIC.map((name) => [name, job[name]])) as Logic;
    const [directory, stop] = [new Directory(), new AbortController()];
    const consumer = startWith({ ...logic, ...place, ...NO_TIMERS, signal: stop.signal }, directory);
    const started: Run = (run = { settings, consumer, directory, stop, ended: false });
    void consumer.finished.catch(() => {}).then(() => (started.ended = true));
    // A crash must not take the job back to before its start, where `startFrom` would apply again.
    await until(({ checkpointer }) => !checkpointer.isSaving);
    await handled();
  }

  function livePartitions({ directory } = run!): (LivePartition | undefined)[] {
    return Array.from({ length: partitions }, (_, partition) => directory.live(partition));
  }

  /** Each partition is asked each time, since `isDone` may also set it to work. */
  async function until(isDone: (live: LivePartition, partition: number) => boolean): Promise<void> {
    const awaited = run!;
    for (; !awaited.ended; await sleep(1)) {
      const done = livePartitions(awaited).filter((live, partition) => live && isDone(live, partition));
      if (done.length === partitions) return;
    }
    await awaited.consumer.finished;
    throw new KeyGroupsError('CLOSED', 'The test consumer is closed; make a new one');
  }

  function handled(): Promise<void> {
    return until(
      ({ processor }, partition) =>
        processor.isBetween &&
        processor.progress.positions.every(
          ({ topic, offset }) => offset === cluster.log({ topic, partition }).bounds.highWatermark,
        ),
    );
  }

  async function close(): Promise<void> {
    run?.stop.abort();
    await run?.consumer.finished.catch(() => {}); // The call that met a failure has reported it.
    await rm(root, { recursive: true, force: true });
  }

  await start().catch(async (error: unknown) => {
    await close();
    throw error;
  });
  return {
    async send(...messages) {
      const checked = messages.map((message) => checkMessage(message, run!.settings, partitions));
      for (const record of checked) cluster.log(record).append(record);
      await handled();
    },
    async tick() {
      await handled();
      if (!current.onTick) return;
      const before: number[] = [];
      await until(({ processor: { ticker } }, partition) => {
        if (ticker.ticks > (before[partition] ??= ticker.ticks)) return true;
        ticker.hurry();
        return false;
      });
    },
    async output(topic) {
      await until(({ checkpointer, outbox }) => {
        if (!outbox.isEmpty) checkpointer.request();
        return outbox.isEmpty;
      });
      return output.filter((record) => topic === undefined || record.topic === topic);
    },
    async query(key, read) {
      await handled();
      return run!.consumer.query(key, read);
    },
    restart: (changes) => start(changes),
    crash: (changes) => start(changes, true),
    close,
    [Symbol.asyncDispose]: close,
  };
}

function checkMessage(
  message: TestMessage,
  { topics, partitionOf }: Settings,
  partitions: number,
): Omit<KafkaMessage, 'offset'> {
  checkFields('A message', message, MESSAGE_FIELDS);
  const { topic = topics.length === 1 ? topics[0] : undefined } = message;
  const { key = null, value, timestamp = Date.now(), headers = {} } = message;
  const keyBytes = key === null ? null : bytesOf('key', key);
  return {
    topic: checkOneOf('topic', topic, topics),
    partition: keyBytes ? partitionOf(keyBytes, partitions) : 0,
    key: keyBytes,
    value: value === null ? null : bytesOf('value', value),
    timestamp: checkInteger('timestamp', timestamp, 0, Number.MAX_SAFE_INTEGER),
    headers: Object.fromEntries(Object.entries(headers).map(([name, one]) => [name, bytesOf(name, one)])),
  };
}
