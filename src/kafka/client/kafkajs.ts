// No exported type here mentions kafkajs, so the declarations check for a user who has not installed it.
import { createRequire } from 'node:module';
import type { Kafka, Cluster, Logger, CompressionCodecs } from 'kafkajs';
import type Kafkajs from 'kafkajs';
import { onAbort } from '../../base/abort.js';
import { describe, invalid, KeyGroupsError, foreign, hasCode, messageOf } from '../../base/errors.js';
import { nameOf } from './cluster.js';
import { connectThrough, checkClientOptions, type ClientOptions } from './connection.js';
import {
  type Address,
  type Driver,
  type Link,
  ALL_IN_SYNC_REPLICAS,
  byTopic,
  type Generation,
  type ProducerId,
  READ_COMMITTED,
  TOPIC_RESOURCE,
} from './driver.js';
import { BrokerError } from './failure.js';
import { decodeFetch, FETCH_VERSION } from './requests.js';
import type { KafkaClient, KafkaPartition } from './types.js';

/** Adapts a kafkajs `Kafka`, which holds the brokers, TLS, SASL and logging settings. */
export function kafkajsClient(
  kafka: { consumer(config: never): unknown },
  options: ClientOptions = {},
): KafkaClient {
  if (typeof kafka?.consumer !== 'function') {
    throw invalid(`kafkajsClient takes a kafkajs Kafka, not ${describe(kafka)}; pass new Kafka({ brokers })`);
  }
  const settings = checkClientOptions('kafkajsClient', options);
  return {
    async connect() {
      const kafkajs = await loadKafkajs();
      const internals = internalsOf(kafka as Kafka);
      return connectThrough(kafkajsDriver(kafkajs, internals), settings);
    },
  };
}

async function loadKafkajs() {
  try {
    return (await import('kafkajs')).default;
  } catch (cause) {
    throw new KeyGroupsError('UNSUPPORTED', 'Could not load kafkajs; run npm install kafkajs', { cause });
  }
}

/** A function that makes up a new broker at each call must not be asked for ever. */
const MAX_SEEDS = 16;

/**
 * kafkajs's sockets, logins and encoders, without its consumer loop and its pool of brokers. That loop rejoins
 * the group without waiting for anyone, and the pool keeps choosing a broker that has hung.
 */
function kafkajsDriver(kafkajs: typeof Kafkajs, internals: Internals): Driver {
  const { cluster } = internals;
  const { MemberAssignment, MemberMetadata } = kafkajs.AssignerProtocol;
  return {
    async seeds() {
      const seeds = new Map<string, Address>();
      while (seeds.size < MAX_SEEDS) {
        const { host, port } = await cluster.connectionPoolBuilder.build();
        if (seeds.has(nameOf({ host, port }))) break;
        seeds.set(nameOf({ host, port }), { host, port });
      }
      return [...seeds.values()];
    },
    dial: (address, signal) => dial(internals, address, signal),
    async retryFirstContact(attempt) {
      let failure: unknown;
      await cluster
        .retrier((bail) =>
          attempt().catch((error: unknown) => {
            failure = error;
            if (hasCode(error, 'UNAVAILABLE')) throw error;
            bail(error);
          }),
        )
        .catch(() => Promise.reject(failure)); // Without the retrier's wrapping.
    },
    decompress: (codec, bytes) => decompress(kafkajs.CompressionCodecs, codec, bytes),
    consumerProtocol: {
      encodeSubscription: (topics, userData) =>
        MemberMetadata.encode({ version: 0, topics: [...topics], userData }),
      decodeSubscription: (bytes) => MemberMetadata.decode(bytes)!,
      encodeAssignment: (assignment, userData) =>
        MemberAssignment.encode({ version: 0, assignment, userData }),
      decodeAssignment(bytes) {
        const decoded = MemberAssignment.decode(bytes);
        return { partitions: decoded?.assignment ?? {}, userData: decoded?.userData ?? null };
      },
    },
  };
}

