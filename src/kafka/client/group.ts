// One member's side of Kafka's classic group protocol: join, sync, heartbeat, commit, leave.
import pLimit from 'p-limit';
import { pause } from '../../base/waiting.js';
import { KeyGroupsError } from '../../base/errors.js';
import { commonCount } from '../partitioners.js';
import {
  assign,
  type Assignment,
  decodeAssignment,
  decodeSubscription,
  encodeSubscription,
  NO_CLAIM,
  protocolName,
} from './assignment.js';
import type { Cluster } from './cluster.js';
import { answered } from './failures.js';
import {
  commitOffset,
  describeGroup,
  type Generation,
  heartbeat,
  joinGroup,
  leaveGroup,
  type MemberBytes,
  type Request,
  syncGroup,
} from './requests.js';
import type { KafkaAssignment, KafkaJoin, KafkaPartition } from './types.js';

export interface Timing {
  readonly sessionTimeoutMs: number;
  readonly heartbeatIntervalMs: number;
  readonly rebalanceTimeoutMs: number;
}

/**
 * A member hears of a rebalance only by a heartbeat, and a rebalance needs every member. So all send them more often
 * during a move, and most often while a partition stands still.
 */
const MAX_HEARTBEAT_INTERVAL_MS: Record<Assignment['moves'], number> = {
  none: Infinity,
  warming: 500,
  closing: 50,
};

/** Runs a call of the public interface, so that its failure is typed. `doing` completes "Could not …". */
export type Call = <T>(doing: string, work: () => Promise<T>) => Promise<T>;

export class GroupMember {
  readonly #cluster: Cluster;
  readonly #timing: Timing;
  readonly #call: Call;
  /** Commits that hang must not take the sockets that other requests need. */
  readonly #oneCommitAtATime = pLimit(1);
  #group = '';
  #memberId = '';
  #last = { generationId: -1, owned: [] as number[] };
  #session: Session | undefined;
  #joining: Promise<KafkaAssignment> | undefined;
  #left = false;

  constructor(cluster: Cluster, timing: Timing, call: Call) {
    this.#cluster = cluster;
    this.#timing = timing;
    this.#call = call;
  }

  join(request: KafkaJoin): Promise<KafkaAssignment> {
    return (this.#joining = this.#join(request));
  }

  async #join(request: KafkaJoin): Promise<KafkaAssignment> {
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
    await this.#ask(leaveGroup(this.#group, this.#memberId)).catch(() => {});
  }

