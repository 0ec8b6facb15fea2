import * as v from 'valibot';
import { MAX_WRITE_BACK_ROWS } from '../../backend/memory.js';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';
import { describe, invalid } from '../../base/errors.js';
import {
  callback,
  CheckedLater,
  choice,
  Flag,
  integer,
  LocalDirectory,
  parseOptions,
  type Schemas,
  Signal,
} from '../../base/options.js';
import { DEFAULT_KEY_GROUPS } from '../../format/key-groups.js';
import { MAX_RETAIN } from '../../job/job.js';
import { foreignClient } from '../foreign-client.js';
import { checkPartitioner, type PartitionOf } from '../partitioners.js';
import { checkClient, checkGroup, checkTopic, checkTopics } from './arguments.js';
import { checkConsumerChangelog, type ConsumerChangelog } from './consumer-changelog.js';
import { MIN_PARTITION_MEMORY_BYTES } from './memory-shares.js';
import { PartitionStores } from './partition-stores.js';
import type { ConsumerOptions } from './types.js';

type WithoutDefault = 'onTick' | 'prefetch' | 'signal' | 'shards' | 'retain' | 'now' | 'advertise';
type Given<T> = { [Name in keyof T]-?: NonNullable<T[Name]> };

/** The options, checked and with their defaults. `topic` is the first of `topics` in alphabetical order. */
export interface Settings
  extends
    Given<Omit<ConsumerOptions, WithoutDefault | 'store' | 'changelog' | 'partitioner'>>,
    Pick<ConsumerOptions, WithoutDefault> {
  changelog: ConsumerChangelog | undefined;
  stores: PartitionStores;
  partitionOf: PartitionOf;
}

const MAX_ADVERTISE_BYTES = 1000;

const DelayMs = integer(0, MAX_INT32);
const IntervalMs = integer(1, MAX_INT32);

export const CONSUMER_OPTIONS = {
  client: CheckedLater,
  group: CheckedLater,
  topic: CheckedLater,
  topics: CheckedLater,
  store: CheckedLater,
  dir: LocalDirectory,
  handler: callback<ConsumerOptions['handler']>(),
  outputTopics: v.optional(v.array(CheckedLater, 'an array of topics'), []),
  onTick: v.optional(callback<ConsumerOptions['onTick']>()),
  tickIntervalMs: v.optional(IntervalMs, 1000),
  prefetch: v.optional(callback<ConsumerOptions['prefetch']>()),
  signal: Signal,
  stopTimeoutMs: v.optional(DelayMs, 30_000),
  advertise: v.optional(v.custom<string>(isAddress, `a string of 1 to ${MAX_ADVERTISE_BYTES} bytes`)),
  partitioner: CheckedLater,
  lazy: Flag,
  checkpointIntervalMs: v.optional(IntervalMs, 10_000),
  changelog: CheckedLater,
  memoryBytes: v.optional(integer(MIN_PARTITION_MEMORY_BYTES), 256 * 2 ** 20),
  writeBackRows: v.optional(integer(0, MAX_WRITE_BACK_ROWS), 2 ** 17),
  shards: v.optional(integer(1, DEFAULT_KEY_GROUPS)),
  retain: v.optional(integer(1, MAX_RETAIN)),
  now: v.optional(callback<ConsumerOptions['now']>()),
  standby: v.optional(
    v.union([v.literal('all'), v.array(integer(0, MAX_INT32))], `an array of partitions or 'all'`),
    [],
  ),
  keepLocalMs: v.optional(DelayMs, 600_000),
  outageTimeoutMs: v.optional(integer(0), 300_000),
  onOffsetOutOfRange: choice('fail', 'earliest', 'latest'),
  onPartitionCountChange: choice('fail', 'continue'),
  onGroupChange: choice('fail', 'continue'),
} satisfies Schemas<ConsumerOptions>;

/** A member that joins and then fails disturbs its whole group, so all that can be checked here is. */
export function checkOptions(options: ConsumerOptions): Settings {
  const given = parseOptions('The options of a consumer', options, CONSUMER_OPTIONS);
  const { client, group, store, changelog } = options;
  checkClient(client);
  checkGroup(group);
  const topics = checkTopics(options);
  return {
    ...given,
    client: foreignClient(client),
    group,
    topic: topics.toSorted()[0]!,
    topics,
    outputTopics: given.outputTopics.map((one) => checkTopic('Each of outputTopics', one)),
    changelog: changelog === undefined ? undefined : checkConsumerChangelog(changelog, client, topics),
    stores: new PartitionStores(store, topics),
    partitionOf: checkPartitioner(options.partitioner),
  };
}

/** The checks that need the topic's partition count. */
export function checkAgainstTopic({ topic, memoryBytes, standby }: Settings, partitionCount: number): void {
  // Any member may be left with every partition, and a failover is a bad time to find the budget short.
  const neededBytes = partitionCount * MIN_PARTITION_MEMORY_BYTES;
  if (memoryBytes < neededBytes) {
    throw invalid(
      `memoryBytes must be at least ${neededBytes}, 1 MiB for each partition of ${topic}, not ${describe(memoryBytes)}`,
    );
  }
  if (standby === 'all') return;
  for (const one of standby) checkInteger(`A standby partition of ${topic}`, one, 0, partitionCount - 1);
}

function isAddress(advertise: unknown): boolean {
  return (
    typeof advertise === 'string' && advertise !== '' && Buffer.byteLength(advertise) <= MAX_ADVERTISE_BYTES
  );
}
