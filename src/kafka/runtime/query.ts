import { onAbort, untilAborted } from '../../base/abort.js';
import { describe, invalid, KeyGroupsError } from '../../base/errors.js';
import type { Backend } from '../../index.js';
import type { KafkaAssignment } from '../client/types.js';
import type { PartitionOf } from '../partitioners.js';
import { bytesOf, must } from './options.js';
import type { LivePartition } from './own-partition.js';
import { isThenable } from './processor.js';
import { Bell, within } from '../waiting.js';

/** How long a query waits for a rebalance, a restore or a handler. */
const QUERY_WAIT_MS = 30_000;

/** Knows which partitions are processing here and who has the others, and answers queries from that. */
export class Directory {
  readonly #live = new Map<number, LivePartition>();
  readonly #changed = new Bell();
  #assignment: KafkaAssignment | undefined;
  #partitionCount: number | undefined;
  #closed = false;

  /** Undefined during a rebalance. */
  set assignment(assignment: KafkaAssignment | undefined) {
    this.#assignment = assignment;
    this.#partitionCount = assignment?.partitionCount ?? this.#partitionCount;
    this.#changed.ring();
  }

  get live(): ReadonlyMap<number, LivePartition> {
    return this.#live;
  }

  add(partition: number, live: LivePartition): void {
    this.#live.set(partition, live);
    onAbort(live.signal, () => this.#live.delete(partition));
    this.#changed.ring();
  }

  close(): void {
    this.#closed = true;
    this.#changed.ring();
  }

  async query<T>(
    key: string | Uint8Array,
    read: (backend: Backend) => T,
    partitionOf: PartitionOf,
  ): Promise<T> {
    const bytes = bytesOf('The key of a query', key);
    must(typeof read === 'function', 'read', read, 'a function');
    const query = { key, read, isOver: false };
    const answer = this.#answer(
      query,
      () => this.#partitionCount && partitionOf(bytes, this.#partitionCount),
    );
    if (await within(QUERY_WAIT_MS, answer)) return answer;
    query.isOver = true;
    throw notReady(key);
  }

  async #answer<T>(query: Query<T>, findPartition: () => number | undefined): Promise<T> {
    while (!this.#closed && !query.isOver) {
      const partition = findPartition();
      const live = partition === undefined ? undefined : this.#live.get(partition);
      const assignment = this.#assignment;
      if (live) {
        try {
          // Otherwise `read` would block the thread while the store is asked. It meets any failure itself.
          if (live.backend.restored.lazy) await live.backend.ready([query.key]).catch(() => {});
          return await readBetweenMessages(live, query);
        } catch (error) {
          if (!live.signal.aborted || error !== live.signal.reason) throw error;
        }
      } else if (assignment && !assignment.partitions.includes(partition!)) {
        throw notOwner(partition!, assignment.owners[partition!]);
      } else await this.#changed.next();
    }
    throw new KeyGroupsError('CLOSED', 'The consumer has stopped; ask another member');
  }
}

interface Query<T> {
  readonly key: string | Uint8Array;
  readonly read: (backend: Backend) => T;
  readonly isOver: boolean;
}

/** Rejects with the partition's signal's reason if it stops processing first. */
function readBetweenMessages<T>({ backend, processor, signal }: LivePartition, query: Query<T>): Promise<T> {
  const answer = new Promise<T>((resolve, reject) => {
    processor.between(() => {
      if (signal.aborted) return;
      try {
        if (query.isOver) throw notReady(query.key);
        const result = query.read(backend);
        if (!isThenable(result)) return resolve(result);
        result.then(undefined, () => {});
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
