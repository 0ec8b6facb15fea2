// A whole `KafkaConnection` on top of a library's sockets, and the options that both libraries share.
import * as v from 'valibot';
import {
  checkInteger,
  MAX_INT32,
  CheckedLater,
  integer,
  parseOptions,
  type Schemas,
} from '../../base/options.js';
import { KeyGroupsError } from '../../base/errors.js';
import { InFlight } from '../../base/task-group.js';
import { within } from '../../base/waiting.js';
import { Cluster, type Driver } from './cluster.js';
import { answered, typedFailure } from './failures.js';
import { type Call, GroupMember, type Timing } from './group.js';
import { TopicReader } from './reader.js';
import { BatchWriter } from './record-batches.js';
import { describeGroup, produce, topicConfig } from './requests.js';
import { OutputLimits, Transactions } from './transactions.js';
import type { KafkaClient, KafkaConnection } from './types.js';

export interface ClientOptions {
  /** How long a silent member keeps its partitions. Default 30,000. */
  sessionTimeoutMs?: number | undefined;
  /** Also how soon a member hears of a rebalance, but during a move. Default: a tenth of `sessionTimeoutMs`. */
  heartbeatIntervalMs?: number | undefined;
  /** How long a rebalance waits for a member whose session has not timed out. Default 300,000. */
  rebalanceTimeoutMs?: number | undefined;
  /** Of one read. A record batch that is larger still arrives. Default 256 KiB. */
  maxBytesPerPartition?: number | undefined;
}

const CLIENT_OPTIONS = {
  sessionTimeoutMs: v.optional(integer(2, MAX_INT32), 30_000),
  heartbeatIntervalMs: CheckedLater,
  rebalanceTimeoutMs: v.optional(integer(1, MAX_INT32), 300_000),
  maxBytesPerPartition: v.optional(integer(1, MAX_INT32), 256 * 1024),
} satisfies Schemas<ClientOptions>;

/** `name` is that of the function that takes the options. `load` runs for each connection. */
export function clientOn(name: string, options: ClientOptions, load: () => Promise<Driver>): KafkaClient {
  const { maxBytesPerPartition, ...given } = parseOptions(`The options of ${name}`, options, CLIENT_OPTIONS);
  const { sessionTimeoutMs, heartbeatIntervalMs: asked = Math.ceil(sessionTimeoutMs / 10) } = given;
  const heartbeatIntervalMs = checkInteger('heartbeatIntervalMs', asked, 1, sessionTimeoutMs - 1);
  const timing = { ...given, heartbeatIntervalMs };
  return { connect: async () => connect(await load(), timing, maxBytesPerPartition) };
}

/** For the failure to import a library. */
export function notInstalled(name: string, cause: unknown): never {
  throw new KeyGroupsError('UNSUPPORTED', `Could not load ${name}; run npm install ${name}`, { cause });
}

/** How long `close` waits for the broker to take the member's leave, and then for other calls. */
const LEAVE_TIMEOUT_MS = 5000;
const DRAIN_TIMEOUT_MS = 1000;

async function connect(driver: Driver, timing: Timing, maxReadBytes: number): Promise<KafkaConnection> {
  const cluster = new Cluster(driver);
  const calls = new InFlight();
  let closed: Promise<void> | undefined;
  const call: Call = async (doing, work) => {
    if (closed) throw new KeyGroupsError('CLOSED', `Could not ${doing}: the connection is closed`);
    try {
      return await calls.track(work());
    } catch (error) {
      throw typedFailure(error, doing);
    }
  };
  const reader = new TopicReader(cluster, maxReadBytes, driver.decompress);
  const member = new GroupMember(cluster, timing, call);
  const limits = new OutputLimits(cluster.closed);

  const close = async (): Promise<void> => {
    await within(LEAVE_TIMEOUT_MS, member.leave());
    await within(DRAIN_TIMEOUT_MS, calls.settled());
    cluster.close();
    await calls.settled();
  };
  const configOf = (topic: string): Promise<Record<string, string> | undefined> =>
    cluster.askAny(topicConfig(topic)).catch((error: unknown) => {
      if (answered(error, 'TOPIC_AUTHORIZATION_FAILED')) return undefined;
      throw error;
    });

  try {
    await driver.retryFirstContact(() => call('connect to Kafka', () => cluster.connect()));
  } catch (error) {
    await close();
    throw error;
  }
  return {
    join: (request) =>
      call(`join the group ${request.group} on ${(request.topics ?? [request.topic]).join(', ')}`, () =>
        member.join(request),
      ),
    read: (request) => call(`read ${request.topic}-${request.partition}`, () => reader.read(request)),
    bounds: (at) => call(`find the offsets of ${at.topic}-${at.partition}`, () => reader.bounds(at)),
    offsetAt: (at) =>
      call(`find a time in ${at.topic}-${at.partition}`, () => reader.offsetAt(at, at.timestamp)),
    // One request holds one record batch, which the broker appends whole. Nothing is sent twice from here.
    append: ({ records, ...at }) =>
      call(`append to ${at.topic}-${at.partition}`, async () => {
        const batch = new BatchWriter();
        for (const record of records) batch.add(record);
        return (await cluster.askLeader(at, produce([{ ...at, bytes: batch.finish() }], null))).offset;
      }),
    describe: ({ topic }) =>
      call(`describe ${topic}`, async () => ({
        partitionCount: await cluster.partitionCount(topic),
        config: await configOf(topic),
      })),
    partitionCount: ({ topic }) => call(`describe ${topic}`, () => cluster.partitionCount(topic)),
    topicId: ({ topic }) => call(`describe ${topic}`, () => cluster.topicId(topic)),
    createTopic: (request) => call(`create ${request.topic}`, () => cluster.createTopic(request)),
    memberCount: ({ group }) =>
      call(`describe the group ${group}`, async () => {
        return (await cluster.askCoordinator({ type: 'group', key: group }, describeGroup(group))).length;
      }),
    producer: (request) =>
      call(`open the producer ${request.id}`, async () => {
        const { transactions, progress } = await Transactions.open(cluster, request, limits);
        return {
          progress,
          send: (records, next) => call(`send as ${request.id}`, () => transactions.send(records, next)),
        };
      }),
    close: () => (closed ??= close()),
  };
}
