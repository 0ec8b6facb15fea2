// Gets a request to the right broker: the leader of a partition, the coordinator of a group, or any that answers.
//
// A broker that is paused or cut off keeps its sockets open. It may be silent until a request times out, or answer
// from what it last knew, long after the cluster has replaced it. Hence three rules:
//
// 1. A question that any broker can answer goes to one more broker for each second without an answer.
// 2. Metadata is read from each broker in turn: every few seconds, and every second while a request is slow. The
//    cluster takes a broker off its list when it fails over, and the requests to that broker then fail at once.
// 3. Metadata that is older than what is known counts as no answer, as in Java's client (KIP-320).
import { setImmediate as nextTurn } from 'node:timers/promises';
import pLimit from 'p-limit';
import { onAbort, untilAborted } from '../../base/abort.js';
import { backoffMs, pause, retry, within } from '../../base/waiting.js';
import { KeyGroupsError } from '../../base/errors.js';
import type { Decompress } from './record-batches.js';
import {
  type Address,
  apiVersions,
  type Coordinated,
  createTopic,
  findCoordinator,
  metadata,
  type Request,
  type TopicMetadata,
  type Traffic,
} from './requests.js';
import { type Answer, answered, BrokerError, CODES } from './failures.js';
import type { KafkaPartition } from './types.js';
import { WireReader, WireWriter } from './wire.js';

/** What a Kafka library has to supply. */
export interface Driver {
  /** The brokers to start from. */
  seeds(): Promise<Address[]>;
  /** It is not connected yet. */
  linkTo(address: Address): Promise<Link>;
  /** Repeats the first contact with the brokers as often as the user's settings say, while it is UNAVAILABLE. */
  retryFirstContact(attempt: () => Promise<unknown>): Promise<unknown>;
  readonly decompress: Decompress;
}

/** One socket to one broker, which gets one request at a time. */
export interface Link {
  /** Also logs in. */
  connect(): Promise<unknown>;
  isOpen(): boolean;
  /** At once, whatever is in progress. */
  close(): void;
  /** Adds the header up to the client id, and resolves to what follows the reply's correlation id. */
  send(api: Request<unknown>['api'], body: Buffer, heldMs: number): Promise<Buffer>;
}

/** After this long without an answer, a broker may be hung, and another one is asked about it. */
const SUSPICION_MS = 1000;
const METADATA_MAX_AGE_MS = 3000;
/** A broker that has just started knows no topics yet. One that stays unknown for this long was deleted. */
const MISSING_TOPIC_MS = 30_000;
/** The answers that mean "in a moment". Every transaction that follows another closely gets one. */
export const BUSY: readonly Answer[] = [
  'COORDINATOR_LOAD_IN_PROGRESS',
  'COORDINATOR_NOT_AVAILABLE',
  'NOT_COORDINATOR',
  'CONCURRENT_TRANSACTIONS',
  'UNSTABLE_OFFSET_COMMIT',
  'NOT_ENOUGH_REPLICAS', // Also what a leader says if it cannot reach a transaction's coordinator.
];
const REPLICAS = 3;
const MOMENT_MS = 10_000;

export const nameOf = ({ host, port }: Address): string => `${host}:${port}`;

/** One partition's trouble holds up no other. */
export class Cluster {
  readonly #driver: Driver;
  readonly #closed = new AbortController();
  /** By `nameOf`. */
  readonly #brokers = new Map<string, Broker>();
  /** The one that answered last comes first. */
  #listed: Address[] = [];
  readonly #topics = new Map<string, TopicMetadata & { missingSince?: number }>();
  readonly #lookups = new Map<string, Promise<TopicMetadata>>();
  readonly #coordinators = new Map<string, Address>();
  #refreshing = false;
  #refreshedAt = -Infinity;

  constructor(driver: Driver) {
    this.#driver = driver;
  }

  get closed(): AbortSignal {
    return this.#closed.signal;
  }

  async connect(): Promise<void> {
    await this.#anyBroker((address) => this.#learnFrom(address, []));
  }