async function dial(
  { cluster, logger }: Internals,
  { host, port }: Address,
  signal: AbortSignal,
): Promise<Link> {
  const connectionPool = await cluster.connectionPoolBuilder.build({ host, port });
  const [socket] = connectionPool.pool;
  connectionPool.getConnectionByRequest = () => socket; // One socket, which never reconnects by itself.
  stopIdlePolling(socket);
  const translate = translatingFailures(socket);
  const close = (): void => {
    socket.rejectRequests(new Error('the connection was closed'));
    void socket.disconnect().then(() => socket.socket?.destroy());
  };
  const broker = cluster.brokerPool.createBroker({ connectionPool, logger });
  signal.throwIfAborted();
  const cancel = onAbort(signal, close);
  try {
    await translate(broker.connect());
  } catch (error) {
    close();
    throw error;
  } finally {
    cancel();
  }
  return { isOpen: () => socket.isConnected(), close, ...requestsOver(broker, socket, translate) };
}

/** After its first reply, a kafkajs socket would look for throttled requests every millisecond for ever. */
function stopIdlePolling({ requestQueue: queue }: Socket): void {
  const schedule = queue.scheduleCheckPendingRequests.bind(queue);
  queue.scheduleCheckPendingRequests = () => {
    if (queue.pending.length > 0) schedule();
  };
}

/**
 * kafkajs reports whatever fails during a login as a refused login, a reset connection included, and keeps
 * only its text. So the failure of each request is noted here, and that is what counts.
 */
function translatingFailures(socket: Socket): <T>(work: Promise<T>) => Promise<T> {
  let lastFailure: unknown;
  const send = socket.send.bind(socket);
  socket.send = (exchange) => {
    lastFailure = undefined;
    // Error codes are routine here: each rebalance and most transactions get one. Callers report the rest.
    return send({ ...exchange, logResponseError: false }).catch((error: unknown) => {
      lastFailure ??= error;
      throw error;
    });
  };
  const nameIn = (error: unknown): unknown => (error as Error | undefined)?.name;
  const LOGIN = 'KafkaJSSASLAuthenticationError';
  return (work) =>
    work.catch((thrown: unknown) => {
      const error = nameIn(thrown) === LOGIN ? (lastFailure ?? thrown) : thrown;
      if (nameIn(error) === 'KafkaJSProtocolError')
        throw new BrokerError((error as { code: number }).code, error);
      if (nameIn(error) !== LOGIN) throw foreign(error);
      const message = `Could not log in to Kafka: ${messageOf(error)}; check the client's settings`;
      throw new KeyGroupsError('INVALID', message, { cause: error });
    });
}

// The parts of kafkajs 2.2 that are used here and that its declarations leave out. They are why the peer
// dependency is held to that version.

/** A reply as kafkajs decodes it, or one of its undeclared classes. The broker tests check each use. */
// oxlint-disable-next-line typescript/no-explicit-any
type Untyped = any;

interface Internals {
  readonly logger: Logger;
  readonly cluster: Cluster & {
    /** Without an address, it takes the seeds in turn. It opens no socket yet. */
    connectionPoolBuilder: { build(address?: Address): Promise<Pool> };
    brokerPool: { createBroker(options: { connectionPool: Pool; logger: Logger }): RawBroker };
    retrier(attempt: (bail: (error: unknown) => void) => Promise<unknown>): Promise<unknown>;
  };
}

interface Pool extends Address {
  /** The second is for fetches. */
  pool: [Socket, Socket];
  getConnectionByRequest(): Socket;
}

interface Socket {
  socket?: { destroy(): void };
  requestQueue: { pending: unknown[]; scheduleCheckPendingRequests(): void };
  isConnected(): boolean;
  send(exchange: Exchange): Promise<Untyped>;
  rejectRequests(error: Error): void;
  disconnect(): Promise<unknown>;
}

