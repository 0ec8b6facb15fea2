import { randomUUID } from 'node:crypto';
import { groupClient, GroupCluster } from '../../support/memory-group.js';
import { describeClientConformance } from '../../support/client-conformance.js';

describeClientConformance('memoryClient', () => {
  const cluster = new GroupCluster();
  return {
    client: groupClient(cluster),
    async createTopic(partitionCount) {
      const topic = randomUUID();
      cluster.setTopic(topic, partitionCount);
      return topic;
    },
    growTopic: async (topic, partitionCount) => cluster.setTopic(topic, partitionCount),
    deleteBefore: async (topic, partition, offset) => cluster.log({ topic, partition }).deleteBefore(offset),
  };
});
