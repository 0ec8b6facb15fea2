import { invalid } from '../../base/errors.js';
import type { KafkaPartition, KafkaRecord, KafkaTopic } from '../client.js';
import type { Cluster } from './cluster.js';
import { kindOf } from './failure.js';

const ALL_IN_SYNC_REPLICAS = -1;
const TOPIC_RESOURCE = 2;

/** One request holds one record batch, which the broker appends whole. Nothing is sent twice from here. */
export function append(
  cluster: Cluster,
  { topic, partition, records }: KafkaPartition & { records: readonly KafkaRecord[] },
): Promise<bigint> {
  return cluster.call(`append to ${topic}-${partition}`, async () => {
    const broker = await cluster.broker(await cluster.leaderOf({ topic, partition }));
    const topicData = [{ topic, partitions: [{ partition, messages: [...records] }] }];
    try {
      const reply = await broker.produce({ topicData, acks: ALL_IN_SYNC_REPLICAS });
      return BigInt(reply.topics[0].partitions[0].baseOffset);
    } catch (error) {
      if (!['MESSAGE_TOO_LARGE', 'RECORD_LIST_TOO_LARGE'].includes(kindOf(error))) throw error;
      throw invalid(`A value is too large for ${topic}; raise the topic's max.message.bytes, and retry`);
    }
  });
}

export function describeTopic(cluster: Cluster, topic: string): Promise<KafkaTopic> {
  return cluster.call(`describe ${topic}`, async () => {
    const partitionCount = await cluster.partitionCount(topic);
    const broker = await cluster.broker(await cluster.leaderOf({ topic, partition: 0 }));
    // kafkajs has this method, and leaves it out of its types.
    const { resources } = await (broker as unknown as ConfigReader).describeConfigs({
      resources: [{ type: TOPIC_RESOURCE, name: topic }],
    });
    const entries = resources[0]!.configEntries.map((entry) => [entry.configName, entry.configValue]);
    return { partitionCount, config: Object.fromEntries(entries) };
  });
}

interface ConfigReader {
  describeConfigs(request: {
    resources: { type: number; name: string }[];
  }): Promise<{ resources: { configEntries: { configName: string; configValue: string }[] }[] }>;
}