/** A request, and how to read its reply. */
interface Exchange {
  request: { apiKey: number; apiVersion: number; apiName: string; encode(): Promise<unknown> };
  response: { decode(bytes: Buffer): unknown; parse(decoded: unknown): unknown };
  logResponseError?: boolean;
}

/** kafkajs's `Broker`, which has a method for each request that it knows. */
type RawBroker = Record<RequestName, (request?: unknown) => Promise<Untyped>> & {
  /** What the broker supports, by API key. */
  versions: Record<number, { minVersion: number; maxVersion: number } | undefined>;
  lookupRequest(...api: unknown[]): (fields: unknown) => Exchange;
};

type RequestName =
  | 'connect'
  | 'metadata'
  | 'describeConfigs'
  | 'findGroupCoordinator'
  | 'fetch'
  | 'listOffsets'
  | 'joinGroup'
  | 'syncGroup'
  | 'heartbeat'
  | 'offsetCommit'
  | 'leaveGroup'
  | 'describeGroups'
  | 'produce'
  | 'initProducerId'
  | 'addPartitionsToTxn'
  | 'addOffsetsToTxn'
  | 'txnOffsetCommit'
  | 'endTxn';

/** kafkajs hands its cluster to partition assigners and to nobody else. The consumer made here never runs. */
function internalsOf(kafka: Kafka): Internals {
  let context: Internals | undefined;
  const capture = (given: unknown): never => void (context = given as Internals) as never;
  kafka.consumer({ groupId: 'unused', allowAutoTopicCreation: false, partitionAssigners: [capture] });
  if (!context) throw invalid('kafkajsClient was given a look-alike; pass a Kafka from kafkajs 2.2 itself');
  return context;
}

type Decompress = (bytes: Buffer) => Promise<Buffer>;

/** Java wraps Snappy blocks in a frame: | these 8 bytes | two versions: i32 | ( length: i32 | block )* | */
const XERIAL_MAGIC = Buffer.from('\x82SNAPPY\0', 'latin1');
const XERIAL_HEADER_BYTES = 16;

/** By the number in a batch's attributes. kafkajs brings only gzip, which is 1. */
const BUILT_IN: Readonly<Record<number, Decompress>> = {
  2: unsnappy,
  3: async (bytes) => (await import('lz4-napi')).decompressFrameSync(bytes),
  4: async (bytes) => Buffer.from((await import('fzstd')).decompress(bytes)),
};

/** A codec that the user has registered with kafkajs comes first. */
function decompress(registry: typeof CompressionCodecs, codec: number, bytes: Buffer): Promise<Buffer> {
  let registered: { decompress: Decompress };
  try {
    registered = registry[codec as keyof typeof registry]();
  } catch {
    return BUILT_IN[codec]!(bytes); // kafkajs fills the places of the codecs that it lacks with functions that throw.
  }
  return registered.decompress(bytes);
}

async function unsnappy(bytes: Buffer): Promise<Buffer> {
  const { uncompressSync } = await import('snappy');
  const block = (compressed: Buffer): Buffer => uncompressSync(compressed, { asBuffer: true }) as Buffer;
  if (!bytes.subarray(0, XERIAL_MAGIC.length).equals(XERIAL_MAGIC)) return block(bytes);
  const blocks: Buffer[] = [];
  for (let at = XERIAL_HEADER_BYTES; at < bytes.length;) {
    const end = at + 4 + bytes.readUInt32BE(at);
    blocks.push(block(bytes.subarray(at + 4, end)));
    at = end;
  }
  return Buffer.concat(blocks);
}

const asDecoded = (decoded: unknown): unknown => decoded;

