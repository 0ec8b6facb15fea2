import { setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import { KeyGroupsError } from '../../base/errors.js';
import { commonCount } from '../partitioners.js';
import { assign, ownersIn, protocolsOf } from './assignment.js';
import type { Cluster } from './cluster.js';
import type { Timing } from './connection.js';
import type { ConsumerProtocol, Generation, Joined, Link, MemberBytes } from './driver.js';
import { answered } from './failure.js';
import type { KafkaAssignment, KafkaJoin } from './types.js';

/** Runs a call of the public interface, so that its failure is typed. `doing` completes "Could not …". */
export type Call = <T>(doing: string, work: () => Promise<T>) => Promise<T>;

export interface MembershipParts {
  readonly cluster: Cluster;
  readonly codec: ConsumerProtocol;
  readonly timing: Timing;
  readonly call: Call;
}

/** One member's side of Kafka's classic group protocol: join, sync, heartbeat, commit, leave. */
export class Membership {
  readonly #parts: MembershipParts;
  /** Commits that hang must not take the sockets that heartbeats need. */
  readonly #oneCommitAtATime = pLimit(1);
  #group = '';
  #memberId = '';
  #last = { generationId: -1, owned: [] as number[] };
  #session: Session | undefined;
  #left = false;

  constructor(parts: MembershipParts) {
    this.#parts = parts;
  }

  async join(request: KafkaJoin): Promise<KafkaAssignment> {
    const previous = this.#session;
    previous?.stop();
    this.#group = request.group;
    for (;;) {
      try {
        const assignment = await this.#joinAndSync(request);
        if (!assignment) continue;
        previous?.joinSucceeded();
        return assignment;
      } catch (error) {
        if (answered(error, 'UNKNOWN_MEMBER_ID')) {
          this.#memberId = '';
          previous?.lose();
        } else if (!answered(error, 'REBALANCE_IN_PROGRESS', 'ILLEGAL_GENERATION')) {
          previous?.joinFailed();
          throw error;
        }
      }
    }
  }

  /** It also makes the broker answer a join that is in progress. */
  async leave(): Promise<void> {
    this.#left = true;
    this.#session?.stop();
    if (this.#memberId === '') return;
    // The group drops a member that cannot say goodbye when its session times out.
    await this.#ask((link) => link.leaveGroup(this.#group, this.#memberId)).catch(() => {});
  }

  /** Resolves to undefined if the broker has only handed out a member id. */
  async #joinAndSync(request: KafkaJoin): Promise<KafkaAssignment | undefined> {
    const { codec, timing } = this.#parts;
    const { group, topic, advertise } = request;
    const topics = (request.topics ?? [topic]).toSorted();
    await this.#partitionCount(topics); // A member that cannot work must not disturb the group.
    const holding = this.#session?.lost.aborted ? [] : [...(request.holding ?? [])];
    const subscription = { advertise, ...this.#last, holding };
    const protocols = protocolsOf(codec, topics, subscription);
    await this.#throwIfLeft();

    const joined = await this.#ask((link) =>
      link.joinGroup({ group, memberId: this.#memberId, ...timing, protocols }),
    );
    this.#memberId = joined.memberId;
    await this.#throwIfLeft();
    if (!('generationId' in joined)) return undefined;
    const generation = { group, generationId: joined.generationId, memberId: joined.memberId };
    const assignments = await this.#lead(joined);
    const assigned = codec.decodeAssignment(
      await this.#ask((link) => link.syncGroup(generation, assignments)),
    );

    const partitions = Object.hasOwn(assigned.partitions, topic) ? assigned.partitions[topic]! : [];
    const owners = ownersIn(assigned.userData);
    const partitionCount = owners.length;
    await this.#throwIfLeft();
    this.#last = { generationId: generation.generationId, owned: [...partitions] };
    const session = new Session(
      {
        heartbeat: () => this.#ask((link) => link.heartbeat(generation)),
        countsHold: async () => (await this.#counts(topics)).every((count) => count === partitionCount),
        owesJoin: holding.some((partition) => !partitions.includes(partition)),
      },
      timing,
    );
    this.#session = session;
    if (this.#left) session.stop();
    return {
      partitions,
      partitionCount,
      owners,
      revoked: session.revoked,
      lost: session.lost,
      heartbeat: () => this.#parts.call(`reach the group ${group}`, () => session.heartbeat()),
      commit: (partition, offset, of = topic) => this.#commit(generation, of, partition, offset),
    };
  }

  /** Members that read different topics may share a group's name. Each topic goes to its own readers. */
  async #lead({ members }: Joined): Promise<MemberBytes[]> {
    const readers = new Map<string, MemberBytes[]>();
    for (const member of members) {
      const key = this.#parts.codec.decodeSubscription(member.bytes).topics.toSorted().join();
      readers.set(key, [...(readers.get(key) ?? []), member]);
    }
    const assignments: MemberBytes[] = [];
    for (const [key, members] of readers) {
      const topics = key.split(',');
      const partitionCount = await this.#partitionCount(topics);
      assignments.push(...assign(this.#parts.codec, topics, partitionCount, members));
    }
    return assignments;
  }

  async #partitionCount(topics: readonly string[]): Promise<number> {
    return commonCount(topics, await this.#counts(topics));
  }

  async #counts(topics: readonly string[]): Promise<number[]> {
    const counts = [];
    for (const topic of topics) counts.push(await this.#parts.cluster.partitionCount(topic));
    return counts;
  }

  async #commit(generation: Generation, topic: string, partition: number, offset: bigint): Promise<void> {
    await this.#parts.call(`commit the offset of ${topic}-${partition}`, () =>
      this.#oneCommitAtATime(() =>
        this.#ask((link) => link.commitOffset(generation, { topic, partition }, offset)),
      ),
    );
  }

  /** A member id that arrives after `leave` is given back, or the next rebalance would wait for it. */
  async #throwIfLeft(): Promise<void> {
    if (!this.#left) return;
    await this.leave();
    throw new KeyGroupsError('CLOSED', `Could not join the group ${this.#group}: the connection is closed`);
  }

  #ask<T>(request: (link: Link) => Promise<T>): Promise<T> {
    return this.#parts.cluster.askCoordinator({ type: 0, key: this.#group }, request);
  }
}

export interface SessionChecks {
  /** Sends one heartbeat. */
  heartbeat(): Promise<unknown>;
  /** Asks a broker whether the partition counts are still those of the assignment. */
  countsHold(): Promise<boolean>;
  /** Whether the group left out a partition that this member holds, and so waits for it to join again. */
  readonly owesJoin: boolean;
}

/** Keeps one assignment alive with heartbeats, and tells when it is revoked or lost. */
export class Session {
  readonly #checks: SessionChecks;
  readonly #timing: Timing;
  readonly #revoked = new AbortController();
  readonly #lost = new AbortController();
  readonly #beating = new AbortController();
  #answeredAt = performance.now();
  #expiry: NodeJS.Timeout | undefined;
  #replaced = false;

  constructor(checks: SessionChecks, timing: Timing) {
    this.#checks = checks;
    this.#timing = timing;
    // A timer of its own, because a heartbeat to a broker that is cut off may not even fail in time.
    this.#expiry = setTimeout(() => this.lose(), timing.sessionTimeoutMs);
    void this.#repeat(async () => {
      if (checks.owesJoin) this.#revoked.abort();
      await this.heartbeat();
    });
    void this.#repeat(async () => {
      if (!(await checks.countsHold())) this.lose();
    });
  }

  get revoked(): AbortSignal {
    return this.#revoked.signal;
  }

  get lost(): AbortSignal {
    return this.#lost.signal;
  }

  async heartbeat(): Promise<void> {
    try {
      await this.#checks.heartbeat();
    } catch (error) {
      if (!answered(error, 'REBALANCE_IN_PROGRESS', 'ILLEGAL_GENERATION', 'UNKNOWN_MEMBER_ID')) throw error;
      // Once this member has asked for the next generation, it is no surprise that this one is over.
      const expected = answered(error, 'ILLEGAL_GENERATION') && this.#beating.signal.aborted;
      if (!expected && !answered(error, 'REBALANCE_IN_PROGRESS')) return this.lose();
      this.#revoked.abort();
    }
    this.#answeredAt = performance.now();
    this.#expiry?.refresh();
  }

  lose(): void {
    if (!this.#replaced) this.#lost.abort();
    this.#revoked.abort();
  }

  /** The next join has begun. The broker expects no heartbeats from a member whose join it is holding. */
  stop(): void {
    this.#beating.abort();
    clearTimeout(this.#expiry);
    this.#expiry = undefined;
    this.#revoked.abort();
  }

  joinFailed(): void {
    if (performance.now() - this.#answeredAt > this.#timing.sessionTimeoutMs) this.lose();
  }

  joinSucceeded(): void {
    this.#replaced = true;
  }

  /** It goes on after a revocation: in a rebalance, heartbeats keep the member alive for its checkpoints. */
  async #repeat(check: () => Promise<void>): Promise<void> {
    const { signal } = this.#beating;
    while (!signal.aborted) {
      // If a failure lasts, the session expires, and the `join` that follows reports the cause.
      await sleep(this.#timing.heartbeatIntervalMs, undefined, { signal })
        .then(check)
        .catch(() => {});
    }
  }
}
