// No exported type here mentions @platformatic/kafka, so the declarations check for a user who has not
// installed it.
import { promisify } from 'node:util';
import type * as Platformatic from '@platformatic/kafka';
import { onAbort } from '../../base/abort.js';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';
import { pause } from '../../base/backoff.js';
import { invalid, KeyGroupsError, foreign, hasCode, messageOf } from '../../base/errors.js';
import { checkFields, type Fields } from '../../base/options.js';
import { connectThrough, checkClientOptions, type ClientOptions } from './connection.js';
import {
  type Address,
  type Driver,
  type Link,
  ALL_IN_SYNC_REPLICAS,
  byTopic,
  type FetchRequest,
  type OutgoingBatch,
  READ_COMMITTED,
  TOPIC_RESOURCE,
} from './driver.js';
import { BrokerError } from './failure.js';
import { decodeFetch, type FetchedPartition } from './requests.js';
import type { KafkaClient, KafkaPartition } from './types.js';

/** The connection options of @platformatic/kafka. Its other options for a socket are passed on to it too. */
export interface PlatformaticConnection {
  /** `host:port`, or objects. */
  bootstrapBrokers: readonly (string | { host: string; port: number })[];
  /** Default `keygroups`. */
  clientId?: string | undefined;
  tls?: object | undefined;
  tlsServerName?: string | boolean | undefined;
  sasl?: object | undefined;
  keepAlive?: object | undefined;
  /** In milliseconds. Default 5,000. */
  connectTimeout?: number | undefined;
  /** In milliseconds. Default 30,000. */
  requestTimeout?: number | undefined;
  /** Of the first contact with the brokers. Default 3; true is for ever. */
  retries?: number | boolean | undefined;
  /** In milliseconds. Default 1,000. */
  retryDelay?: number | undefined;
}

const FIELDS: Fields<PlatformaticConnection> = {
  bootstrapBrokers: true,
  clientId: true,
  tls: true,
  tlsServerName: true,
  sasl: true,
  keepAlive: true,
  connectTimeout: true,
  requestTimeout: true,
  retries: true,
  retryDelay: true,
};
const OTHER_SOCKET_FIELDS = [
  'ssl',
  'maxInflights',
  'connectionsMaxIdle',
  'handleBackPressure',
  'ownerId',
  'context',
];

/** A client on @platformatic/kafka 2, which needs Node 22.22 or 24.6. */
export function platformaticClient(client: PlatformaticConnection, options: ClientOptions = {}): KafkaClient {
  const {
    bootstrapBrokers,
    clientId = 'keygroups',
    requestTimeout = 30_000,
    retries = 3,
    retryDelay = 1000,
    ...socket
  } = checkFields('The connection options of platformaticClient', client, FIELDS, OTHER_SOCKET_FIELDS);
  if (
    !Array.isArray(bootstrapBrokers) ||
    bootstrapBrokers.length === 0 ||
    !bootstrapBrokers.every(isBroker)
  ) {
    throw invalid("bootstrapBrokers must be an array of one or more brokers, such as ['kafka:9092']");
  }
  if (typeof clientId !== 'string') throw invalid('clientId must be a string');
  const connection = {
    bootstrapBrokers: [...bootstrapBrokers],
    clientId,
    socket,
    requestTimeoutMs: checkInteger('requestTimeout', requestTimeout, 1, MAX_INT32),
    retries: retries === true ? Infinity : checkInteger('retries', retries || 0, 0, MAX_INT32),
    retryDelayMs: checkInteger('retryDelay', retryDelay, 0, MAX_INT32),
  };
  const settings = checkClientOptions('platformaticClient', options);
  return { connect: async () => connectThrough(platformaticDriver(await load(), connection), settings) };
}

function isBroker(broker: unknown): boolean {
  if (typeof broker === 'string') return broker !== '';
  const { host, port } = (broker ?? {}) as { host?: unknown; port?: unknown };
  return typeof host === 'string' && host !== '' && Number.isInteger(port);
}

async function load() {
  // It would load on Node 20, and fail only at its first request.
  if (Number.parseInt(process.versions.node) < 22) {
    const message = `@platformatic/kafka does not run on Node ${process.versions.node}; use Node 22.22, 24.6 or later, or kafkajsClient`;
    throw new KeyGroupsError('UNSUPPORTED', message);
  }
  try {
    return await import('@platformatic/kafka');
  } catch (cause) {
    const message = 'Could not load @platformatic/kafka; run npm install @platformatic/kafka';
    throw new KeyGroupsError('UNSUPPORTED', message, { cause });
  }
}

