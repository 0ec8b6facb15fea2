import { KeyGroupsError } from '../../base/errors.js';
import type { KafkaPartition, KafkaProducer, KafkaTopic } from '../client.js';
import { commonCount, javaPartition } from '../partitioners.js';
import { Group } from './group.js';
import { type MemoryRecord, PartitionLog, type TransactionState } from './partition-log.js';

const DEFAULT_CONFIG = { 'cleanup.policy': 'delete', 'max.message.bytes': '1048588' };

export interface MemoryTransaction {
  append(at: KafkaPartition, record: MemoryRecord): void;
  end(outcome: 'committed' | 'aborted'): void;
}

/** Kafka's topics, groups and transactions, in this thread's memory. `memoryClient` connects to it. */
export class MemoryCluster {
  readonly #topics = new Map<string, { logs: PartitionLog[]; config: KafkaTopic['config'] }>();
  readonly #groups = new Map<string, Group>();
  readonly #producers = new Map<string, { generation: number; progress?: string }>();

  /** Creates the topic, or adds partitions to it. */
  setTopic(topic: string, partitionCount: number, config: KafkaTopic['config'] = {}): void {
    const known = this.#topics.get(topic) ?? { logs: [], config: { ...DEFAULT_CONFIG, ...config } };
    this.#topics.set(topic, known);
    for (let partition = known.logs.length; partition < partitionCount; partition++)
      known.logs.push(new PartitionLog({ topic, partition }));
    for (const group of this.#groups.values()) group.notify();
  }

  describe(topic: string): KafkaTopic {
    const known = this.#topics.get(topic);
    if (!known) throw new KeyGroupsError('NOT_FOUND', `There is no topic ${topic}; create it`);
    return { partitionCount: known.logs.length, config: known.config };
  }

  log({ topic, partition }: KafkaPartition): PartitionLog {
    const log = this.#topics.get(topic)?.logs[partition];
    if (log) return log;
    throw new KeyGroupsError('NOT_FOUND', `There is no partition ${partition} of ${topic}; create it`);
  }

  group(name: string): Group {
    const group = this.#groups.get(name) ?? new Group((topics) => this.#commonCount(topics));
    this.#groups.set(name, group);
    return group;
  }

  transaction(): MemoryTransaction {
    const state: TransactionState = { outcome: 'open' };
    const touched = new Set<PartitionLog>();
    return {
      append: (at, record) => {
        touched.add(this.log(at));
        this.log(at).append(record, state);
      },
      end(outcome) {
        state.outcome = outcome;
        for (const log of touched) log.append(undefined);
      },
    };
  }

  /** Fences every earlier producer with this id. */
  producer(id: string, home: number): KafkaProducer {
    const state = this.#producers.get(id) ?? { generation: 0 };
    this.#producers.set(id, state);
    const generation = ++state.generation;
    return {
      progress: state.progress,
      send: async (records, progress) => {
        if (state.generation !== generation)
          throw new KeyGroupsError('FENCED', `A newer producer has the id ${id}; open another`);
        const placed = records.map((record) => {
          const { topic, key } = record;
          const { partitionCount } = this.describe(topic);
          return {
            topic,
            partition: key ? javaPartition(key, partitionCount) : home % partitionCount,
            record,
          };
        });
        const transaction = this.transaction();
        for (const { record, ...at } of placed) transaction.append(at, record);
        transaction.end('committed');
        state.progress = progress;
      },
    };
  }

  #commonCount(topics: readonly string[]): number {
    const counts = topics.map((topic) => this.describe(topic).partitionCount);
    return commonCount(topics, counts);
  }
}
