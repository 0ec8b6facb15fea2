import { setImmediate as nextTurn } from 'node:timers/promises';
import { backoffMs, pause } from '../../base/backoff.js';
import { KeyGroupsError } from '../../base/errors.js';
import type { KafkaBounds, KafkaPartition } from '../client.js';
import type { Traffic } from './broker.js';
import type { Brokers } from './brokers.js';
import {
  type Address,
  type Coordinated,
  type Link,
  LOG_END,
  LOG_START,
  READ_COMMITTED,
  READ_UNCOMMITTED,
} from './driver.js';
import { type Answer, answered, BrokerError, CODES } from './failure.js';

/** A broker that has just started knows no topics yet. One that stays unknown for this long was deleted. */
const MISSING_TOPIC_MS = 30_000;
/** The answers that mean "in a moment". Every transaction that follows another closely gets one. */
const BUSY: readonly Answer[] = [
  'COORDINATOR_LOAD_IN_PROGRESS',
  'COORDINATOR_NOT_AVAILABLE',
  'NOT_COORDINATOR',
  'CONCURRENT_TRANSACTIONS',
  'UNSTABLE_OFFSET_COMMIT',
  'NOT_ENOUGH_REPLICAS', // Also what a leader says if it cannot reach a transaction's coordinator.
];
const BUSY_FOR_MS = 10_000;

interface Topic {
  readonly id: string;
  /** By partition. An entry is undefined if the partition has no leader, or a request to its leader failed. */
  readonly leaders: (Address | undefined)[];
  missingSince?: number;
}

/** Finds the broker that leads a partition or coordinates a group. One partition's trouble holds up no other. */
export class Cluster {
  readonly brokers: Brokers;
  readonly #topics = new Map<string, Topic>();
  readonly #lookups = new Map<string, Promise<Topic>>();
  readonly #coordinators = new Map<string, Address>();

  constructor(brokers: Brokers) {
    this.brokers = brokers;
  }

  /** Asks a broker. */
  async partitionCount(topic: string): Promise<number> {
    return (await this.#lookUpShared(topic)).leaders.length;
  }

  async topicId(topic: string): Promise<string> {
    return (await this.#lookUpShared(topic)).id;
  }

  bounds(at: KafkaPartition): Promise<KafkaBounds> {
    return this.askLeader(at, async (link) => ({
      start: await link.listOffset(at, LOG_START, READ_COMMITTED),
      end: await link.listOffset(at, LOG_END, READ_COMMITTED),
      highWatermark: await link.listOffset(at, LOG_END, READ_UNCOMMITTED),
    }));
  }

  /** It does no I/O while the leader is known. */
  async leaderOf({ topic, partition }: KafkaPartition): Promise<Address> {
    const leader =
      this.#topics.get(topic)?.leaders[partition] ?? (await this.#lookUpShared(topic)).leaders[partition];
    if (!leader) throw new Error(`${topic}-${partition} has no leader`);
    return leader;
  }

  forgetLeader({ topic, partition }: KafkaPartition): void {
    const leaders = this.#topics.get(topic)?.leaders;
    if (leaders?.[partition]) leaders[partition] = undefined;
  }

  async askLeader<T>(at: KafkaPartition, request: (link: Link) => Promise<T>, traffic?: Traffic): Promise<T> {
    const leader = await this.leaderOf(at);
    try {
      return await this.brokers.ask(leader, request, traffic);
    } catch (error) {
      this.forgetLeader(at);
      throw error;
    }
  }

  askCoordinator<T>(coordinated: Coordinated, request: (link: Link) => Promise<T>): Promise<T> {
    const name = `${coordinated.type} ${coordinated.key}`;
    return whileBusy(async () => {
      const address =
        this.#coordinators.get(name) ??
        (await this.brokers.askAny((link) => link.findCoordinator(coordinated)));
      this.#coordinators.set(name, address);
      try {
        return await this.brokers.ask(address, request);
      } catch (error) {
        const mayHaveMoved =
          !(error instanceof BrokerError) || answered(error, 'NOT_COORDINATOR', 'COORDINATOR_NOT_AVAILABLE');
        if (mayHaveMoved) this.#coordinators.delete(name);
        throw error;
      }
    });
  }

  #lookUpShared(topic: string): Promise<Topic> {
    const lookup = this.#lookups.get(topic) ?? this.#lookUp(topic);
    this.#lookups.set(topic, lookup);
    return lookup;
  }

  async #lookUp(name: string): Promise<Topic> {
    await nextTurn();
    this.#lookups.delete(name); // A request that has been sent may be older than a later caller's news.
    const { brokers, topics } = await this.brokers.metadata([name]);
    const { errorCode, id, partitions } = topics[0]!;
    if (errorCode === CODES.UNKNOWN_TOPIC_OR_PARTITION && this.#isGone(name)) {
      throw new KeyGroupsError('NOT_FOUND', `There is no topic ${name}; check the name, or create the topic`);
    }
    if (errorCode !== 0) throw new BrokerError(errorCode);
    const leaders = partitions
      .toSorted((a, b) => a.partition - b.partition)
      .map(({ leader }) => brokers.find(({ nodeId }) => nodeId === leader));
    const topic = { id, leaders };
    this.#topics.set(name, topic);
    return topic;
  }

  #isGone(name: string): boolean {
    const known = this.#topics.get(name);
    if (!known) return true;
    known.missingSince ??= performance.now();
    return performance.now() - known.missingSince >= MISSING_TOPIC_MS;
  }
}

/** Repeats a request for as long as the broker's answer is "in a moment", within reason. */
export async function whileBusy<T>(attempt: () => Promise<T>): Promise<T> {
  const deadline = performance.now() + BUSY_FOR_MS;
  for (let failures = 1; ; failures++) {
    try {
      return await attempt();
    } catch (error) {
      if (!answered(error, ...BUSY) || performance.now() > deadline) throw error;
    }
    await pause(backoffMs(failures) / 25); // Such a moment lasts milliseconds, and output waits for it.
  }
}
