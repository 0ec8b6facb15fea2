import { pause } from '../base/waiting.js';
import { hasCode } from '../base/errors.js';
import type { Keyspace } from '../rows/keyspace.js';

/** RocksDB does not say when it has caught up, so `drain` asks, at first soon and then ever less often. */
const MAX_POLL_MS = 16;

/** Background work that writes can outrun, such as a shard's compactions or sending to the changelog. */
export interface Backlog {
  /** Whether more writes would soon block the event loop. It may throw if the work has failed for good. */
  readonly needsDrain: boolean;
  /** Throws, typed, if a wait that began at `since` on the clock of `performance.now()` should be given up. */
  assertDraining?(since: number): void;
}

/** A backend's `needsDrain` and `drain`, over all of its backlogs. */
export class BackPressure {
  readonly #keyspace: Keyspace;
  readonly #backlogs: readonly Backlog[];
  #behind = false;
  /** The keyspace's count of batches when the backlogs were last asked. */
  #askedAt = -1;
  #draining: Promise<void> | undefined;

  constructor(keyspace: Keyspace, backlogs: readonly Backlog[]) {
    this.#keyspace = keyspace;
    this.#backlogs = backlogs;
  }

  get needsDrain(): boolean {
    // Most writes only reach the row cache. A backlog grows with a batch, so until the next one nothing is asked.
    if (!this.#behind && this.#askedAt === this.#keyspace.batches) return false;
    try {
      return this.#ask();
    } catch (error) {
      return !hasCode(error, 'CLOSED'); // The caller goes on to `drain`, which rejects with the failure.
    }
  }

  /** Callers that overlap share one wait. */
  async drain(): Promise<void> {
    if (this.#ask()) await (this.#draining ??= this.#wait());
  }

  /** Its timer keeps the process alive, which the background work that it waits for does not. */
  async #wait(): Promise<void> {
    const since = performance.now();
    try {
      for (let pollMs = 1; ; pollMs = Math.min(2 * pollMs, MAX_POLL_MS)) {
        await pause(pollMs);
        if (!this.#ask()) return;
        for (const backlog of this.#backlogs) if (backlog.needsDrain) backlog.assertDraining?.(since);
      }
    } finally {
      this.#draining = undefined;
    }
  }

  #ask(): boolean {
    this.#askedAt = this.#keyspace.batches;
    this.#behind = true; // It stays so if anything below throws.
    this.#keyspace.assertUsable();
    return (this.#behind = this.#backlogs.some((backlog) => backlog.needsDrain));
  }
}
