// Each request has a fixed version, which every broker from Kafka 2.5 to 4 knows.
import { promisify } from 'node:util';
import type * as Platformatic from '@platformatic/kafka';
import type { KafkaPartition } from '../client.js';
import {
  ALL_IN_SYNC_REPLICAS,
  byTopic,
  type FetchRequest,
  type Link,
  type OutgoingBatch,
  READ_COMMITTED,
  TOPIC_RESOURCE,
} from '../protocol/driver.js';
import { decodeFetch, type FetchedPartition } from '../protocol/fetch-response.js';

export type Library = typeof Platformatic;
/** Makes one request, and translates its failure. It may take `extraMs` longer than others. */
export type Send = <T>(
  request: (connection: Platformatic.Connection) => Promise<T>,
  extraMs?: number,
) => Promise<T>;

const NONE = -1;
const MAX_FETCH_BYTES = 10 * 2 ** 20;
const REPLICATION_TIMEOUT_MS = 30_000;

/** The requests of a `Link`, in the words of @platformatic/kafka. */
export function requestsOver(library: Library, send: Send): Omit<Link, 'isOpen' | 'close'> {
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
