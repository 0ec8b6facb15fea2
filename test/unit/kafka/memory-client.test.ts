import { randomUUID } from 'node:crypto';
import { memoryClient, MemoryCluster } from '../../../src/kafka/client/memory.js';
import { describeClientConformance } from '../../support/client-conformance.js';

describeClientConformance('memoryClient', () => {
  const cluster = new MemoryCluster();
  return {
    client: memoryClient(cluster),
    async createTopic(partitionCount) {
      const topic = randomUUID();
      cluster.setTopic(topic, partitionCount);
      return topic;
    },
    growTopic: async (topic, partitionCount) => cluster.setTopic(topic, partitionCount),
    deleteBefore: async (topic, partition, offset) => cluster.log({ topic, partition }).deleteBefore(offset),
  };
});
