// Moves a stopped job's state to another number of partitions, or to other topics.
import { isDeepStrictEqual } from 'node:util';
import { assertNewStore, commitFirst } from '../admin/new-store.js';
import { atLatestCommit, moveRows, type RowWriter, withHandle, withWriters } from '../admin/stored-rows.js';
import { untilAborted, withLinkedAbort } from '../base/abort.js';
import { checkFields, type Fields, must, parseOptions, Signal } from '../base/options.js';
import { pause } from '../base/waiting.js';
import { describe, invalid, KeyGroupsError, typed } from '../base/errors.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { HandleRecord } from '../format/handle.js';
import { findCheckpoint } from '../format/head.js';
import { IDS_PER_EPOCH } from '../format/objects.js';
import type { Changelog, Key, Offsets } from '../index.js';
import type { ObjectStore } from '../store/object-store.js';
import { kafkaChangelog } from './changelog.js';
import { checkClient, type KafkaClient, type KafkaConnection, type KafkaMessage } from './client/types.js';
import { retrying } from './outage.js';
import { checkPartitioner, commonCount, type PartitionOf, learnedPartitioner } from './partitioners.js';
import { runConsumer } from './runtime/member.js';
import {
  bytesOf,
  checkGroup,
  checkTopics,
  CONSUMER_OPTIONS,
  type ConsumerOptions,
} from './runtime/options.js';
import { OUTBOX_STATE, outboxSpan } from './runtime/outbox.js';
import { expectState, PartitionStores } from './runtime/partition-stores.js';
import {
  isRecreated,
  NO_EPOCH,
  type Position,
  sourceRecord,
  storedPosition,
  storedSource,
} from './runtime/source-record.js';

type Place = Pick<ConsumerOptions, 'topic' | 'topics' | 'store'>;

/** All but `to` and `messageKeyOf` are the stopped job's own options. */
export interface RepartitionOptions extends Omit<ConsumerOptions, 'handler' | 'dir'> {
  /** With these two, a job that was behind or was killed first finishes its work in the old store. */
  handler?: ConsumerOptions['handler'] | undefined;
  dir?: string | undefined;
  /** A new store, and the topics that the job reads from now on. Default: the same ones, which have grown. */
  to: Place;
  /**
   * The key of the messages that a key of state belongs to, or null to leave it behind. Default: the key itself,
   * if it is a string or bytes.
   */
  messageKeyOf?: ((key: Key, state: string) => string | Uint8Array | null) | undefined;
}

/** The commit of an old partition whose state was moved. */
export interface MovedPartition {
  readonly partition: number;
  readonly checkpointId: number;
  /** How many commits after that checkpoint were read from the changelog. */
  readonly commits: number;
  readonly offsets: Offsets;
}

/** Long enough for a partition to get a new leader, or for a producer to end its transaction. */
const OUTAGE_TIMEOUT_MS = 30_000;
/** While the job catches up, the time between its checkpoints, and between its reads of an input that is done. */
const CATCH_UP_INTERVAL_MS = 1000;

/**
 * Copies a stopped job's state to a new store, with each key in the partition that its messages go to from now
 * on. It is INEXACT if the job could then miss a message, or handle one without its key's state. The old store
 * is only read, unless the job has to catch up.
 */
export async function repartition(options: RepartitionOptions): Promise<MovedPartition[]> {
  const settings = checkOptions(options);
  try {
    const connection = await settings.client.connect();
    return await moveState(settings, new Logs(settings, connection)).finally(() => connection.close());
  } catch (error) {
    throw typed(error, `repartition the state of ${settings.group}`, settings.signal);
  }
}