/** The requests of a `Link`, in the words of kafkajs's `Broker`. */
function requestsOver(
  broker: RawBroker,
  socket: Socket,
  translate: <T>(work: Promise<T>) => Promise<T>,
): Omit<Link, 'isOpen' | 'close'> {
  /** Sends a request, after `adjust` has had its say on how the reply is read. */
  const ask = (
    name: Exclude<keyof RawBroker, 'versions' | 'lookupRequest'>,
    fields: unknown,
    adjust: (exchange: Exchange) => Exchange['response'] = ({ response }) => response,
  ): Promise<Untyped> => {
    const lookupRequest: RawBroker['lookupRequest'] =
      (...api) =>
      (given) => {
        const exchange = broker.lookupRequest(...api)(given);
        return { ...exchange, response: adjust(exchange) };
      };
    const view: RawBroker = Object.assign(Object.create(broker), { lookupRequest });
    return translate(view[name](fields));
  };
  const askByHand = (exchange: Exchange): Promise<Untyped> => {
    const { apiKey, apiVersion, apiName } = exchange.request;
    if ((broker.versions[apiKey]?.maxVersion ?? -1) >= apiVersion) return translate(socket.send(exchange));
    throw new KeyGroupsError(
      'UNSUPPORTED',
      `The broker lacks version ${apiVersion} of ${apiName}; use Kafka 2.5 or later`,
    );
  };

  return {
    metadata: async (topics) => askByHand(metadata(topics)),
    async topicConfig(name) {
      const { resources } = await ask('describeConfigs', { resources: [{ type: TOPIC_RESOURCE, name }] });
      return Object.fromEntries(
        resources[0].configEntries.map((one: Untyped) => [one.configName, one.configValue]),
      );
    },
    findCoordinator: async ({ type, key }) =>
      (await ask('findGroupCoordinator', { groupId: key, coordinatorType: type })).coordinator,

    async fetch(reads, maxWaitTime) {
      const topics = reads.map(({ topic, partition, offset, maxBytes }) => ({
        topic,
        partitions: [{ partition, fetchOffset: String(offset), maxBytes }],
      }));
      return (await ask('fetch', { maxWaitTime, topics, isolationLevel: READ_COMMITTED }, fetchAsBytes))
        .partitions;
    },
    async listOffset(at, timestamp, isolationLevel) {
      const reply = await ask('listOffsets', {
        isolationLevel,
        topics: only(at, { timestamp }),
      });
      return BigInt(reply.responses[0].partitions[0].offset);
    },
    endOfEpoch: async (at, leaderEpoch) => askByHand(endOfEpoch(at, leaderEpoch)),

    async joinGroup({ group, memberId, sessionTimeoutMs, rebalanceTimeoutMs, protocols }) {
      const fields = {
        groupId: group,
        memberId,
        sessionTimeout: sessionTimeoutMs,
        rebalanceTimeout: rebalanceTimeoutMs,
        groupProtocols: protocols,
      };
      // kafkajs would ask again by itself, and the member could not leave until it had learnt its id.
      const reply = await ask('joinGroup', fields, ({ response }) => ({
        ...response,
        parse: (decoded: Untyped) =>
          decoded.errorCode === MEMBER_ID_REQUIRED ? decoded : response.parse(decoded),
      }));
      if (reply.errorCode === MEMBER_ID_REQUIRED) return { memberId: reply.memberId };
      return {
        memberId: reply.memberId,
        generationId: reply.generationId,
        protocol: reply.groupProtocol,
        members: reply.members.map((one: Untyped) => ({ memberId: one.memberId, bytes: one.memberMetadata })),
      };
    },
    async syncGroup({ group, generationId, memberId }, assignments) {
      const groupAssignment = assignments.map((one) => ({
        memberId: one.memberId,
        memberAssignment: one.bytes,
      }));
      return (await ask('syncGroup', { groupId: group, generationId, memberId, groupAssignment }))
        .memberAssignment;
    },
    heartbeat: (generation) => ask('heartbeat', member(generation)),
    commitOffset: (generation, at, offset) =>
      ask('offsetCommit', { ...member(generation), topics: only(at, { offset: String(offset) }) }),
    leaveGroup: (groupId, memberId) => ask('leaveGroup', { groupId, memberId }),
    describeGroup: async (group) =>
      (await ask('describeGroups', { groupIds: [group] })).groups[0].members.map(
        (one: Untyped) => one.memberAssignment,
      ),

    async produce(batches, producer) {
      const now = Date.now();
      const topicData = byTopic(batches).map(([topic, own]) => ({
        topic,
        partitions: own.map(({ partition, firstSequence, records }) => ({
          partition,
          firstSequence,
          // As text, because kafkajs would take the number 0 for no timestamp.
          messages: records.map(({ key, value, headers, timestamp = now }) => ({
            key,
            value,
            headers,
            timestamp: String(timestamp),
          })),
        })),
      }));
      const reply = await ask('produce', {
        topicData,
        acks: ALL_IN_SYNC_REPLICAS,
        ...(producer && idOf(producer)),
      });
      return BigInt(reply.topics[0].partitions[0].baseOffset);
    },
    async initProducer(transactionalId, transactionTimeout) {
      const { producerId, producerEpoch } = await ask('initProducerId', {
        transactionalId,
        transactionTimeout,
      });
      return { producerId: BigInt(producerId), producerEpoch };
    },
    addPartitions: (producer, partitions) =>
      ask('addPartitionsToTxn', {
        ...idOf(producer),
        topics: byTopic(partitions).map(([topic, own]) => ({
          topic,
          partitions: own.map((one) => one.partition),
        })),
      }),
    addGroup: (producer, groupId) => ask('addOffsetsToTxn', { ...idOf(producer), groupId }),
    commitMetadata: (producer, groupId, at, metadata) =>
      ask('txnOffsetCommit', { ...idOf(producer), groupId, topics: only(at, { offset: '0', metadata }) }),
    endTransaction: (producer, transactionResult) => ask('endTxn', { ...idOf(producer), transactionResult }),
    stableMetadata: async (group, at) => (await askByHand(stableMetadata(group, at))).metadata,
  };
}

