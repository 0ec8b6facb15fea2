import { typed } from '../../base/errors.js';
import { onAbort, untilAborted } from '../../base/abort.js';
import type { KafkaAssignment, KafkaConnection } from '../client.js';
import { withLinkedAbort } from '../../base/linked-abort.js';
import { LocalCache } from './local-cache.js';
import { checkAgainstTopic, checkOptions, type ConsumerOptions, type Settings } from './options.js';
import { retrying } from '../outage.js';
import { ownPartition } from './own-partition.js';
import { announce } from './ownership.js';
import { Turns } from './turns.js';

interface Member {
  readonly settings: Settings;
  readonly connection: KafkaConnection;
  readonly cache: LocalCache;
  readonly turns: Turns;
}

/**
 * Runs one member of a consumer group, with durable state for each partition that the group gives it. Every
 * message affects state exactly once; the handler's other effects happen at least once.
 *
 * After `signal` aborts, it resolves once the partitions are checkpointed and the group is left. However it
 * settles, nothing is left open.
 */
export async function runConsumer(options: ConsumerOptions): Promise<void> {
  const settings = checkOptions(options);
  if (settings.signal?.aborted) return;
  const cache = await LocalCache.open(settings);
  try {
    const connection = await settings.client.connect();
    try {
      const member = { settings, connection, cache, turns: new Turns() };
      await withLinkedAbort([settings.signal], ({ signal }) => followGroup(member, signal));
    } finally {
      await connection.close();
    }
  } catch (error) {
    throw typed(error, `consume ${settings.topic}`);
  } finally {
    await cache.close();
  }
}

async function followGroup(member: Member, stop: AbortSignal): Promise<void> {
  const { group, topic, dir, outageTimeoutMs } = member.settings;
  const task = { doing: `join the group ${group}`, where: dir, outageTimeoutMs };
  const join = (): Promise<KafkaAssignment> => untilAborted(member.connection.join({ group, topic }), stop);
  try {
    for (;;) await serve(member, await retrying(task, stop, join), stop);
  } catch (error) {
    if (!stop.aborted || error !== stop.reason) throw error;
  }
}

/**
 * Works on an assignment until it is revoked, the consumer stops or a partition fails. Every partition is
 * closed before this settles, so the next assignment can divide the whole memory budget again.
 */
async function serve(member: Member, assignment: KafkaAssignment, stop: AbortSignal): Promise<void> {
  checkAgainstTopic(member.settings, assignment.partitionCount);
  member.cache.tendOthers(assignment);
  const failures: unknown[] = [];
  await withLinkedAbort([stop, assignment.revoked], async (serving) => {
    const { signal } = serving;
    const work = assignment.partitions.map((partition) =>
      servePartition(member, assignment, partition, signal).catch((error: unknown) => {
        failures.push(error);
        serving.abort();
      }),
    );
    await new Promise<void>((resolve) => onAbort(signal, resolve)); // A member may have no partitions.
    await Promise.all(work);
  });
  if (failures.length > 0) throw failures[0];
}

async function servePartition(
  { settings, connection, cache, turns }: Member,
  assignment: KafkaAssignment,
  partition: number,
  signal: AbortSignal,
): Promise<void> {
  announce({ settings, partition }, 'assigned');
  try {
    const dir = await cache.claim(partition);
    const name = `${settings.topic}-${partition}`;
    const store = settings.storeOf(partition);
    const memoryBytes = Math.floor(settings.memoryBytes / assignment.partitions.length);
    const owned = { settings, connection, assignment, turns, partition, name, store, dir, memoryBytes };
    await ownPartition(owned, signal);
  } finally {
    announce({ settings, partition }, 'released');
  }
}
