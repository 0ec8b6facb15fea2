// How the members of a group share partitions out. They talk through version 0 of Kafka's consumer protocol, so its
// tools can show the group. What that protocol has no field for travels as JSON in its user data: see the two schemas.
import { createHash } from 'node:crypto';
import * as v from 'valibot';
import type { MemberBytes } from './requests.js';
import type { KafkaClaim } from './types.js';
import { WireReader, WireWriter } from './wire.js';

const Index = v.pipe(v.number(), v.integer(), v.minValue(0));
/** The first and last of each run of partitions. A list of all, from every member, would be too large for the broker. */
const Runs = v.pipe(
  v.array(v.tuple([Index, Index])),
  v.transform((runs) =>
    runs.flatMap(([first, last]) => Array.from({ length: last - first + 1 }, (_, at) => first + at)),
  ),
);
const SubscriptionSchema = v.object({
  advertise: v.optional(v.string()),
  generationId: v.number(),
  leaving: v.boolean(),
  owned: Runs,
  holding: Runs,
  incoming: Runs,
  warm: Runs,
  local: Runs,
});
/** The broker keeps all assignments in one record of limited size, so nothing here may grow with the group. */
const AssignmentSchema = v.object({
  partitionCount: Index,
  memberCount: Index,
  anyAdvertises: v.boolean(),
  /** The furthest step that any move in the group has reached. */
  moves: v.picklist(['none', 'warming', 'closing']),
  incoming: v.array(Index),
  outgoing: v.array(Index),
});

type Subscription = Claim & { readonly advertise?: string | undefined };
export type Assignment = v.InferOutput<typeof AssignmentSchema> & Share;

/**
 * A broker admits a member only if it offers the group's protocol name, so the name stands for all that members must
 * have in common. One with other topics would checkpoint a partition without their offsets, and one with another store
 * would start it from nothing. The broker refuses them, which leaves the running members undisturbed.
 */
export function protocolName(topics: readonly string[], storeId: string | undefined): string {
  return `keygroups-${createHash('sha256').update(`${topics.join()} ${storeId}`).digest('hex').slice(0, 16)}`;
}

export function encodeSubscription(topics: readonly string[], subscription: Subscription): Buffer {
  const lists = Object.entries(subscription).map(([name, one]) => [
    name,
    Array.isArray(one) ? runsOf(one) : one,
  ]);
  const json = JSON.stringify(Object.fromEntries(lists));
  const writer = new WireWriter().int16(0);
  return writer
    .array(topics, (topic) => writer.string(topic))
    .bytes(Buffer.from(json))
    .finish();
}