async function moveState(settings: Settings, logs: Logs): Promise<MovedPartition[]> {
  const { to, signal } = settings;
  // 1. Check, and let the job finish what only its old partitions can do.
  let job = await readJob(settings, logs);
  for (let partition = 0; partition < job.newCount; partition++)
    await assertNewStore(await to.stores.find(partition, signal), signal);
  const backlog = await findBacklog(settings, logs, job);
  const reason = backlog.reason ?? (await whyUnfinished(job, signal));
  if (reason) {
    await catchUp(settings, backlog.ends, reason);
    job = await readJob(settings, logs);
    const remaining = await whyUnfinished(job, signal);
    if (remaining) throw inexact(`${remaining}; call repartition again`);
  }
  const starts = await findStarts(settings, logs, job);

  // 2. Mark the new stores, so that a job refuses any that a failure leaves without its checkpoint.
  const stores: ObjectStore[] = [];
  for (const partition of starts.keys()) {
    const { store, leavePointers } = await to.stores.findToWrite(partition, signal);
    await leavePointers();
    await expectState(store, signal);
    stores.push(store);
  }

  // 3. Copy and upload. That can take long, so check again afterwards.
  const handles = await fill(settings, job, starts, stores);
  const after = await readJob(settings, logs);
  if (after.newCount !== job.newCount || !isDeepStrictEqual(commitsOf(after), commitsOf(job)))
    throw new KeyGroupsError(
      'BUSY',
      'The job ran, or a topic grew, during the copy; stop the job and try again',
    );
  await findStarts(settings, logs, after);

  // 4. Commit. From here on it is too late to abort.
  for (const [partition, store] of stores.entries())
    await commitFirst(store, [handles[partition]!], job.retain, undefined);
  return commitsOf(job);
}

function commitsOf({ old }: StoppedJob): MovedPartition[] {
  return old.map(({ checkpoint }, partition) => {
    const { id, offsets, handles } = checkpoint!;
    const mark = handles[0]!.commits;
    return { partition, checkpointId: id, commits: mark ? mark.through!.next - mark.next : 0, offsets };
  });
}

interface Settings {
  readonly client: KafkaClient;
  readonly group: string;
  readonly from: { readonly topics: readonly string[]; readonly stores: PartitionStores };
  readonly to: Settings['from'];
  /** Undefined if the user named none. */
  readonly partitionOf: PartitionOf | undefined;
  readonly messageKeyOf: (key: Key, state: string) => Buffer | null;
  readonly jobOptions: Omit<RepartitionOptions, 'to' | 'messageKeyOf'>;
  readonly signal: AbortSignal | undefined;
}

const FIELDS: Fields<RepartitionOptions, unknown> = { ...CONSUMER_OPTIONS, to: true, messageKeyOf: true };
const PLACE_FIELDS: Fields<Place> = { topic: true, topics: true, store: true };

function checkOptions(options: RepartitionOptions): Settings {
  const {
    to,
    messageKeyOf = itself,
    ...jobOptions
  } = checkFields('The options of repartition', options, FIELDS);
  const { client, group, store, signal } = options;
  checkGroup(group);
  must(typeof messageKeyOf === 'function', 'messageKeyOf', messageKeyOf, 'a function');
  const topics = checkTopics(options);
  checkFields('to', to, PLACE_FIELDS);
  const toTopics = to.topic === undefined && to.topics === undefined ? topics : checkTopics(to);
  parseOptions('options', { signal }, { signal: Signal }).signal?.throwIfAborted();
  return {
    client: checkClient(client),
    group,
    from: { topics, stores: new PartitionStores(store, topics) },
    to: { topics: toTopics, stores: new PartitionStores(to.store, toTopics) },
    partitionOf: options.partitioner === undefined ? undefined : checkPartitioner(options.partitioner),
    messageKeyOf(key, state) {
      const messageKey = messageKeyOf(key, state);
      return messageKey === null ? null : bytesOf('The result of messageKeyOf', messageKey);
    },
    jobOptions,
    signal,
  };
}

function itself(key: Key, state: string): string | Uint8Array {
  if (typeof key === 'string' || key instanceof Uint8Array) return key;
  throw invalid(
    `The state ${describe(state)} has the key ${describe(key)}, which a producer could have written in several ways; pass messageKeyOf`,
  );
}

interface OldPartition {
  readonly store: ObjectStore;
  /** Undefined if the job was stopped before it had one. */
  readonly checkpoint: CheckpointRecord | undefined;
  readonly changelogs: readonly Changelog[];
  readonly streamTime: number;
}

