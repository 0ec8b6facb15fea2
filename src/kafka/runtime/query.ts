// What a member tells its callers: the live state of a key, and how its partitions are doing.
import { untilAborted } from '../../base/abort.js';
import { describe, invalid, KeyGroupsError, typed } from '../../base/errors.js';
import { ignoreRejection } from '../../base/user-code.js';
import type { Backend, BackendStats } from '../../index.js';
import type { KafkaAssignment } from '../client/types.js';
import type { InputPartitioners } from '../partitioners.js';
import { Notifier, within } from '../../base/waiting.js';
import { bytesOf } from './options.js';
import { must } from '../../base/options.js';
import { CHUNK_BYTES } from './outbox.js';
import type { LivePartition } from './own-partition.js';
import { isThenable } from './processor.js';

/** How long a query waits for a rebalance, a restore or a handler. */
const QUERY_WAIT_MS = 30_000;

/** Plain data, which `JSON.stringify` takes. Times are milliseconds since 1970. */
export interface ConsumerStatus {
  /** It is in its group, is not stopping, and every partition that it owns is handling messages. */
  ready: boolean;
  /** Those that it owns or is about to, in order. */
  partitions: PartitionStatus[];
}

/** Its counts begin anew each time that the partition is restored. */
export interface PartitionStatus {
  partition: number;
  /**
   * In their order. It is `warming` while another member still handles its messages, and `opening` while `onOpen` runs.
   * When `leaving` it handles messages as ever, while its next owner warms it.
   */
  phase: 'warming' | 'restoring' | 'opening' | 'running' | 'leaving' | 'closing';
  /**
   * The messages of all inputs that are yet to be handled to the end, also while a handler hangs. It goes by
   * offsets, so it includes transactions' markers. It is 0 until the partition is restored.
   */
  lag: number;
  /** When the last message was handled, or before that, when the warming or the restore began or ended. */
  lastProgressAt: number;
  /** When this member last committed a checkpoint. A partition where nothing changes commits none. */
  lastCommitAt: number | undefined;
  /** Messages that were handled to the end, and those of them that `onError` passed over. */
  handled: number;
  passedOver: number;
  /** Output that is not sent yet, in batches of about 64 KiB at the most. */
  waitingOutput: number;
  /** Of the backend, while it is opening, running or leaving. */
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
  isStopping = false;
  /** The partitions that are held. One that is being restored has the time when that began. */
  readonly #held = new Map<number, LivePartition | number>();
  readonly #changed = new Notifier();
  #assignment: KafkaAssignment | undefined;
  /** The partitions for which the others name this member, until the next assignment. */
  #named = new Set<number>();
  /** Since when each is being warmed. */
  #incoming = new Map<number, number>();
  #isRebalancing = true;
  #closed = false;

  rebalance(): void {
    this.#isRebalancing = true;
  }

  /** `holding` is what the member held when it joined. */
  follow(assignment: KafkaAssignment, holding: readonly number[]): void {
    this.#assignment = assignment;
    this.#named = new Set([...assignment.partitions, ...holding]);
    this.#incoming = new Map(assignment.incoming.map((one) => [one, this.#incoming.get(one) ?? Date.now()]));
    this.#isRebalancing = assignment.revoked.aborted;
    this.#changed.notify();
  }

  /** The partition, if it is processing here. */
  live(partition: number): LivePartition | undefined {
    const held = this.#held.get(partition);
    return typeof held === 'object' && !held.signal.aborted ? held : undefined;
  }

  set(partition: number, state: LivePartition | 'restoring' | 'released'): void {
    if (state === 'released') this.#held.delete(partition);
    else this.#held.set(partition, state === 'restoring' ? Date.now() : state);
    this.#changed.notify();
  }

  close(): void {
    this.#closed = true;
    this.#changed.notify();
  }

  status(): ConsumerStatus {
    const assignment = this.#assignment;
    if (!assignment || this.#closed) return { ready: false, partitions: [] };
    const staying = assignment.partitions.filter((one) => !assignment.outgoing.includes(one));
    const partitions = [
      ...[...this.#held].map(([at, held]) =>
        typeof held === 'number' ? notOpen(at, 'restoring', held) : statusOf(at, held, staying.includes(at)),
      ),
      ...[...this.#incoming]
        .filter(() => !this.isStopping)
        .map(([at, since]) => notOpen(at, 'warming', since)),
    ].sort((a, b) => a.partition - b.partition);
    const working = partitions.filter(({ phase }) => phase === 'running' || phase === 'leaving');
    const ready =
      !this.isStopping &&
      !assignment.lost.aborted &&
      assignment.partitions.every((one) => working.some(({ partition }) => partition === one));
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
      const { owners } = this.#assignment;
      if (live) {
        try {
          // Otherwise `read` would block the thread while the store is asked. It meets any failure itself.
          if (live.backend.restored.lazy) await live.backend.ready([query.key]).catch(() => {});
          return await readBetweenMessages(live, query);
        } catch (error) {
          if (!live.signal.aborted || error !== live.signal.reason) throw error;
        }
      } else if (this.#isRebalancing || this.#named.has(partition)) await changed;
      else if (this.isStopping && owners[partition] === undefined)
        break; // All may be stopping, and nobody own it.
      else throw notOwner(partition, owners[partition]);
    }
    throw new KeyGroupsError('CLOSED', 'The consumer has stopped; ask another member');
  }
}

function notOpen(partition: number, phase: 'warming' | 'restoring', since: number): PartitionStatus {
  const nothing = { lag: 0, lastCommitAt: undefined, handled: 0, passedOver: 0, waitingOutput: 0 };
  return { partition, phase, lastProgressAt: since, ...nothing, stats: undefined };
}

function statusOf(partition: number, live: LivePartition, isStaying: boolean): PartitionStatus {
  const { backend, processor, checkpointer, outbox, log, signal } = live;
  const phase = processor.isOpening ? 'opening' : isStaying ? 'running' : 'leaving';
  return {
    partition,
    phase: signal.aborted ? 'closing' : phase,
    lag: processor.lag,
    lastProgressAt: Math.round(Date.now() - (performance.now() - processor.progressAt)),
    lastCommitAt: checkpointer.committedAt,
    ...processor.counts,
    waitingOutput: outbox.isEmpty
      ? Math.ceil((log?.unsentBytes ?? 0) / CHUNK_BYTES)
      : Math.max(1, outbox.end - outbox.start),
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
