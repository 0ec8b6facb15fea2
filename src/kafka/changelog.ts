import { checkFields, type Fields } from '../base/options.js';
import { checkInteger, MAX_INT32 } from '../base/arguments.js';
import { builtIn } from '../changelog/connection.js';
import type { Changelog, ChangelogCompaction } from '../changelog/types.js';
import { describe, hasCode, invalid, KeyGroupsError } from '../base/errors.js';
import type { KafkaClient } from './client.js';
import { foreignClient } from './foreign-client.js';
import { TopicLog } from './topic-log.js';

export interface KafkaChangelogOptions {
  client: KafkaClient;
  /** It must exist, and hold nothing else. If it is compacted, it needs a `min.compaction.lag.ms`. */
  topic: string;
  /** Use only this partition, as a log of its own. Default: the key groups are cut over all of them. */
  partition?: number | undefined;
}

const FIELDS: Fields<KafkaChangelogOptions> = { client: true, topic: true, partition: true };
const MAX_BATCH_BYTES = 256 * 1024;
/** More than the header of a record batch. */
const BATCH_OVERHEAD_BYTES = 128;

/** A changelog in a Kafka topic. Each backend makes a connection of its own. */
export function kafkaChangelog(options: KafkaChangelogOptions): Changelog {
  const { client, topic, partition } = checkFields('The options of kafkaChangelog', options, FIELDS);
  if (typeof client?.connect !== 'function')
    throw invalid(`client must be a KafkaClient, such as kafkajsClient(kafka), not ${describe(client)}`);
  if (typeof topic !== 'string' || topic === '')
    throw invalid(`topic must be a name, not ${describe(topic)}`);
  if (partition !== undefined) checkInteger('partition', partition, 0, MAX_INT32);

  return builtIn({
    location: `the Kafka topic ${topic}${partition === undefined ? '' : `, partition ${partition}`}`,
    async connect({ id: offered }) {
      const connection = await foreignClient(client).connect();
      const log = new TopicLog(connection, topic, partition ?? 0);
      try {
        const { partitionCount, config } = await log.describe();
        if (!config)
          throw invalid(
            `The client may not read the configs of ${topic}; grant it DescribeConfigs on that topic`,
          );
        if (partition !== undefined && partition >= partitionCount)
          throw invalid(
            `${topic} has no partition ${partition}; give it at least ${partition + 1} partitions`,
          );
        const partitions = partition === undefined ? partitionCount : 1;
        const compaction = compactionOf(topic, config);
        const batchBytes = Math.min(
          MAX_BATCH_BYTES,
          numberIn(topic, config, 'max.message.bytes') - BATCH_OVERHEAD_BYTES,
        );
        return {
          id: await log.identify(partitions, offered),
          partitions,
          batchBytes,
          compaction,
          bounds: (at) => log.bounds(at),
          append: (at, records) => log.append(at, records),
          read: (at, span) => log.read(at, span),
          close: () => log.close(),
        };
      } catch (cause) {
        await log.close();
        if (!hasCode(cause, 'NOT_FOUND')) throw cause;
        // From a restore, NOT_FOUND would mean that the checkpoint has expired.
        throw new KeyGroupsError('INVALID', `There is no topic ${topic}; create it for the changelog`, {
          cause,
        });
      }
    },
  });
}

function compactionOf(
  topic: string,
  config: Readonly<Record<string, string>>,
): ChangelogCompaction | undefined {
  if (config['cleanup.policy']?.includes('compact') === false) return undefined;
  const lagMs = numberIn(topic, config, 'min.compaction.lag.ms');
  if (lagMs > 0) return { lagMs, tombstoneMs: numberIn(topic, config, 'delete.retention.ms') };
  throw invalid(
    `${topic} is compacted without a lag, so an uncommitted record could replace a committed one at once; ` +
      'set its min.compaction.lag.ms above the longest time that the job may be down',
  );
}

function numberIn(topic: string, config: Readonly<Record<string, string>>, name: string): number {
  const value = config[name] ?? '';
  if (/^\d+$/.test(value)) return Number(value);
  throw new KeyGroupsError(
    'UNSUPPORTED',
    `The broker does not give ${name} of ${topic}; use Apache Kafka, or a file changelog`,
  );
}