interface StoppedJob {
  readonly old: readonly OldPartition[];
  readonly newCount: number;
  readonly retain: number;
  readonly partitionOf: PartitionOf;
  /** Its name, if it is the one that the job has learned. */
  readonly movedBy: string | undefined;
  /** Of every new partition. It is the highest of the old ones, since a lower one would open closed windows again. */
  readonly streamTime: number;
  /** Of the first message that the job has not handled, in any partition of its old or new topics. */
  positionOf(topic: string, partition: number): Promise<Position>;
}

async function readJob(
  { client, group, from, to, partitionOf, signal }: Settings,
  logs: Logs,
): Promise<StoppedJob> {
  const members = await logs.ask((connection) => connection.memberCount({ group }));
  if (members > 0) {
    const message = `The group ${group} has ${members} members; stop them all, and wait for any that were killed to time out`;
    throw new KeyGroupsError('BUSY', message);
  }
  const old: OldPartition[] = [];
  let first: { count: number; retain: number } | undefined;
  do {
    const store = await from.stores.find(old.length, signal);
    const { head, checkpoint: snapshot } = await findCheckpoint(store, undefined, signal);
    const topic = snapshot?.handles[0]!.commits?.topic;
    const changelogs = topic === undefined ? [] : [kafkaChangelog({ client, topic, partition: old.length })];
    const checkpoint =
      snapshot && (await atLatestCommit({ store, checkpoint: snapshot, changelogs, signal })).checkpoint;
    const stored = checkpoint && storedSource(checkpoint);
    first ??= stored && { count: stored.partitionCount, retain: head!.retain };
    if (!first) {
      const message = `${store.location} has no checkpoint of a consumer; check store and topics, or run the job once`;
      throw new KeyGroupsError('NOT_FOUND', message);
    }
    if (stored && stored.group !== group)
      throw invalid(`${store.location} belongs to the group ${describe(stored.group)}; name that group`);
    if (stored && stored.partitionCount !== first.count)
      throw inexact(
        `${store.location} was written for ${stored.partitionCount} partitions, but partition 0 for ${first.count}; rebuild the state`,
      );
    old.push({ store, checkpoint, changelogs, streamTime: stored?.streamTime ?? 0 });
  } while (old.length < first.count);

  const newCount = await logs.partitionCount(to.topics);
  if (newCount === old.length && to.topics.every((topic) => from.topics.includes(topic)))
    throw invalid(
      `The state is in ${newCount} partitions already; add partitions first, or name other topics in \`to\``,
    );
  const learned = learnedPartitioner(old.flatMap(({ checkpoint }) => checkpoint ?? []));
  return {
    old,
    partitionOf: partitionOf ?? checkPartitioner(learned),
    movedBy: partitionOf ? undefined : learned,
    newCount,
    retain: first.retain,
    streamTime: Math.max(...old.map(({ streamTime }) => streamTime)),
    positionOf(topic, partition) {
      const checkpoint = from.topics.includes(topic) ? old[partition]?.checkpoint : undefined;
      return logs.position(topic, partition, checkpoint && storedPosition(checkpoint, topic, partition));
    },
  };
}

/** Why the old store is not as a clean stop leaves it. */
async function whyUnfinished(
  { old }: StoppedJob,
  signal: AbortSignal | undefined,
): Promise<string | undefined> {
  for (const { store, checkpoint: from } of old) {
    if (!from) return `${store.location} has no checkpoint yet`;
    if (from.snapshotId !== undefined) return `Part of ${store.location} is only in its changelog`;
    // The outbox is empty before any commit to a changelog.
    if (from.handles[0]!.commits) continue;
    if (!from.handles.some(({ states }) => states.some(({ name }) => name === OUTBOX_STATE))) continue;
    // Output cannot move with its key, because Kafka keeps what was sent by partition.
    const { start, end } = await withHandle(
      { store, checkpoint: from, signal },
      from.handles[0]!,
      {},
      outboxSpan,
    );
    if (start < end) return `${store.location} has output that may not be sent`;
  }
  return undefined;
}

