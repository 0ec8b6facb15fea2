// Sends output in Kafka transactions, each perhaps with a note of how far the output has come.
import { ByteBudget, pause } from '../../base/waiting.js';
import { invalid, KeyGroupsError } from '../../base/errors.js';
import { javaPartition } from '../partitioners.js';
import { BUSY, type Cluster, nameOf, repeatWhile } from './cluster.js';
import { BatchWriter, roughBytes } from './record-batches.js';
import {
  addGroup,
  addPartitions,
  type Address,
  commitNote,
  endTransaction,
  initProducer,
  produce,
  type ProducerId,
  readNote,
  type Request,
} from './requests.js';
import { answered, BrokerError } from './failures.js';
import type { KafkaOutput, KafkaPartition } from './types.js';

/** How long a dead producer's open transaction holds readers back, unless its successor fences it first. */
const TRANSACTION_TIMEOUT_MS = 30_000;
const MAX_BATCH_BYTES = 256 * 1024;
const BATCHES_PER_REQUEST = 32;
const SEQUENCE_WRAP = 2 ** 31;
/** How long a partition count is used for routing. */
const COUNT_MAX_AGE_MS = 1000;
/** Of all the open transactions of a connection. A quota that nobody has met yet must let this through in time. */
const MAX_OPEN_BYTES = 4 * 2 ** 20;
/** How long transactions go one at a time after a broker has throttled one. */
const QUOTA_REMEMBERED_MS = 60_000;

interface OutgoingBatch extends KafkaPartition {
  readonly bytes: Buffer;
  readonly count: number;
}

/** What the producers of one connection have learnt of the brokers' limits. */
export class OutputLimits {
  /** It is lowered when a topic refuses a batch, so that the next producer sends smaller ones. */
  batchBytes = MAX_BATCH_BYTES;
  readonly #closed: AbortSignal;
  readonly #open = new ByteBudget(() =>
    performance.now() < this.#throttledUntil + QUOTA_REMEMBERED_MS ? 0 : MAX_OPEN_BYTES,
  );
  #throttledUntil = -Infinity;

  constructor(closed: AbortSignal) {
    this.#closed = closed;
  }

  noteThrottle(ms: number): void {
    if (ms > 0) this.#throttledUntil = Math.max(this.#throttledUntil, performance.now() + ms);
  }

  /** Waits for the quota before a transaction begins. Many that shared it while open would all time out. */
  async admit(bytes: number, transaction: () => Promise<void>): Promise<void> {
    const giveBack = await this.#open.take(bytes);
    const throttleMs = this.#throttledUntil - performance.now();
    if (throttleMs > 0) await pause(throttleMs, this.#closed);
    await transaction().finally(giveBack);
  }
}

/** One epoch of a transactional id. After any failure it is spent, and the next epoch sorts out what is left. */
export class Transactions {
  readonly #cluster: Cluster;
  readonly #id: ProducerId;
  /** Where the progress is kept. */
  readonly #home: KafkaPartition;
  readonly #limits: OutputLimits;
  /** By `<topic>-<partition>`. */
  readonly #nextSequences = new Map<string, number>();
  readonly #counts = new Map<string, { count: number; at: number }>();
  /** The limit that the present transaction's batches were cut to. */
  #batchBytes = 0;
  #state: 'ready' | 'sending' | 'spent' = 'ready';

  private constructor(cluster: Cluster, id: ProducerId, home: KafkaPartition, limits: OutputLimits) {
    this.#cluster = cluster;
    this.#id = id;
    this.#home = home;
    this.#limits = limits;
  }

  static async open(
    cluster: Cluster,
    { id, topic, partition }: KafkaPartition & { id: string },
    limits: OutputLimits,
  ): Promise<{ transactions: Transactions; progress: string | undefined }> {
    const home = { topic, partition };
    // 1. Fence. The broker answers only once the last transaction is committed or aborted.
    const producer = await cluster.askCoordinator(
      { type: 'transaction', key: id },
      initProducer(id, TRANSACTION_TIMEOUT_MS),
    );
    // 2. Read. No earlier producer can change the progress now, and a later one would fence this one.
    const progress = await cluster.askCoordinator({ type: 'group', key: id }, readNote(id, home));
    const transactions = new Transactions(cluster, producer, home, limits);
    return { transactions, progress: progress || undefined };
  }

  async send(records: readonly KafkaOutput[], progress: string | undefined): Promise<void> {
    if (this.#state !== 'ready') {
      throw new KeyGroupsError(
        'CLOSED',
        `The producer ${this.#id.transactionalId} is ${this.#state}; open another`,
      );
    }
    this.#state = 'sending';
    try {
      const bytes = records.reduce((sum, record) => sum + roughBytes(record), 0);
      await this.#limits.admit(bytes, () => this.#transact(records, progress));
      this.#state = 'ready';
    } catch (error) {
      this.#state = 'spent';
      throw error;
    }
  }

  async #transact(records: readonly KafkaOutput[], progress: string | undefined): Promise<void> {
    const id = this.#id;
    const group = id.transactionalId;

