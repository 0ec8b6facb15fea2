// How the members of a group share partitions out. They talk through version 0 of Kafka's consumer protocol, so its
// tools can show the group. What that protocol has no field for travels as JSON in its user data: see the two schemas.
import { createHash } from 'node:crypto';
import * as v from 'valibot';
import type { MemberBytes } from './requests.js';
import { WireReader, WireWriter } from './wire.js';

const Index = v.pipe(v.number(), v.integer(), v.minValue(0));
const SubscriptionSchema = v.object({
  advertise: v.optional(v.string()),
  generationId: v.number(),
  owned: v.array(Index),
  holding: v.array(Index),
});
/** The broker keeps all assignments in one record of limited size, so nothing here may grow with the group. */
const AssignmentSchema = v.object({ partitionCount: Index, anyAdvertises: v.boolean() });

type Subscription = v.InferOutput<typeof SubscriptionSchema>;

/**
 * A broker admits a member only if it offers the group's protocol name, so the name stands for all that members must
 * have in common. One with other topics would checkpoint a partition without their offsets, and one with another store
 * would start it from nothing. The broker refuses them, which leaves the running members undisturbed.
 */
export function protocolName(topics: readonly string[], storeId: string | undefined): string {
  return `keygroups-${createHash('sha256').update(`${topics.join()} ${storeId}`).digest('hex').slice(0, 16)}`;
}

export function encodeSubscription(topics: readonly string[], subscription: Subscription): Buffer {
  const writer = new WireWriter().int16(0);
  return writer
    .array(topics, (topic) => writer.string(topic))
    .bytes(Buffer.from(JSON.stringify(subscription)))
    .finish();
}

export function decodeSubscription(bytes: Buffer): Subscription {
  const reader = new WireReader(bytes.subarray(2));
  reader.structs(() => reader.string()); // The topics.
  return v.parse(SubscriptionSchema, JSON.parse(reader.bytes().toString()));
}

/** The leader's work: from each member's subscription to its assignment. */
export function assign(
  topics: readonly string[],
  partitionCount: number,
  members: readonly MemberBytes[],
): MemberBytes[] {
  const claims = members.map(({ memberId, bytes }) => ({ memberId, ...decodeSubscription(bytes) }));
  const owners = assignPartitions(claims, partitionCount);
  const anyAdvertises = claims.some(({ advertise }) => advertise !== undefined);
  const userData = Buffer.from(JSON.stringify({ partitionCount, anyAdvertises }));
  return members.map(({ memberId }) => {
    const own = [...owners.keys()].filter((partition) => owners[partition] === memberId);
    const writer = new WireWriter().int16(0);
    writer.structs(topics, (topic) =>
      writer.string(topic).array(own, (partition) => writer.int32(partition)),
    );
    return { memberId, bytes: writer.bytes(userData).finish() };
  });
}

export function decodeAssignment(
  bytes: Buffer,
): v.InferOutput<typeof AssignmentSchema> & { partitions: number[] } {
  const reader = new WireReader(bytes.subarray(2));
  const [first] = reader.structs(() => ({ topic: reader.string(), partitions: reader.int32s() }));
  return {
    ...v.parse(AssignmentSchema, JSON.parse(reader.bytes().toString())),
    partitions: first!.partitions,
  };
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