interface ConnectionSettings {
  readonly bootstrapBrokers: readonly (string | Address)[];
  readonly clientId: string;
  /** The options of the library's `Connection`. */
  readonly socket: object;
  readonly requestTimeoutMs: number;
  readonly retries: number;
  readonly retryDelayMs: number;
}

/**
 * The library's sockets, logins, codecs and requests, without its `Consumer`, which rejoins the group without
 * waiting for a checkpoint.
 */
function platformaticDriver(library: Library, settings: ConnectionSettings): Driver {
  const seeds = settings.bootstrapBrokers.map((broker) => library.parseBroker(broker));
  const unusable = seeds.find(({ port }) => !Number.isInteger(port) || port < 1 || port > 65_535);
  if (unusable) throw invalid(`The broker ${unusable.host} has no valid port; write it as host:port`);
  return {
    seeds: async () => seeds,
    dial: (address, signal) => dial(library, settings, address, signal),
    async retryFirstContact(attempt) {
      for (let left = settings.retries; ; left--) {
        try {
          return await attempt();
        } catch (error) {
          if (left === 0 || !hasCode(error, 'UNAVAILABLE')) throw error;
        }
        await pause(settings.retryDelayMs);
      }
    },
    decompress: (codec, bytes) => library.compressionsAlgorithmsByBitmask[codec]!.decompressSync(bytes),
    consumerProtocol: {
      encodeSubscription: (topics, userData) =>
        library.encodeConsumerProtocolSubscription({ version: 0, topics: [...topics], userData }),
      decodeSubscription: library.decodeConsumerProtocolSubscription,
      encodeAssignment(partitions, userData) {
        const assignedPartitions = Object.entries(partitions).map(([topic, own]) => ({
          topic,
          partitions: own,
        }));
        return library.encodeConsumerProtocolAssignment({ version: 0, assignedPartitions, userData });
      },
      decodeAssignment(bytes) {
        const { assignedPartitions, userData } = library.decodeConsumerProtocolAssignment(bytes);
        const entries = assignedPartitions.map(({ topic, partitions }) => [topic, partitions] as const);
        return { partitions: Object.fromEntries(entries), userData };
      },
    },
  };
}

async function dial(
  library: Library,
  { clientId, socket, requestTimeoutMs }: ConnectionSettings,
  { host, port }: Address,
  signal: AbortSignal,
): Promise<Link> {
  // The library has one timeout for all requests, but a join may take as long as a rebalance.
  const connection = new library.Connection(clientId, { ...socket, requestTimeout: MAX_INT32 });
  const close = (): void => {
    connection.close(() => {});
    connection.socket?.destroy();
  };
  /** Why the socket ended. The request that was in progress is only told that it did. */
  let fault: unknown;
  connection.on('error', (error) => {
    fault ??= error;
    close();
  });
  const send: Send = async (request, extraMs = 0) => {
    const timeoutMs = Math.min(requestTimeoutMs + extraMs, MAX_INT32);
    const timer = setTimeout(() => {
      fault ??= new Error(`${host}:${port} did not answer in ${timeoutMs} ms`);
      close();
    }, timeoutMs);
    try {
      return await request(connection);
    } catch (error) {
      throw translated(library, fault ?? error);
    } finally {
      clearTimeout(timer);
    }
  };

  const cancel = onAbort(signal, close);
  try {
    await send(async () => connection.connect(host, port));
    const { apiKeys } = await send(() => library.apiVersionsV1.api.async(connection, '', ''));
    const { key, version } = library.offsetFetchV7.api; // The newest request that is used.
    if (!apiKeys.some(({ apiKey, maxVersion }) => apiKey === key && maxVersion >= version)) {
      throw new KeyGroupsError(
        'UNSUPPORTED',
        `The broker ${host}:${port} is too old; use Kafka 2.5 or later`,
      );
    }
  } catch (error) {
    close();
    throw error;
  } finally {
    cancel();
  }
  return { isOpen: () => connection.isConnected(), close, ...requestsOver(library, send) };
}

/** A login counts as refused only if the broker or the settings say so, and not if the socket broke during it. */
function translated({ findErrorBy, ProtocolError, UserError }: Library, error: unknown): unknown {
  const find = (code: string) => findErrorBy<Platformatic.GenericError>(error as Error, 'code', code);
  const answer = find(ProtocolError.code);
  if (answer) return new BrokerError(answer.apiCode, answer);
  const mistake = find(UserError.code);
  // The library takes a reset during the TLS handshake for a broker without TLS, but a restart causes one too.
  if (!mistake || hasCode(mistake.cause, 'ECONNRESET')) return foreign(error);
  const message = `Could not connect to Kafka: ${messageOf(mistake)}; check the client's settings`;
  return new KeyGroupsError('INVALID', message, { cause: error });
}

