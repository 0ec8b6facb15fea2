// What a member tells its callers: the live state of a key, and how its partitions are doing.
import { untilAborted } from '../../base/abort.js';
import { describe, invalid, KeyGroupsError, typed } from '../../base/errors.js';
import { ignoreRejection } from '../../base/user-code.js';
import type { Backend, BackendStats } from '../../index.js';
import type { KafkaAssignment } from '../client/types.js';
import type { InputPartitioners } from '../partitioners.js';
import { Bell, within } from '../waiting.js';
import { bytesOf, must } from './options.js';
import type { LivePartition } from './own-partition.js';
import { isThenable } from './processor.js';

/** How long a query waits for a rebalance, a restore or a handler. */
const QUERY_WAIT_MS = 30_000;

/** Plain data, which `JSON.stringify` takes. Times are milliseconds since 1970. */
export interface ConsumerStatus {
  /** It is in its group, and every partition that it owns is running. */
  ready: boolean;
  /** Those that it owns, in order. */
  partitions: PartitionStatus[];
}

/** Its counts begin anew each time that the partition is restored. */
export interface PartitionStatus {
  partition: number;
  /** It is `opening` while `onOpen` runs. */
  phase: 'restoring' | 'opening' | 'running' | 'closing';
  /**
   * The messages of all inputs that are yet to be handled to the end, also while a handler hangs. It goes by
   * offsets, so it includes transactions' markers. It is 0 until the partition is restored.
   */
  lag: number;
  /** When the last message was handled, or before that, when the restore began or ended. */
  lastProgressAt: number;
  /** When this member last committed a checkpoint. A partition where nothing changes commits none. */
  lastCommitAt: number | undefined;
  /** Messages that were handled to the end, and those of them that `onError` passed over. */
  handled: number;
  passedOver: number;
  /** Output that is not sent yet, in batches of about 64 KiB at the most. */
  waitingOutput: number;
  /** Of the backend, while it is opening or running. */
  stats: BackendStats | undefined;
}

interface Query<T> {
  readonly key: string | Uint8Array;
  readonly read: (backend: Backend) => T;
  readonly isOver: boolean;
}

/** Knows which partitions are here and who has the others. */
export class Directory {
  /** Set before the first assignment. */
  partitioners!: InputPartitioners;
  /** The partitions that are held. One that is being restored has the time when that began. */
  readonly #held = new Map<number, LivePartition | number>();
  readonly #changed = new Bell();
  #assignment: KafkaAssignment | undefined;
  #isRebalancing = true;
  #closed = false;

  /** Undefined during a rebalance. */
  set assignment(assignment: KafkaAssignment | undefined) {
    this.#isRebalancing = !assignment;
    this.#assignment = assignment ?? this.#assignment;
    this.#changed.ring();
  }

  /** The partition, if it is processing here. */
  live(partition: number): LivePartition | undefined {
    const held = this.#held.get(partition);
    return typeof held === 'object' && !held.signal.aborted ? held : undefined;
  }

  set(partition: number, state: LivePartition | 'restoring' | 'released'): void {
    if (state === 'released') this.#held.delete(partition);
    else this.#held.set(partition, state === 'restoring' ? Date.now() : state);
    this.#changed.ring();
  }

  close(): void {
    this.#closed = true;
    this.#changed.ring();
  }

  status(): ConsumerStatus {
    const partitions = [...this.#held].sort(([a], [b]) => a - b).map(([at, held]) => statusOf(at, held));
    const assignment = this.#assignment;
    const isInGroup = !this.#closed && assignment !== undefined && !assignment.lost.aborted;
    const ready =
      isInGroup &&
      partitions.every(({ phase }) => phase === 'running') &&
      (this.#isRebalancing || assignment.partitions.every((partition) => this.#held.has(partition)));
    return { ready, partitions };
  }

  async query<T>(key: string | Uint8Array, read: (backend: Backend) => T): Promise<T> {
    const bytes = bytesOf('The key of a query', key);
    must(typeof read === 'function', 'read', read, 'a function');
    const query = { key, read, isOver: false };
    const answer = this.#answer(query, bytes);
    if (await within(QUERY_WAIT_MS, answer)) return answer;
    query.isOver = true;
    throw notReady(key);
  }

  async #answer<T>(query: Query<T>, key: Buffer): Promise<T> {
    while (!this.#closed && !query.isOver) {
      const changed = this.#changed.next();
      if (!this.#assignment) {
        await changed;
        continue;
      }
      // This is asked in each round, since a partition that was restored may remember more of the partitioner.
      const partition = await this.partitioners
        .partitionOf(key, this.#assignment.partitionCount)
        .catch((error: unknown) => Promise.reject(typed(error, "find the key's partition")));
      const live = this.live(partition);
      const { partitions, owners } = this.#assignment;
      if (live) {
        try {
          // Otherwise `read` would block the thread while the store is asked. It meets any failure itself.
          if (live.backend.restored.lazy) await live.backend.ready([query.key]).catch(() => {});
          return await readBetweenMessages(live, query);
        } catch (error) {
          if (!live.signal.aborted || error !== live.signal.reason) throw error;
        }
      } else if (this.#isRebalancing || partitions.includes(partition)) await changed;
      else throw notOwner(partition, owners[partition]);
    }
    throw new KeyGroupsError('CLOSED', 'The consumer has stopped; ask another member');
  }
}

function statusOf(partition: number, held: LivePartition | number): PartitionStatus {
  if (typeof held === 'number') {
    const nothing = { lag: 0, lastCommitAt: undefined, handled: 0, passedOver: 0, waitingOutput: 0 };
    return { partition, phase: 'restoring', lastProgressAt: held, ...nothing, stats: undefined };
  }
  const { backend, processor, checkpointer, outbox, signal } = held;
  const phase = processor.isOpening ? 'opening' : 'running';
  return {
    partition,
    phase: signal.aborted ? 'closing' : phase,
    lag: processor.lag,
    lastProgressAt: Math.round(Date.now() - (performance.now() - processor.progressAt)),
    lastCommitAt: checkpointer.committedAt,
    ...processor.counts,
    waitingOutput: outbox.isEmpty ? 0 : Math.max(1, outbox.end - outbox.start),
    stats: signal.aborted ? undefined : backend.stats(),
  };
}

/** Rejects with the partition's signal's reason if it stops processing first. */
function readBetweenMessages<T>({ processor, signal }: LivePartition, query: Query<T>): Promise<T> {
  const answer = new Promise<T>((resolve, reject) => {
    processor.between(() => {
      if (signal.aborted) return;
      try {
        if (query.isOver) throw notReady(query.key);
        const result = processor.read(query.read);
        if (!isThenable(result)) return resolve(result);
        ignoreRejection(result);
        throw invalid(
          'The read of a query must be synchronous, since the next message runs after it returns',
        );
      } catch (error) {
        reject(error);
      }
    });
  });
  return untilAborted(answer, signal);
}

function notReady(key: string | Uint8Array): KeyGroupsError {
  return new KeyGroupsError('UNAVAILABLE', `The partition of ${describe(key)} is not ready; retry later`);
}

function notOwner(partition: number, advertise: string | undefined): KeyGroupsError {
  const remedy = advertise === undefined ? 'ask the other members' : `ask ${advertise}`;
  const message = `The key is in partition ${partition}, which another member owns; ${remedy}`;
  return new KeyGroupsError('NOT_OWNER', message, { advertise });
}
