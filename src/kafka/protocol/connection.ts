import { KeyGroupsError } from '../../base/errors.js';
import { InFlight } from '../../base/task-group.js';
import type { KafkaConnection } from '../client.js';
import { within } from '../waiting.js';
import { Brokers } from './brokers.js';
import { Cluster } from './cluster.js';
import type { Driver } from './driver.js';
import { answered, typedFailure } from './failure.js';
import { Fetcher } from './fetcher.js';
import { type Call, Membership } from './membership.js';
import type { ClientSettings } from './options.js';
import { BatchLimit, Transactions } from './transactions.js';

/** How long `close` waits for the broker to take the member's leave, and then for other calls. */
const LEAVE_TIMEOUT_MS = 5000;
const DRAIN_TIMEOUT_MS = 1000;

/** A whole `KafkaConnection` on top of one library. */
export async function connectThrough(
  driver: Driver,
  { timing, maxBytesPerPartition }: ClientSettings,
): Promise<KafkaConnection> {
  const brokers = new Brokers(driver);
  const cluster = new Cluster(brokers);
  const calls = new InFlight();
  let closed: Promise<void> | undefined;
  const call: Call = async (doing, work) => {
    if (closed) throw new KeyGroupsError('CLOSED', `Could not ${doing}: the connection is closed`);
    try {
      return await calls.track(work());
    } catch (error) {
      throw typedFailure(error, doing);
    }
  };
  const fetcher = new Fetcher(cluster, maxBytesPerPartition, (codec, bytes) =>
    driver.decompress(codec, bytes),
  );
  const membership = new Membership({ cluster, codec: driver.consumerProtocol, timing, call });
  const batchLimit = new BatchLimit();

  const close = async (): Promise<void> => {
    await within(LEAVE_TIMEOUT_MS, membership.leave());
    await within(DRAIN_TIMEOUT_MS, calls.settled());
    brokers.close();
    await calls.settled();
  };

  try {
    await driver.retryFirstContact(() => call('connect to Kafka', () => brokers.metadata([])));
  } catch (error) {
    await close();
    throw error;
  }
  return {
    join: (request) =>
      call(`join the group ${request.group} on ${(request.topics ?? [request.topic]).join(', ')}`, () =>
        membership.join(request),
      ),
    read: (request) => call(`read ${request.topic}-${request.partition}`, () => fetcher.read(request)),
    bounds: (at) => call(`find the offsets of ${at.topic}-${at.partition}`, () => cluster.bounds(at)),
    // One request holds one record batch, which the broker appends whole. Nothing is sent twice from here.
    append: (batch) =>
      call(`append to ${batch.topic}-${batch.partition}`, () =>
        cluster.askLeader(batch, (link) => link.produce([{ ...batch, firstSequence: 0 }]), 'records'),
      ),
    describe: ({ topic }) =>
      call(`describe ${topic}`, async () => ({
        partitionCount: await cluster.partitionCount(topic),
        config: await brokers
          .askAny((link) => link.topicConfig(topic))
          .catch((error: unknown) => {
            if (!answered(error, 'TOPIC_AUTHORIZATION_FAILED')) throw error;
            return undefined;
          }),
      })),
    partitionCount: ({ topic }) => call(`describe ${topic}`, () => cluster.partitionCount(topic)),
    topicId: ({ topic }) => call(`describe ${topic}`, () => cluster.topicId(topic)),
    memberCount: ({ group }) =>
      call(`describe the group ${group}`, async () => {
        return (await cluster.askCoordinator({ type: 0, key: group }, (link) => link.describeGroup(group)))
          .length;
      }),
    producer: (request) =>
      call(`open the producer ${request.id}`, async () => {
        const { transactions, progress } = await Transactions.open(cluster, request, batchLimit);
        return {
          progress,
          send: (records, next) => call(`send as ${request.id}`, () => transactions.send(records, next)),
        };
      }),
    close: () => (closed ??= close()),
  };
}