    const queues = await this.#encode(records);
    const partitions = queues.map((queue) => queue[0]!);
    if (partitions.length > 0) await this.#askCoordinator(addPartitions(id, partitions));
    if (progress !== undefined) await this.#askCoordinator(addGroup(id, group));
    else if (partitions.length === 0) return;
    await allEnded([
      this.#produce(queues),
      progress !== undefined &&
        this.#cluster.askCoordinator(
          { type: 'group', key: group },
          commitNote(id, group, this.#home, progress),
        ),
    ]).catch((error: unknown) => this.#abortAfter(error));
    await this.#askCoordinator(endTransaction(id, 'commit')); // The commit point.
  }

  /** A refusal may stop the consumer, and then no successor would come to end the transaction. */
  async #abortAfter(error: unknown): Promise<never> {
    if (error instanceof BrokerError) {
      await this.#askCoordinator(endTransaction(this.#id, 'abort')).catch(() => {});
    }
    throw error;
  }

  /** The batches of each partition that gets any, in order.  */
  async #encode(records: readonly KafkaOutput[]): Promise<OutgoingBatch[][]> {
    const maxBytes = (this.#batchBytes = this.#limits.batchBytes);
    const topics = new Map<string, BatchWriter[][]>();
    for (const record of records) {
      const { topic, key } = record;
      if (!topics.has(topic))
        topics.set(
          topic,
          Array.from({ length: await this.#countOf(topic) }, () => []),
        );
      const partitions = topics.get(topic)!;
      const count = partitions.length;
      // Records without a key go to the producer's own partition, modulo the count.
      const partition = record.partition ?? (key ? javaPartition(key, count) : this.#home.partition % count);
      const batches = partitions[partition];
      if (!batches)
        throw invalid(`${topic} has no partition ${partition}; give it more than its ${count} partitions`);
      while (!batches.at(-1)?.add(record, maxBytes)) batches.push(new BatchWriter());
    }
    const queues = [...topics].flatMap(([topic, partitions]) =>
      partitions.map((batches, partition) =>
        batches.map((batch) => this.#numbered({ topic, partition }, batch)),
      ),
    );
    return queues.filter((queue) => queue.length > 0);
  }

  async #countOf(topic: string): Promise<number> {
    const known = this.#counts.get(topic);
    if (known && performance.now() - known.at < COUNT_MAX_AGE_MS) return known.count;
    const count = await this.#cluster.partitionCount(topic);
    this.#counts.set(topic, { count, at: performance.now() });
    return count;
  }

  #numbered(at: KafkaPartition, batch: BatchWriter): OutgoingBatch {
    const name = `${at.topic}-${at.partition}`;
    const sequence = this.#nextSequences.get(name) ?? 0;
    this.#nextSequences.set(name, (sequence + batch.count) % SEQUENCE_WRAP);
    return { ...at, bytes: batch.finish(this.#id, sequence), count: batch.count };
  }

  /** In rounds, each with one batch of every partition, so that a partition's batches cannot overtake each other. */
  async #produce(queues: readonly OutgoingBatch[][]): Promise<void> {
    for (let round = 0; ; round++) {
      const leaders = new Map<string, { leader: Address; batches: OutgoingBatch[] }>();
      for (const batch of queues.flatMap((queue) => queue[round] ?? [])) {
        const leader = await this.#cluster.leaderOf(batch);
        if (!leaders.has(nameOf(leader))) leaders.set(nameOf(leader), { leader, batches: [] });
        leaders.get(nameOf(leader))!.batches.push(batch);
      }
      if (leaders.size === 0) return;
      await allEnded(
        [...leaders.values()].map(async ({ leader, batches }) => {
          while (batches.length > 0) await this.#produceTo(leader, batches.splice(0, BATCHES_PER_REQUEST));
        }),
      );
    }
  }

  async #produceTo(leader: Address, batches: readonly OutgoingBatch[]): Promise<void> {
    const request = produce(batches, this.#id.transactionalId);
    try {
      // The broker knows a repeated batch by its sequence number.
      const { throttleMs } = await repeatWhile(BUSY, () => this.#cluster.ask(leader, request));
      this.#limits.noteThrottle(throttleMs);
    } catch (error) {
      for (const batch of batches) this.#cluster.forgetLeader(batch);
      const tooLarge = answered(error, 'MESSAGE_TOO_LARGE', 'RECORD_LIST_TOO_LARGE');
      if (!tooLarge || batches.every(({ count }) => count === 1)) throw error;
      // Other producers may have been refused the same size meanwhile, which is no reason to go lower still.
      this.#limits.batchBytes = Math.min(this.#limits.batchBytes, Math.floor(this.#batchBytes / 4));
      throw new Error('a batch is too large for its topic, so the next try sends smaller ones', {
        cause: error,
      });
    }
  }

  #askCoordinator(request: Request<void>): Promise<void> {
    return this.#cluster.askCoordinator({ type: 'transaction', key: this.#id.transactionalId }, request);
  }
}

/** Rejects only when all have settled, so that no request of a transaction runs on behind its end. */
async function allEnded(requests: readonly unknown[]): Promise<void> {
  await Promise.allSettled(requests);
  await Promise.all(requests);
}
