// The Kafka that the runtime's tests run on: the one in memory, or a real broker in the projects that have one.
import { randomUUID } from 'node:crypto';
import type { KafkaClient, KafkaMessage } from 'keygroups/kafka';
import { vi } from 'vitest';
import { groupClient, GroupCluster } from './memory-group.js';
import { javaPartition } from '../../src/kafka/partitioners.js';

export interface SentMessage {
  /** Default: the one that Java's producer chooses. */
  partition?: number;
  key: string;
  value?: string;
  timestamp?: number;
}

export interface ClusterTopic {
  readonly topic: string;
  send(messages: SentMessage[]): Promise<void>;
  /** The transaction stays open until `meanwhile` has finished. */
  sendInTransaction(
    messages: SentMessage[],
    end: 'commit' | 'abort',
    meanwhile?: () => Promise<void>,
  ): Promise<void>;
  /** Moves the log's start, as retention does. */
  deleteBefore(partition: number, offset: number): Promise<void>;
  grow(partitionCount: number): Promise<void>;
  /** Deletes the topic, and creates it again. */
  recreate(): Promise<void>;
  /** A group that nobody has used. */
  readonly group: string;
  /** That group's, by partition; -1 where it has committed nothing. */
  committedOffsets(): Promise<number[]>;
  setOffsets(offsets: number[]): Promise<void>;
  memberCount(): Promise<number>;
}

export interface ClusterClientOptions {
  clientId?: string;
  heartbeatIntervalMs?: number;
  rebalanceTimeoutMs?: number;
  /** Each read returns what one `send` wrote, at the most. */
  tinyReads?: boolean;
}

export const onBroker = process.env.KEYGROUPS_TEST_ON_BROKER === 'true';
const broker = onBroker ? await import('./broker-cluster.js') : undefined;
export const memoryCluster = new GroupCluster();

/** Retries `check` until it stops throwing, with the patience that a loaded machine needs. */
export function eventually<T>(check: () => T | Promise<T>): Promise<T> {
  return vi.waitFor(check, { timeout: 60_000, interval: 10 });
}

export function clusterClient(options: ClusterClientOptions = {}): KafkaClient {
  if (broker) return broker.brokerClient(options);
  const { tinyReads, ...rest } = options;
  return groupClient(memoryCluster, {
    ...rest,
    maxMessages: tinyReads ? 1 : undefined,
  });
}

export async function clusterTopic(partitionCount: number): Promise<ClusterTopic> {
  if (broker) return broker.brokerTopic(partitionCount);
  const [topic, group] = [`topic-${randomUUID()}`, `group-${randomUUID()}`];
  const cluster = memoryCluster;
  cluster.setTopic(topic, partitionCount);
  const count = () => cluster.describe(topic).partitionCount;
  const place = ({ key, value = '', timestamp, partition }: SentMessage) =>
    [
      { topic, partition: partition ?? javaPartition(Buffer.from(key), count()) },
      { key: Buffer.from(key), value: Buffer.from(value), timestamp },
    ] as const;
  const { offsets, members } = cluster.group(group);
  return {
    topic,
    group,
    async send(messages) {
      for (const [at, record] of messages.map(place)) cluster.log(at).append(record);
    },
    async sendInTransaction(messages, end, meanwhile) {
      const transaction = cluster.transaction();
      for (const message of messages) transaction.append(...place(message));
      await meanwhile?.();
      transaction.end(end === 'commit' ? 'committed' : 'aborted');
    },
    deleteBefore: async (partition, offset) => cluster.log({ topic, partition }).deleteBefore(offset),
    grow: async (to) => cluster.setTopic(topic, to),
    async recreate() {
      cluster.deleteTopic(topic);
      cluster.setTopic(topic, partitionCount);
    },
    committedOffsets: async () =>
      Array.from({ length: count() }, (_, partition) => Number(offsets.get(`${topic}/${partition}`) ?? -1)),
    async setOffsets(all) {
      for (const [partition, offset] of all.entries()) offsets.set(`${topic}/${partition}`, BigInt(offset));
    },
    memberCount: async () => members.size,
  };
}

/** What a read-committed reader finds in a topic now, partition by partition. */
export async function readTopic(topic: string): Promise<KafkaMessage[]> {
  const connection = await clusterClient().connect();
  try {
    const messages: KafkaMessage[] = [];
    for (
      let partition = 0, count = await connection.partitionCount({ topic });
      partition < count;
      partition++
    ) {
      const { start, end } = await connection.bounds({ topic, partition });
      for (let offset = start; offset < end;) {
        const batch = (await connection.read({ topic, partition, offset }))!;
        messages.push(...batch.messages);
        offset = batch.nextOffset;
      }
    }
    return messages;
  } finally {
    await connection.close();
  }
}
