import { describe, invalid } from '../../base/errors.js';
import { readHead } from '../../format/head.js';
import { resolveStore } from '../../store/location.js';
import { type ObjectStore, readObject } from '../../store/object-store.js';
import type { ConsumerOptions } from './options.js';

/** Holds the name of the topic whose store has the state. */
const POINTER = 'kafka/state-is-in';
/** Says that the store is not a new job's, even while it has no checkpoint. */
const STATE_EXPECTED = 'kafka/state-is-expected';

export async function expectState(store: ObjectStore, signal: AbortSignal | undefined): Promise<void> {
  await store.create(STATE_EXPECTED, Buffer.from('repartition'), { signal });
}

/** A copy of a job needs its pointers too. */
export async function copyPointer(from: ObjectStore, to: ObjectStore, signal: AbortSignal): Promise<void> {
  const pointer = await readObject(from, POINTER, { maxBytes: 255, signal });
  if (pointer) await to.create(POINTER, pointer, { signal });
}

/** For a store without a checkpoint. */
export async function assertNoStateExpected(store: ObjectStore, signal: AbortSignal): Promise<void> {
  if (await readObject(store, STATE_EXPECTED, { maxBytes: 255, signal }))
    throw invalid(
      `A copy or repartition() has not finished filling ${store.location}; run it again, into a new store`,
    );
}

/**
 * Says where a partition's state is. A store is named `<topic>-<partition>`, and with several topics the state
 * stays in the one that it began in. The others' stores point there, so that it is still found after topics
 * are added, reordered or removed.
 */
export class PartitionStores {
  readonly #locate: Exclude<ConsumerOptions['store'], string>;
  readonly #topics: readonly string[];
  readonly #stores = new Map<string, ObjectStore>();

  constructor(store: ConsumerOptions['store'], topics: readonly string[]) {
    // An ObjectStore has no way to name a prefix within itself.
    if (typeof store !== 'string' && typeof store !== 'function') {
      throw invalid(
        `store must be a path or URL, or a function from a name to a store, such as (name) => s3Store({ bucket, prefix: name }), not ${describe(store)}`,
      );
    }
    if (typeof store === 'string') resolveStore(store);
    this.#locate = typeof store === 'string' ? (name) => `${store.replace(/\/$/, '')}/${name}` : store;
    this.#topics = topics.toSorted();
  }

  /** Writes nothing. */
  async find(partition: number, signal: AbortSignal | undefined): Promise<ObjectStore> {
    return (await this.findToWrite(partition, signal)).store;
  }

  /** The pointers are for good, so leave them once the state is known to be this job's, and before a checkpoint. */
  async findToWrite(
    partition: number,
    signal: AbortSignal | undefined,
  ): Promise<{ store: ObjectStore; leavePointers: () => Promise<void> }> {
    const { home, unmarked } = await this.#search(partition, signal);
    const store = this.named(home, partition);
    const leavePointers = async (): Promise<void> => {
      for (const other of unmarked.map((topic) => this.named(topic, partition)))
        if (other.location !== store.location) await other.create(POINTER, Buffer.from(home), { signal });
    };
    return { store, leavePointers };
  }

  named(topic: string, partition: number): ObjectStore {
    const name = `${topic}-${partition}`;
    const found = this.#stores.get(name) ?? resolveStore(this.#locate(name));
    this.#stores.set(name, found);
    return found;
  }

  async #search(
    partition: number,
    signal: AbortSignal | undefined,
  ): Promise<{ home: string; unmarked: string[] }> {
    const topics = this.#topics;
    const homes = await Promise.all(
      topics.map(async (topic) => {
        const store = this.named(topic, partition);
        const pointer = await readObject(store, POINTER, { maxBytes: 255, signal });
        if (pointer || topics.length === 1) return pointer?.toString() ?? topic;
        return (await readHead(store, signal))?.checkpoints.length ? topic : undefined;
      }),
    );
    const found = homes.filter((home) => home !== undefined);
    const locations = new Set(found.map((home) => this.named(home, partition).location));
    if (locations.size > 1) {
      throw invalid(
        `There is state in both ${[...locations].join(' and ')}, and one job cannot take over both; use another store, or remove the state that is not wanted`,
      );
    }
    return { home: found[0] ?? topics[0]!, unmarked: topics.filter((_, at) => homes[at] === undefined) };
  }
}