const MEMBER_ID_REQUIRED = 79;

const only = ({ topic, partition }: KafkaPartition, fields: object): object[] => [
  { topic, partitions: [{ partition, ...fields }] },
];

const member = ({ group, generationId, memberId }: Generation): object => ({
  groupId: group,
  groupGenerationId: generationId,
  memberId,
});

const idOf = (producer: ProducerId): object => ({ ...producer, producerId: String(producer.producerId) });

function fetchAsBytes({ request }: Exchange): Exchange['response'] {
  if (request.apiVersion !== FETCH_VERSION) {
    const message = `The broker and kafkajs agree on version ${request.apiVersion} of Fetch, not ${FETCH_VERSION}; use Kafka 2.3 or later and kafkajs 2.2`;
    throw new KeyGroupsError('UNSUPPORTED', message);
  }
  return {
    decode(bytes) {
      const { throttleMs, partitions } = decodeFetch(bytes);
      return { clientSideThrottleTime: throttleMs, partitions }; // kafkajs holds back its next requests that long.
    },
    parse: asDecoded,
  };
}

// The requests that kafkajs lacks.

const require = createRequire(import.meta.url);
const encoder = (): Untyped => new (require('kafkajs/src/protocol/encoder.js'))();
const decoder = (bytes: Buffer): Untyped => new (require('kafkajs/src/protocol/decoder.js'))(bytes);

const A_CONSUMER = -1;
const ANY_EPOCH = -1;
/** In the newer versions, a list's count is a byte that is one too high, and tagged fields follow each part. */
const ONE_ITEM = 2;
const NO_TAGS = 0;

