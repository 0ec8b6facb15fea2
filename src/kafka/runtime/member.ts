// One member of a consumer group, from its start to its stop.
import { randomUUID } from 'node:crypto';
import { onAbort, untilAborted, withLinkedAbort } from '../../base/abort.js';
import { pause, Notifier, within } from '../../base/waiting.js';
import { KeyGroupsError, typed } from '../../base/errors.js';
import { readObject } from '../../store/object-store.js';
import { provideTopic } from '../changelog.js';
import type { KafkaAssignment, KafkaClaim, KafkaConnection } from '../client/types.js';
import { retrying } from '../outage.js';
import { commonCount, InputPartitioners } from '../partitioners.js';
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
import { announce, type Ownership } from './ownership.js';
import { Turns } from './processor.js';
import { Directory } from './query.js';
import { partitionCountChanged } from './source-record.js';

/**
 * Runs one member of a consumer group, with durable state for each partition that the group gives it. Every
 * message affects state and emitted output exactly once; the handler's other effects happen at least once.
 *
 * After `signal` aborts, it resolves once the partitions are handed over and the group is left. However it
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

/** Of `stopTimeoutMs`, for the others to warm. The rest is for the last checkpoints, if the process has only that long. */
const WARMING_SHARE = 2 / 3;
/** The longest wait for the checkpoint before a move, and for partitions that close to give their memory back. */
const CHECKPOINT_WAIT_MS = 5000;
const MEMORY_WAIT_MS = 500;

/** A partition that this member is restoring, processing or closing. */
interface Held {
  readonly memoryBytes: number;
  readonly controller: AbortController;
  /** It never rejects. */
  readonly closed: Promise<void>;
  /** It will close, if it has not begun to. */
  isEnding: boolean;
}

/**
 * Follows a consumer group from one assignment to the next, and opens and closes partitions to match. It answers a
 * rebalance at once, whatever they are doing, so one that hangs holds up no other. See `assignPartitions` for the steps
 * of a move.
 */
export class Member {
  readonly settings: Settings;
  readonly connection: KafkaConnection;
  readonly turns = new Turns();
  readonly outputs: OutputTopics;
  readonly partitioners: InputPartitioners;
  readonly directory: Directory;
  readonly #cache: LocalCache;
  readonly #held = new Map<number, Held>();
  readonly #failures: unknown[] = [];
  readonly #changed = new Notifier();
  /** Abort when a stop begins, and when it has closed the last partition. */
  readonly #stopping = new AbortController();
  readonly #stopped = new AbortController();
  #assignment: KafkaAssignment | undefined;
  #storeId: string | undefined;

  constructor(settings: Settings, connection: KafkaConnection, cache: LocalCache, directory: Directory) {
    this.settings = settings;
    this.connection = connection;
    this.outputs = new OutputTopics(connection);
    this.partitioners = directory.partitioners = new InputPartitioners(settings, connection);
    this.#cache = cache;
    cache.onWarm = this.#changed.notify;
    this.directory = directory;
  }

  /** The latest. A partition may outlive several. */
  get assignment(): KafkaAssignment {
    return this.#assignment!;
  }

  /** Whether partitions are closing because the member is, and not only because they move. */
  get isStopping(): boolean {
    return this.#stopping.signal.aborted && !this.assignment.lost.aborted;
  }

  /** Asks the broker whether the assignment holds. A partition that it has lost is told to stop first. */
  confirm(): Promise<void> {
    return this.assignment.heartbeat();
  }

