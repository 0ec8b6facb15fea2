import { randomUUID } from 'node:crypto';
import { invalid, KeyGroupsError } from '../../base/errors.js';
import type { KafkaPartition, KafkaProducer, KafkaTopic } from '../client.js';
import { commonCount, javaPartition } from '../partitioners.js';
import { Group } from './group.js';
import { type MemoryRecord, PartitionLog, type TransactionState } from './partition-log.js';

const DEFAULT_CONFIG = { 'cleanup.policy': 'delete', 'max.message.bytes': '1048588' };

interface Topic {
  readonly id: string;
  readonly logs: PartitionLog[];
  readonly config: KafkaTopic['config'];
}

export interface MemoryTransaction {
  append(at: KafkaPartition, record: MemoryRecord): void;
  end(outcome: 'committed' | 'aborted'): void;
}

/** Kafka's topics, groups and transactions, in this thread's memory. `memoryClient` connects to it. */
export class MemoryCluster {
  readonly #topics = new Map<string, Topic>();
  readonly #groups = new Map<string, Group>();
  readonly #producers = new Map<string, { generation: number; progress?: string }>();

  /** Creates the topic, or adds partitions to it. */
  setTopic(topic: string, partitionCount: number, config: KafkaTopic['config'] = {}): void {
    const known = this.#topics.get(topic) ?? {
      id: randomUUID(),
      logs: [],
      config: { ...DEFAULT_CONFIG, ...config },
    };
    this.#topics.set(topic, known);
    for (let partition = known.logs.length; partition < partitionCount; partition++)
      known.logs.push(new PartitionLog({ topic, partition }));
    for (const group of this.#groups.values()) group.notify();
  }

  deleteTopic(topic: string): void {
    this.#topics.delete(topic);
  }

  describe(topic: string): KafkaTopic {
    const { logs, config } = this.#topic(topic);
    return { partitionCount: logs.length, config };
  }

  topicId(topic: string): string {
    return this.#topic(topic).id;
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
          const partition =
            record.partition ?? (key ? javaPartition(key, partitionCount) : home % partitionCount);
          if (partition >= partitionCount)
            throw invalid(`${topic} has no partition ${partition}; give it more partitions`);
          return { topic, partition, record };
        });
        const transaction = this.transaction();
        for (const { record, ...at } of placed) transaction.append(at, record);
        transaction.end('committed');
        state.progress = progress;
      },
    };
  }

  #topic(name: string): Topic {
    const known = this.#topics.get(name);
    if (known) return known;
    throw new KeyGroupsError('NOT_FOUND', `There is no topic ${name}; create it`);
  }

  #commonCount(topics: readonly string[]): number {
    const counts = topics.map((topic) => this.describe(topic).partitionCount);
    return commonCount(topics, counts);
  }
}