  close(): void {
    this.#closed.abort(new KeyGroupsError('CLOSED', 'The connection to Kafka is closed'));
    for (const broker of this.#brokers.values()) broker.close(this.closed.reason);
  }

  async ask<T>(address: Address, request: Request<T>): Promise<T> {
    if (performance.now() - this.#refreshedAt > METADATA_MAX_AGE_MS) this.#refresh();
    const watch = setInterval(() => this.#refresh(), SUSPICION_MS);
    try {
      return await this.#broker(address).ask(request);
    } finally {
      clearInterval(watch);
    }
  }

  askAny<T>(request: Request<T>): Promise<T> {
    return this.#anyBroker((address) => this.#broker(address).ask(request));
  }

  async askLeader<T>(at: KafkaPartition, request: Request<T>): Promise<T> {
    const leader = await this.leaderOf(at);
    try {
      return await this.ask(leader, request);
    } catch (error) {
      this.forgetLeader(at);
      throw error;
    }
  }

  askCoordinator<T>(coordinated: Coordinated, request: Request<T>): Promise<T> {
    const name = `${coordinated.type} ${coordinated.key}`;
    return repeatWhile(BUSY, async () => {
      const address = this.#coordinators.get(name) ?? (await this.askAny(findCoordinator(coordinated)));
      this.#coordinators.set(name, address);
      try {
        return await this.ask(address, request);
      } catch (error) {
        const mayHaveMoved =
          !(error instanceof BrokerError) || answered(error, 'NOT_COORDINATOR', 'COORDINATOR_NOT_AVAILABLE');
        if (mayHaveMoved) this.#coordinators.delete(name);
        throw error;
      }
    });
  }

  /** Asks a broker, as does the next. */
  async partitionCount(topic: string): Promise<number> {
    return (await this.#lookUp(topic)).partitions.length;
  }

  async topicId(topic: string): Promise<string | undefined> {
    return (await this.#lookUp(topic)).id;
  }

  /** Only the controller of a cluster with ZooKeeper takes the request, so each broker is tried. */
  async createTopic(request: Parameters<typeof createTopic>[0]): Promise<void> {
    const brokers = this.#listed;
    for (const [at, address] of brokers.entries()) {
      try {
        await this.ask(address, createTopic(request, Math.min(REPLICAS, brokers.length)));
        break;
      } catch (error) {
        const isRefused = error instanceof BrokerError && !answered(error, 'NOT_CONTROLLER');
        if (isRefused || at === brokers.length - 1) throw error;
      }
    }
    // The brokers hear of it a moment later, one by one.
    await repeatWhile(['UNKNOWN_TOPIC_OR_PARTITION', 'LEADER_NOT_AVAILABLE'], async () => {
      const replies = await Promise.allSettled(brokers.map((one) => this.#learnFrom(one, [request.topic])));
      for (const reply of replies)
        if (reply.status === 'fulfilled' && reply.value[0]!.errorCode !== 0)
          throw new BrokerError(reply.value[0]!.errorCode);
    });
  }

  /** It does no I/O while the leader is known. */
  async leaderOf({ topic, partition }: KafkaPartition): Promise<Address> {
    const leader =
      this.#topics.get(topic)?.partitions[partition]?.leader ??
      (await this.#lookUp(topic)).partitions[partition]?.leader;
    if (!leader) throw new Error(`${topic}-${partition} has no leader`);
    return leader;
  }

  forgetLeader({ topic, partition }: KafkaPartition): void {
    const known = this.#topics.get(topic)?.partitions[partition];
    if (known) known.leader = undefined;
  }

  /** Asks every broker, and throws if one knows of a later leader. */
  async confirmLeader(at: KafkaPartition, leader: Address): Promise<void> {
    await within(
      2 * SUSPICION_MS,
      Promise.allSettled(this.#listed.map((one) => this.#learnFrom(one, [at.topic]))),
    );
    if (nameOf(await this.leaderOf(at)) !== nameOf(leader))
      throw new BrokerError(CODES.NOT_LEADER_OR_FOLLOWER);
  }

  /** Calls in one turn share a request. */
  #lookUp(name: string): Promise<TopicMetadata> {
    const send = async (): Promise<TopicMetadata> => {
      await nextTurn();
      this.#lookups.delete(name); // A request that has been sent may be older than a later caller's news.
      const { errorCode } = (await this.#anyBroker((address) => this.#learnFrom(address, [name])))[0]!;
      if (errorCode === 0) return this.#topics.get(name)!;
      if (errorCode !== CODES.UNKNOWN_TOPIC_OR_PARTITION || !this.#isGone(name))
        throw new BrokerError(errorCode);
      throw new KeyGroupsError('NOT_FOUND', `There is no topic ${name}; check the name, or create the topic`);
    };
    if (!this.#lookups.has(name)) this.#lookups.set(name, send());
    return this.#lookups.get(name)!;
  }

  #isGone(name: string): boolean {
    const known = this.#topics.get(name);
    if (!known) return true;
    known.missingSince ??= performance.now();
    return performance.now() - known.missingSince >= MISSING_TOPIC_MS;
  }

  /** In the background, from the broker that has gone longest without answering. */
  #refresh(): void {
    if (this.#refreshing) return;
    this.#refreshing = true;
    this.#refreshedAt = performance.now();
    const names = [...this.#topics.keys()];
    void this.#anyBroker((address) => this.#learnFrom(address, names), this.#listed.toReversed())
      .catch(() => {}) // A request that needs the brokers reports its own failure.
      .finally(() => (this.#refreshing = false));
  }

  async #learnFrom(address: Address, names: readonly string[]): Promise<TopicMetadata[]> {
    const knownBefore = new Map(this.#topics);
    const { brokers, topics } = await this.#broker(address).ask(metadata(names));
    if (topics.some((topic) => isOlder(topic, knownBefore.get(topic.name))))
      throw new Error(`the metadata of ${nameOf(address)} is out of date`);
    // A reply may also have been overtaken on its way, which is no fault of the broker's.
    if (topics.some((topic) => isOlder(topic, this.#topics.get(topic.name)))) return topics;
    for (const topic of topics) if (topic.errorCode === 0) this.#topics.set(topic.name, topic);
    if (brokers.length > 0) this.#relist(brokers);
    return topics;
  }

  #relist(brokers: readonly Address[]): void {
    const names = new Set(brokers.map(nameOf));
    const order = this.#listed.map(nameOf);
    const rank = (address: Address): number => order.indexOf(nameOf(address)) >>> 0; // A new one comes last.
    this.#listed = brokers.toSorted((a, b) => rank(a) - rank(b));
    for (const [key, address] of this.#coordinators)
      if (!names.has(nameOf(address))) this.#coordinators.delete(key);
    for (const [name, broker] of this.#brokers) {
      if (names.has(name)) continue;
      this.#brokers.delete(name);
      broker.close(new Error(`${name} is not among the cluster's brokers`));
    }
  }

  /** The seeds are for the start, and for when every listed broker has gone. */
  async #anyBroker<T>(ask: (address: Address) => Promise<T>, listed = this.#listed): Promise<T> {
    const tried = listed.map(nameOf);
    if (tried.length === 0) return this.#firstAnswer(await this.#driver.seeds(), ask);
    try {
      return await this.#firstAnswer(listed, ask);
    } catch (error) {
      if (error instanceof BrokerError || this.closed.aborted) throw error;
      const seeds = (await this.#driver.seeds()).filter((seed) => !tried.includes(nameOf(seed)));
      if (seeds.length === 0) throw error;
      return this.#firstAnswer(seeds, ask);
    }
  }

  #firstAnswer<T>(addresses: readonly Address[], ask: (address: Address) => Promise<T>): Promise<T> {
    const untried = [...addresses];
    let unfailed = untried.length;
    let timer: NodeJS.Timeout | undefined;
    return new Promise<T>((resolve, reject) => {
      const askNext = async (): Promise<void> => {
        const address = untried.shift();
        if (!address) return;
        timer?.refresh();
        try {
          resolve(await ask(address));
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

  #broker(address: Address): Broker {
    this.closed.throwIfAborted();
    const name = nameOf(address);
    if (!this.#brokers.has(name)) this.#brokers.set(name, new Broker(this.#driver, address));
    return this.#brokers.get(name)!;
  }
}

/** Epochs and partition counts only rise, but they start again in a topic that was created anew. */
function isOlder({ id, partitions }: TopicMetadata, known: TopicMetadata | undefined): boolean {
  if (id === undefined || id !== known?.id) return false;
  return known.partitions.some(
    ({ leaderEpoch }, at) => (partitions[at]?.leaderEpoch ?? -Infinity) < leaderEpoch,
  );
}

/** Repeats a request for as long as the broker gives one of these answers, within reason. */
export function repeatWhile<T>(answers: readonly Answer[], attempt: () => Promise<T>): Promise<T> {
  const deadline = performance.now() + MOMENT_MS;
  return retry(attempt, (error, failures) => {
    if (!answered(error, ...answers) || performance.now() > deadline) throw error;
    return backoffMs(failures) / 25; // Such a moment lasts milliseconds, and output waits for it.
  });
}

/**
 * The sockets to one broker. A broker answers a socket's requests in turn, and it may hold a join for minutes or a
 * fetch until data arrives. So each request has a socket to itself while it runs. A broker also enforces a quota by
 * ignoring a socket for a while (KIP-219), which must not hold up a heartbeat. So each kind of traffic has its own.
 */
class Broker {
  readonly #driver: Driver;
  readonly #address: Address;
  readonly #limits = { fetch: pLimit(1), produce: pLimit(8), group: pLimit(4), other: pLimit(8) };
  readonly #idle: Record<Traffic, Link[]> = { fetch: [], produce: [], group: [], other: [] };
  readonly #closed = new AbortController();
  #versions = new Map<number, number>();

  constructor(driver: Driver, address: Address) {
    this.#driver = driver;
    this.#address = address;
  }

  /** Resolves as soon as the reply is there. A socket that is throttled stays taken for longer. */
  async ask<T>(wanted: Request<T>): Promise<T> {
    const { signal } = this.#closed;
    const traffic = wanted.traffic ?? 'other';
    const useSocket = async (onReply: (read: () => T) => void): Promise<void> => {
      signal.throwIfAborted();
      const link = this.#takeIdle(traffic) ?? (await untilAborted(this.#dial(signal), signal));
      try {
        const { read, throttleMs } = await untilAborted(exchange(link, this.#supported(wanted)), signal);
        onReply(read);
        if (throttleMs > 0) await pause(throttleMs, signal);
        signal.throwIfAborted();
        this.#idle[traffic].push(link);
      } catch (error) {
        link.close();
        throw error;
      }
    };
    const read = await new Promise<() => T>((resolve, reject) => {
      this.#limits[traffic](useSocket, resolve).catch(reject);
    });
    return read();
  }

  /** The requests in progress reject with `reason`. */
  close(reason: unknown): void {
    this.#closed.abort(reason);
    for (const link of Object.values(this.#idle).flatMap((idle) => idle.splice(0))) link.close();
  }

  /** A broker that comes back may be of another release, so each socket asks for its versions. */
  async #dial(signal: AbortSignal): Promise<Link> {
    const link = await this.#driver.linkTo(this.#address);
    const cancel = onAbort(signal, () => link.close());
    try {
      signal.throwIfAborted();
      await link.connect();
      this.#versions = (await untilAborted(exchange(link, apiVersions), signal)).read();
      signal.throwIfAborted();
      return link;
    } catch (error) {
      link.close();
      throw error;
    } finally {
      cancel();
    }
  }

  #supported<T>(request: Request<T>): Request<T> {
    const [name, key, version] = request.api;
    if ((this.#versions.get(key) ?? -1) >= version) return request;
    if (request.orElse) return this.#supported(request.orElse);
    throw new KeyGroupsError(
      'UNSUPPORTED',
      `The broker ${nameOf(this.#address)} lacks version ${version} of ${name}; use Kafka 2.5 or later`,
    );
  }

  #takeIdle(traffic: Traffic): Link | undefined {
    for (let link; (link = this.#idle[traffic].pop()); link.close()) {
      if (link.isOpen()) return link;
    }
    return undefined;
  }
}

/** `read` is a step of its own, since an error code in the reply is no reason to close the socket. */
async function exchange<T>(link: Link, request: Request<T>): Promise<{ read: () => T; throttleMs: number }> {
  const body = new WireWriter(request.flexible).noTags(); // Those of the header.
  request.write(body);
  const bytes = await link.send(request.api, body.noTags().finish(), request.heldMs ?? 0);
  const reply = new WireReader(bytes, request.flexible);
  reply.skipTags();
  const throttleMs = request.throttleLast ? bytes.readInt32BE(bytes.length - 4) : reply.int32();
  return { read: () => request.read(reply), throttleMs };
}