// Each request has a fixed version, which every broker from Kafka 2.5 to 4 knows.

type Library = typeof Platformatic;
/** Makes one request, and translates its failure. It may take `extraMs` longer than others. */
type Send = <T>(request: (connection: Platformatic.Connection) => Promise<T>, extraMs?: number) => Promise<T>;

const NONE = -1;
const MAX_FETCH_BYTES = 10 * 2 ** 20;
const REPLICATION_TIMEOUT_MS = 30_000;

/** The requests of a `Link`, in the words of @platformatic/kafka. */
function requestsOver(library: Library, send: Send): Omit<Link, 'isOpen' | 'close'> {
  const ask = <A extends unknown[], R>({ api }: { api: Platformatic.API<A, R> }, ...args: A): Promise<R> =>
    send((connection) => api.async(connection, ...args));
  /** The library rejects a reply that holds any error code, and attaches it. This takes it after all. */
  const tolerating = <R>(reply: Promise<R>, isUsable: (response: R) => boolean): Promise<R> =>
    reply.catch((error: unknown) => {
      if (error instanceof library.ResponseError && isUsable(error.response)) return error.response;
      throw error;
    });

  return {
    async metadata(topics) {
      const reply = await send((connection) =>
        tolerating(library.metadataV10.api.async(connection, [...topics], false), () => true),
      );
      return {
        brokers: reply.brokers,
        topics: reply.topics.map(({ errorCode, topicId, partitions }) => ({
          errorCode,
          id: Buffer.from(topicId.replaceAll('-', ''), 'hex').toString('base64url'),
          partitions: partitions.map((one) => ({ partition: one.partitionIndex, leader: one.leaderId })),
        })),
      };
    },
    async topicConfig(resourceName) {
      const { results } = await ask(library.describeConfigsV2, [
        { resourceType: TOPIC_RESOURCE, resourceName },
      ]);
      return Object.fromEntries(results[0]!.configs.map(({ name, value }) => [name, value ?? '']));
    },
    findCoordinator: async ({ type, key }) =>
      (await ask(library.findCoordinatorV2, type, [key])).coordinators[0]!,

    fetch: (reads, maxWaitMs) =>
      send((connection) => fetchAsBytes(library, connection, reads, maxWaitMs), maxWaitMs),
    async listOffset(at, timestamp, isolation) {
      const topics = only(at, { currentLeaderEpoch: NONE, timestamp: BigInt(timestamp) });
      return (await ask(library.listOffsetsV5, NONE, isolation, topics)).topics[0]!.partitions[0]!.offset;
    },
    async endOfEpoch(at, leaderEpoch) {
      const topics = only(at, { currentLeaderEpoch: NONE, leaderEpoch });
      return (await ask(library.offsetForLeaderEpochV3, NONE, topics)).topics[0]!.partitions[0]!;
    },

    async joinGroup({ group, memberId, sessionTimeoutMs, rebalanceTimeoutMs, protocols }) {
      const needsId = ({ errorCode }: { errorCode: number }): boolean =>
        errorCode === library.protocolErrors.MEMBER_ID_REQUIRED!.code;
      const reply = await send(
        (connection) =>
          tolerating(
            library.joinGroupV5.api.async(
              connection,
              group,
              sessionTimeoutMs,
              rebalanceTimeoutMs,
              memberId,
              null,
              'consumer',
              [...protocols],
            ),
            needsId,
          ),
        rebalanceTimeoutMs,
      );
      if (needsId(reply)) return { memberId: reply.memberId };
      return {
        memberId: reply.memberId,
        generationId: reply.generationId,
        protocol: reply.protocolName!,
        members: reply.members.map((one) => ({ memberId: one.memberId, bytes: one.metadata })),
      };
    },
    async syncGroup({ group, generationId, memberId }, assignments) {
      const all = assignments.map((one) => ({ memberId: one.memberId, assignment: one.bytes }));
      return (await ask(library.syncGroupV3, group, generationId, memberId, null, null, null, all))
        .assignment;
    },
    heartbeat: ({ group, generationId, memberId }) =>
      ask(library.heartbeatV3, group, generationId, memberId, null),
    commitOffset: ({ group, generationId, memberId }, at, committedOffset) =>
      ask(
        library.offsetCommitV7,
        group,
        generationId,
        memberId,
        null,
        only(at, { committedOffset, committedLeaderEpoch: NONE }),
      ),
    leaveGroup: (group, memberId) => ask(library.leaveGroupV2, group, [{ memberId }]),
    describeGroup: async (group) =>
      (await ask(library.describeGroupsV4, [group], false)).groups[0]!.members.map(
        (one) => one.memberAssignment,
      ),

    async produce(batches, producer) {
      const sequences = new library.NumericMap(
        batches.map(({ topic, partition, firstSequence }) => [`${topic}:${partition}`, firstSequence]),
      );
      const options = { ...producer, sequences };
      const reply = await ask(
        library.produceV7,
        ALL_IN_SYNC_REPLICAS,
        REPLICATION_TIMEOUT_MS,
        batches.flatMap(messagesOf),
        options,
      );
      return (reply as Platformatic.produceV7.ProduceResponse).responses[0]!.partitionResponses[0]!
        .baseOffset;
    },
    async initProducer(id, timeoutMs) {
      const { producerId, producerEpoch } = await ask(library.initProducerIdV1, id, timeoutMs);
      return { producerId, producerEpoch };
    },
    addPartitions(producer, partitions) {
      const topics = byTopic(partitions).map(([name, own]) => ({
        name,
        partitions: own.map((one) => one.partition),
      }));
      return ask(library.addPartitionsToTxnV1, [{ ...producer, verifyOnly: false, topics }]);
    },
    addGroup: ({ transactionalId, producerId, producerEpoch }, group) =>
      ask(library.addOffsetsToTxnV1, transactionalId, producerId, producerEpoch, group),
    commitMetadata({ transactionalId, producerId, producerEpoch }, group, at, committedMetadata) {
      const topics = only(at, { committedOffset: 0n, committedLeaderEpoch: NONE, committedMetadata });
      return ask(
        library.txnOffsetCommitV2,
        transactionalId,
        group,
        producerId,
        producerEpoch,
        NONE,
        '',
        null,
        topics,
      );
    },
    endTransaction: ({ transactionalId, producerId, producerEpoch }, commit) =>
      ask(library.endTxnV1, transactionalId, producerId, producerEpoch, commit),
    async stableMetadata(groupId, { topic, partition }) {
      const groups = [{ groupId, topics: [{ name: topic, partitionIndexes: [partition] }] }];
      return (await ask(library.offsetFetchV7, groups, true)).topics[0]!.partitions[0]!.metadata ?? null;
    },
  };
}