  /** Resolves to undefined if the broker has only handed out a member id. */
  async #joinAndSync(request: KafkaJoin): Promise<KafkaAssignment | undefined> {
    const { group, topic, topics: unsorted = [topic], storeId, ...claim } = request;
    const topics = unsorted.toSorted();
    commonCount(topics, await this.#counts(topics)); // A member that cannot work must not disturb the group.
    const dropped = this.#session?.lost.aborted ? { holding: [] } : {};
    const subscription = encodeSubscription(topics, { ...NO_CLAIM, ...claim, ...dropped, ...this.#last });
    const protocol = { name: protocolName(topics, storeId), subscription };
    await this.#throwIfLeft();

    const { memberId, generationId, members } = await this.#ask(
      joinGroup({ group, memberId: this.#memberId }, this.#timing, protocol),
    );
    this.#memberId = memberId;
    await this.#throwIfLeft();
    if (generationId === undefined) return undefined;
    const generation = { group, generationId, memberId };
    const { anyAdvertises, moves, ...share } = decodeAssignment(
      await this.#sync(generation, topics, members),
    );
    const { partitionCount } = share;
    this.#last = { generationId, owned: [...share.partitions] };
    const advertised = anyAdvertises ? await this.#advertised() : new Map<number, string>();
    await this.#throwIfLeft();

    const session = new Session(
      {
        heartbeat: () => this.#ask(heartbeat(generation)),
        countsHold: async () => (await this.#counts(topics)).every((count) => count === partitionCount),
        heartbeatIntervalMs: Math.min(this.#timing.heartbeatIntervalMs, MAX_HEARTBEAT_INTERVAL_MS[moves]),
      },
      this.#timing,
    );
    this.#session = session;
    if (this.#left) session.stop();
    if (!advertised) session.revoke();
    return {
      ...share,
      owners: Array.from({ length: partitionCount }, (_, partition) => advertised?.get(partition)),
      revoked: session.revoked,
      lost: session.lost,
      heartbeat: () => this.#call(`reach the group ${group}`, () => session.heartbeat()),
      commit: (partition, offset, of = topic) =>
        this.#call(`commit the offset of ${of}-${partition}`, () =>
          this.#oneCommitAtATime(() => this.#commit(generation, { topic: of, partition }, offset)),
        ),
    };
  }

  /** Only the leader has `members`, and it assigns for them all. */
  async #sync(generation: Generation, topics: readonly string[], members: MemberBytes[]): Promise<Buffer> {
    const assignments =
      members.length > 0 ? assign(topics, commonCount(topics, await this.#counts(topics)), members) : [];
    return this.#ask(syncGroup(generation, assignments)).catch((cause: unknown) => {
      if (!answered(cause, 'UNKNOWN_SERVER_ERROR')) throw cause;
      const message = `The broker could not store the group ${generation.group}, most likely because it is too large for one record of 1 MiB; run fewer members, shorten advertise, or raise max.message.bytes of __consumer_offsets`;
      throw new KeyGroupsError('UNAVAILABLE', message, { cause });
    });
  }

  /** By partition, the `advertise` of its owner or holder. Undefined if the next rebalance has begun. */
  async #advertised(): Promise<Map<number, string | undefined> | undefined> {
    const members = await this.#ask(describeGroup(this.#group));
    if (members.some(({ assignment }) => assignment.length === 0)) return undefined;
    return new Map(
      members.flatMap(({ subscription, assignment }) => {
        const { advertise, holding } = decodeSubscription(subscription);
        const partitions = [...holding, ...decodeAssignment(assignment).partitions];
        return partitions.map((partition) => [partition, advertise] as const);
      }),
    );
  }

  #counts(topics: readonly string[]): Promise<number[]> {
    return Promise.all(topics.map((topic) => this.#cluster.partitionCount(topic)));
  }

  /** Partitions that stay go on committing in a rebalance. Its last step refuses them, so they wait for its end. */
  async #commit(generation: Generation, at: KafkaPartition, offset: bigint): Promise<void> {
    try {
      await this.#ask(commitOffset(generation, at, offset));
    } catch (error) {
      if (!answered(error, 'REBALANCE_IN_PROGRESS', 'ILLEGAL_GENERATION')) throw error;
      await this.#joining?.catch(() => {});
      const { generationId } = this.#last;
      if (generationId === generation.generationId) throw error;
      await this.#commit({ ...generation, generationId }, at, offset);
    }
  }

  /** A member id that arrives after `leave` is given back, or the next rebalance would wait for it. */
  async #throwIfLeft(): Promise<void> {
    if (!this.#left) return;
    await this.leave();
    throw new KeyGroupsError('CLOSED', `Could not join the group ${this.#group}: the connection is closed`);
  }

  #ask<T>(request: Request<T>): Promise<T> {
    return this.#cluster.askCoordinator({ type: 'group', key: this.#group }, request);
  }
}

interface SessionChecks {
  /** Sends one heartbeat. */
  heartbeat(): Promise<unknown>;
  /** Asks a broker whether the partition counts are still those of the assignment. */
  countsHold(): Promise<boolean>;
  readonly heartbeatIntervalMs: number;
}

/** Keeps one assignment alive with heartbeats, and tells when it is revoked or lost. */
class Session {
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
    void this.#repeat(checks.heartbeatIntervalMs, () => this.heartbeat());
    void this.#repeat(timing.heartbeatIntervalMs, async () => {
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

  revoke(): void {
    this.#revoked.abort();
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

  /** It goes on after a revocation: heartbeats keep the member alive until it joins again. */
  async #repeat(intervalMs: number, check: () => Promise<void>): Promise<void> {
    const { signal } = this.#beating;
    while (!signal.aborted) {
      // If a failure lasts, the session expires, and the `join` that follows reports the cause.
      await pause(intervalMs, signal);
      if (!signal.aborted) await check().catch(() => {});
    }
  }
}
