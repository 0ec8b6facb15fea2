import { describeClientConformance } from '../../support/client-conformance.js';
import { CLIENT_NAMES, freshTopic, namedClient, type TestTopic } from '../../support/kafka.js';

for (const name of CLIENT_NAMES) {
  describeClientConformance(name, () => {
    const topics = new Map<string, TestTopic>();
    return {
      client: namedClient(name),
      async createTopic(partitionCount) {
        const created = await freshTopic(partitionCount);
        topics.set(created.topic, created);
        return created.topic;
      },
      async growTopic(topic, count) {
        await topics.get(topic)!.admin.createPartitions({ topicPartitions: [{ topic, count }] });
      },
      deleteBefore: (topic, partition, offset) => topics.get(topic)!.deleteBefore(partition, offset),
    };
  });
}
