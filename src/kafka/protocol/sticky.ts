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