  /** Runs until the consumer's signal aborts or something fails. Every partition is closed before it settles. */
  async run(): Promise<void> {
    const unlink = onAbort(this.settings.signal, () => this.#stop(this.#assignment?.memberCount !== 1));
    try {
      await this.#retrying(() => this.#checkTopics());
      this.#storeId = await this.#retrying(() => this.#identifyStore());
      for (;;) await this.#serveAssignment();
    } catch (error) {
      // A stop needs the group only to shorten the wait of its partitions.
      if (!this.#stopping.signal.aborted) this.#failures.push(error);
    }
    unlink();
    this.#stop(false);
    await this.#closings();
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
    if (changelog) await provideTopic(this.connection, changelog, partitionCount);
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
    this.directory.rebalance();
    const { assignment, claim } = await (this.#stopping.signal.aborted
      ? untilAborted(this.#join(), this.#stopped.signal)
      : this.#retrying(() => this.#join()));
    this.#check(assignment);
    this.#assignment = assignment;
    const { partitions, revoked, lost } = assignment;
    onAbort(lost, () => {
      if (this.#assignment === assignment) this.#closeAll();
    });

    // 2. Close, open and warm. A stop that began while others were in the group has nobody to wait for once they are gone.
    if (this.#stopping.signal.aborted && assignment.memberCount === 1) this.#closeAll();
    for (const [partition, held] of this.#held)
      if (!partitions.includes(partition) && !held.isEnding) void this.#handOver(partition, held);
    if (!lost.aborted && !this.#stopping.signal.aborted) this.#openAssigned(assignment);
    this.#tendCache();
    this.directory.follow(assignment, claim.holding);

    // 3. Wait for a reason to join again.
    onAbort(revoked, this.#changed.notify);
    while (!revoked.aborted && !this.#hasNews(claim))
      await untilAborted(this.#changed.next(), this.#stopped.signal);
  }

  async #join(): Promise<{ assignment: KafkaAssignment; claim: KafkaClaim }> {
    const { group, topic, topics, advertise } = this.settings;
    // The group no longer keeps these partitions from others, so a join would hand them over without their checkpoints.
    if (this.#assignment?.lost.aborted) await this.#closings();
    this.#stopped.signal.throwIfAborted();
    const claim = {
      ...this.#cache.contents,
      holding: [...this.#held.keys()],
      incoming: this.#assignment?.incoming ?? [],
      leaving: this.#stopping.signal.aborted,
    };
    const request = { group, topic, topics, advertise, storeId: this.#storeId, ...claim };
    return { assignment: await this.connection.join(request), claim };
  }

  /** Whether a move waits to hear what has changed since this claim. */
  #hasNews(claim: KafkaClaim): boolean {
    const { incoming, memberCount } = this.assignment;
    const isStopping = this.#stopping.signal.aborted;
    if (isStopping && memberCount === 1) return false;
    if (isStopping !== claim.leaving || claim.holding.some((one) => !this.#held.has(one))) return true;
    // All are reported together, since a download would slow the restore of the partition that stands still.
    const unreported = incoming.filter((one) => !claim.incoming.includes(one) || !claim.warm.includes(one));
    const { warm } = this.#cache.contents;
    return unreported.length > 0 && unreported.every((one) => warm.includes(one));
  }

  #check(assignment: KafkaAssignment): void {
    const { topic, onPartitionCountChange } = this.settings;
    checkAgainstTopic(this.settings, assignment.partitionCount);
    const before = this.#assignment?.partitionCount ?? assignment.partitionCount;
    if (before === assignment.partitionCount) return;
    if (onPartitionCountChange === 'fail')
      throw partitionCountChanged(topic, before, assignment.partitionCount);
    this.#closeAll(); // Their checkpoints name the count.
  }

  /** A partition that needs another share of the memory is opened again. */
  #openAssigned({ partitions, incoming, partitionCount }: KafkaAssignment): void {
    const staying = [...this.#held].filter(([, { isEnding }]) => !isEnding);
    const shares = shareMemory({
      memoryBytes: this.settings.memoryBytes,
      partitionCount,
      assigned: [...partitions, ...incoming],
      held: new Map(staying.map(([partition, { memoryBytes }]) => [partition, memoryBytes])),
    });
    for (const [partition, held] of staying) if (held.memoryBytes !== shares.get(partition)) close(held);
    const memoryFreed = this.#closings();
    for (const partition of partitions) {
      if (this.#held.get(partition)?.isEnding === false) continue;
      this.#open({ partition, partitionCount, memoryBytes: shares.get(partition)! }, memoryFreed);
    }
  }

  #open(
    share: Pick<Ownership, 'partition' | 'partitionCount' | 'memoryBytes'>,
    memoryFreed: Promise<unknown>,
  ): void {
    const { settings } = this;
    const { partition, memoryBytes } = share;
    const controller = new AbortController();
    const own = async (previous: Held | undefined): Promise<void> => {
      await previous?.closed;
      await within(MEMORY_WAIT_MS, memoryFreed);
      announce({ settings, partition }, 'assigned');
      const dir = await this.#cache.claim(partition);
      const owned = { ...share, settings, member: this, name: `${settings.topic}-${partition}`, dir };
      await withLinkedAbort([controller.signal], ({ signal }) => ownPartition(owned, signal));
    };
    const closed = own(this.#held.get(partition))
      .catch((error: unknown) => {
        this.#failures.push(error);
        this.#stop(false);
      })
      .finally(() => {
        if (this.#held.get(partition)?.closed === closed) this.#held.delete(partition);
        announce({ settings, partition }, 'released');
        this.#tendCache();
        this.#endIfStopped();
      });
    this.#held.set(partition, { memoryBytes, controller, closed, isEnding: false });
  }

  /**
   * What was written since the last checkpoint would be uploaded and downloaded while the partition stands still. So it
   * goes on through one more checkpoint, and then for as long again, in which the next owner fetches that.
   */
  async #handOver(partition: number, held: Held): Promise<void> {
    held.isEnding = true;
    const live = this.directory.live(partition);
    const startedAt = performance.now();
    const waitMs = Math.min(CHECKPOINT_WAIT_MS, this.settings.stopTimeoutMs);
    if (live && (await within(waitMs, Promise.race([live.checkpointer.snapshot(), held.closed]))))
      await pause(performance.now() - startedAt, held.controller.signal);
    close(held);
  }

  #tendCache(): void {
    if (!this.#stopping.signal.aborted) this.#cache.tend(this.assignment, this.#held);
  }

  /** The member stays in the group until its last partition is closed. */
  #stop(waitForOthers: boolean): void {
    this.#stopping.abort();
    this.#cache.stopTending();
    this.directory.isStopping = true;
    const waitMs = WARMING_SHARE * this.settings.stopTimeoutMs;
    if (waitForOthers) void pause(waitMs, this.#stopped.signal).then(() => this.#closeAll());
    else this.#closeAll();
    this.#endIfStopped();
  }

  #endIfStopped(): void {
    if (this.#stopping.signal.aborted && this.#held.size === 0) this.#stopped.abort();
    this.#changed.notify();
  }

  #closeAll(): void {
    for (const held of this.#held.values()) close(held);
  }

  #closings(): Promise<unknown> {
    return Promise.all(
      [...this.#held.values()].filter(({ isEnding }) => isEnding).map(({ closed }) => closed),
    );
  }

  #retrying<T>(attempt: () => Promise<T>): Promise<T> {
    const { group, dir, outageTimeoutMs } = this.settings;
    const task = { doing: `join the group ${group}`, where: dir, outageTimeoutMs };
    return retrying(task, this.#stopping.signal, () => untilAborted(attempt(), this.#stopped.signal));
  }
}

function close(held: Held): void {
  held.isEnding = true;
  held.controller.abort();
}