function endOfEpoch({ topic, partition }: KafkaPartition, leaderEpoch: number): Exchange {
  const encode = async (): Promise<unknown> => {
    const partitions = [encoder().writeInt32(partition).writeInt32(ANY_EPOCH).writeInt32(leaderEpoch)];
    return encoder()
      .writeInt32(A_CONSUMER)
      .writeArray([encoder().writeString(topic).writeArray(partitions)]);
  };
  const decode = (bytes: Buffer): object => {
    const reply = decoder(bytes);
    reply.forward(8); // The throttle time, and the count of topics.
    reply.readString();
    reply.forward(4); // The count of partitions.
    throwIfFailed(reply.readInt16());
    reply.forward(4); // The partition.
    return { leaderEpoch: reply.readInt32(), endOffset: BigInt(reply.readInt64().toString()) };
  };
  return exchange({ apiKey: 23, apiVersion: 3, apiName: 'OffsetForLeaderEpoch', encode }, decode);
}

/** Version 7 is the first that waits for transactions. */
function stableMetadata(group: string, { topic, partition }: KafkaPartition): Exchange {
  const encode = async (): Promise<unknown> =>
    encoder()
      .writeInt8(NO_TAGS) // Those of the request's header.
      .writeUVarIntString(group)
      .writeInt8(ONE_ITEM)
      .writeUVarIntString(topic)
      .writeInt8(ONE_ITEM)
      .writeInt32(partition)
      .writeInt8(NO_TAGS)
      .writeBoolean(true) // Require a stable offset.
      .writeInt8(NO_TAGS);
  const decode = (bytes: Buffer): object => {
    throwIfFailed(bytes.readInt16BE(bytes.length - 3)); // The group's error code ends the reply, before its tags.
    const reply = decoder(bytes);
    reply.forward(6); // The header's tags, the throttle time, and the count of topics.
    reply.readUVarIntString();
    reply.forward(17); // The count of partitions, the partition, its offset and its leader epoch.
    const metadata: string | null = reply.readUVarIntString();
    throwIfFailed(reply.readInt16());
    return { metadata };
  };
  return exchange({ apiKey: 9, apiVersion: 7, apiName: 'OffsetFetch', encode }, decode);
}

/** Version 10 is the first with topic ids. */
function metadata(names: readonly string[]): Exchange {
  const encode = async (): Promise<unknown> => {
    const request = encoder()
      .writeInt8(NO_TAGS)
      .writeUVarInt(names.length + 1);
    for (const name of names)
      request.writeBuffer(Buffer.alloc(16)).writeUVarIntString(name).writeInt8(NO_TAGS);
    return request.writeBuffer(Buffer.alloc(4)); // Three options that are off, and no tags.
  };
  const decode = (bytes: Buffer): object => {
    const reply = decoder(bytes);
    const list = (item: () => unknown): unknown[] => Array.from({ length: reply.readUVarInt() - 1 }, item);
    reply.forward(5); // The header's tags, and the throttle time.
    const brokers = list(() => {
      const broker = { nodeId: reply.readInt32(), host: reply.readUVarIntString(), port: reply.readInt32() };
      reply.readUVarIntString(); // The rack.
      reply.forward(1);
      return broker;
    });
    reply.readUVarIntString(); // The cluster's id.
    reply.forward(4); // The controller.
    const topics = list(() => {
      const errorCode = reply.readInt16();
      reply.readUVarIntString();
      const id = reply.readBytes(16).toString('base64url');
      reply.forward(1); // Whether it is internal.
      const partitions = list(() => {
        reply.forward(2); // The error code.
        const partition = {
          partition: reply.readInt32(),
          leader: reply.readInt32(),
          epoch: reply.readInt32(),
        };
        for (let lists = 0; lists < 3; lists++) list(() => reply.readInt32()); // Of replicas.
        reply.forward(1);
        return partition;
      });
      reply.forward(5); // The operations that are allowed, and tags.
      return { errorCode, id, partitions };
    });
    return { brokers, topics };
  };
  return exchange({ apiKey: 3, apiVersion: 10, apiName: 'Metadata', encode }, decode);
}

function exchange(request: Exchange['request'], decode: (bytes: Buffer) => object): Exchange {
  return { request, response: { decode, parse: (decoded) => decoded } };
}

function throwIfFailed(errorCode: number): void {
  if (errorCode !== 0) throw new BrokerError(errorCode);
}
