import { setTimeout as sleep } from 'node:timers/promises';
import { answered } from './failure.js';
import type { Timing } from './options.js';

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
