// The `changelog` option of `runConsumer`. Each input partition logs to the partition with its number.
import { checkFields, type Fields } from '../../base/options.js';
import { checkInteger, checkOneOf, MAX_INT32 } from '../../base/arguments.js';
import { describe, invalid } from '../../base/errors.js';
import type { Changelog } from '../../index.js';
import { kafkaChangelog } from '../changelog.js';
import type { KafkaClient } from '../client.js';
import { checkTopic } from './arguments.js';

export interface ConsumerChangelogOptions {
  /** It must exist, with at least as many partitions as the input. */
  topic: string;
  /** Between light checkpoints. `checkpointIntervalMs` is then the time between snapshots. Default 250. */
  commitIntervalMs?: number | undefined;
  /**
   * For a partition that cannot be restored exactly. `'snapshot'` goes back to its last snapshot, and handles
   * the messages since then again. Default `'fail'`.
   */
  onInexact?: 'fail' | 'snapshot' | 'best-effort' | undefined;
}

export interface ConsumerChangelog {
  readonly commitIntervalMs: number;
  readonly onInexact: 'fail' | 'snapshot' | 'best-effort';
  logOf(partition: number): Changelog;
}

const FIELDS: Fields<ConsumerChangelogOptions> = { topic: true, commitIntervalMs: true, onInexact: true };

export function checkConsumerChangelog(
  options: ConsumerChangelogOptions,
  client: KafkaClient,
  inputs: readonly string[],
): ConsumerChangelog {
  const { topic, commitIntervalMs = 250, onInexact = 'fail' } = checkFields('changelog', options, FIELDS);
  if (inputs.includes(checkTopic('changelog.topic', topic)))
    throw invalid(`changelog.topic must be the name of a topic other than the input, not ${describe(topic)}`);
  return {
    commitIntervalMs: checkInteger('changelog.commitIntervalMs', commitIntervalMs, 1, MAX_INT32),
    onInexact: checkOneOf('changelog.onInexact', onInexact, ['fail', 'snapshot', 'best-effort']),
    logOf: (partition) => kafkaChangelog({ client, topic, partition }),
  };
}
