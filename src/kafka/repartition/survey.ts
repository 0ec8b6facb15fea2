// Asks the stores and the broker whether a job's state can be moved exactly. Nothing here writes.
import { untilAborted } from '../../base/abort.js';
import { describe, invalid, KeyGroupsError } from '../../base/errors.js';
import type { CheckpointRecord } from '../../format/checkpoint.js';
import { findCheckpoint } from '../../format/head.js';
import type { ObjectStore } from '../../store/object-store.js';
import type { KafkaConnection, KafkaMessage } from '../client/types.js';
import { retrying } from '../outage.js';
import { commonCount } from '../partitioners.js';
import { NO_EPOCH, type Position, storedPosition, storedSource } from '../runtime/source-record.js';
import type { Settings } from './options.js';

/** Long enough for a partition to get a new leader. */
const OUTAGE_TIMEOUT_MS = 30_000;

/** An old partition's last checkpoint. */
export interface Source {
  readonly store: ObjectStore;
  readonly checkpoint: CheckpointRecord;
  readonly retain: number;
  readonly streamTime: number;
}

export interface Survey {
  readonly sources: readonly Source[];
  /** Where each new partition starts. */
  readonly starts: readonly (readonly Position[])[];
}

export async function survey(settings: Settings, connection: KafkaConnection): Promise<Survey> {
  const { group, from, to, partitionOf } = settings;
  const broker = new Broker(settings, connection);
  const members = await broker.ask(() => connection.memberCount({ group }));
  if (members > 0) {
    const message = `The group ${group} has ${members} members; stop them all, and wait for any that were killed to time out`;
    throw new KeyGroupsError('BUSY', message);
  }
  const sources = await readSources(settings);
  const count = await broker.partitionCount(to.topics);
  if (count === sources.length && to.topics.every((topic) => from.topics.includes(topic)))
    throw invalid(
      `The state is in ${count} partitions already; add partitions first, or name other topics in \`to\``,
    );
  const handled = (topic: string, partition: number): Position | undefined => {
    const source = from.topics.includes(topic) ? sources[partition] : undefined;
    return source && storedPosition(source.checkpoint, topic, partition);
  };

  // A topic that is left behind must have been read to its end.
  for (const topic of from.topics.filter((one) => !to.topics.includes(one))) {
    for (let partition = 0, all = await broker.partitionCount([topic]); partition < all; partition++) {
      const position = handled(topic, partition) ?? (await broker.start(topic, partition));
      for await (const [message] of broker.unread(position, partition))
        throw inexact(
          `${nameOf(message!)} has not been handled; stop the producers, and let the job catch up`,
        );
    }
  }

  // Every unread message must be where its key's state is going. Those from before a topic grew may not be. A new
  // partition has only later ones, so its first batch is enough to show that the partitioner is the producers'.
  const starts: Position[][] = [];
  for (let partition = 0; partition < count; partition++) {
    const positions: Position[] = [];
    for (const topic of to.topics) {
      const stored = handled(topic, partition);
      positions.push(stored ?? (await broker.start(topic, partition)));
      for await (const messages of broker.unread(positions.at(-1)!, partition)) {
        const stray = messages.find(({ key }) => key && partitionOf(key, count) !== partition);
        if (stray) {
          throw inexact(
            `${nameOf(stray)} has not been handled, and the state of its key would go to partition ${partitionOf(stray.key!, count)}; check the partitioner, and let the job catch up before a topic grows`,
          );
        }
        if (!stored && partition >= sources.length) break;
      }
    }
    starts.push(positions);
  }
  return { sources, starts };
}

export function inexact(message: string): KeyGroupsError {
  return new KeyGroupsError('INEXACT', message);
}

function nameOf({ topic, partition, offset }: KafkaMessage): string {
  return `The message at offset ${offset} of ${topic}-${partition}`;
}

async function readSources({ from, group, signal }: Settings): Promise<Source[]> {
  const sources: Source[] = [];
  let count: number | undefined;
  do {
    const store = await from.stores.find(sources.length, signal);
    const { head, checkpoint } = await findCheckpoint(store, undefined, signal);
    const stored = checkpoint && storedSource(checkpoint);
    if (!head || !checkpoint || !stored) {
      const message = `${store.location} has no checkpoint of a consumer; check store and topics, or run the job once`;
      throw new KeyGroupsError('NOT_FOUND', message);
    }
    if (stored.group !== group)
      throw invalid(`${store.location} belongs to the group ${describe(stored.group)}; name that group`);
    if (stored.partitionCount !== (count ??= stored.partitionCount))
      throw inexact(
        `${store.location} was written for ${stored.partitionCount} partitions, but partition 0 for ${count}; rebuild the state`,
      );
    if (checkpoint.snapshotId !== undefined)
      throw inexact(`Part of ${store.location} is only in its changelog; run the job, and stop it cleanly`);
    sources.push({ store, checkpoint, retain: head.retain, streamTime: stored.streamTime });
  } while (sources.length < count);
  return sources;
}

class Broker {
  readonly #connection: KafkaConnection;
  readonly #group: string;
  readonly #signal: AbortSignal;

  constructor({ group, signal }: Settings, connection: KafkaConnection) {
    this.#connection = connection;
    this.#group = group;
    this.#signal = signal ?? new AbortController().signal;
  }

  ask<T>(request: () => Promise<T>): Promise<T> {
    const task = { doing: 'ask the broker', where: this.#group, outageTimeoutMs: OUTAGE_TIMEOUT_MS };
    return retrying(task, this.#signal, () => untilAborted(request(), this.#signal));
  }

  async partitionCount(topics: readonly string[]): Promise<number> {
    const counts = topics.map((topic) => this.ask(() => this.#connection.partitionCount({ topic })));
    return commonCount(topics, await Promise.all(counts));
  }

  async start(topic: string, partition: number): Promise<Position> {
    const { start } = await this.ask(() => this.#connection.bounds({ topic, partition }));
    return { topic, offset: start, leaderEpoch: NO_EPOCH };
  }

  /** The messages from a position to the log's present end, in batches that are not empty. */
  async *unread(
    { topic, offset, leaderEpoch }: Position,
    partition: number,
  ): AsyncGenerator<readonly KafkaMessage[]> {
    const { end } = await this.ask(() => this.#connection.bounds({ topic, partition }));
    while (offset !== end) {
      const batch = await this.ask(() => this.#connection.read({ topic, partition, offset, leaderEpoch }));
      if (!batch || batch.truncatedAt !== undefined)
        throw inexact(
          `The state is at offset ${offset} of ${topic}-${partition}, which the log no longer has; rebuild it`,
        );
      if (batch.messages.length > 0) yield batch.messages;
      ({ nextOffset: offset, leaderEpoch } = batch);
      if (offset > end) return;
    }
  }
}
