// Reads committed messages from the leaders of partitions, and notices when a log was cut.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { type Cluster, nameOf, repeatWhile } from './cluster.js';
import { committedMessages, damaged, type Decompress } from './record-batches.js';
import {
  type Address,
  endOfEpoch,
  fetch,
  type FetchedPartition,
  listOffset,
  LOG_END,
  LOG_START,
  READ_COMMITTED,
  READ_UNCOMMITTED,
} from './requests.js';
import { type Answer, BrokerError, CODES } from './failures.js';
import type { KafkaBatch, KafkaBounds, KafkaPartition, KafkaRead } from './types.js';

interface Read extends KafkaRead {
  readonly resolve: (fetched: FetchedPartition | undefined) => void;
  readonly reject: (error: unknown) => void;
}

/** How long a broker holds a fetch that has no data. A read that arrives meanwhile waits that long too. */
const IDLE_WAIT_MS = 100;
/** The same, while some partition has a backlog and will be back for more. */
const BUSY_WAIT_MS = 5;
const BUSY_FOR_MS = 1000;
/** A healthy cluster answers so for a moment, when a topic is new or a leader hands over. */
const LEADER_CHANGING: readonly Answer[] = [
  'NOT_LEADER_OR_FOLLOWER',
  'LEADER_NOT_AVAILABLE',
  'OFFSET_NOT_AVAILABLE',
];

/** Gathers reads into one fetch at a time for each broker. */
export class TopicReader {
  readonly #cluster: Cluster;
  readonly #maxBytes: number;
  readonly #decompress: Decompress;
  /** By address. A broker has an entry while its loop runs. */
  readonly #queues = new Map<string, Set<Read>>();
  #busyUntil = 0;

  constructor(cluster: Cluster, maxBytesPerPartition: number, decompress: Decompress) {
    this.#cluster = cluster;
    this.#maxBytes = maxBytesPerPartition;
    this.#decompress = decompress;
  }

  bounds(at: KafkaPartition): Promise<KafkaBounds> {
    return repeatWhile(LEADER_CHANGING, async () => ({
      start: await this.#cluster.askLeader(at, listOffset(at, LOG_START, READ_COMMITTED)),
      end: await this.#cluster.askLeader(at, listOffset(at, LOG_END, READ_COMMITTED)),
      highWatermark: await this.#cluster.askLeader(at, listOffset(at, LOG_END, READ_UNCOMMITTED)),
    }));
  }

  async offsetAt(at: KafkaPartition, timestamp: number): Promise<bigint | undefined> {
    const offset = await repeatWhile(LEADER_CHANGING, () =>
      this.#cluster.askLeader(at, listOffset(at, timestamp, READ_COMMITTED)),
    );
    return offset < 0n ? undefined : offset;
  }

  read(request: KafkaRead): Promise<KafkaBatch | undefined> {
    return repeatWhile(LEADER_CHANGING, async () => {
      const leader = await this.#cluster.leaderOf(request);
      const batch = await this.#readFrom(leader, request);
      // The caller acts on these two for good, and a former leader that has fallen behind would give them too.
      if (!batch || batch.truncatedAt !== undefined) await this.#cluster.confirmLeader(request, leader);
      return batch;
    });
  }

  async #readFrom(leader: Address, request: KafkaRead): Promise<KafkaBatch | undefined> {
    const { offset, leaderEpoch: known = -1 } = request;
    const fetched = await this.#fetch(leader, request);
    if (fetched?.errorCode === CODES.OFFSET_OUT_OF_RANGE) return undefined;
    const nothing = { messages: [], nextOffset: offset, leaderEpoch: known };
    // A throttled reply leaves partitions out.
    const batch = fetched ? await committedMessages(fetched, offset, this.#decompress) : nothing;
    const { messages, nextOffset, leaderEpoch = known } = batch;
    if (fetched && nextOffset < fetched.lastStableOffset) this.#busyUntil = performance.now() + BUSY_FOR_MS;

    // Without the end, a throttled reader would think that it had caught up.
    const { end, highWatermark } = fetched
      ? { end: fetched.lastStableOffset, highWatermark: fetched.highWatermark }
      : await this.bounds(request);
    // Within one epoch there is one leader and one history. Only a change of epoch can hide a truncation.
    const truncatedAt =
      known < 0 || leaderEpoch === known ? undefined : await this.#truncation(request, known);
    if (truncatedAt !== undefined) return { ...nothing, end, highWatermark, truncatedAt };
    return { messages, nextOffset, end, highWatermark, leaderEpoch };
  }

  /**
   * The log still has what was read if the reader's epoch lasts at least up to the reader's offset. The log need not
   * know that epoch itself: a replica that was filled after compaction knows only those that have records left.
   */
  async #truncation(request: KafkaRead, known: number): Promise<bigint | undefined> {
    const end = await this.#cluster.askLeader(request, endOfEpoch(request, known));
    if (end < 0n) return 0n; // The log has never reached that epoch, so the topic was created anew.
    return end < request.offset ? end : undefined;
  }

  async #fetch(leader: Address, request: KafkaRead): Promise<FetchedPartition | undefined> {
    try {
      const fetched = await new Promise<FetchedPartition | undefined>((resolve, reject) => {
        const queue = this.#queues.get(nameOf(leader));
        if (queue) queue.add({ ...request, resolve, reject });
        else void this.#serve(leader, { ...request, resolve, reject });
      });
      const code = fetched?.errorCode ?? 0;
      if (code === CODES.CORRUPT_MESSAGE) throw damaged(request, request.offset);
      if (code !== 0 && code !== CODES.OFFSET_OUT_OF_RANGE) throw new BrokerError(code);
      return fetched;
    } catch (error) {
      this.#cluster.forgetLeader(request); // It may have moved. If the topic is gone, the metadata will say so.
      throw error;
    }
  }

  async #serve(leader: Address, first: Read): Promise<void> {
    const queue = new Set([first]);
    this.#queues.set(nameOf(leader), queue);
    for (;;) {
      await nextTurn(); // Lets the readers that were just answered ask again.
      if (queue.size === 0) return void this.#queues.delete(nameOf(leader));
      const reads = takeOnePerPartition(queue);
      // Only the first partition that has data may exceed its limit, so each gets a chance to be first.
      reads.push(...reads.splice(0, Math.floor(Math.random() * reads.length)));
      const maxWaitMs = performance.now() < this.#busyUntil ? BUSY_WAIT_MS : IDLE_WAIT_MS;
      try {
        const fetched = await this.#cluster.ask(leader, fetch(reads, this.#maxBytes, maxWaitMs));
        for (const { topic, partition, resolve } of reads) {
          resolve(fetched.find((one) => one.partition === partition && one.topic === topic));
        }
      } catch (error) {
        for (const read of reads) read.reject(error);
      }
    }
  }
}

function takeOnePerPartition(queue: Set<Read>): Read[] {
  const taken = new Map<string, Read>();
  for (const read of queue) {
    const name = `${read.topic}-${read.partition}`;
    if (taken.has(name)) continue;
    taken.set(name, read);
    queue.delete(read);
  }
  return [...taken.values()];
}
