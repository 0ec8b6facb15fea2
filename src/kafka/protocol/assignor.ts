// Members talk through Kafka's consumer protocol, so its tools can show the group. What that protocol has no
// field for travels as JSON in its user data: see the two schemas.
import { createHash } from 'node:crypto';
import * as v from 'valibot';
import type { ConsumerProtocol, JoinRequest, MemberBytes } from './driver.js';
import { assignPartitions } from './sticky.js';

const Index = v.pipe(v.number(), v.integer(), v.minValue(0));
const SubscriptionSchema = v.object({
  advertise: v.optional(v.string()),
  generationId: v.number(),
  owned: v.array(Index),
  holding: v.array(Index),
});
const OwnersSchema = v.object({
  /** Each member's `advertise`. */
  members: v.array(v.nullable(v.string())),
  /** By partition, an index into `members`, or -1. */
  owners: v.array(v.number()),
});

export type Subscription = v.InferOutput<typeof SubscriptionSchema>;

const STICKY = 'keygroups-sticky';
const NO_CLAIM: Subscription = { generationId: -1, owned: [], holding: [] };

/**
 * A broker admits a member only if the whole group has a protocol name in common. With several topics, the name
 * includes them. A member with other topics would checkpoint a partition without their offsets, so the broker
 * has to refuse it, which leaves the running members undisturbed.
 */
export function protocolsOf(
  codec: ConsumerProtocol,
  topics: readonly string[],
  subscription: Subscription,
): JoinRequest['protocols'] {
  const metadata = codec.encodeSubscription(topics, Buffer.from(JSON.stringify(subscription)));
  const digest = createHash('sha256').update(topics.join()).digest('hex').slice(0, 16);
  return [{ name: topics.length === 1 ? STICKY : `${STICKY}-${digest}`, metadata }];
}

/** The leader's work, for members that all read the same topics. */
export function assign(
  codec: ConsumerProtocol,
  topics: readonly string[],
  partitionCount: number,
  members: readonly MemberBytes[],
): MemberBytes[] {
  const claims = members.map(({ memberId, bytes }) => ({
    memberId,
    ...(parse(SubscriptionSchema, codec.decodeSubscription(bytes).userData) ?? NO_CLAIM),
  }));
  const owners = assignPartitions(claims, partitionCount);
  const table: v.InferOutput<typeof OwnersSchema> = {
    members: claims.map(({ advertise }) => advertise ?? null),
    owners: owners.map((owner) => claims.findIndex(({ memberId }) => memberId === owner)),
  };
  const userData = Buffer.from(JSON.stringify(table));
  return members.map(({ memberId }) => {
    const own = [...owners.keys()].filter((partition) => owners[partition] === memberId);
    const partitions = Object.fromEntries(topics.map((topic) => [topic, own]));
    return { memberId, bytes: codec.encodeAssignment(partitions, userData) };
  });
}

/** By partition, its owner's `advertise`. */
export function ownersIn(userData: Buffer | null): (string | undefined)[] {
  const table = parse(OwnersSchema, userData);
  return table?.owners.map((index) => table.members[index] ?? undefined) ?? [];
}

/** Other assignors send no user data, or some of their own. */
function parse<T>(schema: v.GenericSchema<unknown, T>, userData: Buffer | null): T | undefined {
  const result = v.safeParse(v.pipe(v.string(), v.parseJson(), schema), String(userData));
  return result.success ? result.output : undefined;
}