function only<T>(
  { topic, partition }: KafkaPartition,
  fields: T,
): { name: string; partitions: (T & { partitionIndex: number })[] }[] {
  return [{ name: topic, partitions: [{ partitionIndex: partition, ...fields }] }];
}

function messagesOf({ topic, partition, records }: OutgoingBatch): Platformatic.MessageRecord[] {
  const now = BigInt(Date.now());
  return records.map(({ key, value, headers, timestamp }) => ({
    topic,
    partition,
    key,
    value,
    headers:
      headers &&
      new Map(
        Object.entries(headers).flatMap(([name, all]) =>
          [all].flat().map((bytes) => [Buffer.from(name), bytes]),
        ),
      ),
    timestamp: timestamp === undefined ? now : BigInt(timestamp),
  })) as Platformatic.MessageRecord[]; // Its types leave out the nulls that it writes.
}

/** The library writes the request. The reply is taken as bytes, so that their CRCs can be checked. */
function fetchAsBytes(
  { fetchV11 }: Library,
  connection: Platformatic.Connection,
  reads: readonly FetchRequest[],
  maxWaitMs: number,
): Promise<FetchedPartition[]> {
  const topics = reads.map(({ topic, partition, offset, maxBytes }) => ({
    topicId: topic,
    partitions: [
      {
        partition,
        currentLeaderEpoch: NONE,
        fetchOffset: offset,
        lastFetchedEpoch: NONE,
        partitionMaxBytes: maxBytes,
      },
    ],
  }));
  return promisify<FetchedPartition[] | undefined>((done) =>
    connection.send(
      fetchV11.api.key,
      fetchV11.api.version,
      () => fetchV11.createRequest(maxWaitMs, 1, MAX_FETCH_BYTES, READ_COMMITTED, 0, NONE, topics, [], ''),
      (_id, _key, _version, reader) => decodeFetch(reader.buffer.buffer).partitions,
      false,
      false,
      done,
    ),
  )() as Promise<FetchedPartition[]>;
}
