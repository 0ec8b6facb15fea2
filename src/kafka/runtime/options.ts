import { checkInteger, checkObject, checkOneOf, checkOptional, MAX_INT32 } from '../../base/arguments.js';
import { MAX_WRITE_BACK_ROWS } from '../../backend/memory.js';
import { describe, invalid } from '../../base/errors.js';
import { MAX_RETAIN } from '../../job/open-job.js';
import { DEFAULT_KEY_GROUPS } from '../../key-groups/range.js';
import { foreignClient } from '../foreign-client.js';
import { checkPartitioner, type PartitionOf } from '../partitioners.js';
import { checkClient, checkGroup, checkTopic, checkTopics, must } from './arguments.js';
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

/** A member that joins and then fails disturbs its whole group, so all that can be checked here is. */
export function checkOptions(options: ConsumerOptions): Settings {
  const { client, group, store, dir, handler, onTick, prefetch, signal, shards, retain, now, advertise } =
    checkObject('The options of a consumer', options);
  const { checkpointIntervalMs = 10_000, keepLocalMs = 600_000, outageTimeoutMs = 300_000 } = options;
  const { tickIntervalMs = 1000, stopTimeoutMs = 30_000, lazy = false, outputTopics = [] } = options;
  const { onOffsetOutOfRange = 'fail', onPartitionCountChange = 'fail', onGroupChange = 'fail' } = options;
  const { memoryBytes = 256 * 2 ** 20, writeBackRows = 2 ** 17, standby = [], changelog } = options;

  checkClient(client);
  checkGroup(group);
  const topics = checkTopics(options);
  must(isPath(dir), 'dir', dir, 'the path of a local directory');
  must(typeof handler === 'function', 'handler', handler, 'a function');
  must(signal === undefined || signal instanceof AbortSignal, 'signal', signal, 'an AbortSignal');
  must(standby === 'all' || Array.isArray(standby), 'standby', standby, `an array of partitions or 'all'`);
  must(Array.isArray(outputTopics), 'outputTopics', outputTopics, 'an array of topics');
  must(isAddress(advertise), 'advertise', advertise, `a string of 1 to ${MAX_ADVERTISE_BYTES} bytes`);
  checkOptional('onTick', onTick, 'function');
  checkOptional('prefetch', prefetch, 'function');
  checkOptional('lazy', lazy, 'boolean');
  checkOptional('now', now, 'function');
  if (shards !== undefined) checkInteger('shards', shards, 1, DEFAULT_KEY_GROUPS);
  if (retain !== undefined) checkInteger('retain', retain, 1, MAX_RETAIN);

  return {
    client: foreignClient(client),
    group,
    topic: topics.toSorted()[0]!,
    topics,
    outputTopics: Array.from(outputTopics, (one) => checkTopic('Each of outputTopics', one)),
    dir,
    handler,
    onTick,
    prefetch,
    signal,
    shards,
    retain,
    now,
    advertise,
    lazy,
    changelog: changelog === undefined ? undefined : checkConsumerChangelog(changelog, client, topics),
    stores: new PartitionStores(store, topics),
    partitionOf: checkPartitioner(options.partitioner),
    standby:
      standby === 'all'
        ? standby
        : Array.from(standby, (one) => checkInteger('A standby partition', one, 0, MAX_INT32)),
    memoryBytes: checkInteger(
      'memoryBytes',
      memoryBytes,
      MIN_PARTITION_MEMORY_BYTES,
      Number.MAX_SAFE_INTEGER,
    ),
    writeBackRows: checkInteger('writeBackRows', writeBackRows, 0, MAX_WRITE_BACK_ROWS),
    checkpointIntervalMs: checkInteger('checkpointIntervalMs', checkpointIntervalMs, 1, MAX_INT32),
    tickIntervalMs: checkInteger('tickIntervalMs', tickIntervalMs, 1, MAX_INT32),
    stopTimeoutMs: checkInteger('stopTimeoutMs', stopTimeoutMs, 0, MAX_INT32),
    keepLocalMs: checkInteger('keepLocalMs', keepLocalMs, 0, MAX_INT32),
    outageTimeoutMs: checkInteger('outageTimeoutMs', outageTimeoutMs, 0, Number.MAX_SAFE_INTEGER),
    onOffsetOutOfRange: checkOneOf('onOffsetOutOfRange', onOffsetOutOfRange, ['fail', 'earliest', 'latest']),
    onPartitionCountChange: checkOneOf('onPartitionCountChange', onPartitionCountChange, [
      'fail',
      'continue',
    ]),
    onGroupChange: checkOneOf('onGroupChange', onGroupChange, ['fail', 'continue']),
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

function isPath(dir: unknown): boolean {
  return typeof dir === 'string' && dir !== '' && !dir.includes('\0') && !/^[a-z\d]+:\/\//i.test(dir);
}

function isAddress(advertise: unknown): boolean {
  if (advertise === undefined) return true;
  return (
    typeof advertise === 'string' && advertise !== '' && Buffer.byteLength(advertise) <= MAX_ADVERTISE_BYTES
  );
}
