// Members talk through Kafka's consumer protocol, so its tools can show the group. What that protocol has no
// field for travels as JSON in its user data: see the two schemas.
import { createHash } from 'node:crypto';
import * as v from 'valibot';
import type { ConsumerProtocol, JoinRequest, MemberBytes } from './driver.js';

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

/** What a member says about itself when it joins. */
export interface Claim {
  readonly memberId: string;
  /** The generation of `owned`. Of two claims to a partition, the later one counts. */
  readonly generationId: number;
  /** Its last assignment, which it would like to keep. */
  readonly owned: readonly number[];
  /** The partitions that it is still processing. */
  readonly holding: readonly number[];
}

/**
 * The id of each partition's member. Shares differ by one at most, and as few partitions move as that allows.
 * A partition that has to move while a member holds it gets no owner, until that member joins without it.
 *
 * Where there is a choice, a partition goes home: to the member that a round robin in the order of ids would
 * pick. A member id starts with its client id, so a restarted machine tends to get its local files back.
 */
export function assignPartitions(claims: readonly Claim[], partitionCount: number): (string | undefined)[] {
  const members = claims
    .toSorted((a, b) => (a.memberId < b.memberId ? -1 : 1))
    .map((claim) => ({ ...claim, kept: [] as number[], room: Math.floor(partitionCount / claims.length) }));
  const homeOf = (partition: number) => members[partition % members.length]!;

  // 1. Settle who had each partition.
  const claimed = new Set<number>();
  for (const member of members.toSorted((a, b) => b.generationId - a.generationId)) {
    member.kept = [...new Set(member.owned)].filter((one) => one < partitionCount && !claimed.has(one));
    for (const partition of member.kept) claimed.add(partition);
  }
  // 2. The larger shares go to members that can fill them with what they have.
  const fullestFirst = members.toSorted(
    (a, b) => Number(b.kept.length > b.room) - Number(a.kept.length > a.room),
  );
  for (const member of fullestFirst.slice(0, partitionCount % members.length)) member.room++;

  const owners = Array.from<string | undefined>({ length: partitionCount });
  const offer = (partition: number, member: (typeof members)[number]): void => {
    if (owners[partition] !== undefined || member.room === 0) return;
    owners[partition] = member.memberId;
    member.room--;
  };
  // 3. Members keep what fits, those at home first. The rest go home, or else wherever there is room.
  for (const member of members) {
    for (const partition of member.kept) if (homeOf(partition) === member) offer(partition, member);
    for (const partition of member.kept) offer(partition, member);
  }
  for (const partition of owners.keys()) offer(partition, homeOf(partition));
  for (const partition of owners.keys()) for (const member of members) offer(partition, member);

  // 4. Nobody gets a partition that another member has yet to checkpoint.
  for (const { memberId, holding } of members) {
    for (const partition of holding) {
      if (partition < partitionCount && owners[partition] !== memberId) owners[partition] = undefined;
    }
  }
  return owners;
}