/** By old partition and topic, the offset up to which the job has to get before its state moves. */
type Ends = readonly Map<string, bigint>[];

/**
 * In an old partition of a topic that has grown, an unread message is one of three kinds. Its key stays, so either
 * job can handle it. Or it leaves, and only the old job can. Or it has arrived, and only the new job can.
 */
async function findBacklog(
  { from, to }: Settings,
  logs: Logs,
  job: StoppedJob,
): Promise<{ ends: Ends; reason: string | undefined }> {
  const ends = job.old.map(() => new Map<string, bigint>());
  const isIn = (count: number, { key, partition }: KafkaMessage): boolean =>
    !key || job.partitionOf(key, count) === partition;
  let reason: string | undefined;
  let { streamTime } = job;

  // 1. Every message that leaves, and so all before it.
  for (const [partition, endOf] of ends.entries()) {
    for (const topic of from.topics) {
      const position = await job.positionOf(topic, partition);
      endOf.set(topic, position.offset);
      if (!to.topics.includes(topic)) continue;
      let arrived: KafkaMessage | undefined;
      let latest = 0;
      for await (const message of logs.unread(position, partition)) {
        latest = Math.max(latest, message.timestamp);
        if (!isIn(ends.length, message)) {
          if (!isIn(job.newCount, message))
            throw misplaced(message, job.partitionOf(message.key!, job.newCount));
          arrived ??= message;
        } else if (!isIn(job.newCount, message)) {
          if (arrived) {
            throw inexact(
              `${nameOf(message)} was placed by the old partition count, after offset ${arrived.offset} was by the new one; check the partitioner, or set onPartitionCountChange: 'continue' and accept that the keys which moved start afresh`,
            );
          }
          reason ??= `${nameOf(message)} has not been handled, and its key leaves that partition`;
          endOf.set(topic, message.offset + 1n);
          streamTime = Math.max(streamTime, latest);
        }
      }
    }
  }

  // 2. Those that are older than the new stream time, which would otherwise fire timers ahead of them.
  for (const [partition, endOf] of ends.entries()) {
    for (const [topic, offset] of endOf) {
      if (!to.topics.includes(topic) || job.old[partition]!.streamTime === streamTime) continue;
      for await (const message of logs.unread({ topic, offset, leaderEpoch: NO_EPOCH }, partition)) {
        if (message.timestamp >= streamTime || !isIn(ends.length, message)) break;
        reason ??= `${nameOf(message)} has not been handled, and is older than another partition's stream time`;
        endOf.set(topic, message.offset + 1n);
      }
    }
  }
  return { ends, reason };
}

/** Runs the job on its old partitions up to `ends`, and stops it cleanly. */
async function catchUp({ client, jobOptions, signal }: Settings, ends: Ends, reason: string): Promise<void> {
  const { handler, dir } = jobOptions;
  if (!handler || dir === undefined)
    throw inexact(
      `${reason}; give repartition all of the job's options, with handler and dir, so that the job can finish first`,
    );
  await withLinkedAbort([signal], (stopping) => {
    const behind = ends.map((endOf) => new Map(endOf));
    const onCheckpoint = (partition: number, offset: bigint, topic: string): void => {
      if (offset >= ends[partition]!.get(topic)!) behind[partition]!.delete(topic);
      if (behind.every(({ size }) => size === 0)) stopping.abort();
    };
    return runConsumer({
      ...jobOptions,
      client: { connect: async () => endingAt(ends, await client.connect(), onCheckpoint) },
      dir,
      // Later messages wait in other partitions, so the job is not caught up, and its timers must wait too.
      handler: (message, backend, context) => handler(message, backend, { ...context, caughtUp: false }),
      onTick: undefined,
      standby: undefined,
      checkpointIntervalMs: Math.min(jobOptions.checkpointIntervalMs ?? Infinity, CATCH_UP_INTERVAL_MS),
      signal: stopping.signal,
    });
  });
  signal?.throwIfAborted();
}