function runsOf(partitions: readonly number[]): [first: number, last: number][] {
  const runs: [number, number][] = [];
  for (const partition of partitions.toSorted((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === partition - 1) runs.at(-1)![1] = partition;
    else runs.push([partition, partition]);
  }
  return runs;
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
  const shares = assignPartitions(claims, partitionCount);
  const isClosing = shares.flatMap(({ partitions }) => partitions).length < partitionCount;
  const isWarming = shares.some(({ incoming }) => incoming.length > 0);
  const common = {
    partitionCount,
    memberCount: members.length,
    anyAdvertises: claims.some(({ advertise }) => advertise !== undefined),
    moves: isClosing ? 'closing' : isWarming ? 'warming' : 'none',
  };
  return members.map(({ memberId }, at) => {
    const { partitions, ...moving } = shares[at]!;
    const writer = new WireWriter().int16(0);
    writer.structs(topics, (topic) => writer.string(topic).array(partitions, (one) => writer.int32(one)));
    return { memberId, bytes: writer.bytes(Buffer.from(JSON.stringify({ ...common, ...moving }))).finish() };
  });
}

export function decodeAssignment(bytes: Buffer): Assignment {
  const reader = new WireReader(bytes.subarray(2));
  const [first] = reader.structs(() => ({ topic: reader.string(), partitions: reader.int32s() }));
  return {
    ...v.parse(AssignmentSchema, JSON.parse(reader.bytes().toString())),
    partitions: first!.partitions,
  };
}

/** What a member says about itself when it joins. */
export interface Claim extends KafkaClaim {
  /** The generation of `owned`. Of two claims to a partition, the later one counts. */
  readonly generationId: number;
  /** Its last assignment, which it would like to keep. */
  readonly owned: readonly number[];
}

export const NO_CLAIM: KafkaClaim = { leaving: false, holding: [], incoming: [], warm: [], local: [] };

type Member = Claim & { readonly memberId: string };
export type Share = Record<'partitions' | 'incoming' | 'outgoing', number[]>;

/**
 * Each member's share. A partition that has to leave its holder does so in three steps, with a rebalance for each:
 *
 * 1. It stays with the holder as `outgoing`, and is `incoming` for its next owner, which warms it.
 * 2. That member has said that it is warm. It is in nobody's `partitions`, so the holder closes it.
 * 3. Nobody holds it, and the next owner gets it.
 *
 * The step follows from the claims alone. So any member can lead, and any can die, between two of them.
 */
export function assignPartitions(members: readonly Member[], partitionCount: number): Share[] {
  const shares = new Map<Member | undefined, Share>(
    members.map((member) => [member, { partitions: [], incoming: [], outgoing: [] }]),
  );
  const holders = claimants(members, ({ holding }) => holding);
  for (const [partition, target] of balance(members, partitionCount).entries()) {
    const holder = holders.get(partition);
    if (!holder || holder === target) {
      shares.get(target)?.partitions.push(partition);
      continue;
    }
    shares.get(target)?.incoming.push(partition);
    const isWarm = !target || (target.incoming.includes(partition) && target.warm.includes(partition));
    if (isWarm || !holder.owned.includes(partition)) continue;
    shares.get(holder)!.partitions.push(partition);
    shares.get(holder)!.outgoing.push(partition);
  }
  return [...shares.values()];
}

/**
 * Where each partition should end up: nowhere, if all members are leaving. Shares differ by one at most, and as few
 * partitions move as that allows.
 *
 * Where there is a choice, a partition goes on with its move, or else to a member that has its files, or else home: to
 * the member that a round robin in the order of ids would pick.
 */
function balance(members: readonly Member[], partitionCount: number): (Member | undefined)[] {
  const targets = Array.from<Member | undefined>({ length: partitionCount });
  const staying = members
    .filter(({ leaving }) => !leaving)
    .sort((a, b) => (a.memberId < b.memberId ? -1 : 1));
  if (staying.length === 0) return targets;
  const homeOf = (partition: number): Member => staying[partition % staying.length]!;
  const owners = claimants(members, ({ owned }) => owned.filter((one) => one < partitionCount));
  const ownedBy = (member: Member): number[] => member.owned.filter((one) => owners.get(one) === member);

  // 1. The larger shares go to members that can fill them: with what they own, or else with what they have files of.
  const least = Math.floor(partitionCount / staying.length);
  const isFree = (partition: number): boolean => owners.get(partition)?.leaving !== false;
  const fills = (member: Member, more: readonly number[]): number =>
    Number(ownedBy(member).length + more.length > least);
  const fullness = new Map(
    staying.map((one) => [
      one,
      4 * fills(one, []) + 2 * fills(one, one.incoming) + fills(one, one.local.filter(isFree)),
    ]),
  );
  const fullestFirst = staying.toSorted((a, b) => fullness.get(b)! - fullness.get(a)!);
  const room = new Map(
    fullestFirst.map((one, at) => [one, least + Number(at < partitionCount % staying.length)]),
  );
  const offer = (member: Member, partitions: Iterable<number>): void => {
    for (const partition of partitions) {
      if (room.get(member) === 0) return;
      if (partition >= partitionCount || targets[partition]) continue;
      targets[partition] = member;
      room.set(member, room.get(member)! - 1);
    }
  };

  // 2. Members keep what fits. They give up first what those with room to spare are best prepared for.
  const takers = staying.filter((member) => ownedBy(member).length < room.get(member)!);
  const prepared = PREPARED.map((list) => new Set(takers.flatMap((member) => member[list])));
  for (const member of staying) {
    const readiness = (partition: number): number =>
      prepared.reduce((rank, set) => 2 * rank + Number(set.has(partition)), 0) * 2 +
      Number(homeOf(partition) !== member);
    offer(
      member,
      ownedBy(member).sort((a, b) => readiness(a) - readiness(b)),
    );
  }

  // 3. The rest go where they are prepared for, to members with little choice first. Or home, or wherever there is room.
  for (const list of PREPARED)
    for (const member of takers.toSorted((a, b) => a[list].length - b[list].length))
      offer(member, member[list]);
  for (const partition of targets.keys()) offer(homeOf(partition), [partition]);
  for (const member of takers) offer(member, targets.keys());
  return targets;
}

/** The ways in which a member can be prepared for a partition, the best first. */
const PREPARED = ['incoming', 'warm', 'local'] as const;

/** By partition, the member with the latest claim to it. */
function claimants(
  members: readonly Member[],
  listOf: (member: Member) => readonly number[],
): Map<number, Member> {
  const oldestFirst = members.toSorted((a, b) => a.generationId - b.generationId);
  return new Map(oldestFirst.flatMap((member) => listOf(member).map((partition) => [partition, member])));
}
