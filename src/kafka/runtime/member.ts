// One member of a consumer group, from its start to its stop.
import { randomUUID } from 'node:crypto';
import { onAbort, untilAborted, withLinkedAbort } from '../../base/abort.js';
import { KeyGroupsError, typed } from '../../base/errors.js';
import { readObject } from '../../store/object-store.js';
import type { KafkaAssignment, KafkaConnection } from '../client/types.js';
import { retrying } from '../outage.js';
import { commonCount, InputPartitioners } from '../partitioners.js';
import { Bell } from '../waiting.js';
import { OutputTopics } from './emit.js';
import { LocalCache } from './local-cache.js';
import { shareMemory } from './memory-shares.js';
import {
  checkOptions,
  type Settings,
  type Consumer,
  type ConsumerOptions,
  checkAgainstTopic,
} from './options.js';
import { ownPartition } from './own-partition.js';
import { announce, type Membership } from './ownership.js';
import { Turns } from './processor.js';
import { Directory } from './query.js';
import { partitionCountChanged } from './source-record.js';

/**
 * Runs one member of a consumer group, with durable state for each partition that the group gives it. Every
 * message affects state and emitted output exactly once; the handler's other effects happen at least once.
 *
 * After `signal` aborts, it resolves once the partitions are checkpointed and the group is left. However it
 * settles, nothing is left open.
 */
export function runConsumer(options: ConsumerOptions): Promise<void> {
  return startConsumer(options).finished;
}

/** `runConsumer`, with a way to read live state. It never throws: bad options reject `finished`. */
export function startConsumer(options: ConsumerOptions): Consumer {
  return startWith(options, new Directory());
}

export function startWith(options: ConsumerOptions, directory: Directory): Consumer {
  const run = async (): Promise<void> => consume(checkOptions(options), directory);
  return {
    finished: run().finally(() => directory.close()),
    query: (key, read) => directory.query(key, read),
    status: () => directory.status(),
  };
}

async function consume(settings: Settings, directory: Directory): Promise<void> {
  if (settings.signal?.aborted) return;
  const cache = await LocalCache.open(settings);
  try {
    const connection = await settings.client.connect();
    try {
      await new Member(settings, connection, cache, directory).run();
    } finally {
      await connection.close();
    }
  } catch (error) {
    throw typed(error, `consume ${settings.topics.join(' and ')}`);
  } finally {
    await cache.close();
  }
}

/** A random id in the first partition's store. The group admits only members that read the same one. */
const STORE_ID = 'kafka/store-id';

/** A partition that this member is restoring, processing or closing. */
interface Held {
  readonly memoryBytes: number;
  readonly controller: AbortController;
  /** It never rejects. */
  readonly closed: Promise<void>;
}

/** Follows a consumer group from one assignment to the next, and opens and closes partitions to match. */
class Member implements Membership {
  readonly settings: Settings;
  readonly connection: KafkaConnection;
  readonly turns = new Turns();
  readonly outputs: OutputTopics;
  readonly partitioners: InputPartitioners;
  readonly directory: Directory;
  readonly #cache: LocalCache;
  readonly #held = new Map<number, Held>();
  readonly #failures: unknown[] = [];
  readonly #joined = new Bell();
  #assignment: KafkaAssignment | undefined;
  #storeId: string | undefined;
  #joining = false;
  #stopping = new AbortController();

  constructor(settings: Settings, connection: KafkaConnection, cache: LocalCache, directory: Directory) {
    this.settings = settings;
    this.connection = connection;
    this.outputs = new OutputTopics(connection);
    this.partitioners = directory.partitioners = new InputPartitioners(settings, connection);
    this.#cache = cache;
    this.directory = directory;
  }

  get assignment(): KafkaAssignment {
    return this.#assignment!;
  }

  get isStopping(): boolean {
    return this.#stopping.signal.aborted && !this.assignment.lost.aborted;
  }

