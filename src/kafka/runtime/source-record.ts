// What a partition's checkpoint says about its source:
//   offsets: { '<topic>/<partition>': '<offset of the next message>' }
//   meta:    { kafka: { group, partitionCount } }
import * as v from 'valibot';
import { describe, invalid } from '../../base/errors.js';
import type { Checkpoint, Json, Offsets } from '../../index.js';
import type { Settings } from './options.js';
import type { Ownership } from './ownership.js';

const MetaSchema = v.object({ kafka: v.object({ group: v.string(), partitionCount: v.number() }) });

export function sourceRecord(owned: Ownership, offset: bigint): { offsets: Offsets; meta: Json } {
  const { group, topic } = owned.settings;
  return {
    offsets: { [`${topic}/${owned.partition}`]: String(offset) },
    meta: { kafka: { group, partitionCount: owned.assignment.partitionCount } },
  };
}

export function storedOffset(settings: Settings, partition: number, checkpoint: Checkpoint): bigint {
  const source = `${settings.topic}/${partition}`;
  const offset = checkpoint.offsets[source] ?? '';
  if (/^\d+$/.test(offset)) return BigInt(offset);
  throw invalid(
    `The checkpoint in ${settings.storeOf(partition).location} has no offset for ${source}; give each partition a store of its own`,
  );
}

/**
 * Throws if the checkpoint was made for another group or partition count and the user has not opted to go
 * on. Returns whether it names the present ones. State that was seeded by hand names none.
 */
export function checkSource({ settings, assignment }: Ownership, checkpoint: Checkpoint): boolean {
  const meta = checkpoint.handles[0]?.meta;
  if (!v.is(MetaSchema, meta)) return false;
  const { group, partitionCount } = meta.kafka;
  if (group !== settings.group && settings.onGroupChange === 'fail') {
    throw invalid(
      `The state of ${settings.topic} in this store belongs to the group ${describe(group)}, not ${describe(settings.group)}; use another store, or stop that group and set onGroupChange: 'continue'`,
    );
  }
  if (partitionCount !== assignment.partitionCount && settings.onPartitionCountChange === 'fail') {
    throw invalid(
      `${settings.topic} has ${assignment.partitionCount} partitions, but had ${partitionCount} when its state was written, so keys now reach partitions that lack their state; rebuild it in a new store, or set onPartitionCountChange: 'continue'`,
    );
  }
  return group === settings.group && partitionCount === assignment.partitionCount;
}
