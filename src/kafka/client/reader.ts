import { setImmediate as nextTurn } from 'node:timers/promises';
import type { KafkaBatch, KafkaRead } from './types.js';
import { nameOf, type Cluster } from './cluster.js';
import { type Address, type Driver, type FetchRequest } from './driver.js';
import { BrokerError, CODES } from './failure.js';
import type { FetchedPartition } from './requests.js';
import { committedMessages, damaged } from './record-batches.js';

interface Read extends FetchRequest {
  readonly resolve: (fetched: FetchedPartition | undefined) => void;
  readonly reject: (error: unknown) => void;
}

/** How long a broker holds a fetch that has no data. A read that arrives meanwhile waits that long too. */
const IDLE_WAIT_MS = 100;
/** The same, while some partition has a backlog and will be back for more. */
const BUSY_WAIT_MS = 5;
const BUSY_FOR_MS = 1000;

/** Gathers reads into one fetch at a time for each broker. */
export class Fetcher {
  readonly #cluster: Cluster;
  readonly #maxBytes: number;
  readonly #decompress: Driver['decompress'];
  /** By address. A broker has an entry while its loop runs. */
  readonly #queues = new Map<string, Read[]>();
  #busyUntil = 0;

  constructor(cluster: Cluster, maxBytesPerPartition: number, decompress: Driver['decompress']) {
    this.#cluster = cluster;
    this.#maxBytes = maxBytesPerPartition;
    this.#decompress = decompress;
  }

  async read(request: KafkaRead): Promise<KafkaBatch | undefined> {
    const { offset, leaderEpoch: known = -1 } = request;
    const fetched = await this.#fetch(request);
    if (fetched?.errorCode === CODES.OFFSET_OUT_OF_RANGE) return undefined;
    const nothing = { messages: [], nextOffset: offset, leaderEpoch: known };
    // A throttled reply leaves partitions out.
    const batch = fetched ? await committedMessages(fetched, offset, this.#decompress) : nothing;
    const { messages, nextOffset, leaderEpoch = known } = batch;
    if (fetched && nextOffset < fetched.lastStableOffset) this.#busyUntil = performance.now() + BUSY_FOR_MS;

    // Without the end, a throttled reader would think that it had caught up.
    const { end, highWatermark } = fetched
      ? { end: fetched.lastStableOffset, highWatermark: fetched.highWatermark }
      : await this.#cluster.bounds(request);
    // Within one epoch there is one leader and one history. Only a change of epoch can hide a truncation.
    const truncatedAt =
      known < 0 || leaderEpoch === known ? undefined : await this.#truncation(request, known);
    if (truncatedAt !== undefined) return { ...nothing, end, highWatermark, truncatedAt };
    return { messages, nextOffset, end, highWatermark, leaderEpoch };
  }

  /** The log still has what was read if the reader's epoch lasts at least up to the reader's offset. */
  async #truncation(request: KafkaRead, known: number): Promise<bigint | undefined> {
    const { offset } = request;
    const { leaderEpoch, endOffset } = await this.#cluster.askLeader(request, (link) =>
      link.endOfEpoch(request, known),
    );
    if (endOffset < 0n) return 0n; // The log has never reached that epoch, so the topic was created anew.
    if (endOffset < offset) return endOffset;
    return leaderEpoch === known ? undefined : offset;
  }

  async #fetch({ topic, partition, offset }: KafkaRead): Promise<FetchedPartition | undefined> {
    const at = { topic, partition };
    const leader = await this.#cluster.leaderOf(at);
    try {
      const fetched = await new Promise<FetchedPartition | undefined>((resolve, reject) => {
        this.#enqueue(leader, { topic, partition, offset, maxBytes: this.#maxBytes, resolve, reject });
      });
      const code = fetched?.errorCode ?? 0;
      if (code === CODES.CORRUPT_MESSAGE) throw damaged(at, offset);
      if (code !== 0 && code !== CODES.OFFSET_OUT_OF_RANGE) throw new BrokerError(code);
      return fetched;
    } catch (error) {
      this.#cluster.forgetLeader(at); // It may have moved. If the topic is gone, the metadata will say so.
      throw error;
    }
  }

  #enqueue(leader: Address, read: Read): void {
    const queue = this.#queues.get(nameOf(leader));
    if (queue) return void queue.push(read);
    this.#queues.set(nameOf(leader), [read]);
    void this.#serve(leader);
  }

  async #serve(leader: Address): Promise<void> {
    for (;;) {
      await nextTurn(); // Lets the readers that were just answered ask again.
      const reads = this.#takeOnePerPartition(nameOf(leader));
      if (reads.length === 0) return void this.#queues.delete(nameOf(leader));
      // Only the first partition that has data may exceed its limit, so each gets a chance to be first.
      reads.push(...reads.splice(0, Math.floor(Math.random() * reads.length)));
      const maxWaitMs = performance.now() < this.#busyUntil ? BUSY_WAIT_MS : IDLE_WAIT_MS;
      try {
        const fetched = await this.#cluster.brokers.ask(
          leader,
          (link) => link.fetch(reads, maxWaitMs),
          'records',
        );
        for (const { topic, partition, resolve } of reads) {
          resolve(fetched.find((one) => one.partition === partition && one.topic === topic));
        }
      } catch (error) {
        for (const read of reads) read.reject(error);
      }
    }
  }

  #takeOnePerPartition(broker: string): Read[] {
    const taken = new Map<string, Read>();
    const left: Read[] = [];
    for (const read of this.#queues.get(broker)!) {
      const name = `${read.topic}-${read.partition}`;
      if (taken.has(name)) left.push(read);
      else taken.set(name, read);
    }
    this.#queues.set(broker, left);
    return [...taken.values()];
  }
}