  async confirm(): Promise<void> {
    while (this.#joining) await this.#joined.next();
    await this.assignment.heartbeat();
  }

  /** Runs until the consumer's signal aborts or something fails. Every partition is closed before it settles. */
  async run(): Promise<void> {
    await withLinkedAbort([this.settings.signal], async (stopping) => {
      this.#stopping = stopping;
      try {
        await this.#retrying(() => this.#checkTopics());
        this.#storeId = await this.#retrying(() => this.#identifyStore());
        for (;;) await this.#serveAssignment();
      } catch (error) {
        this.#fail(error);
      }
      await this.#close([...this.#held.keys()]);
    });
    if (this.#failures.length > 0) throw this.#failures[0];
  }

  /** Finds what it can before joining, because a member that joins and then fails disturbs its whole group. */
  async #checkTopics(): Promise<void> {
    const { topics, outputTopics, changelog, stores, topic } = this.settings;
    stores.named(topic, 0);
    await Promise.all(outputTopics.map((one) => this.outputs.lookUp(one)));
    const counts = await Promise.all(topics.map((one) => this.connection.partitionCount({ topic: one })));
    const partitionCount = commonCount(topics, counts);
    checkAgainstTopic(this.settings, partitionCount);
    await (await changelog?.logOf(partitionCount - 1).connect({}))?.close();
  }

  /** A location proves nothing: one path is another directory on each machine, and one bucket has many names. */
  async #identifyStore(): Promise<string> {
    const { stores, topics } = this.settings;
    const store = stores.named(topics.toSorted()[0]!, 0);
    const options = { maxBytes: 255, signal: this.#stopping.signal };
    const known = await readObject(store, STORE_ID, options);
    if (known) return known.toString();
    const offered = randomUUID();
    if (await store.create(STORE_ID, Buffer.from(offered), { signal: options.signal })) return offered;
    const winner = await readObject(store, STORE_ID, options);
    if (winner) return winner.toString();
    throw new KeyGroupsError(
      'UNAVAILABLE',
      `${store.location} refused ${STORE_ID} but does not have it; retry later`,
    );
  }

  async #serveAssignment(): Promise<void> {
    // 1. Join. The partitions that are held go on processing, and the group gives them to nobody else.
    this.#joining = true;
    this.directory.assignment = undefined;
    const { assignment, holding } = await this.#retrying(() => this.#join());
    this.#check(assignment);
    this.#assignment = assignment;
    const { partitions, partitionCount, revoked, lost } = assignment;
    onAbort(lost, () => {
      if (this.#assignment === assignment)
        for (const { controller } of this.#held.values()) controller.abort();
    });

    // 2. Close those that move away, and those that need another share of the memory.
    const staying = [...this.#held].filter(
      ([partition, { controller }]) => partitions.includes(partition) && !controller.signal.aborted,
    );
    const held = new Map(staying.map(([partition, { memoryBytes }]) => [partition, memoryBytes]));
    const { memoryBytes } = this.settings;
    const shares = shareMemory({ memoryBytes, partitionCount, assigned: partitions, held });
    const closing = this.#close(
      [...this.#held.keys()].filter((one) => !held.has(one) || held.get(one) !== shares.get(one)),
    );
    this.#joining = false;
    this.#joined.ring();
    await closing;
    this.#cache.tendOthers(assignment);

    // 3. Open the new ones.
    const isOver = lost.aborted || this.#stopping.signal.aborted;
    for (const [partition, bytes] of shares)
      if (!isOver && !this.#held.has(partition)) this.#open(partition, partitionCount, bytes);

    // 4. A partition that was closed gets its new owner only in the next rebalance, so start that at once.
    if (holding.some((partition) => !partitions.includes(partition))) return;
    this.directory.assignment = assignment;
    await withLinkedAbort([revoked, this.#stopping.signal], ({ signal }) => {
      return new Promise<void>((resolve) => onAbort(signal, resolve));
    });
  }

  async #join(): Promise<{ assignment: KafkaAssignment; holding: number[] }> {
    const { group, topic, topics, advertise } = this.settings;
    const isEnding = ({ controller }: Held): boolean => controller.signal.aborted;
    await this.#close([...this.#held].filter(([, held]) => isEnding(held)).map(([partition]) => partition));
    this.#stopping.signal.throwIfAborted();
    const holding = [...this.#held.keys()];
    const assignment = await this.connection.join({
      group,
      topic,
      topics,
      advertise,
      holding,
      storeId: this.#storeId,
    });
    return { assignment, holding };
  }

  #check(assignment: KafkaAssignment): void {
    const { topic, onPartitionCountChange } = this.settings;
    checkAgainstTopic(this.settings, assignment.partitionCount);
    const before = this.#assignment?.partitionCount ?? assignment.partitionCount;
    if (before === assignment.partitionCount) return;
    if (onPartitionCountChange === 'fail')
      throw partitionCountChanged(topic, before, assignment.partitionCount);
    for (const { controller } of this.#held.values()) controller.abort(); // Their checkpoints name the count.
  }

  #open(partition: number, partitionCount: number, memoryBytes: number): void {
    const { settings } = this;
    const controller = new AbortController();
    const unlink = onAbort(this.#stopping.signal, () => controller.abort());
    const own = async (): Promise<void> => {
      announce({ settings, partition }, 'assigned');
      const dir = await this.#cache.claim(partition);
      const name = `${settings.topic}-${partition}`;
      const owned = { settings, member: this, partition, partitionCount, name, dir, memoryBytes };
      await withLinkedAbort([controller.signal], ({ signal }) => ownPartition(owned, signal));
    };
    const closed = own()
      .catch((error: unknown) => this.#fail(error))
      .finally(() => {
        unlink();
        announce({ settings, partition }, 'released');
      });
    this.#held.set(partition, { memoryBytes, controller, closed });
  }

  async #close(partitions: readonly number[]): Promise<void> {
    await Promise.all(
      partitions.map(async (partition) => {
        const { controller, closed } = this.#held.get(partition)!;
        controller.abort();
        await closed;
        this.#held.delete(partition);
      }),
    );
  }

  #fail(error: unknown): void {
    const { signal } = this.#stopping;
    if (!signal.aborted || error !== signal.reason) this.#failures.push(error);
    this.#stopping.abort();
  }

  #retrying<T>(attempt: () => Promise<T>): Promise<T> {
    const { group, dir, outageTimeoutMs } = this.settings;
    const { signal } = this.#stopping;
    const task = { doing: `join the group ${group}`, where: dir, outageTimeoutMs };
    return retrying(task, signal, () => untilAborted(attempt(), signal));
  }
}
