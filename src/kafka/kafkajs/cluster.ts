import type { Broker, Cluster as KafkajsCluster, Kafka, Logger } from 'kafkajs';
import { invalid, KeyGroupsError } from '../../base/errors.js';
import { InFlight } from '../../base/task-group.js';
import type { KafkaPartition } from '../client.js';
import { typedFailure } from './failure.js';

/**
 * kafkajs's connections and metadata, without its consumer loop. That loop rejoins the group without
 * waiting for anyone, and sends no heartbeats while a handler runs.
 */
export class Cluster {
  readonly kafkajs: KafkajsCluster;
  readonly logger: Logger;
  readonly #calls = new InFlight();
  readonly #topics = new Set<string>();
  #stale = false;
  #closed: Promise<void> | undefined;

  constructor(kafka: Kafka) {
    // kafkajs hands its cluster to partition assigners and to nobody else. This consumer never runs.
    let context: { cluster: KafkajsCluster; logger: Logger } | undefined;
    const capture = (given: typeof context): never => void (context = given) as never;
    kafka.consumer({ groupId: 'unused', allowAutoTopicCreation: false, partitionAssigners: [capture] });
    if (!context) throw invalid('kafkajsClient was given a look-alike; pass a Kafka from kafkajs 2.2 itself');
    this.kafkajs = context.cluster;
    this.logger = context.logger;
  }

  async connect(): Promise<void> {
    try {
      await this.call('connect to Kafka', () => this.kafkajs.connect());
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  /** Every request goes through here, so that its failure is typed and `close` waits for it. */
  async call<T>(doing: string, work: () => Promise<T>): Promise<T> {
    if (this.#closed) throw new KeyGroupsError('CLOSED', `Could not ${doing}: the connection is closed`);
    try {
      return await this.#calls.track(work());
    } catch (error) {
      this.distrustMetadata();
      throw typedFailure(error, doing);
    }
  }

  distrustMetadata(): void {
    this.#stale = true;
  }

  /** Asks a broker. */
  async partitionCount(topic: string): Promise<number> {
    await this.#know(topic);
    await this.kafkajs.refreshMetadata();
    // Assigners deal partitions out in the order of this array, and a broker's order is arbitrary.
    return this.kafkajs.findTopicPartitionMetadata(topic).sort((a, b) => a.partitionId - b.partitionId)
      .length;
  }

  /** The leader's node id. It does no I/O while the metadata is trusted. */
  async leaderOf({ topic, partition }: KafkaPartition): Promise<string> {
    await this.#know(topic);
    const [nodeId] = Object.keys(this.kafkajs.findLeaderForPartitions(topic, [partition]));
    if (nodeId === undefined || nodeId === '-1') throw new Error('the partition has no leader');
    return nodeId;
  }

  broker(nodeId: string): Promise<Broker> {
    return this.kafkajs.findBroker({ nodeId });
  }

  bounds({ topic, partition }: KafkaPartition): Promise<{ start: bigint; end: bigint }> {
    const offsetAt = async (fromBeginning: boolean): Promise<bigint> => {
      const [found] = await this.kafkajs.fetchTopicsOffset([
        { topic, partitions: [{ partition }], fromBeginning },
      ]);
      return BigInt(found!.partitions[0]!.offset);
    };
    return this.call(`find the offsets of ${topic}-${partition}`, async () => {
      await this.leaderOf({ topic, partition });
      return { start: await offsetAt(true), end: await offsetAt(false) };
    });
  }

  /** Calls in progress end first: one that kafkajs retried later would open a socket again. */
  close(farewell?: () => Promise<void>): Promise<void> {
    return (this.#closed ??= (async () => {
      await this.#calls.settled();
      await farewell?.();
      await this.kafkajs.disconnect();
    })());
  }

  async #know(topic: string): Promise<void> {
    if (!this.#topics.has(topic)) {
      await this.kafkajs.addTargetTopic(topic);
      this.#topics.add(topic);
    }
    if (!this.#stale) return;
    await this.kafkajs.refreshMetadata();
    this.#stale = false;
  }
}
