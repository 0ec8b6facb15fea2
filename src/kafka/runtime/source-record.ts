// What a partition's checkpoint says about its sources:
//
//   offsets: { '<topic>/<partition>': '<offset of the next message>' }
//   meta:    { kafka: { group, partitionCount, streamTime, leaderEpochs: [[topic, offset, epoch]],
//                       inputs: [{ topic, topicId, partitioning, movedBy }] } }
//
// An epoch and a topic id hold only for the offset that is stored with them, since a tool may set another.
import * as v from 'valibot';
import { describe, invalid, type KeyGroupsError } from '../../base/errors.js';
import { type CheckpointRecord, runtimeMetaOf } from '../../format/checkpoint.js';
import type { Json, Offsets } from '../../index.js';
import type { Ownership } from './ownership.js';

export const NO_EPOCH = -1;

/** How far a topic's partition has been handled. */
export interface Position {
  readonly topic: string;
  /** Of the first message that the state does not reflect. */
  readonly offset: bigint;
  /** Of the message before it. */
  readonly leaderEpoch: number;
  /** Of the topic that the offset belongs to. One that is deleted and created again has another. */
  readonly topicId?: string | undefined;
  /**
   * How many different keys were looked at, and the partitioners that one of them contradicts: each by its name, or
   * as `topic:<id>` for that of another input.
   */
  readonly partitioning?: { readonly keys: number; readonly ruledOut: readonly string[] } | undefined;
  /** The partitioner that `repartition` placed the state by, if the user named none. */
  readonly movedBy?: string | undefined;
}

export interface Progress {
  readonly positions: readonly Position[];
  readonly streamTime: number;
}

const InputSchema = v.object({
  topic: v.string(),
  topicId: v.optional(v.string()),
  partitioning: v.optional(v.object({ keys: v.number(), ruledOut: v.array(v.string()) })),
  movedBy: v.optional(v.string()),
});

const SourceSchema = v.object({
  group: v.string(),
  partitionCount: v.number(),
  streamTime: v.optional(v.number(), 0),
  leaderEpochs: v.optional(v.array(v.tuple([v.string(), v.string(), v.number()])), []),
  inputs: v.optional(v.array(InputSchema), []),
});

export function sourceRecord(
  { group, partition, partitionCount }: { group: string; partition: number; partitionCount: number },
  { positions, streamTime }: Progress,
): { offsets: Offsets; meta: Json } {
  const leaderEpochs = positions.map(({ topic, offset, leaderEpoch }) => [
    topic,
    String(offset),
    leaderEpoch,
  ]);
  const inputs = positions.map(({ topic, topicId, partitioning, movedBy }) => ({
    topic,
    ...(topicId && { topicId }),
    ...(partitioning && { partitioning: { keys: partitioning.keys, ruledOut: [...partitioning.ruledOut] } }),
    ...(movedBy && { movedBy }),
  }));
  return {
    offsets: Object.fromEntries(
      positions.map(({ topic, offset }) => [`${topic}/${partition}`, String(offset)]),
    ),
    meta: { kafka: { group, partitionCount, streamTime, leaderEpochs, inputs } },
  };
}

/** Undefined for state that was seeded by hand. */
export function storedSource(checkpoint: CheckpointRecord): v.InferOutput<typeof SourceSchema> | undefined {
  const parsed = v.safeParse(SourceSchema, runtimeMetaOf(checkpoint));
  return parsed.success ? parsed.output : undefined;
}

export function storedPosition(
  checkpoint: CheckpointRecord,
  topic: string,
  partition: number,
): Position | undefined {
  const offset = checkpoint.offsets[`${topic}/${partition}`];
  if (offset === undefined) return undefined;
  if (!/^\d+$/.test(offset))
    throw invalid(`The stored offset of ${topic}/${partition} is ${describe(offset)}; seed it with a number`);
  const source = storedSource(checkpoint);
  const epoch = source?.leaderEpochs.find(([of, at]) => of === topic && at === offset);
  const input = source?.inputs.find((one) => one.topic === topic);
  const topicId = epoch && input?.topicId;
  return { ...input, topic, offset: BigInt(offset), leaderEpoch: epoch?.[2] ?? NO_EPOCH, topicId };
}

/** Brokers before Kafka 2.8 have no ids, and nor has a checkpoint of 5703241. */
export function isRecreated({ topicId }: Position, presentId: string | undefined): boolean {
  return topicId !== undefined && presentId !== undefined && topicId !== presentId;
}

/**
 * Throws if the checkpoint was made for another group or partition count and the user has not opted to go
 * on. Returns whether it names the present ones.
 */
export function checkSource({ settings, partitionCount }: Ownership, checkpoint: CheckpointRecord): boolean {
  const stored = storedSource(checkpoint);
  if (!stored) return false;
  if (stored.group !== settings.group && settings.onGroupChange === 'fail') {
    throw invalid(
      `The state of ${settings.topic} in this store belongs to the group ${describe(stored.group)}, not ${describe(settings.group)}; use another store, or stop that group and set onGroupChange: 'continue'`,
    );
  }
  if (stored.partitionCount !== partitionCount && settings.onPartitionCountChange === 'fail')
    throw partitionCountChanged(settings.topic, stored.partitionCount, partitionCount);
  return stored.group === settings.group && stored.partitionCount === partitionCount;
}

export function partitionCountChanged(topic: string, before: number, now: number): KeyGroupsError {
  return invalid(
    `${topic} has ${now} partitions, but had ${before} when its state was written, so keys now reach partitions that lack their state; stop every member and move the state with repartition({ ...options, to }), or set onPartitionCountChange: 'continue'`,
  );
}
