import { KeyGroupsError } from '../../base/errors.js';
import type { KafkaPartition } from '../client.js';
import {
  ALL_IN_SYNC_REPLICAS,
  byTopic,
  type Generation,
  type Link,
  type ProducerId,
  READ_COMMITTED,
  TOPIC_RESOURCE,
} from '../protocol/driver.js';
import { decodeFetch, FETCH_VERSION } from '../protocol/fetch-response.js';
import type { Exchange, RawBroker, Socket, Untyped } from './internals.js';
import { endOfEpoch, metadata, stableMetadata } from './missing-requests.js';

const asDecoded = (decoded: unknown): unknown => decoded;

/** The requests of a `Link`, in the words of kafkajs's `Broker`. */
export function requestsOver(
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
