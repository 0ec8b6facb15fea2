import { kafkaChangelog } from 'keygroups/kafka';
import { freshTopic, testClient, type TestTopic } from '../kafka.js';
import type { TestLog } from './rig.js';

const TOPIC_RESOURCE = 2;

export interface KafkaLog extends TestLog {
  readonly topic: TestTopic;
  /** Replaces all of the topic's settings. */
  readonly reconfigure: (config: Record<string, string>) => Promise<void>;
}

/** Compacted, but not within a test's time unless `config` says so. Kafka moves the start only under `delete`. */
export async function makeKafkaLog(
  partitions: number,
  config: Record<string, string> = {},
): Promise<KafkaLog> {
  const defaults = { 'cleanup.policy': 'compact,delete', 'min.compaction.lag.ms': '3600000' };
  const topic = await freshTopic(partitions, { ...defaults, ...config });
  return {
    topic,
    changelog: kafkaChangelog({ client: testClient(), topic: topic.topic }),
    reconfigure: async (next) => {
      const configEntries = Object.entries(next).map(([name, value]) => ({ name, value }));
      await topic.admin.alterConfigs({
        validateOnly: false,
        resources: [{ type: TOPIC_RESOURCE, name: topic.topic, configEntries }],
      });
    },
    dropBefore: (partition, offset) => topic.deleteBefore(partition, offset),
  };
}
