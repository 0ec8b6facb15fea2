// test-cluster.ts on a real broker.
import kafkajs from 'kafkajs';
import type { KafkaClient } from 'keygroups/kafka';
import { expect, onTestFinished } from 'vitest';
import { eventually, freshTopic, testClient, testKafka } from './kafka.js';
import type { ClusterClientOptions, ClusterTopic, SentMessage } from './test-cluster.js';

export function brokerClient({ clientId, tinyReads, ...timing }: ClusterClientOptions): KafkaClient {
  const options = {
    ...timing,
    ...(tinyReads && { maxBytesPerPartition: 1 }),
  };
  return testClient(options, clientId === undefined ? {} : { clientId });
}

export async function brokerTopic(partitionCount: number): Promise<ClusterTopic> {
  const source = await freshTopic(partitionCount, { 'retention.ms': '-1' });
  const { topic, group, admin, deleteBefore, committedOffsets } = source;
  const converted = (messages: SentMessage[]) =>
    messages.map(({ timestamp, value = '', ...rest }) => ({
      ...rest,
      value,
      ...(timestamp !== undefined && { timestamp: String(timestamp) }),
    }));
  let send = source.send;
  return {
    topic,
    group,
    deleteBefore,
    committedOffsets,
    send: (messages) => send(converted(messages)),
    async sendInTransaction(messages, end, meanwhile) {
      const transaction = await (await source.transactionalProducer()).transaction();
      await transaction.send({ topic, messages: converted(messages) });
      await meanwhile?.();
      await transaction[end]();
    },
    async grow(count) {
      await admin.createPartitions({ topicPartitions: [{ topic, count }] });
      await eventually(async () => expect(await admin.fetchTopicOffsets(topic)).toHaveLength(count));
      // The first producer remembers the old count.
      const producer = testKafka().producer({ createPartitioner: kafkajs.Partitioners.DefaultPartitioner });
      await producer.connect();
      onTestFinished(() => producer.disconnect());
      send = (messages) => producer.send({ topic, messages }).then(() => {});
    },
    async recreate() {
      await admin.deleteTopics({ topics: [topic] });
      const topics = [{ topic, numPartitions: partitionCount }];
      await eventually(async () =>
        expect(await admin.createTopics({ topics, waitForLeaders: false })).toBe(true),
      );
      await eventually(() => admin.fetchTopicOffsets(topic));
    },
    setOffsets: (offsets) =>
      admin.setOffsets({
        groupId: group,
        topic,
        partitions: offsets.map((offset, partition) => ({ partition, offset: String(offset) })),
      }),
    memberCount: async () => (await admin.describeGroups([group])).groups[0]!.members.length,
  };
}
