import { setImmediate as nextTurn } from 'node:timers/promises';
import pLimit from 'p-limit';
import { untilAborted } from '../../base/abort.js';
import { backoffMs, pause } from '../../base/backoff.js';
import { KeyGroupsError } from '../../base/errors.js';
import {
  type Address,
  type Coordinated,
  type Link,
  LOG_END,
  LOG_START,
  READ_COMMITTED,
  READ_UNCOMMITTED,
  type Driver,
  type Metadata,
} from './driver.js';
import { type Answer, answered, BrokerError, CODES } from './failure.js';
import type { KafkaBounds, KafkaPartition } from './types.js';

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

/** After this long without an answer, a broker may be hung, and another one is asked about it. */
const SUSPICION_MS = 1000;

export const nameOf = ({ host, port }: Address): string => `${host}:${port}`;

/**
 * Which brokers there are. A broker that is paused or cut off keeps its sockets open, so a request to it
 * would wait for its whole timeout, long after the cluster has replaced it. Hence two rules:
 *
 * 1. A question that any broker can answer goes to one more broker for each second without an answer.
 * 2. While a request is slow, the list of brokers is read every second. The cluster takes a broker off that
 *    list when it fails over, and the requests to that broker then fail at once.
 */
export class Brokers {
  readonly #driver: Driver;
  readonly #open = new Map<string, Broker>();
  /** The one that answered last comes first. */
  #listed: Address[] = [];
  #checking = false;
  #closed: Error | undefined;

  constructor(driver: Driver) {
    this.#driver = driver;
  }

  async ask<T>(address: Address, request: (link: Link) => Promise<T>, traffic?: Traffic): Promise<T> {
    const watch = setInterval(() => this.#checkList(), SUSPICION_MS);
    try {
      return await this.#broker(address).ask(request, traffic);
    } finally {
      clearInterval(watch);
    }
  }

  /** The seeds are for the start, and for when every listed broker has gone. */
  async askAny<T>(request: (link: Link) => Promise<T>): Promise<T> {
    const tried = this.#listed.map(nameOf);
    if (tried.length === 0) return this.#firstAnswer(await this.#driver.seeds(), request);
    try {
      return await this.#firstAnswer(this.#listed, request);
    } catch (error) {
      if (error instanceof BrokerError || this.#closed) throw error;
      const seeds = (await this.#driver.seeds()).filter((seed) => !tried.includes(nameOf(seed)));
      if (seeds.length === 0) throw error;
      return this.#firstAnswer(seeds, request);
    }
  }

  async metadata(topics: readonly string[]): Promise<Metadata> {
    const metadata = await this.askAny((link) => link.metadata(topics));
    if (metadata.brokers.length > 0) this.#relist(metadata.brokers);
    return metadata;
  }

  close(): void {
    this.#closed = new KeyGroupsError('CLOSED', 'The connection to Kafka is closed');
    for (const broker of this.#open.values()) broker.close(this.#closed);
  }

  #firstAnswer<T>(addresses: readonly Address[], request: (link: Link) => Promise<T>): Promise<T> {
    const untried = [...addresses];
    let unfailed = untried.length;
    let timer: NodeJS.Timeout | undefined;
    return new Promise<T>((resolve, reject) => {
      const askNext = async (): Promise<void> => {
        const address = untried.shift();
        if (!address) return;
        timer?.refresh();
        try {
          resolve(await this.#broker(address).ask(request));
          this.#putFirst(address);
        } catch (error) {
          if (--unfailed === 0 || error instanceof BrokerError || error instanceof KeyGroupsError)
            reject(error);
          else void askNext();
        }
      };
      timer = setTimeout(() => void askNext(), SUSPICION_MS);
      void askNext();
    }).finally(() => {
      untried.length = 0;
      clearTimeout(timer);
    });
  }

  #putFirst(address: Address): void {
    const at = this.#listed.findIndex((listed) => nameOf(listed) === nameOf(address));
    if (at > 0) this.#listed.unshift(...this.#listed.splice(at, 1));
  }

  #relist(brokers: readonly Address[]): void {
    const [first] = this.#listed;
    this.#listed = [...brokers];
    if (first) this.#putFirst(first);
    const names = new Set(brokers.map(nameOf));
    for (const [name, broker] of this.#open) {
      if (names.has(name)) continue;
      this.#open.delete(name);
      broker.close(new Error(`${name} is not among the cluster's brokers`));
    }
  }

  #checkList(): void {
    if (this.#checking) return;
    this.#checking = true;
    void this.metadata([])
      .catch(() => {}) // The slow request reports its own failure.
      .finally(() => (this.#checking = false));
  }

  #broker(address: Address): Broker {
    if (this.#closed) throw this.#closed;
    const name = nameOf(address);
    if (!this.#open.has(name)) this.#open.set(name, new Broker(this.#driver, address));
    return this.#open.get(name)!;
  }
}

const MAX_SOCKETS = 8;

/** A broker enforces a byte quota by ignoring a socket for a while, which must not hold up a heartbeat. */
export type Traffic = 'records' | 'control';

/**
 * The sockets to one broker. A broker answers a socket's requests in turn, and it may hold a join for
 * minutes or a fetch until data arrives. So each request has a socket to itself while it runs.
 */
export class Broker {
  readonly #driver: Driver;
  readonly #address: Address;
  readonly #limit = pLimit(MAX_SOCKETS);
  readonly #idle: Record<Traffic, Link[]> = { records: [], control: [] };
  readonly #closed = new AbortController();

  constructor(driver: Driver, address: Address) {
    this.#driver = driver;
    this.#address = address;
  }

  ask<T>(request: (link: Link) => Promise<T>, traffic: Traffic = 'control'): Promise<T> {
    const { signal } = this.#closed;
    return this.#limit(async () => {
      signal.throwIfAborted();
      const link = this.#takeIdle(traffic) ?? (await untilAborted(this.#dial(signal), signal));
      let reusable = true;
      try {
        return await untilAborted(request(link), signal);
      } catch (error) {
        reusable = error instanceof BrokerError;
        throw error;
      } finally {
        if (reusable && !signal.aborted) this.#idle[traffic].push(link);
        else link.close();
      }
    });
  }

  /** The requests in progress reject with `reason`. */
  close(reason: Error): void {
    this.#closed.abort(reason);
    for (const link of Object.values(this.#idle).flatMap((idle) => idle.splice(0))) link.close();
  }

  async #dial(signal: AbortSignal): Promise<Link> {
    const link = await this.#driver.dial(this.#address, signal);
    if (signal.aborted) link.close();
    return link;
  }

  #takeIdle(traffic: Traffic): Link | undefined {
    for (let link; (link = this.#idle[traffic].pop()); link.close()) {
      if (link.isOpen()) return link;
    }
    return undefined;
  }
}