/** The connection, on which the inputs have only their old partitions, and nothing past `ends`. */
function endingAt(
  ends: Ends,
  real: KafkaConnection,
  onCheckpoint: (partition: number, offset: bigint, topic: string) => void,
): KafkaConnection {
  const changed = <T extends object>(object: T, changes: Partial<T>): T =>
    Object.setPrototypeOf(changes, object) as T;
  return changed(real, {
    partitionCount: async (request) =>
      ends[0]!.has(request.topic) ? ends.length : real.partitionCount(request),
    async join(request) {
      const assignment = await real.join(request);
      return changed(assignment, {
        partitionCount: ends.length,
        partitions: assignment.partitions.filter((partition) => partition < ends.length),
        commit: (partition, offset, topic = request.topic) =>
          assignment.commit(partition, offset, topic).finally(() => onCheckpoint(partition, offset, topic)),
      });
    },
    async bounds(request) {
      const [bounds, end] = [await real.bounds(request), ends[request.partition]?.get(request.topic)];
      return end === undefined ? bounds : { ...bounds, end, highWatermark: end };
    },
    async read(request) {
      const { topic, partition, offset, leaderEpoch = NO_EPOCH } = request;
      const end = ends[partition]?.get(topic);
      if (end === undefined) return real.read(request);
      if (offset >= end) {
        await pause(CATCH_UP_INTERVAL_MS, undefined, { ref: false });
        return { messages: [], nextOffset: offset, end, highWatermark: end, leaderEpoch };
      }
      const batch = await real.read(request);
      if (!batch) return undefined;
      const messages = batch.messages.filter((message) => message.offset < end);
      const nextOffset = batch.nextOffset < end ? batch.nextOffset : end;
      return { ...batch, messages, nextOffset, end, highWatermark: end };
    },
  });
}

/** Where each new partition starts. Throws unless every unread message will meet its key's state there. */
async function findStarts({ from, to }: Settings, logs: Logs, job: StoppedJob): Promise<Position[][]> {
  for (const topic of from.topics.filter((one) => !to.topics.includes(one))) {
    for (let partition = 0, count = await logs.partitionCount([topic]); partition < count; partition++) {
      for await (const message of logs.unread(await job.positionOf(topic, partition), partition))
        throw inexact(
          `${nameOf(message)} has not been handled; stop the producers, and let the job catch up`,
        );
    }
  }
  const starts: Position[][] = [];
  for (let partition = 0; partition < job.newCount; partition++) {
    starts.push(await Promise.all(to.topics.map((topic) => job.positionOf(topic, partition))));
    for (const position of starts[partition]!) {
      // A new partition has only later messages, so a batch is enough to show that the partitioner is the producers'.
      for await (const message of logs.unread(position, partition, {
        oneBatch: partition >= job.old.length,
      })) {
        const expected = message.key ? job.partitionOf(message.key, job.newCount) : partition;
        if (expected !== partition) throw misplaced(message, expected);
      }
    }
  }
  return starts;
}

/** Copies the rows of a job that has finished, and uploads them. */
function fill(
  settings: Settings,
  job: StoppedJob,
  starts: readonly Position[][],
  stores: readonly ObjectStore[],
): Promise<HandleRecord[]> {
  const { group, signal } = settings;
  const { old, streamTime, movedBy } = job;
  const { keyGroups, handles } = old[0]!.checkpoint!;
  const options = stores.map((store) => ({
    store,
    from: null,
    keyGroups,
    shards: handles[0]!.cells,
    signal,
  }));
  return withWriters(options, async (writers) => {
    for (const partition of old.keys()) await moveRowsOf(settings, job, partition, writers);
    const uploaded: HandleRecord[] = [];
    for (const [partition, writer] of writers.entries()) {
      const place = { group, partition, partitionCount: writers.length };
      const positions = starts[partition]!.map((position) => ({ ...position, movedBy }));
      const source = sourceRecord(place, { positions, streamTime });
      uploaded.push(await writer.upload({ checkpointId: IDS_PER_EPOCH + 1, ...source, signal }));
    }
    return uploaded;
  });
}

async function moveRowsOf(
  { messageKeyOf, signal }: Settings,
  { old, partitionOf }: StoppedJob,
  partition: number,
  writers: readonly RowWriter[],
): Promise<void> {
  const stored = { ...old[partition]!, checkpoint: old[partition]!.checkpoint!, signal };
  for (const whole of stored.checkpoint.handles) {
    const handle = { ...whole, states: whole.states.filter(({ name }) => name !== OUTBOX_STATE) };
    await moveRows(stored, handle, writers, ({ key }, { name }) => {
      const messageKey = messageKeyOf(key, name);
      if (!messageKey) return undefined;
      // A rule that does not explain where a key is now cannot be trusted with where it goes.
      const expected = partitionOf(messageKey, old.length);
      if (expected === partition) return writers[partitionOf(messageKey, writers.length)];
      throw inexact(
        `The state ${describe(name)} of partition ${partition} has the key ${describe(key)}, whose messages would have gone to partition ${expected}; check partitioner, or pass messageKeyOf if state is not keyed by the message's key`,
      );
    });
  }
}

/** Asks the brokers about the topics. It writes nothing. */
class Logs {
  readonly #connection: KafkaConnection;
  readonly #group: string;
  readonly #signal: AbortSignal;

  constructor({ group, signal }: Settings, connection: KafkaConnection) {
    this.#connection = connection;
    this.#group = group;
    this.#signal = signal ?? new AbortController().signal;
  }

  ask<T>(request: (connection: KafkaConnection) => Promise<T>): Promise<T> {
    const task = { doing: 'ask the broker', where: this.#group, outageTimeoutMs: OUTAGE_TIMEOUT_MS };
    return retrying(task, this.#signal, () => untilAborted(request(this.#connection), this.#signal));
  }

  async partitionCount(topics: readonly string[]): Promise<number> {
    const counts = topics.map((topic) => this.ask((connection) => connection.partitionCount({ topic })));
    return commonCount(topics, await Promise.all(counts));
  }

  /** The stored position if there is one, and else the log's start. */
  async position(topic: string, partition: number, stored: Position | undefined): Promise<Position> {
    const topicId = await this.ask((connection) => connection.topicId({ topic }));
    if (stored && isRecreated(stored, topicId))
      throw inexact(
        `${topic} was deleted and created again since the job read it; rebuild the state in a new store`,
      );
    if (stored) return stored;
    const { start } = await this.ask((connection) => connection.bounds({ topic, partition }));
    return { topic, offset: start, leaderEpoch: NO_EPOCH, topicId };
  }

  /** The messages from a position to the log's present end, with those that an open transaction holds back. */
  async *unread(
    { topic, offset, leaderEpoch }: Position,
    partition: number,
    { oneBatch = false } = {},
  ): AsyncGenerator<KafkaMessage> {
    const { highWatermark } = await this.ask((connection) => connection.bounds({ topic, partition }));
    for (let movedAt = performance.now(); offset !== highWatermark;) {
      const batch = await this.ask((connection) =>
        connection.read({ topic, partition, offset, leaderEpoch }),
      );
      if (!batch || batch.truncatedAt !== undefined)
        throw inexact(
          `The state is at offset ${offset} of ${topic}-${partition}, which the log no longer has; rebuild it`,
        );
      if (batch.nextOffset > offset) movedAt = performance.now();
      else if (performance.now() - movedAt > OUTAGE_TIMEOUT_MS)
        throw new KeyGroupsError(
          'BUSY',
          `A transaction is open in ${topic}-${partition}; try again when it has ended`,
        );
      yield* batch.messages;
      ({ nextOffset: offset, leaderEpoch } = batch);
      if (offset > highWatermark || (oneBatch && batch.messages.length > 0)) return;
    }
  }
}

function misplaced(message: KafkaMessage, expected: number): KeyGroupsError {
  return inexact(
    `${nameOf(message)} has not been handled, and the state of its key would go to partition ${expected}; check the partitioner, and try again once every producer uses the new partition count`,
  );
}

function nameOf({ topic, partition, offset }: KafkaMessage): string {
  return `The message at offset ${offset} of ${topic}-${partition}`;
}

function inexact(message: string): KeyGroupsError {
  return new KeyGroupsError('INEXACT', message);
}
